"""Avro schemas and messages for the tests."""

from decimal import Decimal
from io import BytesIO

import fastavro

from tests.sources.builders import TIME, UNAVAILABLE, make_decoder


def make_record_schema(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": kind} for n, kind in fields.items()]}


def encode_avro(schema, value):
    buffer = BytesIO()
    fastavro.schemaless_writer(buffer, schema, value)
    return buffer.getvalue()


def encode_framed(registry, schema, value):
    return b"\0" + registry.add(schema).to_bytes(4) + encode_avro(schema, value)


def make_avro_decoder(registry, columns=None, **source):
    return make_decoder(columns, settings={"registry": registry.settings}, **source)


PLAIN = make_record_schema("Plain", id="int", city=["null", "string"])
VALUE = make_record_schema(
    "shop.Value",
    id="int",
    day=["null", {"type": "int", "connect.name": "io.debezium.time.Date"}],
    seen={"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"},
    price={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    ratio="float",
    photo="bytes",
)
ENVELOPE = make_record_schema(
    "shop.Envelope",
    before=["null", VALUE],
    after=["null", "shop.Value"],
    source=make_record_schema("Source", ts_ms="long", lsn=["null", "long"]),
    op="string",
)
COLUMNS = {"day": "date", "seen": "timestamp", "price": "decimal", "ratio": "float", "photo": "bytes"}
AFTER = {"id": 1, "day": 19723, "seen": TIME, "price": Decimal("1.50"), "ratio": 0.1, "photo": UNAVAILABLE.encode()}
