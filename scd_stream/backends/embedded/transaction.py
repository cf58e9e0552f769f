"""Runs the shards in this process. Sending a record is a function call, and a commit is one RocksDB write."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from scd_stream.backends.base import JobTransaction
from scd_stream.backends.embedded.outbox import FileOutbox, Outbox
from scd_stream.backends.embedded.output_check import record_output_epoch
from scd_stream.config import Config
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES, build_encoder_factory
from scd_stream.engine.shard_metadata import read_metadata
from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.errors import GuardError
from scd_stream.model.shard_records import AnyShardRecord
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import LOCAL_PREFIX, ShardStore

CONTROL_PREFIX = LOCAL_PREFIX + b"n"
COMMIT_COUNT_KEY = LOCAL_PREFIX + b"#"


class EmbeddedTransaction(JobTransaction):
    def __init__(self, config: Config, database: RocksDBStore, outbox: Outbox) -> None:
        self.config, self._database, self._outbox = config, database, outbox
        self._encoder_factory = build_encoder_factory(config)
        self._shards: dict[int, ShardProcessor] = {}
        self._control_records: dict[str, bytes | None] = {}
        self._state_writes: list[tuple[bytes, bytes | None]] = []
        self._lines: defaultdict[str, list[bytes]] = defaultdict(list)
        self._commit_count = int.from_bytes(database.get(COMMIT_COUNT_KEY) or b"")
        self._flush_executor = ThreadPoolExecutor(1)
        """Appends one commit's messages to the output files while the next commit's records are processed."""
        self._pending_flush = self._flush_executor.submit(outbox.recover, self._commit_count)
        self._pending_flush.result()

    def send(self, shard: int, record: AnyShardRecord) -> None:
        self._get_shard(shard).process(record)

    def publish(self, topic: str, value: bytes) -> None:
        self._lines[topic].append(value)

    def write_control_record(self, key: str, value: bytes | None) -> None:
        self._control_records[key] = value

    def write_state(self, shard: int, writes: list[tuple[bytes, bytes | None]]) -> None:
        self._state_writes += writes

    def is_full(self) -> bool:
        return sum(shard.uncommitted_bytes for shard in self._shards.values()) > MAX_COMMIT_BYTES

    def commit(self) -> None:
        self._commit_once()
        self._process_pending()
        for shard in self._shards.values():
            if shard.halt_reason:
                raise GuardError(shard.halt_reason)

    def _commit_once(self) -> None:
        # 1. Collect the writes and messages in memory. A crash loses only uncommitted work.
        shards = [shard for shard in self._shards.values() if shard.commit_needed]
        self._commit_count += 1
        writes = self._collect_writes(shards)
        # 2. Journal the messages under the commit's number. After a crash, recovery discards this journal.
        self._pending_flush.result()
        pending_appends = self._outbox.write_journal(self._commit_count, self._lines)
        # 3. Write the state and that number atomically: the commit point. After a crash, recovery flushes the journal.
        self._database.write([*writes, (COMMIT_COUNT_KEY, self._commit_count.to_bytes(8))])
        for shard in shards:
            shard.post_commit()
        if isinstance(self._outbox, FileOutbox):
            record_output_epoch(self.config, self._control_records.items())
        # 4. Append the messages to the output files. After a crash, recovery rewrites them at the same offsets.
        self._pending_flush = self._flush_executor.submit(self._outbox.flush, pending_appends)
        self._control_records.clear()
        self._lines.clear()

    def _collect_writes(self, shards: list[ShardProcessor]) -> list[tuple[bytes, bytes | None]]:
        """Return the store's writes, and move the output messages of `shards` to `_lines`."""
        writes, self._state_writes = self._state_writes, []
        for shard in shards:
            commit = shard.prepare_commit()
            writes += commit.writes
            self._control_records |= commit.control_records
            for topic, messages in commit.output_buffer.items():
                self._lines[topic] += [value for _, value in messages]
        writes += [(CONTROL_PREFIX + key.encode(), value) for key, value in self._control_records.items()]
        return writes

    def _process_pending(self) -> None:
        while busy_shards := [shard for shard in self._shards.values() if shard.is_busy]:
            for shard in busy_shards:
                shard.process_pending()
                if self.is_full():
                    break
            self._commit_once()

    def _get_shard(self, shard_id: int) -> ShardProcessor:
        if shard_id not in self._shards:
            self._shards[shard_id] = ShardProcessor(shard_id, self._database, self.config, self._encoder_factory)
        return self._shards[shard_id]

    def resume_shards(self) -> bool:
        """Finish the shards' pending work. Return False if a shard is halted."""
        for shard_id in range(self.config.shards):
            if read_metadata(ShardStore(self._database, shard_id)).has_work:
                self._get_shard(shard_id)
        self._process_pending()
        self._pending_flush.result()  # The command may read an output, as `replay --invalid` does.
        return not any(shard.halt_reason for shard in self._shards.values())

    def open_shards(self) -> list[ShardProcessor]:
        return [self._get_shard(shard_id) for shard_id in range(self.config.shards)]

    def close(self) -> None:
        with self._flush_executor:
            self._pending_flush.result()
