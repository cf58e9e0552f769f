"""What `audit`, `statistics`, `invalid` and the list of failures say about a job."""

from datetime import UTC, datetime

import pytest

from scd_stream.config import load_config
from scd_stream.errors import GuardError, UsageError
from scd_stream.jobs import failures
from scd_stream.jobs.session import open_dimension
from scd_stream.model.reports import encode_business_key, format_business_key
from scd_stream.simulate import Simulation
from tests.support import DEFAULTS, make_row, make_timestamp

SETTINGS = DEFAULTS | {"name": "dim"}


@pytest.mark.parametrize("on_delete", ["expire", "remove"])
def test_statistics_deleted_members_counts_members_not_rows(on_delete):
    with Simulation(SETTINGS | {"history": {"on_delete": on_delete}}) as dimension:
        dimension.load(make_row(id, city, hour) for hour, city in enumerate("ABC") for id in range(6))
        dimension.load([make_row(0, None, 10, op="D")])
        dimension.snapshot([{"id": 3, "city": "C"}, {"id": 4, "city": "D"}, {"id": 9, "city": "A"}], make_timestamp(20))
        dimension.load([make_row(None, None, 30, op="T")])
        assert [record["deleted_members"] for record in dimension.messages("statistics")] == [0, 1, 3, 3]


def test_audit_of_held_snapshot_has_as_of_time_withheld_count_and_remedy():
    with Simulation(SETTINGS) as dimension:
        dimension.load(make_row(id, "A", 1) for id in range(30))
        with pytest.raises(GuardError):
            dimension.snapshot([{"id": 1, "city": "A"}], make_timestamp(20))
        load, snapshot = dimension.messages("audit")
    assert (load["as_of"], load["stop_reason"], load["withheld_deletes"]) == (None, None, None)
    assert (snapshot["as_of"], snapshot["result"], snapshot["withheld_deletes"]) == (make_timestamp(20), "held", 29)
    assert "run it again with --force" in snapshot["stop_reason"]


def test_invalid_record_has_business_key_and_rejection_time():
    columns = {"id": {"type": "int"}, "city": {"scd": 0, "on_change": "reject"}}
    started_at = datetime.now(UTC)
    with Simulation(SETTINGS | {"columns": columns, "business_key": ["id"], "shards": 1}) as dimension:
        valid_rows = [make_row(id, "A", 1) for id in range(5)]
        dimension.load([*valid_rows, make_row(1, "B", 2), make_row(2, [], 2), make_row("x", "A", 2)])
        records = dimension.messages("invalid")
    assert [record["business_key"] for record in records] == ["1", "2", None]
    assert all(datetime.fromisoformat(record["rejected_at"]) >= started_at for record in records)


@pytest.mark.parametrize("text", ["7", "1.0", '"Å \\"b\\""', '[-7,"1.5",true,1e300]'])
def test_business_key_text_round_trips(text):
    assert format_business_key(encode_business_key(text)) == text


def test_failed_jobs_are_recorded_up_to_the_limit_and_publish_nothing(make_project, command, monkeypatch):
    monkeypatch.setattr(failures, "MAX_FAILURES", 2)
    project = make_project()
    command("load", project.path, project.write_input([make_row(1, "A", 1)]))
    headerless = project.write_input("1,Oslo\n2,Rome\n", "rows.csv")
    for arguments in (["load", "first.csv"], ["load", "absent.csv"], ["load", "dry.csv", "--dry-run"]):
        with pytest.raises(UsageError):
            command(arguments[0], project.path, *arguments[1:])
    with pytest.raises(UsageError):
        command("snapshot", project.path, headerless, "--as-of", make_timestamp(5))
    with open_dimension(load_config(project.path)) as backend:
        load, snapshot = backend.control.list_failures()
    assert (load.kind, load.inputs, snapshot.kind, snapshot.inputs) == (
        "load",
        ["absent.csv"],
        "snapshot",
        ["rows.csv"],
    )
    assert "No such file" in load.message
    assert "has no column" in snapshot.message and "Oslo" not in snapshot.message
    assert len(project.messages("audit")) == 1
