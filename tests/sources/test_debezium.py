import json

import pytest

from scd_stream.model.observation import (
    DELETE,
    LEAVES_KEY,
    LOG_DELETE,
    LOG_READ,
    LOG_UPSERT,
    MAY_REPEAT,
    POSITIONED,
    TAKES_KEY,
    TOMBSTONE,
    TRUNCATE,
    UPSERT,
    Observation,
)
from tests.sources.builders import MILLIS, TIME, UNAVAILABLE, make_decoder, make_envelope, make_message, with_schema

ROW = {"id": 1, "city": "A"}


def make_debezium_decoder(columns=None, **source):
    return make_decoder(columns, format="debezium", **source)


def decode_message(value, key=None, columns=None, **source):
    return make_debezium_decoder(columns, **source).decode(make_message(value, key), "t")


def test_envelope_op_maps_to_kind():
    flags = POSITIONED | MAY_REPEAT | TAKES_KEY
    assert decode_message(make_envelope("c", ROW)) == Observation(
        b"\x01", LOG_UPSERT, TIME, (1, "A"), 100, "t", 7, flags=flags
    )
    assert decode_message(make_envelope("u", ROW, ROW)).kind == LOG_UPSERT
    assert decode_message(make_envelope("r", ROW)).kind == LOG_READ
    delete = Observation(b"\x01", LOG_DELETE, TIME, (), 100, "t", 7, flags=POSITIONED | MAY_REPEAT | LEAVES_KEY)
    assert decode_message(make_envelope("d", None, {"id": 1})) == delete
    assert decode_message(make_envelope("t")) == Observation(b"", TRUNCATE, TIME, (), 100, "t", 7)
    assert decode_message(None, {"id": 1}) == Observation(b"\x01", TOMBSTONE, TIME + 9_000_000, (), None, "t", 7)
    assert decode_message({"op": "m", "source": {}, "message": {}}) is None
    assert decode_message({"ts_ms": MILLIS}) is None
    assert [decode_message(bad).reason for bad in (make_envelope("x", ROW), make_envelope("u"))] == ["unreadable"] * 2


def test_file_line_without_time_is_invalid():
    assert make_debezium_decoder(from_log=False).decode(make_message(ROW, timestamp=None), "f").reason == "bad_time"


def test_event_time_uses_finest_source_field():
    assert decode_message(make_envelope("c", ROW, ts_us=TIME + 5)).time == TIME + 5
    old_mysql_read = decode_message(make_envelope("c", ROW, ts_ms=0))
    assert (old_mysql_read.kind, old_mysql_read.time) == (LOG_READ, TIME + 500_000)


@pytest.mark.parametrize(
    "sources",
    [
        [{"lsn": 9}, {"lsn": 10}],
        [
            {"file": "bin.999999", "pos": 9, "row": 10},
            {"file": "bin.999999", "pos": 10, "row": 9},
            {"file": "bin.999999", "pos": 10, "row": 10},
            {"file": "bin.1000000", "pos": 4, "row": 0},
        ],
        [
            {"commit_lsn": "00000027:00000758:0005", "change_lsn": None},
            {"commit_lsn": "00000027:00000ac0:0007", "change_lsn": "00000027:00000ac0:0002", "event_serial_no": 2},
            {"commit_lsn": "00000027:00000ac0:0007", "change_lsn": "00000027:00000ac0:0002", "event_serial_no": 10},
        ],
        [{"scn": "8", "commit_scn": None}, {"scn": "7", "commit_scn": "9"}, {"scn": "6", "commit_scn": "10"}],
    ],
    ids=["postgres", "mysql", "sql server", "oracle"],
)
def test_positions_increase_in_log_order(sources):
    positions = [decode_message(make_envelope("c", ROW, **source)).position for source in sources]
    assert positions == sorted(set(positions))


def test_delete_prefers_kafka_key_to_before():
    assert decode_message(make_envelope("d", None, {"id": 0}), {"id": 1}).business_key == b"\x01"
    assert (
        decode_message(make_envelope("d"), {"schema": {"type": "struct"}, "payload": {"id": 1}}).business_key == b"\x01"
    )


def test_business_key_outside_primary_key_needs_real_before():
    decoder = make_debezium_decoder()
    full, defaults = {"pk": 5, "id": 1, "city": "A"}, {"pk": 5, "id": 0, "city": "", "state": "by default"}
    delete, upsert = decoder.decode(make_message(make_envelope("u", full | {"id": 2}, full), {"pk": 5}), "t")
    assert (delete.business_key, delete.kind, upsert.business_key, upsert.kind) == (
        b"\x01",
        LOG_DELETE,
        b"\x02",
        LOG_UPSERT,
    )
    assert decoder.decode(make_message(make_envelope("u", full, defaults), {"pk": 5}), "t").kind == LOG_UPSERT
    assert (
        "REPLICA IDENTITY" in decoder.decode(make_message(make_envelope("d", None, defaults), {"pk": 5}), "t").message
    )
    assert (
        decoder.decode(make_message(make_envelope("d", None, full), {"pk": 5}, offset=8), "t").business_key == b"\x01"
    )
    assert decoder.decode(make_message(None, {"pk": 5}, offset=9), "t") is None
    assert decoder.decode(make_message(None, {"pk": 6}, offset=10), "t").reason == "missing_key"


def test_delete_with_real_zero_key_is_accepted():
    assert decode_message(make_envelope("d", None, {"pk": 5, "id": 0, "city": "A"}), {"pk": 5}).business_key == b"\x00"


def test_key_change_in_ignored_case_deletes_nothing():
    columns = {"id": {"ignore_case": True}}
    assert decode_message(make_envelope("u", {"id": "A"}, {"id": "a"}), columns=columns).kind == LOG_UPSERT


def test_time_field_dates_upsert_and_commit_dates_delete():
    decoder = make_debezium_decoder(time="at", time_unit="ms")
    row = ROW | {"at": MILLIS - 1000}
    upsert, delete = (
        decoder.decode(make_message(e, {"id": 1}), "t")
        for e in (make_envelope("u", row), make_envelope("d", None, row))
    )
    assert [(item.kind, item.time) for item in (upsert, delete)] == [(UPSERT, TIME - 1_000_000), (DELETE, TIME)]
    assert decoder.decode(make_message(None, {"id": 1}, offset=8), "t") is None
    assert decoder.decode(make_message(None, {"id": 1}, offset=90), "t").kind == DELETE
    assert decoder.decode(make_message(make_envelope("u", ROW)), "t").time == TIME


def test_flattened_events_use_metadata_fields():
    decoder = make_debezium_decoder()
    rows = [
        ROW,
        ROW | {"__op": "r", "__deleted": "false", "__source_ts_ms": MILLIS, "__lsn": None},
        {"id": 1, "city": "", "__deleted": "true", "__source_ts_ms": MILLIS, "__lsn": 100},
        make_envelope("c", ROW),
    ]
    actual = [decoder.decode(make_message(row, {"id": 1}), "t") for row in rows for _ in range(2)]
    assert actual[::2] == actual[1::2]
    assert [(item.kind, item.time, item.position) for item in actual[::2]] == [
        (LOG_UPSERT, TIME + 9_000_000, 7),
        (LOG_READ, TIME, None),
        (LOG_DELETE, TIME, 100),
        (LOG_UPSERT, TIME, 100),
    ]


def test_flattened_delete_with_default_key_is_invalid():
    assert "REPLICA IDENTITY" in decode_message({"pk": 5, "id": 0, "city": "", "__deleted": "true"}, {"pk": 5}).message


@pytest.mark.parametrize(
    ("kind", "placeholder"),
    [
        ("string", UNAVAILABLE),
        ("json", UNAVAILABLE),
        ("bytes", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="),
        ("json", [UNAVAILABLE]),
        ("json", list(UNAVAILABLE.encode())),
        ("json", ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
        ("json", {UNAVAILABLE: UNAVAILABLE}),
        ("string", f'{{"{UNAVAILABLE}":"{UNAVAILABLE}"}}'),
        ("decimal", UNAVAILABLE),
    ],
)
def test_unavailable_value_is_unchanged(kind, placeholder):
    actual = decode_message(make_envelope("u", {"id": 1, "big": placeholder}), columns={"big": kind})
    assert (actual.values, actual.unchanged_mask) == ((1, None), 0b10)


@pytest.mark.parametrize(
    ("cell", "value", "unchanged_mask"),
    [("B", "B", 0), (None, None, 0), (0, "0", 0), (False, "false", 0), (UNAVAILABLE, None, 4)],
)
def test_text_fast_path_falls_back_for_other_values(cell, value, unchanged_mask):
    row = {"id": "1", "a": "A", "b": cell, "c": None}  # A key as text keeps it from being parsed by type.
    actual = decode_message(make_envelope("u", row), columns=dict.fromkeys("abc", "string"))
    assert (actual.values, actual.unchanged_mask) == ((1, "A", value, None), unchanged_mask)


def make_field_schema(name, **parameters):
    return {"name": name if name.startswith("org") else f"io.debezium.{name}", "parameters": parameters}


DECIMAL = make_field_schema("org.apache.kafka.connect.data.Decimal", scale="2")


@pytest.mark.parametrize(
    ("schema", "value", "kind", "canonical"),
    [
        (DECIMAL, "+x4=", "decimal", "-12.5"),
        (DECIMAL, "1234", "decimal", "-26588.24"),
        (DECIMAL, 12.5, "decimal", "12.5"),
        (DECIMAL, "ZA==", "int", 1),
        ({"type": "string"}, "1234", "decimal", "1234"),
        (make_field_schema("data.VariableScaleDecimal"), {"scale": 2, "value": "ew=="}, "decimal", "1.23"),
        (make_field_schema("data.Bits", length="12"), "AwI=", "string", "001000000011"),
        (make_field_schema("data.Bits", length="12"), "AwI=", "int", 515),
        (make_field_schema("time.Date"), 19783, "date", "2024-03-01"),
        (make_field_schema("time.Date"), -2147472691, "date", "0001-01-01"),
        (make_field_schema("time.Timestamp"), 1709283600123, "timestamp", "2024-03-01T00:00:00.123000Z"),
        (make_field_schema("time.NanoTimestamp"), 1709283600123456789, "timestamp", "2024-03-01T00:00:00.123456Z"),
        (make_field_schema("time.Timestamp"), 9223372036825200000, "timestamp", "9999-12-31T23:59:59.999999Z"),
        (make_field_schema("time.IsoTimestamp"), "2024-03-01T09:00:00Z", "timestamp", "2024-03-01T00:00:00Z"),
        (make_field_schema("time.ZonedTimestamp"), "2024-03-01T09:00:00Z", "timestamp", "2024-03-01T09:00:00Z"),
        (make_field_schema("time.MicroTime"), 36672500000, "string", "10:11:12.5"),
        (make_field_schema("time.MicroTime"), 36672500000, "int", 36672500000),
        ({"type": "array", "items": make_field_schema("time.Date")}, [19783, None], "json", '["2024-03-01",null]'),
    ],
)
def test_logical_type_is_decoded_by_schema(schema, value, kind, canonical):
    decoder = make_debezium_decoder({"x": kind}, timezone="Asia/Tokyo")
    event = with_schema(make_envelope("c", {"id": 1, "x": value}), x=schema)
    # The second time, the schema is known by its bytes.
    assert [decoder.decode(make_message(event), "t").values for _ in range(2)] == [(1, canonical)] * 2


def test_embedded_schemas_may_alternate_and_follow_payload():
    decoder = make_debezium_decoder({"x": "decimal"})
    payload = make_envelope("c", {"id": 1, "x": "ZA=="})
    events = [with_schema(payload, x=DECIMAL | {"parameters": {"scale": scale}}) for scale in "0101"]
    events.append(dict(reversed(events[0].items())))
    assert [decoder.decode(make_message(event), "t").values[1] for event in events] == ["100", "10", "100", "10", "100"]
    assert decoder.decode(make_message(events[0] | {"payload": None}, {"id": 1}), "t").kind == TOMBSTONE
    assert decoder.decode(make_message(json.dumps(events[0]).encode()[:-1]), "t").reason == "unreadable"


@pytest.mark.parametrize(
    ("column", "source", "value", "canonical"),
    [
        ({"type": "date"}, {}, 19783, "2024-03-01"),
        ({"type": "timestamp", "unit": "ms"}, {"timezone": "Asia/Tokyo"}, 1709283600000, "2024-03-01T00:00:00Z"),
        ({"unit": "us"}, {}, 36672500000, "10:11:12.5"),
        ({"type": "decimal", "scale": 2}, {}, "1234", "-26588.24"),
        ({"type": "decimal"}, {}, "12.50", "12.5"),
        ({"type": "decimal"}, {"decimals": "text"}, "1234", "1234"),
        ({"type": "decimal"}, {}, {"scale": 2, "value": "ew=="}, "1.23"),
        ({"type": "int"}, {}, {"scale": 0, "value": "ASw="}, 300),
        ({"type": "float"}, {}, {"scale": 2, "value": "ew=="}, 1.23),
        ({"type": "string"}, {}, {"scale": 2, "value": "ew=="}, "1.23"),
        ({"type": "bool"}, {}, {"scale": 0, "value": "AQ=="}, True),
        ({"type": "json"}, {}, {"scale": 0, "value": "AQ=="}, '{"scale":0,"value":"AQ=="}'),
    ],
)
def test_schemaless_value_is_decoded_by_column_options(column, source, value, canonical):
    assert decode_message(make_envelope("c", {"id": 1, "x": value}), columns={"x": column}, **source).values == (
        1,
        canonical,
    )


@pytest.mark.parametrize(
    ("kind", "value", "setting"),
    [("timestamp", MILLIS, "`unit`"), ("date", MILLIS, "`unit`"), ("decimal", "+x4=", "`scale`"),
     ("decimal", "1234", "source.decimals")],
)  # fmt: skip
def test_schemaless_value_without_options_is_invalid(kind, value, setting):
    assert setting in decode_message(make_envelope("c", {"id": 1, "x": value}), columns={"x": kind}).message


def test_schemaless_oracle_number_is_key_and_sequence():
    number = {"scale": 0, "value": "ASw="}
    upsert = decode_message(make_envelope("c", {"id": number, "city": "A", "n": number}), sequence="n", time="at")
    assert (upsert.values, upsert.position) == ((300, "A"), 300)
    assert decode_message(make_envelope("d"), {"id": number}).business_key == upsert.business_key


DATE_STRUCT = {"year": 2024, "month": 3, "day": 1, "specialValue": None}
TIME_STRUCT = {"hour": 9, "minute": 0, "second": 0, "nanos": 123456789, "precision": 9}
DURATION_STRUCT = {"years": 0, "months": 0, "days": 0, "hours": -30, "minutes": -11, "seconds": -12, "nanos": -(10**8)}


@pytest.mark.parametrize(
    ("name", "value", "kind", "canonical"),
    [
        ("Date", DATE_STRUCT, "date", "2024-03-01"),
        ("Date", DATE_STRUCT | {"day": 0}, "date", None),
        ("Date", dict.fromkeys(DATE_STRUCT) | {"specialValue": "POSITIVE_INFINITY"}, "date", "9999-12-31"),
        ("Timestamp", DATE_STRUCT | TIME_STRUCT, "timestamp", "2024-03-01T00:00:00.123456Z"),
        ("Timestamp", dict.fromkeys(DATE_STRUCT | TIME_STRUCT, 0), "timestamp", None),
        (
            "ZonedTimestamp",
            DATE_STRUCT | TIME_STRUCT | {"offsetSeconds": 3600},
            "timestamp",
            "2024-03-01T08:00:00.123456Z",
        ),
        ("Time", TIME_STRUCT, "string", "09:00:00.123456"),
        ("ZonedTime", TIME_STRUCT | {"offsetSeconds": 7200}, "string", "07:00:00.123456Z"),
        ("Duration", DURATION_STRUCT, "string", "-30:11:12.1"),
    ],
)
def test_structured_time_is_decoded_with_and_without_schema(name, value, kind, canonical):
    event = make_envelope("c", {"id": 1, "x": value})
    for message in (event, with_schema(event, x=make_field_schema(f"time.Structured{name}"))):
        assert decode_message(message, columns={"x": kind}, timezone="Asia/Tokyo").values == (1, canonical)


def test_structured_event_time_out_of_range_is_invalid():
    noon = DATE_STRUCT | TIME_STRUCT | {"month": 1, "hour": 12, "nanos": 0}
    assert decode_message(make_envelope("c", ROW | {"at": noon}), time="at").time == TIME + 12 * 3600 * 10**6
    assert decode_message(make_envelope("c", ROW | {"at": noon | {"year": -44}}), time="at").reason == "bad_time"
