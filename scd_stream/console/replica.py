"""A local copy of a Kafka dimension's state that follows its changelog. It joins no group and produces nothing."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from scd_stream.backends.base import Backend
from scd_stream.config import DimensionSchema
from scd_stream.console.state_source import ControlSummary, Generation
from scd_stream.console.surrogate_index import SurrogateKeyIndex
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import OutageError, ScdError
from scd_stream.history.member_history import MemberHistory
from scd_stream.state.rocksdb_store import RocksDBStore, Writes, has_database
from scd_stream.state.shard_store import MEMBER_PREFIX
from scd_stream.state.store_view import StoreView

_DIRECTORY_PREFIX = "scd-stream-replica-"
_FIRST_RESTORE_WAIT_SECONDS = 3
_MAX_TRACKED_KEYS = 100_000
"""For each shard. Above it, the shard is indexed again by a scan."""


@contextmanager
def create_replica_directory() -> Iterator[Path]:
    """Also delete the replicas that killed consoles have left, since no erasure would reach them."""
    for directory in filter(has_database, Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*")):
        with suppress(ScdError), closing(RocksDBStore(directory)):  # A running console holds its lock.
            shutil.rmtree(directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, ignore_cleanup_errors=True) as name:
        yield Path(name)


class _TrackingStore(RocksDBStore):
    """Records which members a restore writes."""

    def __init__(self, directory: Path, cache_mb: int) -> None:
        super().__init__(directory, cache_mb)
        self.written_keys: dict[int, set[bytes]] = {}
        """By shard. A shard that is absent is not tracked."""

    def write(self, writes: Writes) -> None:
        writes = list(writes)
        super().write(writes)
        for key, _ in writes if self.written_keys else ():
            if key[2:3] == MEMBER_PREFIX and (shard := int.from_bytes(key[:2])) in self.written_keys:
                self.written_keys[shard].add(key[3:])
                if len(self.written_keys[shard]) > _MAX_TRACKED_KEYS:
                    del self.written_keys[shard]


class Replica:
    """Implements `StateSource`. Requests read the last complete restore, so they are answered during an outage too."""

    def __init__(self, backend: Backend, directory: Path) -> None:
        self._backend, self._store = backend, _TrackingStore(directory, backend.config.state.cache_mb)
        self._index, self._generation = SurrogateKeyIndex(), Generation()
        self._latest: tuple[StoreView, list[DimensionSchema]] | None = None
        self._open_views: WeakSet[StoreView] = WeakSet()
        self._is_restored = threading.Event()

    @contextmanager
    def refresh_state(self) -> Iterator[tuple[ControlSummary, StateReader]]:
        summary = ControlSummary.read(self._backend)
        if summary.generation.identity != self._generation.identity:
            self._index = SurrogateKeyIndex()
            self._store.written_keys.clear()
        with self._backend.open_state_reader(None, self._store) as state_reader:
            self._update_index(state_reader)
            if is_purging := summary.generation.erasure_id not in (None, self._generation.erasure_id):
                self._store.compact()  # Also after the first restore, since the changelog has the old values.
            self._latest = StoreView(self._store), state_reader.schemas
            if is_purging:
                self._close_views()  # They keep the files from before the compaction.
            self._open_views.add(self._latest[0])
            self._generation = summary.generation
            self._is_restored.set()
            yield summary, state_reader

    def _update_index(self, state_reader: StateReader) -> None:
        written_keys = self._store.written_keys
        for shard in state_reader.shard_metadata:
            if shard in written_keys:
                self._index.add_changes(state_reader, shard, written_keys[shard])
            else:
                self._index.rebuild_shard(state_reader, shard)
            written_keys[shard] = set()

    @contextmanager
    def open_state_reader(self) -> Iterator[StateReader]:
        self._is_restored.wait(_FIRST_RESTORE_WAIT_SECONDS)
        if self._latest is None:
            raise OutageError("The console is still restoring its replica of the state. This page updates itself.")
        yield StateReader(*self._latest)

    def find_member(
        self, state_reader: StateReader, surrogate_key: int, *, is_exhaustive: bool
    ) -> MemberHistory | None:
        return self._index.find_member(state_reader, surrogate_key)

    def _close_views(self) -> None:
        for view in self._open_views:
            view.close()

    def close(self) -> None:
        self._close_views()
        self._store.close()
