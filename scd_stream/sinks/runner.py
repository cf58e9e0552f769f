"""Applies `changes` to a sink exactly once.

Each batch is committed with its checkpoint, and only if the stored checkpoint is the one that the batch follows.
So a message takes effect once, regardless of crashes and of the number of `apply` processes.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

from scd_stream.backends.change_reader import PositionLost, StateDivergedError
from scd_stream.backends.factory import is_embedded
from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config
from scd_stream.errors import OutageError, ScdError
from scd_stream.jobs.session import DimensionNotFoundError
from scd_stream.sinks.base import Sink, SinkBatch, SinkCheckpoint
from scd_stream.sinks.batch_buffer import BatchBuffer
from scd_stream.sinks.change_stream import ChangeMessage, ChangeStream, open_change_stream
from scd_stream.sinks.registry import open_sink, require_target
from scd_stream.sinks.resync import (
    needs_resync,
    require_adoptable,
    require_same_dimension,
    require_same_history,
    resync_sink,
)
from scd_stream.sinks.takeover import needs_takeover
from scd_stream.sinks.target_layout import TargetLayout

log = logging.getLogger(__name__)
_POLL_TIMEOUT_SECONDS = 0.5
_RETRY_POLICY = RetryPolicy(initial_delay_seconds=0.25, max_delay_seconds=8)
DRAIN_RETRY_TIMEOUT_SECONDS = 30.0


@dataclass
class SinkMetrics:
    """Another thread may read these at any time."""

    messages: int = 0
    """The number of messages that this process has applied."""
    reloaded_rows: int = 0
    """The number of rows that its resyncs have written or deleted."""
    lag_messages: int = 0
    """An estimate of the unapplied messages, as of the last batch."""
    current_at: float | None = None
    """The Unix time up to which the table is known to have every change."""

    @property
    def lag_seconds(self) -> float | None:
        """The time since `current_at`, which keeps growing during an outage."""
        return None if self.current_at is None else max(time.time() - self.current_at, 0.0)


def run_sink(
    config: Config, drain: bool = False, stop_event: Event | None = None, metrics: SinkMetrics | None = None
) -> SinkMetrics:
    """Run until `stop_event` is set. With `drain`, and always in embedded mode, return at the end of `changes`."""
    stop_event, metrics = stop_event or Event(), metrics or SinkMetrics()
    drain = drain or is_embedded(config)
    has_started = False
    commit_interval_seconds = require_target(config).commit_interval_seconds

    def apply_changes() -> None:
        nonlocal has_started
        with (
            open_change_stream(
                config, "apply", json_as_text=True, allow_stale_config=has_started, stop_event=stop_event
            ) as change_stream,
            open_sink(config, "write") as sink,
        ):
            has_started = True
            _SinkRunner(change_stream, sink, drain, stop_event, metrics, commit_interval_seconds).run()

    retry_on_outage(apply_changes, drain, stop_event, metrics)
    return metrics


def retry_on_outage[T](operation: Callable[[], T], drain: bool, stop_event: Event, metrics: SinkMetrics) -> T | None:
    """Return None if `stop_event` ends the attempts. With `drain`, an outage without progress times out."""
    delays, outage_start, last_current_at = _RETRY_POLICY.iter_delays(), time.monotonic(), metrics.current_at
    while not stop_event.is_set():
        try:
            return operation()
        except ScdError as error:
            if stop_event.is_set():
                break
            if not isinstance(error, OutageError | DimensionNotFoundError):
                raise
            if metrics.current_at != last_current_at:  # There was progress, so this is a new outage.
                delays, outage_start = _RETRY_POLICY.iter_delays(), time.monotonic()
                last_current_at = metrics.current_at
            has_timed_out = time.monotonic() - outage_start > DRAIN_RETRY_TIMEOUT_SECONDS
            if drain and (isinstance(error, DimensionNotFoundError) or has_timed_out):
                raise
            delay_seconds = next(delays)
            log.warning("%s Trying again in %g s.", error, delay_seconds)
            stop_event.wait(delay_seconds)
    return None


def build_batch(layout: TargetLayout, messages: list[ChangeMessage]) -> SinkBatch:
    """Reduce `messages` to the last one for each surrogate key."""
    key_name = layout.names[0]
    try:
        last_messages = {message[key_name]: message for message in messages}
    except KeyError:  # The surrogate key column was renamed after a message was published.
        rows = layout.to_comparable_rows(messages)
        last_messages = {row[0]: message for row, message in zip(rows, messages, strict=True)}
    deleted_keys = [key for key, message in last_messages.items() if message.get("_removed")]
    for key in deleted_keys:
        del last_messages[key]
    return SinkBatch(deleted_keys, layout.to_comparable_rows(list(last_messages.values())))


class _SinkRunner:
    def __init__(
        self,
        change_stream: ChangeStream,
        sink: Sink,
        drain: bool,
        stop_event: Event,
        metrics: SinkMetrics,
        commit_interval_seconds: float,
    ) -> None:
        self._change_stream, self._sink, self._drain = change_stream, sink, drain
        self._stop_event, self._metrics = stop_event, metrics
        self._commit_interval_seconds = commit_interval_seconds

    def run(self) -> None:
        self._prepare_table()
        while not self._stop_event.is_set():
            try:
                if self._apply_changes():
                    return
            except StateDivergedError:
                self._resync()  # Raises GuardError with the number of affected keys, unless the table is empty.
            except PositionLost as error:
                log.warning("%s: %s. Reloading the table from the state.", self._sink.name, error)
                self._resync()

    def _prepare_table(self) -> None:
        sink, change_stream = self._sink, self._change_stream
        checkpoint, is_empty = sink.read_checkpoint(), sink.is_empty()
        if needs_takeover(checkpoint, change_stream.identity):
            sink.ensure_schema(change_stream.schemas)
            self._resync()
            return
        require_same_dimension(sink, checkpoint, change_stream.identity)
        if not checkpoint and not is_empty:
            require_adoptable(sink, change_stream, self._stop_event)
        elif checkpoint and not is_empty:
            require_same_history(sink, checkpoint, change_stream, self._stop_event)
        sink.ensure_schema(change_stream.schemas)
        if not checkpoint or is_empty or needs_resync(change_stream.schemas, checkpoint.schema_version):
            self._resync()

    def _resync(self) -> None:
        start_time = time.time()
        self._metrics.reloaded_rows += resync_sink(self._sink, self._change_stream, self._stop_event)
        self._metrics.current_at = start_time

    def _apply_changes(self) -> bool:
        """Apply messages from the stored checkpoint. Return False if the checkpoint must be read again."""
        sink, change_stream = self._sink, self._change_stream
        checkpoint = sink.read_checkpoint()
        if not checkpoint or checkpoint.position.identity != change_stream.identity:
            raise OutageError(f"target: the position of {sink.name} was removed or replaced.")
        change_stream.seek(checkpoint.position)
        messages: list[ChangeMessage] = []
        buffer, buffered_checkpoint = BatchBuffer(), checkpoint
        commit_time = time.monotonic() + (self._commit_interval_seconds if self._drain else 0)
        with ThreadPoolExecutor(1) as executor:
            while not self._stop_event.is_set():
                if change_stream.position == buffered_checkpoint.position:
                    if self._drain and change_stream.has_reached_end():
                        break
                    messages = change_stream.read(_POLL_TIMEOUT_SECONDS)
                if change_stream.position == buffered_checkpoint.position:
                    self._handle_idle(buffer.message_count)
                elif change_stream.refresh_schemas():
                    self._prepare_table()
                    return False
                else:
                    buffer.add(build_batch(sink.layout, messages), len(messages))
                    buffered_checkpoint = SinkCheckpoint(change_stream.position, sink.layout.schema.version)
                if buffered_checkpoint is checkpoint or (time.monotonic() < commit_time and not buffer.is_full()):
                    continue
                commit_time = time.monotonic() + self._commit_interval_seconds
                lag, publish_time = change_stream.reader.get_lag()
                current_at = publish_time if lag and publish_time else time.time()
                write_future = executor.submit(self._write_buffer, buffer, checkpoint, buffered_checkpoint)
                messages = change_stream.read(0)  # Overlaps with the write.
                if not write_future.result():
                    return False  # Another `apply`, `verify --mend` or a database restore changed the checkpoint.
                buffer, checkpoint = BatchBuffer(), buffered_checkpoint
                self._metrics.lag_messages, self._metrics.current_at = lag, current_at
        if buffered_checkpoint is not checkpoint:
            return self._write_buffer(buffer, checkpoint, buffered_checkpoint)
        sink.on_idle()
        return True

    def _write_buffer(
        self, buffer: BatchBuffer, expected_checkpoint: SinkCheckpoint, new_checkpoint: SinkCheckpoint
    ) -> bool:
        if not self._sink.write_batch(buffer.merge_batches(), expected_checkpoint, new_checkpoint):
            return False
        self._metrics.messages += buffer.message_count
        return True

    def _handle_idle(self, buffered_message_count: int) -> None:
        self._sink.on_idle()
        self._metrics.lag_messages = self._change_stream.reader.get_lag()[0] + buffered_message_count
        if not self._metrics.lag_messages:
            self._metrics.current_at = time.time()
