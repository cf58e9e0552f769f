"""One list of the jobs that have been reported, are unfinished, or have failed."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from scd_stream.common.timestamps import to_datetime
from scd_stream.console.state_source import ControlSummary
from scd_stream.model.control_records import JobFailure, JobRecord
from scd_stream.model.reports import AuditRecord, StatisticsRecord

MAX_JOBS = 10_000


@dataclass(frozen=True)
class JobEntry:
    id: str
    kind: str
    start: datetime
    end: datetime
    """For an unfinished job: its last commit."""
    result: str = "unknown"
    """That of `audit`, or `unfinished` or `failed`."""
    inputs: dict[str, int | None] = field(default_factory=dict)
    """The row count of each input, if it is known."""
    as_of: datetime | None = None
    message: str | None = None
    withheld_deletes: int | None = None
    statistics: StatisticsRecord | None = None
    join: str | None = None


def add_report(jobs: dict[str, JobEntry], record: AuditRecord | StatisticsRecord) -> None:
    """Merge the two records of a job, either of which may be disabled."""
    job = jobs.get(record.id) or JobEntry(record.id, record.kind, record.start, record.end)
    if isinstance(record, StatisticsRecord):
        jobs[record.id] = replace(job, statistics=record)
    else:
        jobs[record.id] = replace(
            job,
            result=record.result,
            inputs=dict(record.rows_in),
            as_of=record.as_of,
            message=record.stop_reason,
            withheld_deletes=record.withheld_deletes,
            join=record.join,
        )


def list_jobs(reported: dict[str, JobEntry], control: ControlSummary) -> list[JobEntry]:
    """Return the latest first."""
    unfinished = [_convert_unfinished(record) for record in control.unfinished_jobs if record.id not in reported]
    jobs = [*reported.values(), *unfinished, *map(_convert_failure, control.failures)]
    return sorted(jobs, key=lambda job: job.end, reverse=True)


def find_superseding_snapshot(held: JobEntry, jobs: list[JobEntry]) -> JobEntry | None:
    """Return the first complete snapshot that has decided the deletes which `held` withheld."""
    complete = (job for job in reversed(jobs) if (job.kind, job.result, job.join) == ("snapshot", "done", held.join))
    as_of = held.as_of or held.end
    return next((job for job in complete if job.end > held.end and (job.as_of or job.end) >= as_of), None)


def _convert_unfinished(record: JobRecord) -> JobEntry:
    as_of = record.table_event.time if record.table_event else record.as_of
    start, end = to_datetime(record.started_at), to_datetime(record.updated_at)
    inputs: dict[str, int | None] = dict(record.input_counts)
    return JobEntry(record.id, record.kind, start, end, "unfinished", inputs, _convert_time(as_of), join=record.join)


def _convert_failure(failure: JobFailure) -> JobEntry:
    return JobEntry(
        f"{failure.kind}-failed-{failure.ended_at}",
        failure.kind,
        to_datetime(failure.started_at),
        to_datetime(failure.ended_at),
        "failed",
        dict.fromkeys(failure.inputs),
        _convert_time(failure.as_of),
        failure.message,
    )


def _convert_time(time: int | None) -> datetime | None:
    return None if time is None else to_datetime(time)
