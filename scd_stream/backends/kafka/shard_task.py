"""Runs the shards that this worker owns. Input offsets, outputs and the changelog commit in one transaction."""

import logging
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from confluent_kafka import TopicPartition

from scd_stream.backends.kafka.admin import Partition, PendingRequest
from scd_stream.backends.kafka.blocked_partitions import BlockedPartitionMonitor
from scd_stream.backends.kafka.changelog_frames import build_frame
from scd_stream.backends.kafka.changelog_reader import MAX_PROCESS_PAUSE_SECONDS, ChangelogCheckpoint, restore_shards
from scd_stream.backends.kafka.commit_log import CommitRecord
from scd_stream.backends.kafka.confirmation import Confirmations, UnconfirmedError
from scd_stream.backends.kafka.consumer_loop import MAX_TRANSACTION_SECONDS, ConsumerLoop, WorkerContext
from scd_stream.backends.kafka.input_filter import CommitRecordCleaner, InputFilter
from scd_stream.backends.kafka.lost_topic import build_truncated_topic_error, require_same_topic
from scd_stream.backends.kafka.store_purger import StorePurger
from scd_stream.backends.timeouts import get_transaction_timeout
from scd_stream.common.clock import get_current_micros
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES, OutputBuffer, build_encoder_factory
from scd_stream.engine.shard_processor import ShardProcessor, ShardState
from scd_stream.errors import OutageError, ScdError
from scd_stream.model import shard_records
from scd_stream.model.counters import ProcessingCounters
from scd_stream.state.rocksdb_store import RocksDBStore, StoreError

log = logging.getLogger(__name__)
_CHECKPOINT_INTERVAL_SECONDS = 5
_MAX_POLL_RECORDS = 12


@dataclass
class _ShardPartition:
    """The Kafka state of one restored shard."""

    input_filter: InputFilter
    checkpoint: ChangelogCheckpoint
    stale_keys: set[bytes]
    """The keys that the next commit must write to the changelog again."""
    purge_needed: bool = False


class ShardTask(ConsumerLoop):
    name = "shards"

    def __init__(
        self,
        context: WorkerContext,
        database: RocksDBStore,
        partition_counts: dict[str, int],
        on_commit: Callable[[ProcessingCounters], object],
    ) -> None:
        """`partition_counts` has an entry for each topic that the shards write."""
        config = context.config
        self._input_topic, self._changelog_topic = map(config.get_internal_topic, ("shards", "state"))
        super().__init__(context, [self._input_topic], group=f"{config.name}.shards", producer_prefix="shards")
        self._database, self._partition_counts, self._on_commit = database, partition_counts, on_commit
        self._encoder_factory = build_encoder_factory(config)
        self.shards: dict[int, ShardProcessor] = {}
        self.restore_remaining = 0
        self._partitions: dict[int, _ShardPartition] = {}
        self._checked_commits: dict[str, CommitRecord] = {}
        self._cleaner = CommitRecordCleaner(context)
        self._confirmations = Confirmations()
        self._blocked_partition_monitor = BlockedPartitionMonitor(context.admin)
        self._purger = StorePurger(context, database)
        self._next_checkpoint_at = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
        self._wiped_at = float("-inf")

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._purger.cancel_purge()

    def initialize_partitions(self, partitions: set[Partition]) -> Generator[object]:
        admin, dimension, control = self.context.admin, self.context.dimension, self.context.control
        # The previous owner may still commit, until its offsets are stable.
        committed = yield from admin.requests.get_committed_shard_offsets(dimension.identity, partitions, stable=True)
        yield from self.require_topics()
        input_starts = yield from admin.requests.get_start_offsets(partitions)
        yield from control.sync()
        commits = control.copy_commits()
        input_ends = yield from admin.requests.get_high_watermarks(partitions)
        shard_ids = sorted(shard_id for _, shard_id in partitions)
        for progress in restore_shards(admin, self._database, shard_ids, dimension.topic_ids[self._changelog_topic]):
            if progress:
                self.restore_remaining = progress.remaining
                for shard_id, checkpoint in progress.finished.items():
                    partition, stale_keys = (self._input_topic, shard_id), progress.stale_keys[shard_id]
                    shard = ShardProcessor(shard_id, self._database, self.config, self._encoder_factory)
                    self._require_position(shard, committed.get(partition, 0), input_starts[partition])
                    input_filter = InputFilter(self.context, self._database, shard_id, self._confirmations)
                    input_filter.expect_records(commits, input_ends[partition])
                    input_filter.require_expected_records(shard.position)  # Before `--drain` sees it as ready.
                    if stale_keys or partition not in committed:  # Group offsets expire, and lag is read from them.
                        shard.request_commit()
                    self._partitions[shard_id] = _ShardPartition(input_filter, checkpoint, stale_keys)
                    self.shards[shard_id] = shard
                    self.initialized_partitions.add(partition)
            yield progress
        log.info("%s: took over shards %s.", self.config.name, shard_ids)

    def _require_position(self, shard: ShardProcessor, committed_offset: int, start_offset: int) -> None:
        restored = f"the restored state has read {self._input_topic}/{shard.shard_id} up to offset {shard.position}"
        if shard.position < max(committed_offset, start_offset):
            self._confirmations.require_repeat(f"shard {shard.shard_id} lacks state after offset {shard.position}")
        if shard.position < committed_offset:
            evidence = f"{restored}, but the group has committed offset {committed_offset}"
            raise build_truncated_topic_error(self._changelog_topic, evidence)
        if shard.position < start_offset:
            evidence = f"{restored}, but that partition starts at offset {start_offset}"
            raise build_truncated_topic_error(f"{self._input_topic} or {self._changelog_topic}", evidence)

    def require_topics(self) -> PendingRequest[None]:
        """Raise `ScdError` if a topic was deleted, since every transaction that names it would abort."""
        topics = yield from self.context.admin.requests.describe_topics(self._partition_counts)
        for name, topic_id in self.context.dimension.topic_ids.items():
            require_same_topic(name, topic_id, topics.get(name))
        if missing := self._partition_counts.keys() - topics.keys():
            raise ScdError(f"The topic {min(missing)} was deleted. Start again to recreate it.")

    def release_partitions(self, partitions: set[Partition]) -> None:
        for _, shard_id in partitions:
            self.shards.pop(shard_id, None)
            self._partitions.pop(shard_id, None)
            self._purger.forget_shard(shard_id)

    def _run_once(self) -> None:
        try:
            super()._run_once()
        except StoreError as error:
            if not error.is_corruption or time.monotonic() - self._wiped_at < _CHECKPOINT_INTERVAL_SECONDS:
                raise
            self.abort_and_reset()
            self._purger.cancel_purge()
            self._database.delete_all()
            self._wiped_at = time.monotonic()
            raise OutageError(f"The store in {self._database.directory} is corrupt, and will be restored") from None

    def process_transaction(self, poll_timeout: float) -> None:
        if self._purger.is_check_due():
            self._advance_purge(blocking=False)
        deadline = time.monotonic() + MAX_TRANSACTION_SECONDS
        # A transaction that times out is retried with the same work, so slow records must be split to make progress.
        step_deadline = time.monotonic() + get_transaction_timeout(self.config) / 4
        for shard in self.shards.values():
            shard.set_deadline(step_deadline)
            if shard.is_busy and self._can_extend_transaction(deadline):
                shard.process_pending()
                self._produce_output(shard.shard_id, shard.take_output())
                poll_timeout = 0
        self._assign_running_shards()
        while self._can_extend_transaction(deadline + poll_timeout) and (
            batches := self.consumer.poll_batches(_MAX_POLL_RECORDS, poll_timeout)
        ):
            poll_timeout = 0
            for (_, shard_id), messages, next_offset in batches:
                shard = self.shards[shard_id]
                for message in filter(self._partitions[shard_id].input_filter.accept, messages):
                    shard.process(shard_records.decode_record(message.value() or b""))
                shard.advance_position(next_offset)
                self._produce_output(shard_id, shard.take_output())
            self._assign_running_shards()
        self._end_transaction()

    def close_clean(self) -> None:
        try:
            self._advance_purge(blocking=True)
            self._end_transaction(closing=True)
        except (OutageError, UnconfirmedError) as error:
            log.warning("%s: %s. The next owner publishes the last statistics.", self.config.name, error)

    def _advance_purge(self, *, blocking: bool) -> None:
        """Call it between transactions. It may begin the next one."""
        purger, partitions = self._purger, self._partitions
        if self.is_ready:
            idle_shard_ids = (shard_id for shard_id, shard in self.shards.items() if not shard.holds_input)
            purger.start_purge(self.shards, {each: partitions[each].checkpoint.erasure_id for each in idle_shard_ids})
        if purge := purger.finish_purge(blocking=blocking):
            for shard_id in purge.shard_ids:
                partitions[shard_id].checkpoint = partitions[shard_id].checkpoint._replace(erasure_id=purge.erasure_id)
        erasure_ids = {shard_id: partition.checkpoint.erasure_id for shard_id, partition in partitions.items()}
        for shard_id, control_records in purger.take_acknowledgements(erasure_ids).items():
            self.producer.write_control_records(self.context.control.partition[0], control_records)
            self.shards[shard_id].request_commit()

    def _can_extend_transaction(self, deadline: float) -> bool:
        size_bytes = sum(shard.uncommitted_bytes for shard in self.shards.values() if shard.commit_needed)
        return size_bytes < MAX_COMMIT_BYTES and time.monotonic() < deadline

    def _assign_running_shards(self) -> None:
        """Read input only for the shards that would apply it at once."""
        positions = {
            (self._input_topic, shard_id): shard.position
            for shard_id, shard in self.shards.items()
            if shard.state is ShardState.RUNNING
        }
        self.consumer.unassign(self.consumer.positions.keys() - positions.keys())
        self.consumer.assign({key: offset for key, offset in positions.items() if key not in self.consumer.positions})

    def _produce_output(self, shard_id: int, output_buffer: OutputBuffer) -> None:
        for topic, messages in output_buffer.items():
            self.producer.produce(topic, shard_id % self._partition_counts.get(topic, 1), messages)

    def _end_transaction(self, *, closing: bool = False) -> None:
        """Commit the shards that need it, and run the periodic maintenance if it is due."""
        now = get_current_micros()
        for shard_id, shard in self.shards.items():
            self._partitions[shard_id].input_filter.require_expected_records(shard.position)
            shard.emit_statistics_if_due(now, closing=closing)
        checkpoint_due = closing or time.monotonic() > self._next_checkpoint_at
        if checkpoint_due and not closing:
            self._check_commit_records()
            self._blocked_partition_monitor.check_if_due(self.initialized_partitions)
        shards = [shard for shard in self.shards.values() if shard.commit_needed]
        # Requested before the commit, because only its success proves that no other worker had written there.
        changelog_partitions = [(self._changelog_topic, shard.shard_id) for shard in shards]
        changelog_ends = self.context.admin.get_high_watermarks(changelog_partitions) if checkpoint_due else {}
        if shards:
            self._commit(shards)
        if checkpoint_due:
            self._checkpoint_and_purge(changelog_ends)

    def _commit(self, shards: list[ShardProcessor]) -> None:
        producer, changelog_writes = self.producer, []
        # A shard that has pending work shows as one record behind.
        offsets = {(self._input_topic, s.shard_id): s.position - (s.state is not ShardState.RUNNING) for s in shards}
        commits = {shard.shard_id: shard.prepare_commit() for shard in shards}
        # 1. Produce the remaining outputs. After a crash, Kafka aborts them, and the input is processed again.
        for shard_id, commit in commits.items():
            self._produce_output(shard_id, commit.output_buffer)
            producer.write_control_records(self.context.control.partition[0], commit.control_records)
        # 2. Send the input offsets. The group rejects them from a fenced worker, which so never reaches the changelog.
        #    After a crash, the next owner waits until Kafka has aborted them.
        self.send_offsets(offsets)
        # 3. Produce one changelog frame for each shard. After a crash, it is aborted, and a restore skips it.
        for shard_id, commit in commits.items():
            partition = self._partitions[shard_id]
            writes = partition.input_filter.take_writes() + commit.writes
            frame = build_frame(self._database, shard_id, writes, partition.stale_keys)
            partition.stale_keys, partition.purge_needed = set(), True
            producer.produce(self._changelog_topic, shard_id, frame)
            changelog_writes += frame
        # 4. Commit the transaction. After a crash, RocksDB is behind, and the restore reads the frame.
        producer.commit()
        # 5. Write the frames to RocksDB. After a crash, the restore applies them again, which is idempotent.
        self._database.write(changelog_writes)
        for shard in shards:
            shard.post_commit()
            self._on_commit(commits[shard.shard_id].counters)
            if shard.halt_reason:
                log.error("%s", shard.halt_reason)

    def _check_commit_records(self) -> None:
        """Tell each input filter which records to expect. The owner of shard 0 also deletes obsolete commit records."""
        commits = self.context.control.copy_commits()
        if self._partitions and commits != self._checked_commits:
            ends = self.context.admin.get_high_watermarks((self._input_topic, shard_id) for shard_id in self.shards)
            accepted = [
                self._partitions[shard_id].input_filter.expect_records(commits, end_offset)
                for (_, shard_id), end_offset in ends.items()
            ]
            self._checked_commits = commits if all(accepted) else {}
        if 0 in self.shards and (keys := self._cleaner.find_obsolete_keys()):
            self.producer.write_control_records(self.context.control.partition[0], dict.fromkeys(keys))
            self.shards[0].request_commit()

    def _checkpoint_and_purge(self, changelog_ends: dict[Partition, int]) -> None:
        """Advance the changelog checkpoints, and delete the consumed records from the repartition topic."""
        self._next_checkpoint_at, now = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS, time.time()
        consumed = []
        for shard_id, partition in self._partitions.items():
            checkpoint, end_offset = partition.checkpoint, changelog_ends.get((self._changelog_topic, shard_id))
            if end_offset is not None:
                partition.checkpoint = checkpoint._replace(offset=end_offset, time=now)
            elif now - checkpoint.time < MAX_PROCESS_PAUSE_SECONDS:
                partition.checkpoint = checkpoint._replace(time=now)
            if partition.purge_needed:
                consumed.append(TopicPartition(self._input_topic, shard_id, self.shards[shard_id].position))
                partition.purge_needed = False
        self._database.write(entry.checkpoint.to_store_entry(shard_id) for shard_id, entry in self._partitions.items())
        if consumed:
            self.context.admin.requests.client.delete_records(consumed)  # If it fails, a later request covers it.
