"""Restores a local store from the changelog `<name>.state`. The store is only a cache of that topic."""

import logging
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import Message

from scd_stream.backends.kafka import topics
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.kafka.changelog_frames import FrameError, FrameReader
from scd_stream.backends.kafka.consumer import PartitionConsumer
from scd_stream.backends.kafka.lost_topic import build_truncated_topic_error, require_same_topic
from scd_stream.backends.kafka.restore_buffer import RestoreBuffer
from scd_stream.common.serde import build_unpacker, pack
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import LOCAL_PREFIX, METADATA_PREFIX, SCHEMA_PREFIX, get_shard_prefix

log = logging.getLogger(__name__)
MAX_PROCESS_PAUSE_SECONDS = 600
"""The maximum age of a checkpoint that a worker may refresh without committing a transaction.

After a longer pause the shard may have been reassigned. It is also subtracted from `delete.retention.ms / 2` when a
checkpoint is validated.
"""
_MAX_POLL_RECORDS = 1000  # More would not stay in the CPU's cache.
_MAX_BUFFERED_BYTES = 32 << 20
_READ_AHEAD_OFFSETS = 30_000
_CONSUMER_DEFAULTS = {
    # The consumer keeps fetching while a buffer is flushed, and a finished partition's fetch does not delay the next.
    "queued.max.messages.kbytes": 16 << 10,
    "fetch.queue.backoff.ms": 2,
    "fetch.wait.max.ms": 10,
}
_STALL_WARNING_SECONDS = 60


class ChangelogCheckpoint(NamedTuple):
    """The store contains a shard's changelog up to at least `offset`. Applying a part again is idempotent."""

    topic_id: str
    offset: int
    time: float
    """When the store was last known to be complete, in seconds since the epoch."""
    erasure_id: str = ""
    """The latest `erase` job whose values have been purged from the shard's records in the store's files."""

    def to_store_entry(self, shard: int) -> tuple[bytes, bytes]:
        return _build_checkpoint_key(shard), pack(self)


class RestoreProgress(NamedTuple):
    finished: dict[int, ChangelogCheckpoint]
    """The shards that this step finished."""
    remaining: int
    """Offsets still to read."""
    stale_keys: dict[int, set[bytes]]
    """For each finished shard, the keys that its owner must write to the changelog again."""


_unpack_checkpoint = build_unpacker(ChangelogCheckpoint)


def _build_checkpoint_key(shard: int) -> bytes:
    return LOCAL_PREFIX + b"c" + get_shard_prefix(shard)


def read_checkpoint(database: RocksDBStore, shard: int) -> ChangelogCheckpoint | None:
    stored = database.get(_build_checkpoint_key(shard))
    return _unpack_checkpoint(stored) if stored else None


def delete_shard(database: RocksDBStore, shard: int) -> None:
    database.write([(_build_checkpoint_key(shard), None)])
    if database.scan(get_shard_prefix(shard), limit=1):
        database.delete_range(get_shard_prefix(shard), get_shard_prefix(shard + 1))


def restore_shards(
    admin: KafkaAdmin, database: RocksDBStore, shards: Iterable[int], topic_id: str
) -> Generator[RestoreProgress | None]:
    """Restore `shards`, yielding instead of blocking. Each ends on a transaction boundary, even during writes."""
    topic = admin.config.get_internal_topic("state")
    require_same_topic(topic, topic_id, (yield from admin.requests.describe_topics([topic])).get(topic))
    partitions = [(topic, shard) for shard in shards]
    starts = yield from admin.requests.get_start_offsets(partitions)
    ends = yield from admin.requests.get_high_watermarks(partitions)
    for (_, shard), start in starts.items():
        if start > 0 and start == ends[topic, shard]:
            raise build_truncated_topic_error(topic, f"partition {shard} is empty, and starts at offset {start}, not 0")
    tombstone_retention_seconds = topics.get_tombstone_retention_seconds(
        (yield from admin.requests.get_topic_settings([topic]))[topic]
    )
    checkpoints = {
        shard: _load_valid_checkpoint(
            database, shard, topic_id, range(starts[topic, shard], end + 1), tombstone_retention_seconds
        )
        for (_, shard), end in ends.items()
    }
    frames = {shard: FrameReader(database, topic, shard) for shard in checkpoints}
    buffers = {shard: RestoreBuffer(database, shard) for shard in checkpoints}
    errors: set[str] = set()
    last_remaining: dict[int, int] = {}
    progressed_at = time.monotonic()
    with closing(PartitionConsumer(admin.config, _CONSUMER_DEFAULTS)) as consumer:
        done = [shard for shard, checkpoint in checkpoints.items() if checkpoint.offset >= ends[topic, shard]]
        while True:
            consumer.unassign((topic, shard) for shard in done)
            for shard in done:
                # A shard's first record is its first schema version, which compaction never removes.
                if starts[topic, shard] and not database.get(get_shard_prefix(shard) + SCHEMA_PREFIX + (1).to_bytes(4)):
                    evidence = f"partition {shard} starts at offset {starts[topic, shard]}, after its first schema"
                    raise build_truncated_topic_error(topic, evidence)
            finished = {shard: checkpoints.pop(shard)._replace(time=time.time()) for shard in done}
            database.write(checkpoint.to_store_entry(shard) for shard, checkpoint in finished.items())
            remaining = {
                shard: max(ends[topic, shard] - consumer.positions.get((topic, shard), checkpoint.offset), 0)
                for shard, checkpoint in checkpoints.items()
            }
            yield RestoreProgress(
                finished, sum(remaining.values()), {shard: frames[shard].stale_keys for shard in finished}
            )
            if not checkpoints:
                return
            if remaining != last_remaining:
                last_remaining, progressed_at = remaining, time.monotonic()
            elif time.monotonic() - progressed_at > _STALL_WARNING_SECONDS:
                progressed_at = time.monotonic()
                log.warning(
                    "Reading %s makes no progress. See 'Hanging transactions' in docs/troubleshooting.md.", topic
                )
            unassigned = [shard for shard in _select_next_shards(remaining) if (topic, shard) not in consumer.positions]
            consumer.assign({(topic, shard): checkpoints[shard].offset for shard in unassigned})
            try:
                done = _restore_batch(
                    consumer, buffers, checkpoints, frames, {shard: end for (_, shard), end in ends.items()}
                )
            except FrameError as error:
                # If compaction overtook the consumer, it has by now removed the frame that the check relied on.
                if str(error) in errors:
                    raise
                errors.add(str(error))
                consumer.unassign(list(consumer.positions))
                done, frames = [], {shard: FrameReader(database, topic, shard) for shard in checkpoints}


def _select_next_shards(remaining: dict[int, int]) -> Iterator[int]:
    """Restore large shards sequentially, so that the first can start early and RocksDB has less to merge."""
    offset_count = 0
    for shard, offsets in remaining.items():
        if offset_count < _READ_AHEAD_OFFSETS:
            yield shard
        offset_count += offsets


def _load_valid_checkpoint(
    database: RocksDBStore, shard: int, topic_id: str, offsets: range, tombstone_retention_seconds: float
) -> ChangelogCheckpoint:
    checkpoint = read_checkpoint(database, shard)
    is_recent = (
        checkpoint is not None
        and 0 <= time.time() - checkpoint.time < tombstone_retention_seconds / 2 - MAX_PROCESS_PAUSE_SECONDS
    )
    if checkpoint and is_recent and checkpoint.topic_id == topic_id and checkpoint.offset in offsets:
        return checkpoint
    delete_shard(database, shard)
    return ChangelogCheckpoint(topic_id, offsets.start, time.time())


def _restore_batch(
    consumer: PartitionConsumer,
    buffers: dict[int, RestoreBuffer],
    checkpoints: dict[int, ChangelogCheckpoint],
    frames: dict[int, FrameReader],
    ends: dict[int, int],
) -> list[int]:
    """Buffer one batch of the changelog. Return the shards that have reached `ends`, whose buffers are flushed."""
    done = []
    for (_, shard), messages, next_offset in consumer.poll_batches(_MAX_POLL_RECORDS, 0.02):
        if next_offset >= ends[shard]:
            if not messages or next_offset > (messages[-1].offset() or 0) + 1:
                done.append(shard)  # The partition's stable end, which no transaction straddles.
            elif (last_index := _find_last_transaction_end(shard, messages, ends[shard])) is not None:
                messages, next_offset = messages[: last_index + 1], (messages[last_index].offset() or 0) + 1
                done.append(shard)
        writes, resume_offset = frames[shard].accept(messages), frames[shard].resume_offset
        checkpoints[shard] = checkpoints[shard]._replace(offset=next_offset if resume_offset is None else resume_offset)
        buffers[shard].add(writes)
        if shard in done:
            buffers[shard].flush(checkpoints[shard].to_store_entry(shard))
            frames[shard].finish()
    if sum(buffer.size_bytes for buffer in buffers.values()) > _MAX_BUFFERED_BYTES:
        shard = max(buffers, key=lambda shard: buffers[shard].size_bytes)
        buffers[shard].flush(checkpoints[shard].to_store_entry(shard))
    return done


def _find_last_transaction_end(shard: int, messages: list[Message], end: int) -> int | None:
    """Return the index of the last `ShardMetadata` write, which ends a transaction, unless it is before `end`."""
    last_key = get_shard_prefix(shard) + METADATA_PREFIX
    index = next((index for index in reversed(range(len(messages))) if messages[index].key() == last_key), None)
    return index if index is not None and (messages[index].offset() or 0) + 1 >= end else None
