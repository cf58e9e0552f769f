"""Keeps the console's data about one dimension up to date, in two background threads."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime

import msgspec

from scd_stream.backends.factory import is_embedded, open_backend
from scd_stream.backends.topic_client import TopicClient, TopicTail
from scd_stream.config import Config
from scd_stream.console.activity import INITIAL_MESSAGE_COUNTS, Activity, LagSample, get_epoch_minute
from scd_stream.console.invalid_events import InvalidEventStore
from scd_stream.console.job_history import JobEntry, list_jobs
from scd_stream.console.output_tail import ALL_MESSAGES, open_output_tail
from scd_stream.console.replica import Replica, create_replica_directory
from scd_stream.console.state_source import ControlSummary, EmbeddedStateSource, StateSource
from scd_stream.engine.erasures import ERASED_MESSAGE
from scd_stream.engine.message_owners import MessageOwners
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import ScdError
from scd_stream.jobs.session import open_dimension
from scd_stream.model.reports import InvalidRecord
from scd_stream.outputs.messages import MessageDecoder

log = logging.getLogger(__name__)
_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1, 6
_MAX_POLL_SECONDS = 2
"""The next refresh reads the remainder, so that a backlog delays no other data."""
_STALE_SECONDS = 15
_START_TIMEOUT_SECONDS = _STOP_TIMEOUT_SECONDS = 3
_INVALID_BATCH_SIZE = 1000
_ERASED_FIELDS = {"message": ERASED_MESSAGE, "text": None, "raw": None, "key": None, "size": None}


class RefreshLoop(threading.Thread):
    """Calls `refresh` until `stop_event` is set, and then closes `resources`."""

    def __init__(
        self, refresh: Callable[[], None], resources: ExitStack, stop_event: threading.Event, idle_ratio: int = 0
    ) -> None:
        """After each refresh, wait `idle_ratio` times its CPU time, within the minimum and the maximum interval."""
        super().__init__(daemon=True)  # A Kafka call can block for a minute during an outage.
        self._refresh, self._resources, self._stop_event = refresh, resources, stop_event
        self._idle_ratio = idle_ratio
        self.has_run = threading.Event()
        self.refreshed_at: datetime | None = None
        """The start of the last refresh that succeeded."""
        self.error: str | None = None
        self._succeeded_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        return self.error is not None or time.monotonic() - self._succeeded_at > _STALE_SECONDS

    def run(self) -> None:
        with self._resources:
            while not self._stop_event.is_set():
                started_at = time.thread_time()
                self._refresh_once()
                self.has_run.set()
                idle_seconds = min((time.thread_time() - started_at) * self._idle_ratio, _MAX_INTERVAL_SECONDS)
                self._stop_event.wait(max(idle_seconds, _INTERVAL_SECONDS))

    def _refresh_once(self) -> None:
        started_at = datetime.now(UTC)
        try:
            self._refresh()
        except (ScdError, OSError) as error:
            self.error = str(error)
        except Exception as error:  # Its message may contain a row value.
            if self.error is None:
                log.error("A refresh failed with %s.", type(error).__name__)
            self.error = "The console failed to read the dimension. `scd-stream status` may show the cause."
        else:
            self.refreshed_at, self._succeeded_at, self.error = started_at, time.monotonic(), None


class DimensionMonitor:
    """Any thread may read the public attributes, which are replaced rather than modified."""

    def __init__(self, config: Config, stop_event: threading.Event, stack: ExitStack) -> None:
        """Raises ScdError if the dimension cannot be opened. `stack` deletes the replica."""
        self.config, self._decoder = config, MessageDecoder(config)
        with open_dimension(config, stopping=stop_event) as backend:
            self.schema = backend.get_schemas()[-1]
        self.activity, self.control, self.invalid_events = Activity(), ControlSummary(), InvalidEventStore()
        self.has_read_all_invalid = False
        self.state: StateSource = EmbeddedStateSource(config, stop_event)
        self._activity_topics: TopicClient | None = None
        self._state_topics: TopicClient | None = None
        activity_resources, state_resources = ExitStack(), ExitStack()
        if not is_embedded(config):  # A backend is not thread-safe, so each loop has its own.
            self._activity_topics = activity_resources.enter_context(closing(open_backend(config, stop_event))).topics
            backend = state_resources.enter_context(closing(open_backend(config, stop_event)))
            replica = Replica(backend, stack.enter_context(create_replica_directory()))
            self.state, self._state_topics = state_resources.enter_context(closing(replica)), backend.topics
        self._activity_tail = activity_resources.enter_context(
            open_output_tail(config, self._activity_topics, INITIAL_MESSAGE_COUNTS)
        )
        self._invalid_resources = state_resources.enter_context(ExitStack())
        self._invalid_tail: TopicTail | None = None
        self.activity_loop = RefreshLoop(self._refresh_activity, activity_resources, stop_event)
        # While a job runs, opening an embedded state replays its write-ahead log, which would take the job's CPU.
        idle_ratio = 10 if is_embedded(config) else 0
        self.state_loop = RefreshLoop(self._refresh_state, state_resources, stop_event, idle_ratio)

    def list_jobs(self) -> list[JobEntry]:
        return list_jobs(self.activity.jobs, self.control)

    def _refresh_activity(self) -> None:
        activity, current_minute = self.activity.copy(), get_epoch_minute(datetime.now(UTC))
        try:
            for message in self._activity_tail.read_new_messages(_MAX_POLL_SECONDS):
                try:
                    activity.add_message(self._decoder.decode(message), current_minute)
                except ValueError, msgspec.ValidationError:
                    activity.unreadable_count += 1
            if self._activity_topics:
                activity.record_lag(_measure_lag(self.config, self._activity_topics), current_minute)
        finally:
            activity.evict_expired(current_minute)
            self.activity = activity

    def _refresh_state(self) -> None:
        with self.state.refresh_state() as (control, state_reader):
            if self._invalid_tail is None or control.generation != self.control.generation:
                self.has_read_all_invalid = False
                self.invalid_events.delete_all()
                self._invalid_resources.close()
                tail = open_output_tail(self.config, self._state_topics, {"invalid": ALL_MESSAGES})
                self._invalid_tail = self._invalid_resources.enter_context(tail)
            self.control, self.schema = control, state_reader.schema
            self._read_invalid_events(self._invalid_tail, state_reader)

    def _read_invalid_events(self, tail: TopicTail, state_reader: StateReader) -> None:
        started_at, messages = time.monotonic(), []
        try:
            for message in tail.read_new_messages(_MAX_POLL_SECONDS):
                messages.append(message)
                if len(messages) == _INVALID_BATCH_SIZE:
                    batch, messages = messages, []
                    self._store_invalid_events(batch, state_reader)
        finally:
            self._store_invalid_events(messages, state_reader)  # The tail does not yield them again.
        self.has_read_all_invalid = time.monotonic() - started_at < _MAX_POLL_SECONDS

    def _store_invalid_events(self, messages: list[bytes], state_reader: StateReader) -> None:
        erased_indexes: set[int] = set()
        if messages and self.control.generation.erasure_id:  # The topic keeps them until its retention ends.
            owners = MessageOwners(self.config, state_reader.schemas, state_reader.find_erasers)
            erased_indexes = {index for index, _, _ in owners.find_erased(messages)}
        records = []
        for index, message in enumerate(messages):
            with suppress(ValueError, msgspec.ValidationError):
                if (fields := self._decoder.decode(message)).get("_output") == "invalid":
                    fields |= _ERASED_FIELDS if index in erased_indexes else {}
                    records.append(msgspec.convert(fields, InvalidRecord))
        self.invalid_events.add_records(records, state_reader.schema)


def _measure_lag(config: Config, topics: TopicClient) -> LagSample:
    lags, shards = topics.measure_lags(), config.get_internal_topic("shards")
    events = sum(lag.offsets for lag in lags if lag.topic != shards)
    return LagSample(events, round(max((lag.seconds for lag in lags), default=0)))


@contextmanager
def monitor_dimensions(configs: list[Config], stop_event: threading.Event) -> Iterator[list[DimensionMonitor]]:
    """Yield once each monitor has refreshed, or after a few seconds. Sets `stop_event` on exit."""
    with ExitStack() as stack:
        monitors = [DimensionMonitor(config, stop_event, stack) for config in configs]
        loops = [loop for monitor in monitors for loop in (monitor.activity_loop, monitor.state_loop)]
        for loop in loops:
            loop.start()
        try:
            _wait_for_all([loop.has_run.wait for loop in loops], _START_TIMEOUT_SECONDS)
            yield monitors
        finally:
            stop_event.set()
            _wait_for_all([loop.join for loop in loops], _STOP_TIMEOUT_SECONDS)


def _wait_for_all(waits: list[Callable[[float], object]], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for wait in waits:
        wait(max(deadline - time.monotonic(), 0))
