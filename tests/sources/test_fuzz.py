"""For any input, a decoder returns a result that can be stored and published."""

import json
from decimal import Decimal
from typing import get_args

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scd_stream.config import Column
from scd_stream.config.columns import ColumnType
from scd_stream.model.member_state import Row, RowChange
from scd_stream.model.observation import MAY_REPEAT, InvalidInput, Observation
from scd_stream.outputs.messages import MessageEncoder
from scd_stream.sources.facts import FactDecoder, add_surrogate_key
from scd_stream.sources.record_reader import RecordReader
from scd_stream.sources.snapshot_filter import DeletedRow
from scd_stream.values.converters import ConversionError, build_converter
from tests.sources.builders import (
    TIME,
    UNAVAILABLE,
    make_decoder,
    make_dimension,
    make_envelope,
    make_message,
    with_schema,
)

seeded = settings(derandomize=True, max_examples=250, deadline=None, database=None)

TYPES = get_args(ColumnType)
COLUMNS = {kind: {"type": kind, "on_missing": "keep" if len(kind) % 2 else "invalid"} for kind in TYPES}
VALID_ROW = {"id": 1, "at": "2024-01-01", "n": 1} | dict.fromkeys(TYPES)
EDGE_VALUES = [
    "",
    "1",
    "1234",
    "AA==",
    "1e999",
    "-0",
    "NaN",
    "infinity",
    "2024-03-01",
    "0000-00-00",
    "[",
    "null",
    UNAVAILABLE,
]
EDGE_VALUES += [
    0,
    1,
    -1,
    2**31,
    2**63,
    -(2**63),
    10**40,
    1e308,
    "9999-12-31T23:59:59-12:00",
    {"scale": 10**30, "value": "AQ=="},
]
NAMES = [f"io.debezium.time.{name}" for name in ("Date", "MicroTimestamp", "Time", "ZonedTime", "ZonedTimestamp")]
NAMES += [f"io.debezium.time.Structured{name}" for name in ("Date", "ZonedTimestamp", "Duration")]
NAMES += [f"io.debezium.data.{name}" for name in ("Bits", "Json", "VariableScaleDecimal")]
NAMES += [f"org.apache.kafka.connect.data.{name}" for name in ("Decimal", "Timestamp")]

scalars = st.sampled_from(EDGE_VALUES) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
documents = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.sampled_from(["scale", "value"]), scalars)
STRUCTS = [
    {"year": 2024, "month": 3, "day": 1, "specialValue": None},
    {"year": 1, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0, "nanos": 0, "offsetSeconds": 3600},
    {"hour": 0, "minute": 0, "second": 0, "nanos": 0, "offsetSeconds": 3600},
    dict.fromkeys(("years", "months", "days", "hours", "minutes", "seconds", "nanos"), 1),
]
for struct in STRUCTS:
    documents |= st.dictionaries(st.sampled_from(list(struct)), scalars, max_size=1).map(struct.__or__)
objects = (
    documents | st.decimals() | st.binary(max_size=17) | st.dates() | st.datetimes() | st.times() | st.timedeltas()
)
# Comparing a signalling NaN raises, and so does encoding a lone surrogate.
UNSAFE_VALUES = [Decimal("sNaN"), "\ud800", "2024-01-01\ud800"]
UNSAFE_VALUES += [[value] * len(UNAVAILABLE) for value in UNSAFE_VALUES[:2]] + [{"\ud800": Decimal("sNaN")}]
objects |= st.sampled_from(UNSAFE_VALUES)
schemas = st.fixed_dictionaries(
    {"name": st.sampled_from(NAMES), "parameters": st.dictionaries(st.sampled_from(["scale", "length"]), scalars)}
)
ENCODER = MessageEncoder(*make_dimension(COLUMNS))
SOURCES = [
    {"format": "debezium", "timezone": "Asia/Tokyo"},
    {"format": "debezium", "time": "at", "time_unit": "ms", "sequence": "n"},
    {"time": "at", "sequence": "n", "delete_when": {"bool": True, "int": 1}},
]
DECODERS = [make_decoder(COLUMNS, **source) for source in SOURCES]
FACTS = FactDecoder(*make_dimension(facts={"f": {"key": {"id": "id"}, "time": "at"}}), "f")
RECORDS = RecordReader(*make_dimension(COLUMNS, source=SOURCES[2]), as_of=TIME)


def build_overrides(fields, values):
    return st.dictionaries(st.sampled_from(list(fields)), values, max_size=2)


def check_storable(decoded):
    for item in decoded if isinstance(decoded, tuple) else [decoded] * (decoded is not None):
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(item), type=type(item)) is not None
        if isinstance(item, InvalidInput):
            assert json.loads(ENCODER.encode_invalid(item))["message"]
        elif not isinstance(item, DeletedRow) and len(item.values) > len(COLUMNS):
            assert json.loads(ENCODER.encode(RowChange("new", Row(1, item.time, None, item.values), ""), 0, 0, True))


def clear_repeat_marks(decoded):
    """MAY_REPEAT, and the digests that come with it, depend on the previous message."""
    if isinstance(decoded, tuple):
        return tuple(map(clear_repeat_marks, decoded))
    if isinstance(decoded, Observation):
        return msgspec.structs.replace(decoded, flags=decoded.flags & ~MAY_REPEAT, before=None, fingerprint=None)
    return decoded


def check_message(message):
    for item in DECODERS:
        # The second call takes the fast path that the first has prepared.
        first, second = item.decode(message, "t"), item.decode(message, "t")
        assert clear_repeat_marks(first) == clear_repeat_marks(second)
        check_storable(first)
    check_storable(fact := FACTS.decode(message, "t"))
    if isinstance(fact, Observation) and fact.raw is None:  # A tombstone.
        assert (fact.business_key, fact.message_key) == (b"", message.key())
    elif isinstance(fact, Observation):
        assert json.loads(add_surrogate_key(fact.raw, "id", 5))["id"] == 5


@seeded
@given(objects)
def test_converter_any_value_is_canonical_or_rejected(value):
    for kind in TYPES:
        for options in ({}, {"unit": "ns"}, {"format": "%Y%m%d"}):
            convert = build_converter(Column(type=kind, **options), "America/New_York")
            try:
                canonical = convert(value)
            except ConversionError:
                continue
            assert canonical is None or convert(canonical) == canonical


@seeded
@given(
    build_overrides([*VALID_ROW, "__deleted", "__lsn", "__source_ts_ms"], documents),
    build_overrides(["op", "before", "after", "source", "ts_ms"], documents),
    build_overrides(["ts_ms", "ts_us", "lsn", "file", "pos", "scn", "commit_lsn"], scalars),
    st.sampled_from("cudrt"),
    documents,
)
def test_decoder_any_event_is_storable(row, outer, source, op, key):
    check_message(make_message(VALID_ROW | row, key))
    check_message(make_message(make_envelope(op, VALID_ROW | row, VALID_ROW, **source) | outer, {"id": key}))
    check_message(make_message(None, key))


@settings(seeded, max_examples=100)
@given(documents, schemas, st.booleans())
def test_decoder_any_schema_is_storable(value, schema, nested):
    for field in ("at", "n", "string", "int", "decimal", "timestamp", "json"):
        payload = make_envelope("c", VALID_ROW | {field: [value] if nested else value})
        check_message(make_message(with_schema(payload, **{field: {"items": schema} if nested else schema})))


@seeded
@given(st.data(), st.binary(max_size=4), st.binary(max_size=6))
def test_decoder_corrupt_bytes_are_storable(data, inserted, key):
    raw = make_message(with_schema(make_envelope("c", VALID_ROW), date={"name": NAMES[0]})).value()
    index = data.draw(st.integers(0, len(raw)))
    check_message(make_message(raw[:index] + inserted + raw[index + 1 :], key))
    check_message(make_message(None, key))


def check_record(row):
    for read in (RECORDS.read_event, RECORDS.read_snapshot_row):
        check_storable(read(VALID_ROW | row, "f", 1))
    check_storable(FACTS.read(VALID_ROW | row, "f", 1, TIME))


@seeded
@given(build_overrides(VALID_ROW, objects))
def test_record_reader_any_record_is_storable(row):
    check_record(row)


@pytest.mark.parametrize("value", UNSAFE_VALUES, ids=range(len(UNSAFE_VALUES)))
def test_record_reader_unsafe_value_is_storable(value):
    for field in VALID_ROW:
        check_record({field: value})
        check_record({"bool": True, "int": 1, field: value})


def test_delete_when_signalling_nan_does_not_match():
    invalid = RECORDS.read_event(VALID_ROW | {"bool": Decimal("sNaN"), "int": 1}, "f", 1)
    assert (invalid.reason, invalid.column) == ("wrong_type", "bool")


def test_sequence_with_lone_surrogate_is_invalid():
    assert "not Unicode" in RECORDS.read_event(VALID_ROW | {"n": "\ud800"}, "f", 1).message
