"""Passes a shard each committed record once, whatever Kafka exposes, and detects a committed record that is missing."""

import logging
import time

from confluent_kafka import Message

from scd_stream.backends.kafka.admin import COORDINATOR_TIMEOUT_SECONDS, Partition
from scd_stream.backends.kafka.commit_log import COMMIT_PREFIX, COMMIT_RECORD_RETENTION_MICROS, CommitRecord, read_tag
from scd_stream.backends.kafka.confirmation import Confirmations
from scd_stream.backends.kafka.consumer_loop import WorkerContext
from scd_stream.common.clock import get_current_micros
from scd_stream.config import Config
from scd_stream.errors import OutageError, ScdError
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import ShardStore

log = logging.getLogger(__name__)
_RECORD_COUNT_PREFIX = b"w"
_STOP_TIMEOUT_SECONDS = 5


def read_record_counts(store: ShardStore) -> dict[str, int]:
    """Return, by session, how many records the shard has consumed."""
    return {key.decode(): int(value) for key, value in store.open_prefix(_RECORD_COUNT_PREFIX).scan()}


def build_missing_records_error(config: Config, shard: int, session_id: str, indexes: range) -> ScdError:
    return ScdError(
        f"{config.get_internal_topic('shards')}/{shard} lacks records {indexes[0]} to {indexes[-1]} of session "
        f"{session_id}, which were committed: Kafka kept only part of a transaction. To continue without them, start "
        "once with `run --skip-lost`. Then `replay` the recent events, run the interrupted job again, or take a "
        "`snapshot`."
    )


class InputFilter:
    def __init__(
        self, context: WorkerContext, database: RocksDBStore, shard: int, confirmations: Confirmations
    ) -> None:
        self._context, self._control, self._shard = context, context.control, shard
        self._confirmations = confirmations
        self._store = ShardStore(database, shard)
        self._count_store = self._store.open_prefix(_RECORD_COUNT_PREFIX)
        self._record_counts = read_record_counts(self._store)
        self._aborted_session = ""
        self._expected: tuple[dict[str, CommitRecord], int] | None = None

    def accept(self, message: Message) -> bool:
        """Return whether to process `message`. Blocks until the control topic has its transaction's outcome."""
        if (tag := read_tag(message)) is None:
            return True
        session_id, index = tag
        if index < self._record_counts.get(session_id, 0) or not self._is_committed(session_id, index):
            return False
        self._require_count(session_id, index)
        self._record_counts[session_id] = index + 1
        self._count_store.put(session_id.encode(), b"%d" % (index + 1))
        return True

    def expect_records(self, commits: dict[str, CommitRecord], end_offset: int) -> bool:
        """`end_offset` was requested after `commits` were copied. Return False while an earlier check is pending."""
        if is_accepted := self._expected is None:
            self._expected = commits, end_offset
        return is_accepted

    def require_expected_records(self, position: int) -> None:
        """Raise if records are missing at a session's end, where no later record shows the gap."""
        if self._expected is None or position < self._expected[1]:
            return
        commits, self._expected = self._expected[0], None
        for session_id, commit in commits.items():
            if self._control.get_commit(session_id):
                self._require_count(session_id, commit.record_counts.get(self._shard, 0))
        for session_id in [key for key in self._record_counts if not self._control.get_commit(key)]:
            del self._record_counts[session_id]
            self._count_store.put(session_id.encode(), None)

    def take_writes(self) -> list[tuple[bytes, bytes | None]]:
        return self._store.write_buffer.take_writes()

    def _is_committed(self, session_id: str, index: int) -> bool:
        def is_counted() -> bool:
            return index < self._get_count(self._control.get_commit(session_id))

        if is_counted() or session_id == self._aborted_session:
            return is_counted()
        self._control.poll()
        if is_counted():
            return True
        # A writer flushes its commit record before it commits, so that precedes the topic's current end.
        stop_deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for _ in self._control.sync():
            if is_counted():
                return True
            if self._context.stopping.is_set() and time.monotonic() > stop_deadline:
                raise OutageError("The worker is stopping")
        if not is_counted():
            commit = self._control.get_commit(session_id)
            number = commit.number + 1 if commit else 1
            self._confirmations.require_repeat(f"transaction {number} of session {session_id} was aborted")
            self._aborted_session = session_id
            log.warning(
                "%s, shard %d: skipping an aborted transaction of session %s that Kafka exposed.",
                *(self._context.config.name, self._shard, session_id),
            )
        return is_counted()

    def _get_count(self, commit: CommitRecord | None) -> int:
        return commit.record_counts.get(self._shard, 0) if commit else 0

    def _require_count(self, session_id: str, expected_count: int) -> None:
        if (count := self._record_counts.get(session_id, 0)) >= expected_count:
            return
        skipped = self._control.get_skipped_commits()
        if self._get_count(skipped.get(session_id)) < expected_count:
            self._confirmations.require_repeat(f"shard {self._shard} lacks record {count} of session {session_id}")
            missing = range(count, expected_count)
            raise build_missing_records_error(self._context.config, self._shard, session_id, missing)


class CommitRecordCleaner:
    """Finds the old commit records whose records every shard has consumed."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._candidates: set[str] = set()
        self._end_offsets: dict[Partition, int] = {}

    def find_obsolete_keys(self) -> list[str]:
        context, oldest_time = self._context, get_current_micros() - COMMIT_RECORD_RETENTION_MICROS
        commits = context.control.copy_commits().items()
        expired = {session_id for session_id, commit in commits if commit.time < oldest_time and not commit.is_open}
        self._candidates &= expired
        if not expired:
            return []
        if not self._candidates:
            topic = context.config.get_internal_topic("shards")
            self._end_offsets, self._candidates = (
                context.admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS).get_topic_high_watermarks([topic]),
                expired,
            )
        admin = context.admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS)
        committed = admin.get_committed_shard_offsets(context.dimension.identity, self._end_offsets)
        is_consumed = all(committed.get(partition, -1) >= end for partition, end in self._end_offsets.items())
        return [COMMIT_PREFIX + session_id for session_id in self._candidates] if is_consumed else []
