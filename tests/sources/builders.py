"""Small configs and messages for the tests of the stream's formats."""

import json

from scd_stream.config import parse_config
from scd_stream.schema.versions import build_schema
from scd_stream.sources.decoder import EventDecoder, InMemoryMessage

#: 2024-01-01T00:00:00Z, in milliseconds and in microseconds.
MILLIS = 1_704_067_200_000
TIME = MILLIS * 1000
UNAVAILABLE = "__debezium_unavailable_value"
EVERY_TYPE = {
    "Straße Nr.": "string", "1st": "float", "price": "decimal", "ok": "bool", "day": "date", "seen": "timestamp",
    "guid": "uuid", "photo": "bytes", "tags": "json", "_x31_st": "float",
}  # fmt: skip
EVERY_VALUE = (
    1, "A", "NaN", "1.5", True, "0001-01-01", "9999-12-31T23:59:59.999999Z", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "AP8=", '{"a":1.5}', 0.1,
)  # fmt: skip


def make_dimension(columns=None, **settings):
    """A config and its schema. The business key is `id`; a column may be given by its type alone."""
    columns = {"id": "int"} | (columns or {"city": "string"})
    columns = {name: {"type": column} if isinstance(column, str) else column for name, column in columns.items()}
    config = parse_config({"name": "dim", "business_key": ["id"], "columns": columns} | settings)
    return config, build_schema(config)


def make_decoder(columns=None, from_log=True, as_of=None, settings=None, **source):
    return EventDecoder(*make_dimension(columns, source=source, **settings or {}), from_log=from_log, as_of=as_of)


def make_message(value, key=None, offset=7, timestamp=MILLIS + 9000):
    value, key = (part if isinstance(part, bytes | None) else json.dumps(part).encode() for part in (value, key))
    return InMemoryMessage(value, offset, key, timestamp)


def make_envelope(op, after=None, before=None, **source):
    source = {"ts_ms": MILLIS} | (source or {"lsn": 100})
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": MILLIS + 500}


def with_schema(payload, **fields):
    """An envelope as JsonConverter wraps it."""
    row = {"type": "struct", "fields": [{"field": name} | schema for name, schema in fields.items()]}
    parts = [{"field": "before"} | row, {"field": "after"} | row, {"field": "op", "type": "string"}]
    return {"schema": {"type": "struct", "fields": parts}, "payload": payload}
