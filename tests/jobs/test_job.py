"""The job state machine's transitions and recovery, on the embedded backend."""

import pytest

from scd_stream.config import parse_config
from scd_stream.config.base import parse_duration
from scd_stream.jobs.job import Job, get_recovery_action, recover_orphaned_jobs
from scd_stream.jobs.session import open_dimension
from tests.support import DEFAULTS


@pytest.fixture
def backend(tmp_path):
    with open_dimension(parse_config(DEFAULTS | {"name": "dim"}, tmp_path), write=True) as backend:
        yield backend


@pytest.mark.parametrize(
    ("kind", "idle_time", "owner_is_dead", "expected"),
    [
        ("snapshot", "14m", False, None),
        ("snapshot", "16m", False, "abandon"),
        ("snapshot", "1s", True, "abandon"),
        ("load", "6d", True, None),
        ("load", "8d", False, "abandon"),
        ("import", "30d", True, None),
    ],
)
def test_recovery_action_of_running_job_depends_on_kind_and_idle_time(
    backend, kind, idle_time, owner_is_dead, expected
):
    record = Job.begin(backend, kind).record
    record.updated_at -= parse_duration(idle_time)
    assert get_recovery_action(backend, record, owner_is_dead=owner_is_dead) == expected


def test_recover_orphaned_jobs_abandons_snapshot_and_leaves_finished_load_to_its_next_run(backend):
    Job.begin(backend, "snapshot").save()
    load = Job.begin(backend, "load", "fingerprint")
    load.finish("done")
    recover_orphaned_jobs(backend)
    assert backend.control.get_last_reports()["snapshot"].audit.result == "abandoned"
    assert backend.control.list_jobs() == [load.record]
    assert Job.begin(backend, "load", "fingerprint").id == load.id


def test_finished_job_refuses_to_prepare(backend):
    job = Job.begin(backend, "snapshot")
    job.finish("stopped")
    with pytest.raises(AssertionError, match="ended cannot become sealed"):
        job.prepare()
