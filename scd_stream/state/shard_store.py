"""One shard's key range in RocksDB, with its uncommitted writes.

A key is the shard number in two bytes, a one-letter prefix, and the rest. The changelog has the same keys and values. A
member's records are under its business key in MEMBER_PREFIX and PAGE_PREFIX. The business key is also a value in
MEMBER_INDEX_PREFIX.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from scd_stream.state.prefixes import PREFIX_SCOPES
from scd_stream.state.rocksdb_store import RocksDBStore

MEMBER_PREFIX: Final = b"h"
PAGE_PREFIX: Final = b"p"
ERASURE_PREFIX: Final = b"e"
ERASED_KEY_PREFIX: Final = b"g"
SCHEMA_PREFIX: Final = b"d"
TABLE_EVENT_PREFIX: Final = b"k"
MEMBER_INDEX_PREFIX: Final = b"n"
SEEN_BITMAP_PREFIX: Final = b"b"
QUEUE_PREFIX: Final = b"q"
METADATA_PREFIX: Final = b"s"
_VALUE_PART_PREFIX: Final = b"x"
LOCAL_PREFIX: Final = b"\xff\xff"
"""Keys that belong to no shard and never reach the changelog."""

_MAX_PART_BYTES = 512 << 10
_MAX_JOINED_BYTES = 16 << 20
_SPLIT_VALUE_MARKER = 0xC1  # No MessagePack value starts with this byte.


def get_shard_prefix(shard: int) -> bytes:
    return shard.to_bytes(2)


class WriteBuffer(dict[bytes, bytes | None]):
    """The uncommitted writes. A value of None deletes its key."""

    size_bytes = 0
    """The total size of the values written."""

    def take_writes(self) -> list[tuple[bytes, bytes | None]]:
        writes, self.size_bytes = list(self.items()), 0
        self.clear()
        return writes


class PrefixedStore:
    """The keys under one prefix. `get` sees uncommitted writes. A value too large for a Kafka message is split."""

    def __init__(self, database: RocksDBStore, prefix: bytes, write_buffer: WriteBuffer) -> None:
        self._database, self._prefix, self._write_buffer = database, prefix, write_buffer
        self._part_counts: dict[bytes, int] = {}

    def get(self, key: bytes) -> bytes | None:
        value = self._read(self._prefix + key)
        return self._join_parts(key, value) if value and value[0] == _SPLIT_VALUE_MARKER else value

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        write_buffer, full_keys = self._write_buffer, list(map(self._prefix.__add__, keys))
        stored = iter(self._database.get_many([key for key in full_keys if key not in write_buffer]))
        values = [write_buffer[key] if key in write_buffer else next(stored) for key in full_keys]
        for index, value in enumerate(values):
            if value and value[0] == _SPLIT_VALUE_MARKER:
                values[index] = self._join_parts(keys[index], value)
        return values

    def scan(self, after: bytes = b"", limit: int = 2**62) -> list[tuple[bytes, bytes]]:
        """Return committed entries only. With a `limit`, also stop once the split values are large."""
        entries, joined_bytes = self._database.scan(self._prefix, after, limit), 0
        for index in [index for index, (_, value) in enumerate(entries) if value[0] == _SPLIT_VALUE_MARKER]:
            if limit < 2**62 and joined_bytes > _MAX_JOINED_BYTES:
                return entries[:index]
            key, marker = entries[index]
            entries[index] = key, self._join_parts(key, marker)
            joined_bytes += len(entries[index][1])
        return entries

    def list_uncommitted_keys(self) -> list[bytes]:
        prefix = self._prefix
        return [key[len(prefix) :] for key, value in self._write_buffer.items() if value and key.startswith(prefix)]

    def iter_entries(self, after: bytes = b"", batch_size: int = 2000) -> Iterator[tuple[bytes, bytes]]:
        while entries := self.scan(after, batch_size):
            yield from entries
            after = entries[-1][0]

    def put(self, key: bytes, value: bytes | None) -> None:
        """Buffer a write. If the old value may be split, `key` must have been read first, so that its parts are
        deleted.
        """
        self._write_buffer.size_bytes += len(value or b"")
        if self._part_counts:
            for part_index in range(self._part_counts.pop(key, 0)):
                self._write_buffer[self._build_part_key(key, part_index)] = None
        if value is not None and len(value) > _MAX_PART_BYTES:
            starts = range(0, len(value), _MAX_PART_BYTES)
            for part_index, start in enumerate(starts):
                self._write_buffer[self._build_part_key(key, part_index)] = value[start : start + _MAX_PART_BYTES]
            self._part_counts[key] = len(starts)
            value = bytes([_SPLIT_VALUE_MARKER]) + len(starts).to_bytes(4)
        self._write_buffer[self._prefix + key] = value

    def put_all(self, keys: Iterable[bytes], values: list[bytes]) -> None:
        sizes = list(map(len, values))
        if self._part_counts or max(sizes, default=0) > _MAX_PART_BYTES:
            for key, value in zip(keys, values, strict=True):
                self.put(key, value)
        else:
            self._write_buffer.size_bytes += sum(sizes)
            self._write_buffer.update(zip(map(self._prefix.__add__, keys), values, strict=True))

    def _read(self, key: bytes) -> bytes | None:
        return self._write_buffer[key] if key in self._write_buffer else self._database.get(key)

    def _join_parts(self, key: bytes, marker: bytes) -> bytes:
        self._part_counts[key] = count = int.from_bytes(marker[1:])
        return b"".join(self._read(self._build_part_key(key, part_index)) or b"" for part_index in range(count))

    def _build_part_key(self, key: bytes, part_index: int) -> bytes:
        return self._prefix[:2] + _VALUE_PART_PREFIX + self._prefix[2:] + key + part_index.to_bytes(4)


class ShardStore:
    def __init__(
        self, database: RocksDBStore, shard: int, root: bytes = b"", write_buffer: WriteBuffer | None = None
    ) -> None:
        self.write_buffer = WriteBuffer() if write_buffer is None else write_buffer
        self._database, self._shard, self._prefix = database, shard, get_shard_prefix(shard) + root
        self.members, self.pages, self.metadata = (
            self.open_prefix(MEMBER_PREFIX),
            self.open_prefix(PAGE_PREFIX),
            self.open_prefix(METADATA_PREFIX),
        )
        self.schemas, self.table_events, self.queue = (
            self.open_prefix(SCHEMA_PREFIX),
            self.open_prefix(TABLE_EVENT_PREFIX),
            self.open_prefix(QUEUE_PREFIX),
        )

    def open_nested_store(self, root: bytes) -> ShardStore:
        """Return a store with the same layout under the prefix `root`. Its writes commit with those of this one."""
        assert root[:1] in PREFIX_SCOPES, f"the prefix {root[:1]!r} is missing from PREFIX_SCOPES"
        return ShardStore(self._database, self._shard, root, self.write_buffer)

    def open_prefix(self, name: bytes) -> PrefixedStore:
        assert name[:1] in PREFIX_SCOPES, f"the prefix {name[:1]!r} is missing from PREFIX_SCOPES"
        return PrefixedStore(self._database, self._prefix + name, self.write_buffer)
