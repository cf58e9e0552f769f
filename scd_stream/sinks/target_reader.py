"""Reads a target table through its sink, as the source of `import`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.jobs.import_table import TableRows
from scd_stream.sinks.registry import open_sink


@contextmanager
def read_target(config: Config, schema: DimensionSchema) -> Iterator[TableRows]:
    with open_sink(config, "read") as sink:
        description = sink.describe_table([schema])
        if not description.exists:
            raise UsageError(f"target: the table {sink.name} does not exist. Correct [target], or give a file.")
        is_present = [name not in description.missing_columns for name in sink.layout.names]
        with sink.scan_rows() as scan:
            rows = (tuple(compress(row, is_present)) for row in scan.rows)
            yield sink.name, list(compress(sink.layout.names, is_present)), rows
