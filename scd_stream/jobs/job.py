"""The job state machine. A job's control record holds its state, and commits with the shard records that it sent.

    RUNNING ---> PREPARED ---> FINISHED ---> (reported, and its record deleted)
       '--------------------------^

A job sends its input while RUNNING. Only a two-phase job becomes PREPARED, where it waits for the shards' counts.
Once it has left RUNNING it needs no input, so any process can complete it. `policy.py` holds what differs by kind.
"""

import hashlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal, Self

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.backends.control_store import build_job_id_prefix
from scd_stream.common.clock import get_current_micros
from scd_stream.engine import reports
from scd_stream.engine.joins.routing import TableRoute, wrap_record
from scd_stream.errors import UsageError
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.policy import JOB_POLICIES
from scd_stream.jobs.snapshot_thresholds import StopReason
from scd_stream.model.control_records import JobKind, JobRecord, JobReport
from scd_stream.model.counters import ProcessingCounters
from scd_stream.model.observation import InvalidInput
from scd_stream.model.reports import AuditRecord, StatisticsRecord
from scd_stream.model.shard_records import AnyShardRecord, FinishJob
from scd_stream.outputs.messages import MessageEncoder

log = logging.getLogger(__name__)

# The values are stored, and shown by `status`.
RUNNING: Final = "sending"
PREPARED: Final = "sealed"
FINISHED: Final = "ended"
_TRANSITIONS: Final = {(RUNNING, PREPARED), (RUNNING, FINISHED), (PREPARED, FINISHED)}

JOB_HEARTBEAT_INTERVAL_MICROS = 10_000_000
"""Maximum time between a running job's commits, which keep it from being abandoned."""

RecoveryAction = Literal["abandon", "commit", "report"]
ProgressCallback = Callable[[str, int, float | None], None]
"""Receives the step's name, the count of processed rows, and the completed fraction if it is known."""


def ignore_progress(step: str, row_count: int, fraction: float | None) -> None:
    pass


@dataclass
class JobSummary:
    audit: AuditRecord
    statistics: StatisticsRecord
    counters: ProcessingCounters
    first_invalid: InvalidInput | None = None
    stop_reason: str | None = None
    """The threshold that the job exceeded, if any."""
    example: str | None = None
    """Illustrates `stop_reason` with row values, so it must not be logged."""


class Job:
    def __init__(self, backend: Backend, transaction: JobTransaction, record: JobRecord) -> None:
        self.backend, self.transaction, self.record = backend, transaction, record
        self.id = record.id
        self._policy = JOB_POLICIES[record.kind]

    @property
    def route(self) -> TableRoute:
        """The route of the table that the job feeds. It needs the job's join in the config."""
        return TableRoute(self.backend.config, self.record.join, self.transaction.send)

    @classmethod
    def begin(cls, backend: Backend, kind: JobKind, fingerprint: str = "", join: str | None = None) -> Self:
        """Resume the unreported job with this input `fingerprint`, or else create a job."""
        if not mark_input_started(backend):
            raise UsageError("An import into this dimension is unfinished. Let it end, or run it again, first.")
        for record in backend.control.list_jobs(kind, fingerprint) if fingerprint else ():
            if job := cls.take_over(backend, record.id):
                return job
        record = create_job_record(backend, kind, fingerprint)
        record.join = join
        return cls(backend, open_job_transaction(backend, record.id), record)

    @classmethod
    def take_over(cls, backend: Backend, job_id: str) -> Self | None:
        """Fence the job's previous process. Return None if the job has been reported meanwhile."""
        transaction = open_job_transaction(backend, job_id)
        record = backend.control.get_job(job_id)
        return cls(backend, transaction, record) if record else None

    @property
    def is_running(self) -> bool:
        return self.record.state == RUNNING

    def _transition_to(self, state: Literal["sealed", "ended"]) -> None:
        assert (self.record.state, state) in _TRANSITIONS, f"{self.id}: {self.record.state} cannot become {state}"
        self.record.state = state

    def _broadcast(self, record: AnyShardRecord) -> None:
        for wrapped in wrap_record(self.record.join, record):
            self.transaction.broadcast(wrapped)

    def buffer_record(self) -> None:
        self.record.updated_at = get_current_micros()
        self.transaction.put_job(self.record)

    def save(self) -> None:
        """Commit the job's record together with everything sent since the last commit."""
        self.buffer_record()
        self.transaction.commit()

    def save_if_due(self) -> None:
        if self.transaction.is_full() or get_current_micros() - self.record.updated_at > JOB_HEARTBEAT_INTERVAL_MICROS:
            self.save()

    def prepare(self) -> None:
        """Become PREPARED, and commit. The caller has sent each shard its prepare record."""
        self._transition_to(PREPARED)
        self.save()

    def commit_prepared(self) -> StopReason | None:
        """Wait for the shards' responses to the prepare phase, send them the decision, and become FINISHED."""
        assert self.record.state == PREPARED and self._policy.decide_commit
        decision = self._policy.decide_commit(self.record, self.backend.wait_for_responses(self.id, PREPARED))
        if decision.commit_record:
            self._broadcast(decision.commit_record)
        self.record.stop_reason = decision.stop_reason.message if decision.stop_reason else None
        self.finish(decision.result)
        return decision.stop_reason

    def buffer_finish(self, result: str, finish_record: FinishJob | None = None) -> None:
        """Become FINISHED with the caller's next commit."""
        self._transition_to(FINISHED)
        self.record.result = result
        self._broadcast(finish_record or FinishJob(self.id))
        self.buffer_record()

    def finish(self, result: str) -> None:
        self.buffer_finish(result)
        self.transaction.commit()

    def publish_report(self) -> JobSummary:
        """Wait for the shards, then publish `audit` and `statistics` and delete the job's records in one commit."""
        assert self.record.state == FINISHED
        record, transaction, config = self.record, self.transaction, self.backend.config
        responses, ended_at = self.backend.wait_for_responses(self.id, FINISHED), get_current_micros()
        audit = reports.build_audit_record(record, ended_at, responses)
        statistics = reports.build_statistics_record(record.kind, record.id, record.started_at, ended_at, responses)
        if record.join:  # Its counts are of the joined table's rows, and only the source deletes members.
            statistics.deleted_members = 0
        encoder = MessageEncoder(config, self.backend.get_schemas()[-1])
        if config.outputs.audit.enabled:
            transaction.publish(config.get_output_topic("audit"), encoder.encode_report("audit", audit))
        if config.outputs.statistics.enabled:
            transaction.publish(config.get_output_topic("statistics"), encoder.encode_report("statistics", statistics))
        transaction.delete_job(self.id, self.backend.control)
        report = JobReport(audit, statistics)
        transaction.put_last_report(report)
        # A joined table's snapshot says nothing of how recently the source was reconciled.
        if record.result == "done" and self._policy.on_success and not (record.join and record.table_event):
            self._policy.on_success(transaction, report)
        transaction.commit()
        return JobSummary(audit, statistics, reports.sum_counters(responses))


def open_job_transaction(backend: Backend, job_id: str) -> JobTransaction:
    return backend.open_transaction(f"job.{job_id}")


def compute_fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def create_job_record(backend: Backend, kind: JobKind, fingerprint: str = "") -> JobRecord:
    job_id, now = build_job_id_prefix(kind, fingerprint) + uuid.uuid4().hex[:8], get_current_micros()
    return JobRecord(job_id, kind, backend.get_schemas()[-1].version, now, now)


def find_running_import(backend: Backend) -> JobRecord | None:
    return next((record for record in backend.control.list_jobs("import") if record.state == RUNNING), None)


def mark_input_started(backend: Backend) -> bool:
    """Record that input is about to be sent, which rules out an import. Return False while an import is running."""

    def mark_unless_importing(transaction: JobTransaction) -> bool:
        if can_start := find_running_import(backend) is None:
            transaction.mark_input_started()
        return can_start

    return backend.control.has_input_started() or (
        not find_running_import(backend) and run_fenced_transaction(backend, mark_unless_importing)
    )


def get_recovery_action(backend: Backend, record: JobRecord, *, owner_is_dead: bool = False) -> RecoveryAction | None:
    """Return the step that another process could take for the job now, without waiting for a shard."""
    if record.state != RUNNING:
        if backend.control.count_responses(record.id, record.state) < backend.config.shards:
            return None
        return "commit" if record.state == PREPARED else "report"
    policy = JOB_POLICIES[record.kind]
    if policy.timeout_micros is None:
        return None
    return "abandon" if _has_timed_out(record) or (owner_is_dead and not policy.is_resumable) else None


def recover_job(backend: Backend, job_id: str, *, owner_is_dead: bool = False) -> None:
    """Fence the job's process, and complete and report the job if it still has a recovery action."""
    job = Job.take_over(backend, job_id)
    if job and (action := get_recovery_action(backend, job.record, owner_is_dead=owner_is_dead)):
        if action == "abandon":
            job.finish("abandoned")
        elif action == "commit" and (stop_reason := job.commit_prepared()):
            log.error("%s: %s: %s", backend.config.name, job_id, stop_reason.message)
        job.publish_report()


def recover_orphaned_jobs(backend: Backend) -> None:
    """Recover every job. The caller holds the exclusive lock on the state, so their processes are dead."""
    for record in backend.control.list_jobs():
        # A resumable job that was killed after its last row is reported by its next run, which must not repeat it.
        awaits_next_run = JOB_POLICIES[record.kind].is_resumable and not _has_timed_out(record)
        if not awaits_next_run and get_recovery_action(backend, record, owner_is_dead=True):
            recover_job(backend, record.id, owner_is_dead=True)


def _has_timed_out(record: JobRecord) -> bool:
    timeout = JOB_POLICIES[record.kind].timeout_micros
    return timeout is not None and get_current_micros() - record.updated_at >= timeout
