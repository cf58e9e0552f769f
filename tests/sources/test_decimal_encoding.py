"""A decimal that contradicts `source.decimals` stops intake, since a value such as "1234" fits both encodings."""

import pytest

from scd_stream.errors import GuardError
from scd_stream.schema.diff import diff_schemas
from scd_stream.schema.versions import build_schema
from scd_stream.simulate import Simulation
from tests.sources.builders import make_dimension, make_envelope

COLUMNS = {"id": {"type": "int"}, "price": {"type": "decimal", "scale": 2}}


def build_events(*prices):
    return [make_envelope("c", {"id": index, "price": price}, lsn=index) for index, price in enumerate(prices, 1)]


def build_config(**source):
    return make_dimension(COLUMNS, source={"format": "debezium"} | source)[0]


@pytest.mark.parametrize(
    ("decimals", "evidence", "remedy"),
    [("base64", "12.34", "text"), ("base64", "-123", "text"), ("base64", "7", "text"), ("text", "BNI=", "base64")],
)
def test_contradicting_decimal_stops_whole_batch(decimals, evidence, remedy):
    with Simulation(build_config(decimals=decimals)) as simulation:
        with pytest.raises(GuardError, match=f'column price at input.jsonl:32 .* source.decimals = "{remedy}"'):
            simulation.load(build_events(*["1234"] * 31, evidence))
        assert simulation.rows() == simulation.messages("invalid") == []


def test_numbers_structs_and_garbage_do_not_contradict_encoding():
    with Simulation(build_config()) as simulation:
        changes = simulation.load(build_events("BNI=", 12.34, {"scale": 2, "value": "BNI="}, "n/a"))
        assert [change["price"] for change in changes] == ["12.34"] * 3
        assert [each["_reason"] for each in simulation.messages("invalid")] == ["wrong_type"]


def test_max_invalid_of_one_accepts_both_encodings():
    with Simulation(build_config(decimals="text", max_invalid=1)) as simulation:
        assert [change["price"] for change in simulation.load(build_events("BNI=", "1234"))] == ["1234"]
        assert [each["_reason"] for each in simulation.messages("invalid")] == ["wrong_encoding"]


def test_load_exits_3_and_applies_all_after_migration(make_project):
    project = make_project(columns=COLUMNS, source={"format": "debezium"})
    events = build_events(*["1234"] * 5000, "12.34")
    assert "source.decimals" in project.load(*events, code=3).stderr
    assert project.export() == []
    project.configure(source={"format": "debezium", "decimals": "text"})
    project.run("migrate")
    project.load(*events)
    assert sorted(row["price"] for row in project.export_checked_rows()) == ["12.34"] + ["1234"] * 5000


def test_worker_exits_3_and_applies_all_after_migration(kafka, make_project):
    project = make_project(kafka, columns=COLUMNS, source={"format": "debezium"})
    project.produce(build_events("1234", "12.34", "5678"), partition=0)
    log = project.run("run", "--drain", code=3).stderr
    assert "source.decimals" in log and "12.34" not in log
    project.configure(source={"format": "debezium", "decimals": "text"})
    project.run("migrate")
    project.run("run", "--drain")
    assert {row["id"]: row["price"] for row in project.export_checked_rows()} == {1: "1234", 2: "12.34", 3: "5678"}


@pytest.mark.parametrize(
    ("column", "source"),
    [
        ({"type": "decimal", "scale": 3}, {}),
        ({"type": "timestamp", "unit": "ms"}, {}),
        ({"type": "date", "format": "%d/%m/%Y"}, {}),
        ({"type": "decimal"}, {"decimals": "text"}),
        ({"type": "timestamp"}, {"time_unit": "ms"}),
        ({"type": "timestamp"}, {"timezone": "Asia/Tokyo"}),
    ],
)
def test_migrate_to_new_encoding_suggests_no_replay(column, source):
    old_source = {"format": "debezium", "time": "at"}
    old = make_dimension({"x": column["type"]}, source=old_source)[1]
    (edit,) = diff_schemas(old, build_schema(make_dimension({"x": column}, source=old_source | source)[0], old, 0))
    assert "replay" not in edit.effect and "do not read them again" in edit.effect
