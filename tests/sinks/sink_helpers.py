"""Opens a sink without a dimension, and writes row messages to it."""

from contextlib import contextmanager

from scd_stream.backends.change_reader import ChangeOffset
from scd_stream.config import parse_config
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.base import RowReplacement, SinkCheckpoint
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.runner import build_batch

START = "2024-03-01T09:00:00Z"
LATER = "2024-03-02T09:00:00.000001Z"


def make_config(database, columns, table=None, replace_nul=None, **settings):
    target = database.target | {"replace_nul": replace_nul} | ({"table": table} if table else {})
    columns = {name: {"type": column_type} for name, column_type in ({"id": "int"} | columns).items()}
    return parse_config({"name": "d", "business_key": "id", "columns": columns, "target": target, **settings})


@contextmanager
def open_test_sink(database, columns, **settings):
    config = make_config(database, columns, **settings)
    with open_initialized_sink(config) as sink:
        yield sink


@contextmanager
def open_initialized_sink(config):
    with open_sink(config, "write") as sink:
        sink.ensure_schema([build_schema(config)])
        sink.replace_rows(lambda scan: RowReplacement([], make_checkpoint(0)))
        yield sink


def make_checkpoint(sequence):
    return SinkCheckpoint(ChangeOffset("identity", [sequence], [sequence]), 1)


def make_row(key, **values):
    common = {"id": key, "valid_from": START, "valid_to": None, "is_current": True, "is_inferred": False}
    return {"surrogate_key": key} | common | values


def write_messages(sink, *messages):
    assert sink.write_batch(build_batch(sink.layout, messages), make_checkpoint(0), make_checkpoint(0))


def read_rows(sink):
    with sink.scan_rows() as scan:
        return [dict(zip(sink.layout.names, values, strict=True)) for values in sorted(scan.rows)]
