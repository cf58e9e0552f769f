import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from scd_stream.model.member_state import FIRST_ROW_FLAG, IMPORTED_FLAG, INFERRED_FLAG, AuditValues, Row, RowChange
from scd_stream.model.reports import AuditRecord
from scd_stream.outputs.messages import MessageDecoder, MessageEncoder
from scd_stream.outputs.row_encoder import RowEncoder
from scd_stream.schema.versions import build_schema
from scd_stream.serializers.invalid_record import parse_invalid
from tests.sources.builders import TIME, make_decoder, make_dimension, make_message

DAY = 86_400_000_000


def test_row_message_is_flat():
    config, schema = make_dimension({"city": "string", "tags": "json", "score": "float"})
    row = Row(5, TIME + 1, None, (1, "A", '{"a":0.10000000000000000001}', 0.5))
    data = MessageEncoder(config, schema).encode(RowChange("new_scd2", row, "changed", 0b110), 3, 9, True)
    assert data == (
        b'{"surrogate_key":5,"id":1,"city":"A","tags":{"a":0.10000000000000000001},"score":0.5,'
        b'"valid_from":"2024-01-01T00:00:00.000001Z","valid_to":null,"is_current":true,"is_inferred":false,'
        b'"_output":"new_scd2","_reason":"changed","_changed":["city","tags"],"_shard":3,"_seq":9,"_last":true}'
    )
    writer, read = RowEncoder(schema), MessageDecoder(config).decode(data)
    assert data.startswith(writer.to_json(row)[:-1])
    assert repr({name: read[name] for name in writer.names}) == repr(writer.to_dict(row))
    assert read["tags"] == {"a": Decimal("0.10000000000000000001")}
    assert MessageDecoder(config, json_as_text=True).decode(data)["tags"] == row.values[2]


@pytest.mark.parametrize(
    ("end", "flags", "bounds"),
    [
        (None, FIRST_ROW_FLAG, ["1900-01-01", "9999-12-31"]),
        (TIME + 3 * DAY, 0, ["2024-01-01", "2024-01-03"]),
        (None, FIRST_ROW_FLAG | IMPORTED_FLAG, ["2024-01-01", "9999-12-31"]),
        (TIME, FIRST_ROW_FLAG, ["2024-01-01", "2023-12-31"]),
    ],
)
def test_row_bounds_follow_history_settings(end, flags, bounds):
    history = {"granularity": "day", "end": "inclusive", "first_start": "1900-01-01", "open_end": "9999-12-31"}
    published = RowEncoder(make_dimension(history=history)[1]).to_dict(Row(5, TIME, end, (1, "A"), flags))
    assert [published["valid_from"], published["valid_to"]] == [f"{day}T00:00:00Z" for day in bounds]


def test_row_has_only_live_and_enabled_columns():
    table = {"valid_from": False, "valid_to": False, "is_current": "Flag", "current_values": ["Y", "N"]}
    table |= {"version": "n", "scd1_updated": "touched", "reason": "why"}
    config, _ = make_dimension({"tier": "int"}, table=table)
    writer = RowEncoder(build_schema(config, make_dimension()[1], TIME))
    row = Row(5, TIME, TIME + 1, (1, "A", 3), INFERRED_FLAG, audit=AuditValues(2, overwritten_at=TIME, reason="new"))
    assert writer.to_dict(row) == json.loads(writer.to_json(row)) == {
        "surrogate_key": 5, "id": 1, "tier": 3, "Flag": "N", "is_inferred": True,
        "n": 2, "touched": "2024-01-01T00:00:00Z", "why": "new",
    }  # fmt: skip
    assert list(writer.to_dict(Row(5, TIME, None, (1, None, 3)))) == writer.names


def test_optional_message_fields_appear_only_when_set():
    writer = MessageEncoder(*make_dimension(outputs={"deleted": {"columns": ["city"]}}))
    row = Row(5, TIME, TIME + DAY, (1, "A"))
    corrected = json.loads(
        writer.encode(RowChange("corrected", row, "late", previous_row=Row(5, TIME, None, ())), 0, 1, False)
    )
    assert (corrected["_previous_from"], corrected["_previous_to"]) == ("2024-01-01T00:00:00Z", None)
    assert "_removed" not in corrected
    assert list(writer.projected_encoders) == ["deleted"]
    encode = writer.projected_encoders["deleted"]
    assert json.loads(encode(RowChange("deleted", row, "delete", removed=True), 0, None, True)) == {
        "surrogate_key": 5, "city": "A", "_output": "deleted", "_reason": "delete", "_changed": [], "_shard": 0,
        "_last": True, "_removed": True,
    }  # fmt: skip


@pytest.mark.parametrize("value", [b'{"id": 1}', b"\xff\0", None, b"x" * 2_000_000], ids=lambda v: repr(v)[:12])
def test_invalid_record_replays_as_original(value):
    invalid = make_decoder().decode(make_message(value, b"\xfe"), "t/0")
    data = MessageEncoder(*make_dimension()).encode_invalid(invalid)
    assert (json.loads(data)["_output"], json.loads(data)["_reason"]) == ("invalid", invalid.reason)
    assert make_decoder().decode(*parse_invalid(data)) == invalid


def test_parse_invalid_other_record_returns_none():
    start = datetime(2024, 1, 1, tzinfo=UTC)
    data = MessageEncoder(*make_dimension()).encode_report(
        "audit", AuditRecord("load", "j", 1, start, start, "done", {"f": 2}, {})
    )
    assert json.loads(data) == {
        "_output": "audit", "kind": "load", "id": "j", "config": 1, "start": "2024-01-01T00:00:00Z",
        "end": "2024-01-01T00:00:00Z", "result": "done", "rows_in": {"f": 2}, "rows_out": {},
        "as_of": None, "stop_reason": None, "withheld_deletes": None, "join": None,
    }  # fmt: skip
    assert [parse_invalid(other) for other in (data, b"[", b"[]", b'{"_output":"invalid"}')] == [None] * 4
