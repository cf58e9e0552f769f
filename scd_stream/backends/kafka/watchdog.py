"""Ends a command's wait for the workers when none is running or none commits."""

import logging
import time

from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.kafka.control_store import KafkaControlStore
from scd_stream.backends.timeouts import ProgressTimer, start_broker_timer
from scd_stream.errors import OutageError

log = logging.getLogger(__name__)
PROBE_INTERVAL_SECONDS = 5
NO_WORKER_TIMEOUT_SECONDS = 120
NO_COMMIT_TIMEOUT_SECONDS = 900
"""Long, because a worker commits nothing while it restores a shard."""


class WorkerWatchdog:
    def __init__(self, admin: KafkaAdmin, control: KafkaControlStore) -> None:
        self._admin, self._control = admin, control
        self._name = name = admin.config.name
        remedy = "Committed input is kept."
        self._broker_timer = start_broker_timer(admin.config, "waiting for the workers")
        self._worker_timer = ProgressTimer(
            NO_WORKER_TIMEOUT_SECONDS, f"No worker of {name} has run", f"Start one with `scd-stream run`. {remedy}"
        )
        self._commit_timer = ProgressTimer(
            NO_COMMIT_TIMEOUT_SECONDS, f"The workers of {name} have committed nothing", f"Check their logs. {remedy}"
        )
        self._answered_at = self._worker_seen_at = self._probed_at = time.monotonic()
        self._has_warned = False

    def check(self) -> None:
        """Call in each iteration of the wait. Raises NoProgressError."""
        if time.monotonic() - self._probed_at < PROBE_INTERVAL_SECONDS:
            return
        try:
            has_workers, progress = self._probe()
        except OutageError as error:
            self._broker_timer.check(self._answered_at)
            log.warning("%s Trying again.", error)
            return
        finally:
            self._probed_at = time.monotonic()
        self._answered_at = time.monotonic()
        self._broker_timer.check(self._answered_at)
        if has_workers:
            self._worker_seen_at = self._answered_at
        elif not self._has_warned:
            log.warning("Waiting for a worker of %s. Start one with `scd-stream run`.", self._name)
        self._has_warned = not has_workers
        self._worker_timer.check(self._worker_seen_at)
        self._commit_timer.check(progress)

    def _probe(self) -> tuple[bool, object]:
        """Return whether a worker is running, and a value that changes with each commit."""
        changelog_ends = self._admin.get_topic_high_watermarks([self._admin.config.get_internal_topic("state")])
        has_workers = self._admin.has_members(f"{self._name}.shards")
        source_offsets = [position.offset for position in self._control.get_source_offsets().values()]
        return has_workers, (changelog_ends, source_offsets)
