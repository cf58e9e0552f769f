import json
from datetime import datetime
from decimal import Decimal

from scd_stream.model.observation import DELETE, SNAPSHOT_ROW, UPSERT, Observation
from scd_stream.sources.record_reader import RecordReader
from tests.sources.builders import TIME, make_dimension

COLUMNS = {"price": {"type": "decimal", "from": ["Price", "Cost"]}, "note": {"on_missing": "null"}}


def make_reader(as_of=None, **source):
    return RecordReader(*make_dimension(COLUMNS, source=source), as_of=as_of)


def test_snapshot_row_has_snapshot_time_and_source_time():
    reader = make_reader(TIME + 5, format="debezium", time="at")
    record = {"id": "1", "Price": "1234", "at": datetime(2024, 1, 1)}
    assert reader.read_snapshot_row(record, "f", 2) == Observation(
        b"\x01", SNAPSHOT_ROW, TIME + 5, (1, "1234", None), None, "f", 2, source_time=TIME, ambiguous=b"\x04"
    )
    assert reader.read_snapshot_row(record | {"at": "soon"}, "f", 2).source_time is None


def test_invalid_snapshot_row_keeps_business_key():
    invalid = make_reader(TIME).read_snapshot_row({"id": Decimal("1.0"), "Cost": "free"}, "f", 2)
    assert (invalid.reason, invalid.column, invalid.business_key, invalid.offset) == ("wrong_type", "price", b"\x01", 2)
    assert json.loads(invalid.raw) == {"id": 1, "Cost": "free"}


def test_oversized_or_non_unicode_record_is_invalid():
    notes = ("x" * 2_000_000, "\ud800")
    actual = [make_reader(TIME).read_event({"id": 1, "Cost": 1, "note": note}, "f", 2) for note in notes]
    assert [(item.reason, item.business_key) for item in actual] == [("too_large", b"\x01"), ("unreadable", b"\x01")]


def test_delete_when_matches_text_representation():
    reader = make_reader(TIME, delete_when={"gone": True})
    kinds = [reader.read_event({"id": 1, "Cost": 1, "gone": gone}, "f", 2).kind for gone in ("TRUE", 1, "false", None)]
    assert kinds == [DELETE, DELETE, UPSERT, UPSERT]


def test_fields_and_requirements_list_source_fields():
    reader = make_reader(time="at", sequence="n")
    assert {field: column.type for field, column in reader.fields.items()} == {
        "id": "int", "Price": "decimal", "Cost": "decimal", "note": "string", "at": "timestamp", "n": "string",
    }  # fmt: skip
    assert [item[:2] for item in reader.requirements] == [(["id"], True), (["Price", "Cost"], True), (["note"], False)]
