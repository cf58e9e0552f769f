"""Look-ups by surrogate key, column value and time in `explain` and `export`, and the mark of a late event."""

import json

import pytest

from scd_stream.errors import ScdError, UsageError
from scd_stream.simulate import Simulation
from tests.inspection.test_any_history import explain_first_member
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history, to_hours

COLUMNS = {"id": {"type": "int"}, "city": {"type": "string", "ignore_case": True}}


@pytest.fixture
def run_json(make_project, command):
    project = make_project(columns=COLUMNS, special=[{"surrogate_key": -1, "values": {"id": -5, "city": "Unknown"}}])
    events = [make_row(1, "Oslo", 10), make_row(1, "Rome", 20), make_row(2, "OSLO", 15), make_row(3, "Bern", 10)]
    command("load", project.path, project.write_input([*events, make_row(3, None, 20, op="D")]))

    def run(subcommand, *arguments):
        result = command(subcommand, project.path, *arguments, *["--json"] * (subcommand == "explain"))
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_export_and_explain_with_surrogate_key_find_every_row(run_json):
    for row in run_json("export"):
        assert run_json("export", "--surrogate-key", row["surrogate_key"]) == [row]
        [member] = run_json("explain", "--surrogate-key", row["surrogate_key"], "--last", 1)
        assert [version["exported"] for version in member["rows"]] == [row]
    assert run_json("export", "--surrogate-key", 999) == []
    with pytest.raises(ScdError, match="no row that matches"):
        run_json("explain", "--surrogate-key", 999)


def test_export_with_conditions_writes_rows_that_match_all(run_json):
    def export(*arguments):
        return summarize_history(row for row in run_json("export", *arguments) if row["id"] > 0)

    assert export("--where", "city=oslo") == [(1, "Oslo", 10, 20), (2, "OSLO", 15, None)]
    assert export("--where", "city~R") == [(1, "Rome", 20, None), (3, "Bern", 10, 20)]
    assert export("--where", "id=1") == [(1, "Oslo", 10, 20), (1, "Rome", 20, None)]
    assert export("--as-of", make_timestamp(10)) == [(1, "Oslo", 10, 20), (3, "Bern", 10, 20)]
    assert export("--as-of", make_timestamp(20)) == [(1, "Rome", 20, None), (2, "OSLO", 15, None)]
    assert export("--as-of", "2024-01-02", "--where", "city=Oslo") == [(2, "OSLO", 15, None)]
    assert export("--where", "id=1", "--where", "id=2") == []
    for condition, message in [("town=Oslo", "names no column"), ("id=x", "not a valid int")]:
        with pytest.raises(UsageError, match=message):
            export("--where", condition)


def test_explain_with_conditions_shows_matching_members_and_row_as_of(run_json):
    assert sorted(member["business_key"]["id"] for member in run_json("explain", "--where", "city=Oslo")) == [1, 2]
    assert len(run_json("explain", "--where", "city=Oslo", "--max-members", 1)) == 1
    [member] = run_json("explain", 1, "--as-of", make_timestamp(19))
    [row] = member["rows"]
    assert (row["values"]["city"], len(row["observations"]), member["newer_rows_left_out"]) == ("Oslo", 1, 1)
    with pytest.raises(ScdError, match="no row that matches"):
        run_json("explain", 3, "--as-of", make_timestamp(20))
    with pytest.raises(UsageError, match="Give a business key"):
        run_json("explain", "--as-of", make_timestamp(20))


def test_export_as_of_applies_first_start_and_not_inclusive_ends(make_project, command):
    project = make_project(history={"first_start": "1900-01-01", "granularity": "day", "end": "inclusive"})
    command("load", project.path, project.write_input([make_row(1, "A", 24), make_row(1, "B", 72)]))
    for time, city in [("1950-01-01", "A"), (make_timestamp(71), "A"), (make_timestamp(72), "B")]:
        assert json.loads(command("export", project.path, "--as-of", time).stdout)["city"] == city


def list_late_entries(dimension):
    entries = [entry for row in explain_first_member(dimension).rows for entry in row.observations]
    return {to_hours(entry.time): entry.late for entry in entries if entry.late}


def test_explain_marks_only_events_that_arrived_after_a_later_observation():
    with Simulation(DEFAULTS | {"name": "dim", "shards": 1}) as dimension:
        in_order = [make_row(1, "AB"[hour // 10 % 2], hour) for hour in range(0, 3000, 10)]
        dimension.load(in_order)
        dimension.load([make_row(1, "C", 5), make_row(1, "B", 15), make_row(1, "D", 2990)])
        dimension.replay(in_order)
        dimension.snapshot([{"id": 1, "city": "E"}], make_timestamp(5000))
        dimension.load([make_row(1, None, 4000, op="D"), make_row(1, "F", 6000)])
        assert list_late_entries(dimension) == {
            5: f"It corrected the history from {make_timestamp(5)} to 2024-01-01T10:00:00Z, now the surrogate key 301.",
            15: "It changes no row.",
            4000: f"It corrected the history from {make_timestamp(4000)} on.",
        }


def test_explain_after_replay_with_added_column_keeps_late_marks():
    settings = DEFAULTS | {"name": "dim"}
    events = [make_row(1, city, hour, size=1) for city, hour in [("A", 1), ("C", 3), ("B", 2)]]
    with Simulation(settings) as dimension:
        dimension.load(events)
        dimension.migrate(settings | {"columns": settings["columns"] | {"size": {"type": "int"}}})
        dimension.replay([*events, make_row(1, "Z", 0, size=1)])
        assert list(list_late_entries(dimension)) == [0, 2]
