"""Delimits the changelog's transactions, so that a restore recognizes one that is partial, repeated or missing.

Invariants:
- A frame is a header, the writes, and the `ShardMetadata` write. Its number is one above the last complete frame's.
- Compaction keeps only the last header that it has reached. A frame whose header survives has all its values.
- The next owner writes the keys of a discarded frame again, so compaction ends with the committed values.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

from confluent_kafka import Message

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.errors import ScdError
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import METADATA_PREFIX, get_shard_prefix

type Write = tuple[bytes, bytes | None]
_HEADER_PREFIX = b"t"


class FrameHeader(NamedTuple):
    number: int
    value_count: int
    """Tombstones are not counted, since they expire."""
    nonce: bytes


class FrameError(ScdError):
    """The changelog cannot give the committed state, unless compaction overtook the reader."""


_unpack_header = build_unpacker(FrameHeader)


def get_header_key(shard: int) -> bytes:
    return get_shard_prefix(shard) + _HEADER_PREFIX


def _get_stored_number(database: RocksDBStore, shard: int) -> int:
    stored = database.get(get_header_key(shard))
    return _unpack_header(stored).number if stored else 0


def _count_values(writes: list[Write]) -> int:
    return len([key for key, value in writes if value is not None])


def build_frame(
    database: RocksDBStore, shard: int, writes: list[Write], stale_keys: Iterable[bytes] = ()
) -> list[Write]:
    """`writes` ends with the `ShardMetadata` write. `stale_keys` are written again with their stored values."""
    header_key = get_header_key(shard)
    if stale_keys:
        keys = list(set(stale_keys) - {header_key} - {key for key, _ in writes})
        writes = [*zip(keys, database.get_many(keys), strict=True), *writes]
    header = FrameHeader(_get_stored_number(database, shard) + 1, _count_values(writes), os.urandom(8))
    return [(header_key, pack(header)), *writes]


class FrameReader:
    """Filters one partition. Records outside a frame were compacted or have format 1, and pass as they are."""

    def __init__(self, database: RocksDBStore, topic: str, shard: int) -> None:
        self._database, self._topic, self._shard = database, topic, shard
        self._header_key, self._metadata_key = get_header_key(shard), get_shard_prefix(shard) + METADATA_PREFIX
        self.stale_keys: set[bytes] = set()
        """The keys whose last record in the changelog is not their committed value."""
        self.resume_offset: int | None = None
        """The offset of the last complete frame's header. A later restore checks the next frame against it."""
        self._last_header: FrameHeader | None = None
        self._open_header: FrameHeader | None = None
        self._open_offset = 0
        self._buffer: list[Write] = []

    def accept(self, messages: list[Message]) -> list[Write]:
        """Return the writes that take effect with these messages."""
        writes = [(message.key() or b"", message.value()) for message in messages]
        delimiters = {self._header_key, self._metadata_key}
        accepted: list[Write] = []
        start = 0
        for index in [index for index, (key, _) in enumerate(writes) if key in delimiters]:
            key, value = writes[index]
            stop = index + (key == self._metadata_key)
            (self._buffer if self._open_header else accepted).extend(writes[start:stop])
            start = stop
            if key == self._header_key:
                self._open_frame(_unpack_header(value or b""), messages[index].offset() or 0)
            elif self._open_header:
                accepted += self._close_frame(self._open_header)
        (self._buffer if self._open_header else accepted).extend(writes[start:])
        if self._open_header and len(self._buffer) > self._open_header.value_count + 1:
            self._require_values(self._open_header, at_most=True)
        return accepted

    def finish(self) -> None:
        """Discard a partial frame. Call it at the partition's end, after the accepted writes are stored."""
        if self._open_header and self._open_header.number > _get_stored_number(self._database, self._shard) + 1:
            raise self._build_error(f"transaction {self._open_header.number} is partial, and compaction has applied it")
        self._discard_frame()

    def _open_frame(self, header: FrameHeader, offset: int) -> None:
        if self._open_header and header.number > self._open_header.number > (
            self._last_header.number if self._last_header else 0
        ):
            raise self._build_error(f"transaction {self._open_header.number} is partial, and a later one depends on it")
        self._discard_frame()
        if self._last_header and header.number > self._last_header.number + 1:
            raise self._build_error(f"transaction {self._last_header.number + 1} is missing")
        self._open_header, self._open_offset = header, offset
        if self.resume_offset is None:
            self.resume_offset = offset

    def _close_frame(self, header: FrameHeader) -> list[Write]:
        if self._last_header and header.number <= self._last_header.number:
            if header.number == self._last_header.number and header != self._last_header:
                raise self._build_error(f"transaction {header.number} has two different versions")
            self._discard_frame()
            return []
        self._require_values(header)
        writes, self._buffer = self._buffer, []
        self._last_header, self._open_header, self.resume_offset = header, None, self._open_offset
        if self.stale_keys:
            self.stale_keys.difference_update(key for key, _ in writes)
        return writes

    def _require_values(self, header: FrameHeader, *, at_most: bool = False) -> None:
        count = _count_values(self._buffer) - 1
        if count > header.value_count or (count < header.value_count and not at_most):
            raise self._build_error(f"transaction {header.number} has {count} values, not {header.value_count}")

    def _discard_frame(self) -> None:
        self.stale_keys.update(key for key, _ in self._buffer)
        self._open_header, self._buffer = None, []

    def _build_error(self, problem: str) -> FrameError:
        return FrameError(
            f"In {self._topic}/{self._shard}, {problem}: Kafka did not keep a transaction atomic. Processing "
            "stopped to avoid reassigning surrogate keys. See 'A lost internal topic' in docs/runbooks.md."
        )
