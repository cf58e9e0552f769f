"""Runs scheduled snapshots and recovers abandoned jobs. It is active only in the worker that owns shard 0."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from scd_stream.backends.base import JobTransaction
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.kafka.control_store import KafkaControlStore
from scd_stream.common.clock import get_current_micros
from scd_stream.common.retry import StoppingError
from scd_stream.config import Config
from scd_stream.config.base import parse_duration
from scd_stream.errors import ScdError
from scd_stream.jobs.failures import record_failure
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.job import get_recovery_action, recover_job
from scd_stream.jobs.snapshot import QUERY_ORIGIN, snapshot_query

log = logging.getLogger(__name__)
_RECOVERY_GRACE_SECONDS = 5
"""How long a job's own process has to act on the shards' responses before the scheduler does."""
_SNAPSHOT_RETRY_DELAY_MICROS = parse_duration("1m")


class JobScheduler:
    def __init__(
        self, config: Config, control: KafkaControlStore, is_leader: Callable[[], bool], stop_event: threading.Event
    ):
        self._config, self._control, self._is_leader, self._stop_event = config, control, is_leader, stop_event
        self._pending_since: dict[tuple[str, str], float] = {}
        self._retry_at: int | None = None
        """When to retry a failed snapshot, in epoch microseconds. Cleared once it is written to the control store."""

    def run(self) -> None:
        with closing(KafkaBackend(self._config, self._stop_event, self._control)) as backend:
            while not self._stop_event.wait(0.5):
                try:
                    if self._is_leader():
                        self._control.poll()
                        self._recover_abandoned_jobs(backend)
                        self._run_snapshot_if_due(backend)
                        backend.close_producer()
                except StoppingError:
                    return
                except ScdError as error:
                    log.error("%s: %s", self._config.name, error)
                    self._stop_event.wait(5)

    def _recover_abandoned_jobs(self, backend: KafkaBackend) -> None:
        jobs = backend.control.list_jobs() if self._control.list_jobs() else ()
        pending_actions = [
            (job_record.id, action) for job_record in jobs if (action := get_recovery_action(backend, job_record))
        ]
        self._pending_since = {key: self._pending_since.get(key, time.monotonic()) for key in pending_actions}
        for (job_id, _), since in self._pending_since.items():
            if time.monotonic() - since > _RECOVERY_GRACE_SECONDS:
                log.info("%s: finishing the job %s.", self._config.name, job_id)
                recover_job(backend, job_id)

    def _run_snapshot_if_due(self, backend: KafkaBackend) -> None:
        every = self._config.snapshot.every
        if every and self._retry_at is not None:
            last_run_time = self._retry_at - parse_duration(every)
            run_fenced_transaction(backend, lambda transaction: transaction.put_snapshot_schedule_time(last_run_time))
            self._retry_at = None
        if not every or not self._is_due(self._control.get_snapshot_schedule_time(), parse_duration(every)):
            return

        def claim_scheduled_run(transaction: JobTransaction) -> bool:
            if is_due := self._is_due(backend.control.get_snapshot_schedule_time(), parse_duration(every)):
                transaction.put_snapshot_schedule_time(get_current_micros())
            return is_due

        if not run_fenced_transaction(backend, claim_scheduled_run):
            return
        try:
            with record_failure(self._config, "snapshot", [QUERY_ORIGIN]):
                summary = snapshot_query(backend)
        except StoppingError:
            raise
        except ScdError:
            # Retry after a short delay instead of waiting for the whole `snapshot.every`.
            self._retry_at = get_current_micros() + min(parse_duration(every), _SNAPSHOT_RETRY_DELAY_MICROS)
            raise
        if summary.stop_reason:
            log.error("%s: %s", self._config.name, summary.stop_reason)
        counts = summary.statistics
        log.info("%s: a snapshot of %d rows found %d drifted.", self._config.name, counts.source_rows, counts.drifted)

    def _is_due(self, last_run_time: int | None, interval_micros: int) -> bool:
        # A snapshot before the first input would make `import` impossible.
        has_started = self._control.has_input_started() or not self._config.source.topics
        return has_started and (last_run_time is None or get_current_micros() - last_run_time >= interval_micros)
