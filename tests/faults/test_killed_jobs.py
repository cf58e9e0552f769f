"""A job is killed just after one of its commit steps, and run again."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from tests.faults import fault_helpers
from tests.support import make_row, make_timestamp, summarize_history, wait_until

# A job commits every 24,000 rows.
ROW_COUNT = 25_000


def test_embedded_load_killed_at_each_step_equals_clean_run(make_project, tmp_path):
    project = make_project(shards=2)
    events = [
        make_row("x", "A", 1),
        *(make_row(n % 7, f"v{n}", n * 11 % 43) for n in range(43)),
        {"op": "T", "at": make_timestamp(50)},
    ]
    project.write_input(events, "events.jsonl")
    script = Path(__file__).with_name("every_step.py")
    subprocess.run(
        [sys.executable, script, project.directory],
        env=os.environ | {"FAILPOINT_FILE": f"{tmp_path}/failpoint"},
        check=True,
    )

    def read_result(directory):
        files = {path.name: path.read_text() for path in [directory / "printed", *directory.glob("out/*.jsonl")]}
        reports = [json.loads(files.pop(f"{name}.jsonl")) for name in ("audit", "statistics", "invalid")]
        return files, [report | dict.fromkeys(["id", "start", "end", "rejected_at"]) for report in reports]

    clean, *killed = sorted(tmp_path.glob("[0-9]*"), key=lambda directory: int(directory.name))
    assert len(killed) > 30 and {"corrected.jsonl", "deleted.jsonl"} < read_result(clean)[0].keys()
    # After the two steps of its last commit the command is complete, and to run it again is a second load.
    for directory in killed[:-2]:
        assert read_result(directory) == read_result(clean), f"killed at step {directory.name}"


def test_embedded_command_on_locked_state_directory_fails(make_project):
    project = make_project()
    first = fault_helpers.start(
        project, "load", project.write_input([make_row(1, "A", 1)]), failpoint=("job.stored", 1, fault_helpers.STOP)
    )
    fault_helpers.wait_for_failpoint(first)
    assert "Another scd-stream process is using" in project.load(make_row(2, "A", 1), code=2).stderr


def build_existing_rows(size):
    shape = {"city": "A", "valid_from": make_timestamp(1), "valid_to": None, "is_current": True}
    return [{"surrogate_key": 7 * id + 1, "id": id} | shape for id in range(size)]


@pytest.mark.parametrize("worker", ["embedded", "none", "waiting"])
def test_import_killed_and_rerun_allocates_no_key_twice(request, make_project, worker):
    project = make_project(None if worker == "embedded" else request.getfixturevalue("kafka"))
    size = ROW_COUNT if worker != "none" else 50
    path, events = (
        project.write_input(build_existing_rows(size)),
        [make_row(id, "B", 2) for id in range(size - 5, size + 5)],
    )
    # The first commits make the dimension and open the import.
    failpoint = {"embedded": ("job.stored", 3), "none": ("job.committed", 2), "waiting": ("job.committed", 3)}[worker]
    assert fault_helpers.run_until_killed(project, "import", path, at=failpoint)
    if project.kafka:
        project.produce(events)
    if worker == "waiting":
        project.start("run")
        wait_until(lambda: project.messages("new"))
    if worker != "none":
        assert "import" in project.load(*events, code=2).stderr
        assert 0 < len(project.messages("new")) < size
    project.run("import", path)
    if project.kafka:
        fault_helpers.wait_for_exit_log(project.start("run", "--drain", state="other"), code=0)
    else:
        project.load(*events)
    rows = project.export_checked_rows()
    keys = sorted(r["surrogate_key"] for r in rows)
    assert keys[:size] == [r["surrogate_key"] for r in build_existing_rows(size)]
    assert len(keys) == len(set(keys)) == size + 10
    assert [record["rows_out"] for record in project.messages("audit") if record["kind"] == "import"] == [{"new": size}]


def test_snapshot_killed_at_each_step_deletes_only_absent_members(make_project, kafka):
    project = make_project(kafka, shards=2, snapshot={"max_deleted": 1})
    project.start("run")
    project.load(*(make_row(id, "A", 1) for id in range(20)))
    # Member 19 comes after the first commit, so half a snapshot lacks it.
    rows = [{"id": id, "city": "A"} for id in range(2, 19)] * 1500 + [{"id": 19, "city": "A"}]
    path = project.write_input(rows)
    for hour, step in zip(count(5), [("produced", 1), ("committed", 1), ("produced", 5)]):
        assert fault_helpers.run_until_killed(
            project, "snapshot", path, "--as-of", make_timestamp(hour), at=(f"job.{step[0]}", step[1])
        )
    project.load(make_row(19, "A", 2))
    assert not project.messages("deleted")
    # Once it is prepared, or its `CommitSnapshot` is sent, a worker finishes it.
    for hour, commits in [(10, 2), (11, 3)]:
        assert fault_helpers.run_until_killed(
            project, "snapshot", path, "--as-of", make_timestamp(hour), at=("job.committed", commits)
        )
    wait_until(lambda: [r["result"] for r in project.messages("audit") if r["kind"] == "snapshot"] == ["done"] * 2)
    assert summarize_history(project.export_checked_rows()) == [
        (id, "A", 1, 10 if id < 2 else None) for id in range(20)
    ]


def test_replay_after_late_start_applies_skipped_events(make_project, kafka, admin):
    project = make_project(kafka, shards=1)
    admin.configure_topic(project.source_topic, {"retention.ms": "-1"})
    deletes = [make_row(id, None, 1, op="D") for id in range(2, ROW_COUNT + 1)]
    project.produce([*deletes, make_row(1, "A", 1)], partition=0, timestamp=1_500_000_000_000)
    project.produce([make_row(1, "B", 2)], partition=0)
    project.produce([make_row(1, "C", 3)], partition=0)
    project.start("run", "--from-offset", f"0={ROW_COUNT + 1}")
    [first] = wait_until(lambda: project.messages("new"))
    assert first["city"] == "C"

    old = "--to-time", "2020-01-01"
    dry_run = json.loads(project.run("replay", *old, "--dry-run", "--json").stdout)["statistics"]
    assert dry_run["source_rows"] == ROW_COUNT and len(project.messages("changes")) == 1
    assert fault_helpers.run_until_killed(project, "replay", *old, at=("job.committed", 1))
    project.produce([make_row(1, "D", 4)], partition=0)
    resumed = json.loads(project.run("replay", *old, "--json").stdout)["statistics"]
    assert (resumed["source_rows"], resumed["outputs"]) == (ROW_COUNT, dry_run["outputs"])

    admin.delete_records(project.source_topic, ROW_COUNT, [0])
    assert f"has offsets {ROW_COUNT} to {ROW_COUNT + 2}" in project.run("replay", "--from-offset", "0=5", code=2).stderr
    project.run("replay", "--from-offset", f"0={ROW_COUNT}", "--to-offset", f"0={ROW_COUNT + 1}")
    rows = project.export_checked_rows()
    assert summarize_history(rows) == [(1, "A", 1, 2), (1, "B", 2, 3), (1, "C", 3, 4), (1, "D", 4, None)]
    assert [r["city"] for r in rows if r["surrogate_key"] == first["surrogate_key"]] == ["C"]
