"""The embedded backend: this process runs every shard on one RocksDB store, and outputs are files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Self

from scd_stream.backends.base import Backend, ConsistentState, JobTransaction
from scd_stream.backends.control_store import ControlStore
from scd_stream.backends.embedded.consistent_state import open_idle_state
from scd_stream.backends.embedded.outbox import FileOutbox, Outbox
from scd_stream.backends.embedded.output_check import require_matching_outputs
from scd_stream.backends.embedded.output_eraser import erase_outputs
from scd_stream.backends.embedded.transaction import COMMIT_COUNT_KEY, CONTROL_PREFIX, EmbeddedTransaction
from scd_stream.backends.status import InputStatus, ShardStatus
from scd_stream.config import Config
from scd_stream.engine.cache_pushdown import CachePushdown
from scd_stream.engine.joins.tables import get_table_root
from scd_stream.engine.shard_metadata import read_metadata
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import ScdError
from scd_stream.model.observation import MIN_TIME
from scd_stream.model.shard_records import JobPhase, ShardResponse
from scd_stream.sources.snapshot_filter import SnapshotFilter
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import ERASURE_PREFIX, LOCAL_PREFIX, ShardStore


class EmbeddedControlStore(ControlStore):
    def __init__(self, database: RocksDBStore) -> None:
        self._database = database

    def read_records(self, prefix: str) -> dict[str, bytes]:
        return {prefix + key.decode(): value for key, value in self._database.scan(CONTROL_PREFIX + prefix.encode())}

    def get_cutover(self) -> int | None:
        """Read it from a shard's state, since an import by release 0.1.0 wrote no control record."""
        cutover = read_metadata(ShardStore(self._database, 0)).cutover
        return None if cutover == MIN_TIME else cutover


class EmbeddedBackend(Backend):
    def __init__(self, config: Config, database: RocksDBStore, outbox: Outbox) -> None:
        self.config, self._database, self._outbox = config, database, outbox
        self.control = EmbeddedControlStore(database)
        self._transaction = EmbeddedTransaction(config, database, outbox)

    @classmethod
    def open(cls, config: Config, *, writers_wait: bool = False) -> Self:
        directory = config.state.dir / config.name
        database = RocksDBStore(directory, config.state.cache_mb, durable=True, writers_wait=writers_wait)
        try:
            return cls(config, database, FileOutbox(config, directory / "outbox"))
        except BaseException:
            database.close()
            raise

    @property
    def local_shards(self) -> Self:
        return self

    def open_transaction(self, writer_name: str) -> JobTransaction:
        return self._transaction  # The lock on the state directory excludes every other writer.

    def ensure_outputs(self, identity: str) -> dict[str, str]:
        self._outbox.register_dimension(identity)
        if isinstance(self._outbox, FileOutbox):
            self.require_matching_outputs()
        return {}

    def wait_for_responses(
        self, job_id: str, phase: JobPhase, on_poll: Callable[[], None] = lambda: None
    ) -> list[ShardResponse]:
        responses = self.control.list_responses(job_id, phase)  # A commit returns only when the shards are idle.
        if len(responses) < self.config.shards:
            raise ScdError(
                f"Only {len(responses)} of {self.config.shards} shards responded to the job {job_id} in the phase "
                f"{phase}. Run the command again."
            )
        return responses

    def wait_for_source_end(self) -> None:
        """Return at once: only jobs send events to embedded shards."""

    def purge_erased_values(self) -> None:
        shard_count = self.config.shards
        if self.control.count_unpurged_shards(shard_count) and (
            job_id := self.control.get_applied_erasure(shard_count)
        ):
            self._transaction.resume_shards()  # It waits until the output files are complete.
            if isinstance(self._outbox, FileOutbox):
                with self.open_state_reader() as state_reader:
                    erase_outputs(self.config, state_reader)
            self._database.compact()
            for shard_id in range(shard_count):
                self._transaction.put_purged_erasure(shard_id, job_id)
            self._transaction.commit()

    def has_workers(self) -> bool:
        return True

    @contextmanager
    def open_state_reader(
        self, shards: Iterable[int] | None = None, cache: RocksDBStore | None = None
    ) -> Iterator[StateReader]:
        yield StateReader(self._database, self.get_schemas(), shards)

    @contextmanager
    def open_consistent_state(self, on_progress: Callable[[float], None]) -> Iterator[ConsistentState]:
        with open_idle_state(self.config, self._database) as database:
            yield ConsistentState(database, self.control.read_records(""))

    def get_progress(self) -> tuple[list[ShardStatus], list[InputStatus]]:
        halt_reasons, shards = self.control.get_halt_reasons(), []
        for shard_id in range(self.get_schemas()[-1].shards):
            totals = read_metadata(ShardStore(self._database, shard_id)).totals
            shard = ShardStatus(shard_id, halt_reasons.get(shard_id))
            shard.rows, shard.current, shard.inferred = totals.row_count, totals.current_count, totals.inferred_count
            shards.append(shard)
        return shards, []

    def close(self) -> None:
        with closing(self._database):
            self._transaction.close()

    def resume(self) -> bool:
        self._delete_obsolete_cache()
        return self._transaction.resume_shards()

    def discard_if_empty(self) -> None:
        schemas = self.get_schemas()
        for shard_id in range(max((schema.shards for schema in schemas), default=0)):
            store = ShardStore(self._database, shard_id)
            roots = [get_table_root(schemas[-1], name) for name in schemas[-1].joins]
            stores = [store, *map(store.open_nested_store, roots)]
            if any(read_metadata(store).totals.member_count or store.table_events.scan(limit=1) for store in stores):
                return
            if store.open_prefix(ERASURE_PREFIX).scan(limit=1):
                return
        self._database.delete_range(b"", COMMIT_COUNT_KEY)
        self._database.delete_range(CONTROL_PREFIX, CONTROL_PREFIX + b"\xff")

    def require_matching_outputs(self) -> None:
        require_matching_outputs(self)

    def open_snapshot_filter(self, time: int) -> SnapshotFilter:
        return CachePushdown(self._transaction.open_shards(), time)

    def _delete_obsolete_cache(self) -> None:
        """Delete the snapshot cache of release 0.1.0: its files, its manifest and its bitmap."""
        for file in self._database.directory.glob("memo-*"):
            file.unlink()
        prefixes = LOCAL_PREFIX + b"m", LOCAL_PREFIX + b"e"
        if keys := [prefix + key for prefix in prefixes for key, _ in self._database.scan(prefix)]:
            self._database.write([(key, None) for key in keys])
