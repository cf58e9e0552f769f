"""A consistent view of a store that this process keeps writing."""

import threading

from rocksdict import RdictIter

from scd_stream.errors import OutageError
from scd_stream.state.rocksdb_store import RocksDBStore


class StoreView(RocksDBStore):
    """The content of `store` at the time of opening. It is read-only and thread-safe.

    It holds one iterator, since rocksdict's snapshots apply only to point reads. That keeps the store's current
    files on disk until the view is closed or collected.
    """

    def __init__(self, store: RocksDBStore) -> None:
        self.directory, self._lock = store.directory, threading.Lock()
        with self._translate_errors():
            self._cursor: RdictIter | None = store._db.iter()

    def _open_cursor(self) -> RdictIter:
        assert self._cursor
        return self._cursor

    def get(self, key: bytes) -> bytes | None:
        entries = self.scan(key, limit=1)
        return entries[0][1] if entries and not entries[0][0] else None

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        return list(map(self.get, keys))

    def scan(self, prefix: bytes, after: bytes = b"", limit: int = 2**62) -> list[tuple[bytes, bytes]]:
        with self._lock:
            if self._cursor is None:
                raise OutageError("The state was replaced while it was being read. Try again.")
            return super().scan(prefix, after, limit)

    def close(self) -> None:
        """Release the files. Later reads raise OutageError."""
        with self._lock:
            self._cursor = None
