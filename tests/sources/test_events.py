"""Plain rows, and what every source shares."""

import tracemalloc

import pytest

from scd_stream.common.limits import MAX_MESSAGE_BYTES, TRUNCATED_PAYLOAD_BYTES
from scd_stream.errors import UsageError
from scd_stream.model.observation import DELETE, LOG_DELETE, LOG_UPSERT, TRUNCATE, UPSERT, Observation
from scd_stream.schema.versions import build_schema
from scd_stream.sources.decoder import EventDecoder, InMemoryMessage
from tests.sources.builders import MILLIS, TIME, make_decoder, make_dimension, make_envelope, make_message

AT = "2024-01-01T00:00:00Z"
KAFKA_TIME = TIME + 9_000_000


def test_rows_with_time_field_map_to_upsert_delete_and_truncate():
    decoder = make_decoder(time="at", sequence="n", delete_when={"op": ["D", "X"]}, truncate_when={"op": "T"})
    actual = [
        decoder.decode(make_message(row), "t/0")
        for row in (
            {"id": 1, "city": "A", "at": AT, "n": "10", "other": [1]},
            {"id": "1", "at": AT, "op": "X"},
            {"at": AT, "op": "T", "n": 11},
        )
    ]
    assert actual == [
        Observation(b"\x01", UPSERT, TIME, (1, "A"), 10, "t/0", 7),
        Observation(b"\x01", DELETE, TIME, (), None, "t/0", 7),
        Observation(b"", TRUNCATE, TIME, (), 11, "t/0", 7),
    ]
    assert decoder.decode(make_message(None, {"id": 1}), "t/0") == Observation(
        b"\x01", DELETE, KAFKA_TIME, (), None, "t/0", 7
    )


def test_topic_without_time_field_is_log_ordered():
    decoder = make_decoder()
    upsert, delete = (decoder.decode(make_message(value, 1), "t/0") for value in ({"id": 1, "city": "A"}, None))
    assert (upsert.kind, upsert.time, upsert.position) == (LOG_UPSERT, KAFKA_TIME, 7)
    assert (delete.kind, delete.business_key, delete.position) == (LOG_DELETE, upsert.business_key, 7)


def test_file_without_time_field_requires_as_of():
    line = InMemoryMessage(b'{"id": 1, "city": "A"}\r\n', 3)
    assert make_decoder(from_log=False, as_of=5).decode(line, "f") == Observation(
        b"\x01", UPSERT, 5, (1, "A"), None, "f", 3
    )
    with pytest.raises(UsageError, match="--as-of"):
        make_decoder(from_log=False).decode(line, "f")


@pytest.mark.parametrize(
    "key", [b"1.50", b'"1.50"', b'{"id":"1.50"}', b'{"schema":{"type":"string"},"payload":"1.50"}']
)
def test_tombstone_accepts_every_key_representation(key):
    decoder = make_decoder({"id": "string"})
    assert (
        decoder.decode(make_message(None, key), "t").business_key
        == decoder.decode(make_message({"id": "1.50"}), "t").business_key
    )


@pytest.mark.parametrize(
    ("earlier", "later", "as_text"),
    [("9", 10, False), (1.5, "2", False), ("2024-01-01T02:00:00+02:00", "2024-01-01T01:00:00Z", False),
     ("a9", "b1", False), ("000a", "0010", True)],
)  # fmt: skip
def test_sequence_values_keep_their_order(earlier, later, as_text):
    decoder = make_decoder(sequence="n", sequence_as_text=as_text)
    first, second = (
        decoder.decode(make_message({"id": 1, "city": "A", "n": n}), "t").position for n in (earlier, later)
    )
    assert first < second


OPTIONS = {
    "a": {"on_missing": "keep"},
    "b": {"on_missing": "null", "on_null": "keep", "empty_is_null": True, "trim": True},
    "c": {"from": ["new", "old"]},
    "d": {"type": "int", "from": "old", "on_missing": "null"},
}


@pytest.mark.parametrize(
    ("row", "values", "unchanged_mask"),
    [
        ({"a": "A", "b": "B", "new": "N", "old": "5"}, (1, "A", "B", "N", 5), 0),
        ({"old": "5"}, (1, None, None, "5", 5), 0b10),
        ({"a": None, "b": None, "new": None}, (1, None, None, None, None), 0b100),
        ({"a": "", "b": " ", "new": "N"}, (1, "", None, "N", None), 0b100),
    ],
)
def test_column_options_resolve_null_and_missing(row, values, unchanged_mask):
    actual = make_decoder(OPTIONS).decode(make_message({"id": 1} | row), "t")
    assert (actual.values, actual.unchanged_mask) == (values, unchanged_mask)


def test_field_name_with_quotes_is_read():
    assert make_decoder({"a": {"from": 'say "\\"'}}).decode(make_message({"id": 1, 'say "\\"': "x"}), "t").values == (
        1,
        "x",
    )


def test_migrated_schema_maps_dropped_and_added_columns():
    _, first = make_dimension(source={"time": "at"})
    config, _ = make_dimension({"tier": "int"}, source={"time": "at"})
    decoder = EventDecoder(config, build_schema(config, first, now=TIME), from_log=True, keep_raw=True)
    old = make_message({"id": 1, "city": "A", "at": AT})
    assert decoder.decode(old, "t") == Observation(
        b"\x01", UPSERT, TIME, (1, None, None), None, "t", 7, 2, 0b100, raw=old.value()
    )
    assert decoder.decode(make_message({"id": 1, "tier": 3, "at": AT}), "t").values == (1, None, 3)
    assert decoder.decode(make_message({"id": 1, "at": "2024-01-02"}), "t").reason == "missing_field"


@pytest.mark.parametrize(
    ("change", "reason", "column", "expected_text"),
    [
        ({"id": None}, "null_key", "id", "null"),
        ({"id": " "}, "null_key", "id", "null"),
        ({"id": ...}, "missing_key", "id", "`from`"),
        ({"id": "x" * 2000}, "key_too_long", "id", "1,024"),
        ({"size": ...}, "missing_field", "size", "on_missing"),
        ({"size": None}, "null_value", "size", "on_null"),
        ({"size": "big"}, "wrong_type", "size", "'big'"),
        ({"at": ...}, "bad_time", "at", "source.time"),
        ({"at": "soon"}, "bad_time", "at", "'soon'"),
        ({"at": 1_700_000_000}, "bad_time", "at", "source.time_unit"),
        ({"at": "0001-01-01"}, "bad_time", "at", "year 1"),
        ({"at": "2999-01-01"}, "future_time", "at", "2999"),
        ({"n": ...}, "bad_sequence", "n", "source.sequence"),
        ({"n": 2**64}, "bad_sequence", "n", "64 bits"),
    ],
)
def test_invalid_row_has_reason_and_raw_bytes(change, reason, column, expected_text):
    columns = {"id": {"trim": True, "empty_is_null": True}, "size": {"type": "int", "on_null": "invalid"}}
    row = {name: value for name, value in ({"id": "k", "size": 1, "at": AT, "n": 1} | change).items() if value != ...}
    message = make_message(row, b"key")
    invalid = make_decoder(columns, time="at", sequence="n").decode(message, "t/0")
    assert (invalid.reason, invalid.column) == (reason, column)
    assert expected_text in invalid.message
    assert (invalid.raw, invalid.raw_key, invalid.timestamp) == (message.value(), b"key", MILLIS + 9000)
    assert (invalid.origin, invalid.offset, invalid.business_key) == ("t/0", 7, None if column == "id" else b"\xa1k")


@pytest.mark.parametrize(
    ("raw", "expected_text"),
    [(b"", "JSON"), (b"[1]", "object"), (b'{"id":1,"city":"\xff"}', "UTF-8"), (b"\0\0\0\0\1\2", "[registry]"),
     (make_message(make_envelope("c", {"id": 1})).value(), "source.format")],
)  # fmt: skip
def test_malformed_message_is_unreadable(raw, expected_text):
    invalid = make_decoder().decode(make_message(raw), "t")
    assert invalid.reason == "unreadable"
    assert expected_text in invalid.message


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda: b'"' + b"x" * 20_000_000 + b'"', "too_large"),
        (lambda: b"[" * 200_000, "too_deep"),
        (lambda: b"9" * 100_000, "unreadable"),
        (lambda: b"1e99999999", "wrong_type"),
        (lambda: b"1e" + b"9" * 30, "unreadable"),
    ],
)
def test_oversized_input_is_invalid_in_bounded_memory(value, reason):
    decoder, message = make_decoder({"city": "json"}), make_message(b'{"id": 1, "city": %b}' % value())
    tracemalloc.start()
    invalid = decoder.decode(message, "t")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert invalid.reason == reason
    assert peak < 4 * MAX_MESSAGE_BYTES
    if reason == "too_large":
        assert (len(invalid.raw), invalid.original_size) == (TRUNCATED_PAYLOAD_BYTES, len(message.value()))


def test_negative_zero_is_normalized_on_both_paths():
    decoder = make_decoder({"score": "float"})
    typed, untyped = (decoder.decode(make_message({"id": key, "score": -0.0}), "t/0") for key in (1, "1"))
    assert repr(typed.values) == repr(untyped.values) == "(1, 0.0)"
