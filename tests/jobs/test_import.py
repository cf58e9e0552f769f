import sqlite3

import pytest

from tests.support import make_row, make_timestamp, summarize_history

AUDIT = {role: role for role in ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")}
COLUMNS = {"id": {"type": "int"}, "city": {}, "name": {"scd": 1}, "was": {"scd": 3, "from": "city"}}


def make_import_row(key, id, city, start, end):
    return {
        "surrogate_key": key,
        "id": id,
        "city": city,
        "valid_from": make_timestamp(start),
        "is_current": end is None,
    } | {"valid_to": None if end is None else make_timestamp(end)}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_import_of_export_round_trips_and_reloading_changes_nothing(make_project, name):
    bounds = {"end": "inclusive", "granularity": "second", "first_start": "1900-01-01", "open_end": "9999-12-31"}
    settings = {"columns": COLUMNS, "table": AUDIT | {"current_values": ["Y", "N"]}, "history": bounds}
    old, new = make_project(**settings), make_project(**settings, shards=5)
    events = [make_row(n % 3, f"city {n // 6}", n, name=f"name {n // 50}") for n in range(200)]
    old.load(
        *events, make_row(0, "X", 300, name="n"), make_row(0, "city 33", 300, name="n"), make_row(1, None, 301, op="D")
    )
    old.run("export", "-o", new.directory / name)

    new.run("import", name)
    by_key = {r["surrogate_key"]: r for r in old.export()}
    assert {r["surrogate_key"]: r for r in new.export_checked_rows()} == by_key
    new.snapshot(400, [{"id": 0, "city": "city 33", "name": "n"}, {"id": 2, "city": "city 32", "name": "name 3"}])
    assert len(new.messages("changes")) == len(by_key)
    new.load(make_row(2, "Y", 500, name="name 3"))
    [version] = new.messages("new_scd2")
    assert version["surrogate_key"] > max(by_key)
    assert (version["version"], version["was"]) == (34, "city 32")


def test_import_with_invalid_members_lists_all_errors_or_skips_them(make_project):
    project = make_project()
    rows = project.write_input(
        [
            *(make_import_row(1, 11, "A", 1, 6), make_import_row(2, 11, "B", 5, None)),
            *(make_import_row(3, 22, "A", 1, None), make_import_row(4, 22, "B", 5, None)),
            *(make_import_row(5, 33, "A", 1, None), make_import_row(5, 44, "A", 1, None)),
            *(make_import_row(99, 55, "A", 1, 2), make_import_row(7, 55, "A", 2, None) | {"valid_from": "soon"}),
            make_import_row(8, 66, "A", 1, None),
        ]
    )
    output = project.run("import", rows, code=2).stderr
    for problem in ("id = 11: rows 1 and 2 overlap", "rows 3 and 4 are both current", "id = 33", "id = 44", "'soon'"):
        assert problem in output
    project.run("import", rows, "--skip-invalid", "--dry-run")
    assert project.export() == []

    project.run("import", rows, "--skip-invalid")
    project.load(make_row(11, "C", 10))
    assert len(project.messages("invalid")) == 8
    assert {r["id"]: r["surrogate_key"] > 99 for r in project.export_checked_rows()} == {66: False, 11: True}


def test_events_before_cutover_are_applied_only_by_replay(make_project):
    project = make_project()
    project.run(
        "import",
        project.write_input([make_import_row(1, 1, "A", 1, 5), make_import_row(2, 1, "A", 5, None)]),
        "--as-of",
        make_timestamp(8),
    )
    assert "2 already_applied" in project.load(make_row(1, "B", 3), make_row(1, "C", 8)).stderr
    project.run("replay", project.write_input([make_row(1, "B", 3)]))
    rows = project.export_checked_rows()
    assert summarize_history(rows) == [(1, "A", 1, 3), (1, "B", 3, 5), (1, "A", 5, None)]
    assert [r["surrogate_key"] for r in rows][::2] == [1, 2]


def test_import_with_flag_and_no_dates_orders_rows_by_surrogate_key(make_project):
    table = {"surrogate_key": "Key", "valid_from": False, "valid_to": False, "is_current": "Status"}
    project = make_project(
        table=table | {"current_values": ["Current", "Expired"]}, target={"url": "sqlite:///w.db", "table": "dim"}
    )
    with sqlite3.connect(project.directory / "w.db") as database:
        database.execute("CREATE TABLE dim (Key, id, city, Status)")
        rows = [(3, 1, "B", "Current"), (1, 1, "A", "Expired"), (2, 2, None, "Current"), (4, 3, "A", "Expired")]
        database.executemany("INSERT INTO dim VALUES (?, ?, ?, ?)", rows)
    project.run("import", "--null-rows-inferred")
    assert {tuple(r.values()) for r in project.export()} == {(*r, r[2] is None) for r in rows}
    project.load(make_row(1, "C", 10), make_row(2, "Z", 10))
    assert [(m["_output"], m["city"], m["Status"]) for m in project.messages("changes")[4:] if m["id"] == 1] == [
        ("expired_scd2", "B", "Expired"),
        ("new_scd2", "C", "Current"),
    ]
    assert [m["Key"] for m in project.messages("inferred_update")] == [2]


def test_replay_after_import_builds_history_of_added_column(make_project):
    project = make_project()
    rows = [
        make_import_row(1, 1, "A", 10, 20),
        make_import_row(2, 1, "B", 20, 30),
        make_import_row(3, 1, "C", 30, None),
    ]
    project.run("import", project.write_input(rows))
    project.configure(columns=project.settings["columns"] | {"tier": {}})
    project.run("migrate")
    project.run(
        "replay",
        project.write_input(
            [make_row(1, "A", 10, tier="a"), make_row(1, "A", 15, tier="b"), make_row(1, "B", 20, tier="c")]
        ),
    )
    project.load(make_row(1, "C", 40, tier="d"))
    assert [line[1:] for line in summarize_history(project.export(), "city", "tier")] == [
        ("A", "a", 10, 15),
        ("A", "b", 15, 20),
        ("B", "c", 20, 30),
        ("C", "c", 30, 40),
        ("C", "d", 40, None),
    ]
