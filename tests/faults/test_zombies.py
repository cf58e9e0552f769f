"""A worker that was frozen wakes up after another has taken its work."""

import signal

import pytest

from tests.faults import fault_helpers
from tests.support import make_row, summarize_history, wait_until


def freeze_and_replace(project, point, env=None):
    """Return the paused worker and its successor, which has processed the same input and some more."""
    project.produce([make_row(n, "A", 1) for n in range(9)])
    zombie = fault_helpers.start(project, "run", failpoint=(point, 1, fault_helpers.STOP), state="a", env=env)
    fault_helpers.wait_for_failpoint(zombie)
    successor = project.start("run", state="b")
    project.produce([make_row(n, "B", 2) for n in range(9)])
    wait_until(lambda: len(project.messages("new_scd2")) == 9)
    return zombie, successor


def count_inputs(project):
    return sum(record["source_rows"] for record in project.messages("statistics"))


@pytest.mark.parametrize("point", ["intake.read", "shards.proved"])
def test_zombie_worker_commits_nothing_and_rejoins(make_project, kafka, admin, point):
    project = make_project(kafka)
    zombie, successor = freeze_and_replace(project, point)
    zombie.send_signal(signal.SIGCONT)
    admin.wait_for_workers(project, 2)
    fault_helpers.stop_gracefully(successor)
    project.load(*(make_row(n, "C", 3) for n in range(9)))
    fault_helpers.stop_gracefully(zombie)
    spans = [("A", 1, 2), ("B", 2, 3), ("C", 3, None)]
    assert summarize_history(project.export_checked_rows()) == [(n, *span) for n in range(9) for span in spans]
    assert count_inputs(project) == 27


def test_zombie_worker_with_purged_input_reports_no_loss(make_project, kafka, admin):
    project = make_project(kafka, shards=1)
    zombie = project.start("run", state="a")
    project.load(make_row(1, "A", 1))
    zombie.send_signal(signal.SIGSTOP)
    successor = project.start("run", state="b")
    project.produce([make_row(1, "B", 2)])
    project.load(make_row(1, "C", 3))
    wait_until(lambda: len(project.messages("new_scd2")) == 2)
    admin.delete_records(project.source_topic)
    fault_helpers.stop_gracefully(successor)
    wait_until(lambda: admin.get_offset_range(f"{project.name}.shards")[0])
    zombie.send_signal(signal.SIGCONT)
    project.produce([make_row(1, "D", 4)])
    wait_until(lambda: zombie.poll() is not None or len(project.messages("new_scd2")) == 3)
    fault_helpers.stop_gracefully(zombie)
    assert [line[1] for line in summarize_history(project.export_checked_rows())] == list("ABCD")


def test_paused_job_finished_by_worker_exits_with_error(make_project, kafka):
    project = make_project(kafka)
    project.start("run")
    project.load(make_row(1, "A", 1), make_row(2, "A", 1))
    arguments = project.write_input([{"id": 1, "city": "A"}]), "--as-of", "2024-02-01"
    job = fault_helpers.start(project, "snapshot", *arguments, failpoint=("job.committed", 1, fault_helpers.STOP))
    wait_until(lambda: [record["kind"] for record in project.messages("audit")] == ["load", "snapshot"])
    job.send_signal(signal.SIGCONT)
    assert "audit" in fault_helpers.wait_for_exit_log(job)
    assert [message["id"] for message in project.messages("deleted")] == [2]
