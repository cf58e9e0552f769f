from datetime import date
from decimal import Decimal

import pytest

from scd_stream.model.observation import FACT, Observation
from scd_stream.sources.facts import FactDecoder, add_surrogate_key
from tests.sources.builders import TIME, make_dimension, make_envelope, make_message, with_schema


def make_fact_decoder(**fact):
    return FactDecoder(*make_dimension(facts={"orders": {"key": {"id": "customer"}} | fact}), "orders")


def test_plain_fact_keeps_raw_bytes():
    raw = b'{"customer": "7", "at": "2024-01-01", "sum": 1.50}'
    assert make_fact_decoder(time="at").decode(make_message(raw, b"k"), "o/0") == Observation(
        b"\x07", FACT, TIME, (7, None), None, "o/0", 7, raw=raw, detail=b"k"
    )
    assert make_fact_decoder().decode(make_message(raw), "o/0").time == TIME + 9_000_000


def test_envelope_fact_has_decoded_row():
    schema = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    row = {"customer": 7, "at": 19723, "sum": "AJY="}
    event = with_schema(make_envelope("c", row), at={"name": "io.debezium.time.Date"}, sum=schema)
    fact = make_fact_decoder(time="at").decode(make_message(event), "o")
    assert (fact.time, fact.raw) == (TIME, b'{"customer":7,"at":"2024-01-01","sum":1.50}')


@pytest.mark.parametrize(
    "value",
    [
        None,
        make_envelope("d", None, {"order": 1}),
        {"order": 1, "customer": None, "__deleted": "true"},
        {"database": "d", "table": "t", "type": "delete", "ts": 1, "data": {"order": 1}},
        {"op_type": "D", "op_ts": "2024-01-01 00:00:00", "before": {"order": 1}},
    ],
)
def test_fact_delete_with_kafka_key_is_tombstone(value):
    fact = make_fact_decoder(time="at").decode(make_message(value, b"k"), "o")
    assert (fact.message_key, fact.raw, fact.business_key) == (b"k", None, b"")


def test_fact_delete_without_kafka_key_is_marked_row():
    fact = make_fact_decoder().decode(make_message(make_envelope("d", None, {"customer": 7})), "o")
    assert fact.raw == b'{"customer":7,"__deleted":"true"}'


def test_fact_with_null_key_has_empty_business_key():
    fact = make_fact_decoder().read({"customer": None, "on": date(2024, 1, 1), "sum": Decimal("1" * 30)}, "f", 2, TIME)
    assert (fact.business_key, fact.time) == (b"", TIME)
    assert fact.raw == b'{"customer":null,"on":"2024-01-01","sum":%b}' % (b"1" * 30)


@pytest.mark.parametrize(
    ("record", "expected_text"),
    [({"at": "2024-01-01"}, "facts.orders.key"), ({"customer": 7}, "facts.orders.time"),
     ({"customer": "x", "at": "2024-01-01"}, "'x'")],
)  # fmt: skip
def test_invalid_fact_message_names_cause(record, expected_text):
    assert expected_text in make_fact_decoder(time="at").read(record, "f", 2, TIME).message


@pytest.mark.parametrize(
    ("raw", "keyed"),
    [
        (b'{"a": 1.50} \n', b'{"a": 1.50,"key":5}'),
        (b"{ }", b'{"key":5}'),
        (b'{"key": 1, "a": {"key": 1.50}}', b'{"key":5,"a":{"key": 1.50}}'),
        (b'{"\\u006bey": 1}', b'{"key":5}'),
    ],
)
def test_add_surrogate_key_preserves_other_fields(raw, keyed):
    assert add_surrogate_key(raw, "key", 5) == keyed
