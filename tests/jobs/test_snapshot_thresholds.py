"""The snapshot guards against unreadable keys and against mass changes of one column."""

import json
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import pytest

from scd_stream.errors import GuardError
from scd_stream.simulate import Simulation
from tests.faults import fault_helpers
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history, wait_until

MEMBERS = range(100)
SECRET = "secret-city"


def build_rows(city="A", ids=MEMBERS):
    return [{"id": id, "city": city} for id in ids]


def build_events():
    return [make_row(id, "A", 1) for id in MEMBERS]


def get_snapshot_results(project):
    return [record["result"] for record in project.messages("audit") if record["kind"] == "snapshot"]


@pytest.fixture
def dimension():
    """100 members that came from events."""
    with Simulation(DEFAULTS | {"name": "dim"}) as simulation:
        simulation.load(build_events())
        yield simulation


def test_snapshot_truncated_mid_line_withholds_deletes_until_forced(on_each_backend):
    project = on_each_backend()
    project.snapshot(10, build_rows(ids=[1, 2, 12]))
    arguments = project.write_input("id,city\n1,B\n2,A\n1", "cut.csv"), "--as-of", make_timestamp(20)
    assert "cannot be read" in project.run("snapshot", *arguments, code=3).stderr
    assert not project.messages("deleted")
    project.run("snapshot", *arguments, "--force")
    assert summarize_history(project.export_checked_rows()) == [
        (1, "A", 10, 20),
        (1, "B", 20, None),
        (2, "A", 10, None),
        (12, "A", 10, 20),
    ]


@pytest.mark.parametrize(
    "malformed_row", [{"id": "7?", "city": "A"}, {"city": "A"}, {"id": 7, "city": "x" * 1_100_000}, [7]]
)
def test_snapshot_with_unreadable_key_withholds_deletes(dimension, malformed_row):
    with pytest.raises(GuardError, match=r"lacks 1 of 100 members.*cannot be read"):
        dimension.snapshot([malformed_row, *(each for each in build_rows() if each["id"] != 7)], make_timestamp(10))
    assert not dimension.messages("deleted")


def test_snapshot_row_with_null_key_is_invalid_and_allows_deletes():
    columns = {"size": {"type": "int"}, "id": {"type": "int"}}
    with Simulation(DEFAULTS | {"name": "dim", "columns": columns}) as dimension:
        dimension.snapshot([{"id": 1, "size": 1}, {"id": 2, "size": 1}], make_timestamp(10))
        [deleted] = dimension.snapshot([{"id": 1, "size": 1}, {"id": None, "size": "big"}], make_timestamp(20))
        assert (deleted["_output"], deleted["id"]) == ("deleted", 2)


def test_snapshot_with_unreadable_key_deletes_no_member_that_arrives_later(dimension):
    with pytest.raises(GuardError, match="cannot be read"):
        dimension.snapshot([*build_rows(), {"id": "?", "city": "A"}], make_timestamp(10))
    [late] = dimension.load([make_row(100, "A", 5)])
    assert late["is_current"]


def test_snapshot_exceeding_max_changed_late_creates_no_version_until_forced(on_each_backend):
    project = on_each_backend()
    project.load(*(make_row(id, "A", 1) for id in range(6000)))
    rows = build_rows(ids=range(1, 4500)) + build_rows(SECRET, range(4500, 6000))
    assert "column city" in project.snapshot(10, rows, "--dry-run", code=3).stderr
    stderr = project.snapshot(10, rows, code=3).stderr
    assert "column city in 1,500 of 6,000 members" in stderr
    assert f"has '{SECRET}', and the dimension has 'A'" in stderr
    assert len(project.messages("changes")) == 6000
    assert project.messages("statistics")[-1]["outcomes"] == {"unchanged": 4499, "held": 1500}
    outputs = json.loads(project.snapshot(10, rows, "--force", "--json").stdout)["statistics"]["outputs"]
    assert outputs == {"new_scd2": 1500, "expired_scd2": 1500, "deleted": 1}


def test_snapshot_within_max_changed_applies_first_deferred_row_of_each_key(dimension):
    rows = build_rows("B", range(20)) + build_rows(ids=[0, *range(20, 99)]) + [{"id": 1}]
    dimension.snapshot(rows, make_timestamp(10))
    statistics = dimension.messages("statistics")[-1]
    assert statistics["outcomes"] == {"new_scd2": 20, "unchanged": 79, "invalid": 2}
    assert statistics["invalid"] == {"repeated_key": 1, "missing_field": 1}
    current = {each["id"]: each["city"] for each in dimension.rows() if each["is_current"]}
    assert current == dict.fromkeys(range(20), "B") | dict.fromkeys(range(20, 99), "A")


def test_snapshot_interrupted_after_prepare_keeps_deferred_rows(dimension, monkeypatch):
    monkeypatch.setattr("scd_stream.jobs.job.Job.commit_prepared", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        dimension.snapshot(build_rows("B", range(10)) + build_rows(ids=range(10, 99)), make_timestamp(10))
    monkeypatch.undo()
    assert not dimension.messages("new_scd2")
    current = {each["id"]: each["city"] for each in dimension.rows() if each["is_current"]}  # Reopens the shards.
    assert current == dict.fromkeys(range(10), "B") | dict.fromkeys(range(10, 99), "A")


def test_snapshot_with_past_time_is_compared_with_state_at_that_time(dimension):
    dimension.load(make_row(id, "B", 20) for id in MEMBERS)
    assert dimension.snapshot(build_rows("A"), make_timestamp(10)) == []
    with pytest.raises(GuardError, match="column city in 100 of 100"):
        dimension.snapshot(build_rows("B"), make_timestamp(15))


def test_snapshot_repeated_after_force_needs_no_force(dimension):
    dimension.snapshot(build_rows("B"), make_timestamp(10), force=True)
    assert dimension.snapshot(build_rows("B"), make_timestamp(10)) == []


def test_snapshot_filling_added_column_counts_no_change(dimension):
    dimension.migrate(DEFAULTS | {"name": "dim", "columns": DEFAULTS["columns"] | {"tier": {}}})
    messages = dimension.snapshot([each | {"tier": "gold"} for each in build_rows()], make_timestamp(10))
    assert [message["_output"] for message in messages] == ["updated_scd1"] * 100


@pytest.mark.parametrize(("member_count", "has_events"), [(20, True), (100, False)])
def test_snapshot_of_small_or_snapshot_only_dimension_ignores_max_changed(member_count, has_events):
    with Simulation(DEFAULTS | {"name": "dim"}) as dimension:
        dimension.snapshot(build_rows(ids=range(member_count)), make_timestamp(5))
        if has_events:
            dimension.load([make_row(0, "A", 6)])
        assert len(dimension.snapshot(build_rows("B", range(member_count)), make_timestamp(10))) == 2 * member_count


def test_snapshot_recovered_by_worker_enforces_thresholds(make_project, kafka):
    project = make_project(kafka, shards=2)
    worker = project.start("run")
    project.load(*build_events())
    malformed_row = [*build_rows("B", [0]), {"id": "1?", "city": "A"}, *build_rows(ids=range(2, 100))]
    for hour, rows in [(10, malformed_row), (20, build_rows(SECRET))]:
        assert fault_helpers.run_until_killed(
            project, "snapshot", project.write_input(rows), "--as-of", make_timestamp(hour), at=("job.committed", 1)
        )
    wait_until(lambda: sorted(get_snapshot_results(project)) == ["held", "stopped"])
    assert [(each["_output"], each["id"]) for each in project.messages("changes") if each["_output"] != "new"] == [
        ("expired_scd2", 0),
        ("new_scd2", 0),
    ]
    log = worker.log.read_text()
    assert "cannot be read" in log and "column city in 100" in log and SECRET not in log


def test_scheduled_snapshot_enforces_thresholds(make_project, kafka, tmp_path):
    def execute(statement, rows=((),)):
        with closing(sqlite3.connect(tmp_path / "source.db")) as database, database:
            database.executemany(statement, rows)

    with closing(sqlite3.connect(tmp_path / "source.db")) as database:
        database.execute("CREATE TABLE source (id, city)")
    execute("INSERT INTO source VALUES (?, ?)", [(id, SECRET) for id in MEMBERS])
    query = {"url": f"sqlite:///{tmp_path}/source.db", "query": "SELECT * FROM source", "every": "2s"}
    project = make_project(kafka, shards=2, snapshot=query)
    project.produce(build_events())
    worker = project.start("run")
    wait_until(lambda: "column city in 100 of 100" in worker.log.read_text())
    execute("UPDATE source SET city = 'A', id = iif(id = 7, '7?', id)")
    wait_until(lambda: "lacks 1 of 100" in worker.log.read_text())
    assert set(get_snapshot_results(project)) == {"stopped", "held"}
    assert {message["_output"] for message in project.messages("changes")} == {"new"}
    assert SECRET not in worker.log.read_text()
