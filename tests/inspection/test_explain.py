"""`explain`, on dimensions that the commands have built."""

import json

from tests.history.source_table import build_event, build_source
from tests.support import make_row, make_timestamp, to_hours

COLUMNS = {
    "id": {"type": "int"},
    "city": {"type": "string", "ignore_case": True},
    "tier": {"type": "string", "scd": 1, "on_missing": "keep"},
    "joined": {"type": "int", "scd": 0, "on_missing": "keep"},
}


def run_explain(project, *arguments):
    return json.loads(project.run("explain", *arguments, "--json").stdout)


def summarize_outcomes(member):
    """For each row: its state, and the hour and the outcome of each observation."""
    return [
        (row["state"], [(to_hours(entry["time"]), entry["outcome"]) for entry in row["observations"]])
        for row in member["rows"]
    ]


def list_column_changes(observation):
    return [tuple(column.values()) for column in observation["columns"]]


def test_explain_reports_cause_changes_and_rule_of_each_row(make_project):
    project = make_project(columns=COLUMNS)
    events = [
        make_row(1, "A", 10, tier="x", joined=1),
        make_row(1, "C", 30),
        make_row(1, "c", 35, joined=2),
        make_row(1, "C", 40, tier="y"),
        make_row(1, None, 50, op="D"),
        make_row(1, "C", 60),
        make_row(1, "B", 20),
    ]
    project.run("load", project.write_input(events, "events.jsonl"))
    member = run_explain(project, 1)
    assert summarize_outcomes(member) == [
        ("closed", [(10, "new")]),
        ("closed", [(20, "versioned")]),
        ("closed", [(30, "versioned"), (35, "unchanged"), (40, "overwritten"), (50, "deleted")]),
        ("current", [(60, "returned")]),
    ]
    assert [row["exported"] for row in member["rows"]] == project.export()
    causes = [entry for row in member["rows"] for entry in row["observations"] if entry["is_cause"]]
    assert [entry["offset"] for entry in causes] == [1, 7, 2, 6]
    assert all(entry["origin"].endswith("events.jsonl") for entry in causes)
    versioned, unchanged, overwritten, _ = member["rows"][2]["observations"]
    assert list_column_changes(versioned) == [("city", "B", "C", "type 2", True)]
    assert list_column_changes(unchanged) == [
        ("city", "C", "c", "counts as the same", False),
        ("joined", 1, 2, "type 0", False),
    ]
    assert list_column_changes(overwritten) == [("tier", "x", "y", "type 1, all versions", True)]
    text = project.run("explain", "id=1").stdout
    assert 'city: "B" -> "C"  (type 2)' in text
    assert "joined: stays 1, not 2  (type 0)" in text


def test_explain_reports_superseded_events_empty_rows_and_early_deletes(make_project):
    project = make_project()
    project.load(make_row(1, "A", 10), make_row(1, "B", 20), make_row(1, "A", 20), make_row(1, None, 5, op="D"))
    member = run_explain(project, 1)
    assert summarize_outcomes(member) == [
        ("current", [(10, "new"), (20, "superseded"), (20, "unchanged")]),
        ("empty", []),
    ]
    assert [(entry["kind"], entry["outcome"]) for entry in member["without_row"]] == [("delete", "unchanged")]


def test_explain_reports_snapshot_observations_that_were_not_stored(make_project):
    project = make_project(snapshot={"margin": "2h"})
    project.snapshot(1, [{"id": 2, "city": "Z"}])
    project.load(make_row(1, "A", 10), make_row(1, "A", 29), make_row(1, "A", 39))
    for hour, rows in [
        (20, [{"city": "A"}]),
        (30, [{"city": "B"}]),
        (40, []),
        (50, [{"city": "C", "at": make_timestamp(45)}]),
    ]:
        project.snapshot(hour, [{"id": 2, "city": "Z"}, *({"id": 1} | row for row in rows)])
    project.snapshot(60, [{"id": 2, "city": "Z"}])
    member = run_explain(project, 1)
    no_ops = [(20, "unchanged"), (29, "unchanged"), (30, "silenced"), (39, "unchanged"), (40, "silenced")]
    assert summarize_outcomes(member) == [
        ("closed", [(10, "new"), *no_ops]),
        ("closed", [(45, "versioned"), (60, "deleted")]),
    ]
    snapshot_row, absent = member["rows"][1]["observations"]
    assert (snapshot_row["kind"], snapshot_row["moved_from"]) == ("snapshot row", make_timestamp(50))
    assert (absent["kind"], absent["offset"]) == ("absent from snapshot", None)
    assert member["without_row"] == []


def test_explain_event_moved_by_log_order_reports_original_time(make_project):
    def build_update(city, hour, lsn):
        source = {"connector": "postgresql", "ts_ms": 1_704_067_200_000 + hour * 3_600_000, "lsn": lsn}
        return {"op": "u", "before": None, "after": {"id": 1, "city": city}, "source": source}

    project = make_project(source={"format": "debezium"})
    project.load(build_update("A", 10, 1), build_update("B", 20, 2), build_update("C", 15, 3))
    member = run_explain(project, 1)
    assert summarize_outcomes(member) == [
        ("closed", [(10, "new")]),
        ("current", [(20, "superseded"), (20, "versioned")]),
    ]
    assert member["rows"][1]["observations"][1]["moved_from"] == make_timestamp(15)


def test_explain_reports_changes_within_granularity_unit_and_removed_rows(make_project):
    project = make_project(history={"granularity": "day", "on_delete": "remove"})
    project.load(
        *(make_row(1, city, hour) for city, hour in [("A", 1), ("B", 25), ("C", 26), ("D", 49), ("C", 50)]),
        *(make_row(2, "A", 1), make_row(2, None, 2, op="D"), make_row(2, "B", 3)),
    )
    assert summarize_outcomes(run_explain(project, 1)) == [
        ("closed", [(1, "new")]),
        ("current", [(25, "versioned"), (26, "replaced"), (50, "undone")]),
        ("empty", [(49, "versioned")]),
    ]
    removed = run_explain(project, 2)
    assert [entry["outcome"] for entry in removed["without_row"]] == ["new", "removed"]
    assert summarize_outcomes(removed) == [("current", [(3, "new")])]


def test_explain_reports_imported_inferred_and_special_rows(make_project):
    project = make_project(
        facts={"orders": {"key": {"id": "customer"}, "time": "at"}},
        special=[{"surrogate_key": -1, "values": {"id": -1, "city": "Unknown"}}],
    )
    existing = [
        {
            "surrogate_key": 7,
            "id": 1,
            "city": "A",
            "valid_from": make_timestamp(1),
            "valid_to": make_timestamp(2),
            "is_current": False,
        },
        {
            "surrogate_key": 8,
            "id": 1,
            "city": "B",
            "valid_from": make_timestamp(2),
            "valid_to": make_timestamp(3),
            "is_current": False,
        },
    ]
    project.run("import", project.write_input(existing))
    project.run("resolve", "orders", project.write_input([{"customer": 2, "at": make_timestamp(20)}]))
    project.load(make_row(2, "C", 10))
    assert summarize_outcomes(run_explain(project, 1)) == [
        ("closed", [(1, "imported")]),
        ("closed", [(2, "imported"), (3, "ended")]),
    ]
    assert summarize_outcomes(run_explain(project, 2)) == [("current", [(20, "inferred"), (10, "filled")])]
    assert summarize_outcomes(run_explain(project, -1)) == [("special", [])]


def test_explain_parses_composite_keys_and_escapes_control_characters(make_project):
    columns = {"shop": {"type": "int"}, "sku": {"type": "string", "ignore_case": True, "trim": True}}
    project = make_project(business_key=["shop", "sku"], columns=columns | {"city": {"type": "string"}})
    project.load({"shop": 7, "sku": "a=1", "city": "\x1b[2J\x9b\u202e\nx", "at": make_timestamp(1)})
    text = project.run("explain", 7, " A=1 ").stdout
    assert r'"\u001b[2J\x9b\u202e\nx"' in text
    assert project.run("explain", "sku=a=1", "007", "--json").stdout.strip().isprintable()
    for arguments, code, expected_message in [
        ([7], 2, "the business key is (shop, sku)"),
        (["shop=7", "shop=8"], 2, "shop is given twice"),
        (["seven", "a"], 2, "shop: 'seven' is not a valid int"),
        ([8, "a"], 1, 'no member with shop = 8, sku = "a"'),
    ]:
        assert expected_message in project.run("explain", *arguments, code=code).stderr


def test_explain_long_history_is_limited_by_last(make_project):
    project, version_count = make_project(), 10_000
    no_ops = [make_row(1, "last", 1000 + n) for n in range(30)]
    project.load(*(make_row(1, str(n), n / 1000) for n in range(version_count - 1)), *no_ops)
    member = run_explain(project, 1, "--last", 3)
    assert (member["row_count"], len(member["rows"])) == (version_count, 3)
    current = member["rows"][-1]
    assert [to_hours(entry["time"]) for entry in current["observations"]] == [1000, 1027, 1028, 1029]
    assert current["observations_left_out"] == 26
    assert len(run_explain(project, 1, "--all")["rows"]) == version_count


def test_explain_ignored_delete_tied_with_upsert_reports_ignored(make_project):
    project = make_project(history={"on_delete": "ignore"})
    project.load(make_row(1, "A", 10), make_row(1, None, 10, op="D"))
    assert summarize_outcomes(run_explain(project, 1)) == [("current", [(10, "new"), (10, "ignored")])]


def test_explain_delete_of_reassigned_key_reports_displaced(make_project):
    images = [(None, {"id": 1, "city": "A"}), (None, {"id": 1, "city": "B"}), ({"id": 1, "city": "A"}, None)]
    sources = [build_source("postgres", hour, event_index=index) for index, hour in enumerate([10, 20, 20])]
    project = make_project(source={"format": "debezium"})
    project.load(*(build_event(*pair, source) for pair, source in zip(images, sources, strict=True)))
    expected = [("closed", [(10, "new")]), ("current", [(20, "versioned"), (20, "displaced")])]
    assert summarize_outcomes(run_explain(project, 1)) == expected
