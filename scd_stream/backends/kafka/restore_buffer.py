"""Collects a shard's changelog records during a restore, so that RocksDB receives each key once and in key order.

A sorted insert into the memtable takes about half the time of a random one. Ingesting SST files would also save the
flushes, but RocksDB syncs such a file in the caller's thread and evicts it from the page cache.
"""

from itertools import batched

from scd_stream.backends.kafka.changelog_frames import Write, get_header_key
from scd_stream.state.rocksdb_store import RocksDBStore

_ENTRY_OVERHEAD_BYTES = 160
_WRITE_BATCH_SIZE = 1000  # More would not stay in the CPU's cache.


class RestoreBuffer:
    def __init__(self, database: RocksDBStore, shard: int) -> None:
        self._database, self._header_key = database, get_header_key(shard)
        self._values: dict[bytes, bytes | None] = {}
        self.size_bytes = 0
        """An upper bound of the memory in use. It includes superseded values."""

    def add(self, writes: list[Write]) -> None:
        self._values.update(writes)
        self.size_bytes += sum([len(value) for _, value in writes if value]) + len(writes) * _ENTRY_OVERHEAD_BYTES

    def flush(self, checkpoint_entry: Write) -> None:
        """Write the frame header and the checkpoint last. After a crash before that, the restore repeats these keys."""
        values, self._values, self.size_bytes = self._values, {}, 0
        header_key = self._header_key
        header_writes = [(header_key, values.pop(header_key))] if header_key in values else []
        for keys in batched(sorted(values), _WRITE_BATCH_SIZE, strict=False):
            self._database.write(zip(keys, map(values.get, keys), strict=True))
        self._database.write([*header_writes, checkpoint_entry])
