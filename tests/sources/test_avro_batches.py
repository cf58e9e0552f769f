"""Avro that is read in batches gives what it gives message by message."""

import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest
from confluent_kafka import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from scd_stream.errors import OutageError
from scd_stream.model.observation import LOG_DELETE, LOG_UPSERT
from scd_stream.serializers.avro_deserializer import AvroDeserializer
from tests.sources.avro_builders import (
    AFTER,
    COLUMNS,
    ENVELOPE,
    PLAIN,
    encode_avro,
    encode_framed,
    make_avro_decoder,
    make_record_schema,
)
from tests.sources.builders import MILLIS, make_dimension, make_envelope, make_message
from tests.support import make_row

pyruhvro = pytest.importorskip("pyruhvro")


def make_logical_type(kind, name, **properties):
    return {"type": kind, "logicalType": name} | properties


def make_array_schema(items):
    return {"type": "array", "items": items}


def make_primed_deserializer(registry, raw):
    avro = AvroDeserializer(make_dimension(registry=registry.settings)[0])
    avro.deserialize(raw)
    return avro


def deserialize_documents(avro, raws):
    return [payload and payload[1] for payload in avro.deserialize_batch(raws)]


MONEY = make_logical_type("bytes", "decimal", precision=50, scale=2)
TIMESTAMP = datetime(2024, 1, 1, 9, 30, 0, 5000, UTC)
SUPPORTED_FIELDS = {
    "truth": ("boolean", True),
    "small": ("int", -(2**31)),
    "large": ("long", 2**63 - 1),
    "single": ("float", 0.5),
    "zero": ("double", -0.0),
    "nan": ("double", float("nan")),
    "text": ({"type": "string", "connect.name": "io.debezium.data.Enum"}, "Stra\0ße"),
    "null_last": (["string", "null"], None),
    "null_first": (["null", "string"], ""),
    "binary": ("bytes", b"\xff\0\x80"),
    "symbol": ({"type": "enum", "name": "Tier", "symbols": ["A", "B"]}, "B"),
    "money": (["null", MONEY], Decimal("-" + "9" * 48 + ".50")),
    "no_money": (["null", MONEY], None),
    "day": (make_logical_type("int", "date"), date(1, 1, 1)),
    "clock": (make_logical_type("long", "time-micros"), time(23, 59, 59, 1)),
    "instant": (make_logical_type("long", "timestamp-millis"), TIMESTAMP),
    "wall": (make_logical_type("long", "local-timestamp-micros"), TIMESTAMP.replace(tzinfo=None)),
    "guid": (make_logical_type("string", "uuid"), UUID(int=5)),
    "unknown": (make_logical_type("long", "furlongs"), 3),
    "amounts": (["null", make_array_schema(["null", MONEY])], [Decimal("1.50"), None]),
    "words": (make_array_schema("string"), ["a", "b"]),
    "inner": (["null", make_record_schema("Inner", scale="int", value="bytes", price=MONEY)], None),
    "again": ("Inner", {"scale": 1, "value": b"\xf0", "price": Decimal("0.01")}),
}
EVERYTHING = make_record_schema("Everything", **{name: kind for name, (kind, _) in SUPPORTED_FIELDS.items()})
EVERY_VALUE = {name: value for name, (_, value) in SUPPORTED_FIELDS.items()}


def test_batch_reads_every_supported_type(registry):
    raw = encode_framed(registry, EVERYTHING, EVERY_VALUE)
    assert repr(deserialize_documents(make_primed_deserializer(registry, raw), [raw] * 20)) == repr([EVERY_VALUE] * 20)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (make_array_schema("null"), [None]),  # A few bytes could ask for 2**62 of them.
        (make_array_schema(make_record_schema("Empty")), [{}]),
        (make_array_schema(["null", make_record_schema("Wide", a="long")]), [None]),
        ({"type": "map", "values": "int"}, {"a": 1}),
        ({"type": "fixed", "name": "Two", "size": 2}, b"ab"),
        (["int", "string"], "a"),
        (["null", "Unfit"], {"x": None}),
        (make_record_schema("Empty"), {}),
        (make_record_schema("Odd", **{"a b": "int"}), {"a b": 1}),
    ],
)
def test_batch_unsupported_schema_falls_back(registry_double, kind, value):
    raw = encode_framed(
        registry_double, make_record_schema("Unfit", x=kind), {"x": value}
    )  # Apicurio refuses the field name "a b".
    avro = make_primed_deserializer(registry_double, raw)
    assert deserialize_documents(avro, [raw] * 20) == [None] * 20
    assert avro.deserialize(raw)[1] == {"x": value}


@pytest.mark.parametrize(
    "corrupt_body",
    [
        b"",
        b"\2\2\2",
        b"\2\2\2A!",
        b"\2\2\2A" + bytes(8),
        b"\2\2\2\xff",
        b"\2\2\6\xed\xa0\x80",
        b"\2\2\x10",
        b"\2\2" + encode_avro("long", 2**62),
        b"\2\2" + encode_avro("long", -2) + b"A",
        b"\2\4\2A",
        b"\xff" * 30,
    ],
)
def test_batch_corrupt_message_alone_is_invalid(registry, corrupt_body):
    raws = [encode_framed(registry, PLAIN, {"id": n, "city": "A"}) for n in range(200)]
    raws[77] = raws[0][:5] + corrupt_body
    decoder = make_avro_decoder(registry)
    decoder.decode(make_message(raws[0]), "t")
    actual = decoder.decode_all([make_message(raw) for raw in raws], "t")
    invalid = actual.pop(77)
    assert (invalid.reason, invalid.raw) == ("unreadable", raws[77])
    assert [item.values for item in actual] == [(n, "A") for n in range(200) if n != 77]
    assert deserialize_documents(make_primed_deserializer(registry, raws[0]), raws).count(None) == 25


def test_batch_result_equals_fastavro(registry):
    valid = encode_framed(registry, EVERYTHING, EVERY_VALUE)
    avro = make_primed_deserializer(registry, valid)

    def compare(raw):
        if (document := deserialize_documents(avro, [valid] * 15 + [raw])[-1]) is not None:
            assert repr(document) == repr(avro.deserialize(raw)[1])

    for index in range(5, len(valid)):
        for number in (-1, 2**31, 2**62, -(2**63)):
            compare(valid[:index] + encode_avro("long", number) + valid[index + 1 :])
            compare(valid[:index] + encode_avro("long", number) + b"\0" + valid[index:])

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.integers(5, len(valid)), st.binary(max_size=12), st.integers(0, 4))
    def check_corruption(index, inserted, removed):
        compare(valid[:index] + inserted + valid[index + removed :])

    check_corruption()


def test_decode_all_mixed_topic_keeps_order(registry_double):
    key = encode_framed(registry_double, make_record_schema("Key", id="int"), {"id": 1})
    other = ENVELOPE | {"fields": ENVELOPE["fields"][2:] + ENVELOPE["fields"][:2]}
    insert = encode_framed(registry_double, ENVELOPE, make_envelope("c", AFTER))
    values = [
        insert,
        encode_framed(registry_double, other, make_envelope("u", AFTER | {"day": 1})),
        b"\1" + registry_double.add(ENVELOPE).to_bytes(16) + insert[5:],
        encode_framed(registry_double, ENVELOPE, make_envelope("u", AFTER | {"id": 2}, AFTER)),
        encode_framed(registry_double, ENVELOPE, make_envelope("d", None, AFTER)),
        None,
        b"",
        b"\0\0\0\x63\0",
        make_envelope("c", dict.fromkeys(COLUMNS) | {"id": 3}),
    ]
    messages = [make_message(value, key, offset) for offset, value in enumerate(values * 70)]
    messages += [Message(offset=700, value=insert[5:], headers=[("__value_schema_id", insert[:5])])] * 20
    batch_decoder, single_decoder = (make_avro_decoder(registry_double, COLUMNS, format="debezium") for _ in range(2))
    expected = [single_decoder.decode(item, "t") for item in messages]
    assert [batch_decoder.decode_all(messages, "t") for _ in range(2)] == [expected] * 2
    assert expected[-1].values == (1, "2024-01-01", "2024-01-01T00:00:00Z", "1.5", 0.1, None)
    assert (expected[1].values[1], expected[1].time) == ("1970-01-02", MILLIS * 1000)
    assert [item.kind for item in expected[3]] == [LOG_DELETE, LOG_UPSERT]


def test_decode_all_uses_batch_result(registry, monkeypatch):
    decoder, message = make_avro_decoder(registry), make_message(encode_framed(registry, PLAIN, {"id": 1, "city": "A"}))
    decoder.decode(message, "t")
    monkeypatch.delattr(AvroDeserializer, "deserialize")
    assert [item.values for item in decoder.decode_all([message] * 600, "t")] == [(1, "A")] * 600


def test_batch_few_or_long_messages_fall_back(registry):
    short, long = ({"id": 1, "city": "A" * size} for size in (1, 40_000))
    raws = [encode_framed(registry, PLAIN, item) for item in [short] * 16 + [long]]
    avro = make_primed_deserializer(registry, raws[0])
    assert deserialize_documents(avro, raws) == [short] * 16 + [None]
    assert deserialize_documents(avro, raws[1:]) == [None] * 16


def test_decode_all_registry_failure_raises_outage(registry_double, monkeypatch):
    message = make_message(encode_framed(registry_double, PLAIN, {"id": 1, "city": "A"}))
    monkeypatch.setattr(registry_double, "failure", 503)
    with pytest.raises(OutageError):
        make_avro_decoder(registry_double).decode_all([message] * 20, "t")


def test_batch_without_pyruhvro_falls_back(registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyruhvro", None)
    monkeypatch.delitem(sys.modules, "scd_stream.serializers.avro_batch_reader", raising=False)
    raw = encode_framed(registry, PLAIN, {"id": 1, "city": "A"})
    assert deserialize_documents(make_primed_deserializer(registry, raw), [raw] * 20) == [None] * 20
    assert [item.values for item in make_avro_decoder(registry).decode_all([make_message(raw)] * 600, "t")] == [
        (1, "A")
    ] * 600


def test_batch_library_panic_falls_back(registry, monkeypatch):
    def panic(*_):
        pyruhvro.avro_to_arrow_schema('{"type": "long", "logicalType": "local-timestamp-micros"}')

    with pytest.raises(BaseException, match="not implemented"):
        panic()
    monkeypatch.setattr("scd_stream.serializers.avro_batch_reader.deserialize_array", panic)
    message = make_message(encode_framed(registry, PLAIN, {"id": 1, "city": "A"}))
    assert [item.values for item in make_avro_decoder(registry).decode_all([message] * 600, "t")] == [(1, "A")] * 600


def test_worker_backlog_with_corrupt_message_applies_the_rest(registry, kafka, make_project):
    project = make_project(kafka, registry=registry.settings)
    rows = [make_row(n, f"city {n}", 1) for n in range(2000)]
    schema = make_record_schema("Row", **{name: "int" if name == "id" else "string" for name in rows[0]})
    raws = [encode_framed(registry, schema, item) for item in rows]
    raws[1500] += b"!"
    project.produce(raws)
    project.run("run", "--drain")
    cities = {item["id"]: item["city"] for item in project.export_checked_rows()}
    assert cities == {n: f"city {n}" for n in range(2000) if n != 1500}
    assert [item["_reason"] for item in project.messages("invalid")] == ["unreadable"]
