"""The Kafka backend, as a command sees it: it sends records to the shards' topic, and workers process them."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from scd_stream.backends.base import Backend, ConsistentState, JobTransaction
from scd_stream.backends.kafka.admin import COORDINATOR_TIMEOUT_SECONDS, KafkaAdmin
from scd_stream.backends.kafka.changelog_reader import restore_shards
from scd_stream.backends.kafka.consistent_state import ConsistentStateBuilder
from scd_stream.backends.kafka.control_store import KafkaControlStore, SyncedControlStore
from scd_stream.backends.kafka.job_transaction import KafkaJobTransaction
from scd_stream.backends.kafka.lost_offsets import find_lost_offsets
from scd_stream.backends.kafka.store_purger import delete_unused_caches
from scd_stream.backends.kafka.topic_client import KafkaTopicClient
from scd_stream.backends.kafka.topics import build_topic_specs, ensure_topics, require_internal_topics
from scd_stream.backends.kafka.watchdog import WorkerWatchdog
from scd_stream.backends.status import InputStatus, ShardStatus
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.backends.topic_client import PartitionLag
from scd_stream.config import Config
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import GuardError, OutageError, ScdError
from scd_stream.model.shard_records import JobPhase, ShardResponse
from scd_stream.state.rocksdb_store import RocksDBStore, open_temporary_store

log = logging.getLogger(__name__)


class KafkaBackend(Backend):
    control: SyncedControlStore
    topics: KafkaTopicClient

    def __init__(
        self, config: Config, stop_event: threading.Event | None = None, control_cache: KafkaControlStore | None = None
    ) -> None:
        """The caller remains responsible for closing `control_cache`."""
        self.config, self._stop_event = config, stop_event or threading.Event()
        self.admin = KafkaAdmin(config)
        """Ignores `stop_event`, since a worker's tasks share it and still commit while they shut down."""
        self._stoppable_admin = self.admin.with_stop_event(self._stop_event)
        self.control = SyncedControlStore(self._stoppable_admin, control_cache)
        self.topics = KafkaTopicClient(self.admin, self.control)
        self._transaction: KafkaJobTransaction | None = None

    def open_transaction(self, writer_name: str) -> JobTransaction:
        self.close_producer()
        self._transaction = KafkaJobTransaction(self.config, writer_name, self.control, self._stop_event)
        return self._transaction

    def close_producer(self) -> None:
        """Close the current transaction, so that a long-running process holds no idle producer."""
        transaction, self._transaction = self._transaction, None
        if transaction:
            transaction.close()

    def ensure_outputs(self, identity: str) -> dict[str, str]:
        internal_topics = require_internal_topics(self.admin, self.control)
        topics = ensure_topics(self.admin, build_topic_specs(self.config))
        return {name: topics[name].id for name in internal_topics}

    def wait_for_responses(
        self, job_id: str, phase: JobPhase, on_poll: Callable[[], None] = lambda: None
    ) -> list[ShardResponse]:
        cache, shard_count = self.control.cache, self.config.shards
        self._wait_until(
            lambda: cache.count_responses(job_id, phase) >= shard_count or not cache.get_job(job_id), on_poll
        )
        if len(responses := cache.list_responses(job_id, phase)) < shard_count:
            raise ScdError(f"A worker finished the job {job_id} as abandoned. Its result is on `audit`.")
        return responses

    def wait_for_source_end(self) -> None:
        end_offsets = self._stoppable_admin.get_topic_high_watermarks(self.config.event_topics)
        self._wait_until(lambda: self.control.cache.has_reached_offsets(end_offsets))

    def purge_erased_values(self) -> None:
        """Each running worker purges its own store, and one that is not running does so when it starts."""
        delete_unused_caches(self.config)
        if self.has_workers():
            self._wait_until(lambda: not self.control.cache.count_unpurged_shards(self.config.shards))

    def has_workers(self) -> bool:
        return self._stoppable_admin.has_members(f"{self.config.name}.shards")

    def _wait_until(self, is_done: Callable[[], bool], on_poll: Callable[[], None] = lambda: None) -> None:
        admin, cache = self._stoppable_admin, self.control.cache
        admin.wait(cache.sync())
        watchdog = WorkerWatchdog(admin, cache)
        while not is_done():
            admin.check_limits()
            for halt_reason in cache.get_halt_reasons().values():
                raise GuardError(f"{halt_reason} The records that this command sent stay queued until then.")
            try:
                cache.poll(0.05)
            except OutageError as error:
                log.warning("%s Trying again.", error)
            watchdog.check()
            on_poll()

    @contextmanager
    def open_state_reader(
        self, shards: Iterable[int] | None = None, cache: RocksDBStore | None = None
    ) -> Iterator[StateReader]:
        shard_ids = list(range(self.config.shards) if shards is None else shards)
        with ExitStack() as stack:
            cache = cache or stack.enter_context(open_temporary_store())
            self.restore_state(cache, shard_ids)
            # Read the schemas last, so that they include every version that the state was written under.
            yield StateReader(cache, self.get_schemas(), shard_ids)

    @contextmanager
    def open_consistent_state(self, on_progress: Callable[[float], None]) -> Iterator[ConsistentState]:
        with open_temporary_store() as database:
            yield ConsistentState(database, ConsistentStateBuilder(self, database, on_progress).build_state())

    def restore_state(
        self, cache: RocksDBStore, shard_ids: Iterable[int], on_progress: Callable[[float], None] = lambda _: None
    ) -> None:
        """Update `cache` from the changelog. `on_progress` receives the fraction that has been read."""
        dimension = self.get_dimension()
        assert dimension, "the dimension must exist"
        changelog = self.config.get_internal_topic("state")
        timer, offset_count = start_broker_timer(self.config, f"reading {changelog}"), 1
        for progress in restore_shards(self.admin, cache, shard_ids, dimension.topic_ids[changelog]):
            self._stoppable_admin.check_limits()
            timer.check(progress and progress.remaining)
            if progress:
                offset_count = max(offset_count, progress.remaining)
                on_progress(1 - progress.remaining / offset_count)

    def get_progress(self) -> tuple[list[ShardStatus], list[InputStatus]]:
        config, halt_reasons = self.config, self.control.get_halt_reasons()
        shards = [ShardStatus(index, halt_reasons.get(index)) for index in range(self.get_schemas()[-1].shards)]
        lags = self.topics.measure_lags()  # First, since it retries while a coordinator is moving.
        groups = [f"{config.name}.{task}" for task in ("shards", "intake", *(["facts"] if config.fact_topics else []))]
        groups += [f"{config.name}.joins"] if config.joined_topics else []
        owners = self.admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS).get_assignments(groups)
        losses = find_lost_offsets(self.admin, self.control.cache)
        deleted_partitions = losses.keys() - {(lag.topic, lag.partition) for lag in lags}
        inputs = []
        for lag in [*lags, *(PartitionLag(*partition, 0) for partition in sorted(deleted_partitions))]:
            owner = owners.get((lag.topic, lag.partition))
            if lag.topic != config.get_internal_topic("shards"):
                loss = losses.get((lag.topic, lag.partition))
                inputs.append(InputStatus(lag.topic, lag.partition, owner, lag.offsets, lag.seconds, bool(loss), loss))
            elif lag.partition < len(shards):
                shard = shards[lag.partition]
                shard.owner, shard.lag_records, shard.lag_seconds = owner, lag.offsets, lag.seconds
        return shards, inputs

    def close(self) -> None:
        self.close_producer()
        self.control.close()
