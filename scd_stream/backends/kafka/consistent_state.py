"""Builds a copy of all shards that includes exactly the input up to one set of source offsets, while workers run.

1. Restore the changelog. Each shard is then at its own, earlier position in the repartition topic.
2. Read the control topic. This *cut* has the source offsets, and counts the shard records that they produced.
3. Process the counted records that the restored shards have not seen.

The cut is valid only if its records are a prefix of each partition. Otherwise the copy would process records in
another order than the workers, and allocate other surrogate keys. Overlapping transactions of several workers can
prevent that indefinitely, so each further attempt asks intake to pause.
"""

import logging
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, TYPE_CHECKING

from confluent_kafka import Message

from scd_stream.backends.kafka.admin import Partition
from scd_stream.backends.kafka.commit_log import CommitRecord, read_tag
from scd_stream.backends.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer
from scd_stream.backends.kafka.consumer_loop import MAX_TRANSACTION_SECONDS
from scd_stream.backends.kafka.input_filter import build_missing_records_error, read_record_counts
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.common.retry import RetryPolicy
from scd_stream.engine.catch_up import catch_up_shard
from scd_stream.engine.shard_metadata import read_metadata
from scd_stream.errors import OutageError
from scd_stream.model.shard_records import AnyShardRecord, decode_record
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import ShardStore

if TYPE_CHECKING:
    from scd_stream.backends.kafka.backend import KafkaBackend

log = logging.getLogger(__name__)
_RETRY_POLICY = RetryPolicy(0.1, 2, max_attempts=10)
_PAUSE_DELAY_SECONDS = 3 * MAX_TRANSACTION_SECONDS
"""The time for intake to see the pause request, and to commit its open transactions."""
_MAX_POLL_RECORDS = 50


class _InvalidCutError(OutageError):
    def __init__(self) -> None:
        super().__init__(
            "No consistent point was found, because several jobs or workers of an earlier release are writing "
            "at once. Run the backup again when they have ended."
        )


class _ShardTail:
    """Selects the records of one partition that the cut counts and the restored shard lacks, into a file."""

    def __init__(
        self, store: ShardStore, shard: int, commits: dict[str, CommitRecord], end_offset: int, file: IO[bytes]
    ) -> None:
        self.shard, self._end_offset, self._file = shard, end_offset, file
        self._position = read_metadata(store).position
        self.consumed_counts = Counter(read_record_counts(store))
        self.cut_counts = Counter({key: commit.record_counts.get(shard, 0) for key, commit in commits.items()})
        self._uncounted_sessions: set[str] = set()
        self.overtaken_sessions: set[str] = set()
        """The sessions that have a record outside the cut, before a record inside it."""
        self.has_untagged_records = False

    def add_message(self, message: Message) -> None:
        if not self._position <= (message.offset() or 0) < self._end_offset:
            return
        if tag := read_tag(message):
            session_id, index = tag
            if index >= self.cut_counts[session_id]:
                self._uncounted_sessions.add(session_id)
                return
            if index < self.consumed_counts[session_id]:
                return
            self.consumed_counts[session_id] += 1
            self.overtaken_sessions |= self._uncounted_sessions
        else:
            self.has_untagged_records = True
        value = message.value() or b""
        self._file.write(len(value).to_bytes(4) + value)

    def iter_records(self) -> Iterator[AnyShardRecord]:
        self._file.seek(0)
        while size := int.from_bytes(self._file.read(4)):
            yield decode_record(self._file.read(size))


class ConsistentStateBuilder:
    def __init__(self, backend: KafkaBackend, database: RocksDBStore, on_progress: Callable[[float], None]) -> None:
        self._backend, self._database, self._on_progress = backend, database, on_progress
        self._config, self._admin, self._control = backend.config, backend.admin, backend.control.cache
        self._topic = self._config.get_internal_topic("shards")
        self._stores = [ShardStore(database, shard) for shard in range(self._config.shards)]
        self._needs_pause = False

    def build_state(self) -> dict[str, bytes]:
        """Fill the database, and return the control records of the cut."""
        self._backend.restore_state(self._database, range(self._config.shards), self._on_progress)
        with ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(prefix="scd-stream-")) for _ in self._stores]
            control_records, tails = _RETRY_POLICY.call(lambda: self._read_cut(files))
            if any(file.tell() for file in files) and not self._backend.has_workers():
                log.warning(
                    "The backup includes input that no worker has processed. A restore publishes no messages for it. "
                    "To publish them, drain %s. See 'More shards' in docs/runbooks.md.",
                    self._topic,
                )
            for tail in tails:
                catch_up_shard(self._config, self._database, tail.shard, tail.iter_records())
        return control_records

    def _read_cut(self, files: Sequence[IO[bytes]]) -> tuple[dict[str, bytes], list[_ShardTail]]:
        admin, control = self._admin, self._control
        starts = admin.get_start_offsets([(self._topic, shard) for shard in range(self._config.shards)])
        with closing(PartitionConsumer(self._config)) as consumer:
            # Workers purge the records that they have processed, so start to fetch before the last restore.
            consumer.assign(
                {key: max(start, read_metadata(self._stores[key[1]]).position) for key, start in starts.items()}
            )
            self._backend.restore_state(self._database, range(self._config.shards))
            if self._needs_pause:
                self._set_intake_pause(uuid.uuid4().hex)
                time.sleep(_PAUSE_DELAY_SECONDS)
            admin.wait(control.sync())
            control_records, commits = control.read_records(""), control.copy_commits()
            ends = admin.get_high_watermarks(starts)
            if self._needs_pause:
                self._set_intake_pause(None)
            tails = []
            for shard, (store, file) in enumerate(zip(self._stores, files, strict=True)):
                file.seek(0)
                file.truncate()
                tails.append(_ShardTail(store, shard, commits, ends[self._topic, shard], file))
            self._read_tails(consumer, ends, tails)
        admin.wait(control.sync())
        if not all(self._is_prefix(tail, control_records) for tail in tails):
            self._needs_pause = True
            raise _InvalidCutError
        for tail in tails:
            self._require_complete(tail)
        return control_records, tails

    def _set_intake_pause(self, request_id: str | None) -> None:
        transaction = self._backend.open_transaction("backup")
        transaction.put_intake_pause(request_id)
        transaction.commit()

    def _read_tails(self, consumer: PartitionConsumer, ends: dict[Partition, int], tails: list[_ShardTail]) -> None:
        timer = start_broker_timer(self._config, f"reading {self._topic}")
        while True:
            consumer.unassign([key for key, position in consumer.positions.items() if position >= ends[key]])
            if not consumer.positions:
                return
            timer.check(dict(consumer.positions))
            try:
                batches = consumer.poll_batches(_MAX_POLL_RECORDS, 0.05)
            except OffsetOutOfRangeError:
                self._needs_pause = True
                raise OutageError(f"The workers purged {self._topic} before the backup read it. Try again.") from None
            for (_, shard), messages, _ in batches:
                for message in messages:
                    tails[shard].add_message(message)

    def _is_prefix(self, tail: _ShardTail, control_records: dict[str, bytes]) -> bool:
        """A record that no later commit counts either is of an aborted transaction, which workers skip too."""
        # Format 1 counts no records, so the cut is exact only if nothing has committed since.
        if tail.has_untagged_records and self._control.read_records("") != control_records:
            return False
        return not any(
            commit.record_counts.get(tail.shard, 0) > tail.cut_counts[session_id]
            for session_id in tail.overtaken_sessions
            if (commit := self._control.get_commit(session_id))
        )

    def _require_complete(self, tail: _ShardTail) -> None:
        skipped = self._control.get_skipped_commits()
        for session_id, expected_count in tail.cut_counts.items():
            count, commit = tail.consumed_counts[session_id], skipped.get(session_id)
            if count < expected_count > (commit.record_counts.get(tail.shard, 0) if commit else 0):
                raise build_missing_records_error(self._config, tail.shard, session_id, range(count, expected_count))
