"""A read-only view of shards' state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import repeat

from scd_stream.config import DimensionSchema
from scd_stream.engine.erasures import Erasures
from scd_stream.engine.joins.tables import ShardTables, attach_tables
from scd_stream.engine.shard_metadata import read_metadata, read_table_events
from scd_stream.history.comparison import get_shard
from scd_stream.history.eraser import Eraser
from scd_stream.history.member_history import MemberHistory, find_row_index_at
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.member_codec import unpack_member_state
from scd_stream.model.member_state import Row
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.model.table_event import TableEvent
from scd_stream.state.member_index import MemberIndex
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import MEMBER_INDEX_PREFIX, ShardStore

_CACHE_BYTES = 48 << 20
_MAX_CACHED_PAGES = 4
_MERGE_BATCH_SIZE = 64


def group_by_shard(business_keys: Iterable[bytes], shard_count: int) -> dict[int, list[bytes]]:
    by_shard: defaultdict[int, list[bytes]] = defaultdict(list)
    for key in business_keys:
        by_shard[get_shard(key, shard_count)].append(key)
    return by_shard


class StateReader:
    def __init__(
        self, database: RocksDBStore, schemas: list[DimensionSchema], shards: Iterable[int] | None = None
    ) -> None:
        self.database = database
        self.schemas = schemas
        self.schema = schemas[-1]
        self.plans = ColumnPlans(schemas)
        shard_ids = range(self.schema.shards) if shards is None else shards
        self._stores = {shard_id: ShardStore(database, shard_id) for shard_id in shard_ids}
        self.shard_metadata: dict[int, ShardMetadata] = {
            shard_id: read_metadata(store) for shard_id, store in self._stores.items()
        }

    def get_sequences(self) -> list[int]:
        """Return the last `_seq` of each shard."""
        return [metadata.sequence for metadata in self.shard_metadata.values()]

    def read_table_events(self, shard: int) -> list[TableEvent]:
        return read_table_events(self._stores[shard])

    def open_joined_tables(self, shard: int) -> tuple[ColumnPlans, ShardTables]:
        """Return the shard's joined tables, and plans under which a fold reads them."""
        plans = ColumnPlans(self.schemas)
        return plans, attach_tables(plans, self.schemas, self._stores[shard], self.shard_metadata[shard])

    def get_member(self, key: bytes) -> MemberHistory | None:
        return self.get_members([key]).get(key)

    def get_members(self, keys: Iterable[bytes]) -> dict[bytes, MemberHistory]:
        """Return the members that exist, by business key."""
        return {
            key: self._decode_member(self._stores[shard], key, stored)
            for shard, shard_keys in group_by_shard(keys, self.schema.shards).items()
            for key, stored in zip(shard_keys, self._stores[shard].members.get_many(shard_keys), strict=True)
            if stored
        }

    def find_erasers(self, keys: Iterable[bytes]) -> dict[bytes, Eraser]:
        """Return an eraser for each of the business keys that is erased."""
        erasers: dict[bytes, Eraser] = {}
        for shard, shard_keys in group_by_shard(keys, self.schema.shards).items():
            erasers |= Erasures(self._stores[shard], self.plans).find_erasers(shard_keys)
        return erasers

    def iter_members(self) -> Iterator[MemberHistory]:
        for store in self._stores.values():
            for key, stored in store.members.iter_entries():
                yield self._decode_member(store, key, stored)

    def iter_members_by_key(self, after: bytes = b"") -> Iterator[MemberHistory]:
        """Yield the members of all shards in the order of their encoded business keys, starting after `after`."""
        stores = self._stores
        entries = (
            zip(store.members.iter_entries(after, _MERGE_BATCH_SIZE), repeat(shard)) for shard, store in stores.items()
        )
        for (key, stored), shard in merge(*entries):
            yield self._decode_member(stores[shard], key, stored)

    def get_member_by_ordinal(self, shard: int, ordinal: int) -> MemberHistory | None:
        if ordinal >= self.shard_metadata[shard].totals.member_count:
            return None
        member_index = MemberIndex(self._stores[shard].open_prefix(MEMBER_INDEX_PREFIX))
        return self.get_member(member_index.get_business_keys([ordinal])[0])

    def iter_rows(self) -> Iterator[Row]:
        """Yield all rows, grouped by member and ordered by start time."""
        for member in self.iter_members():
            yield from member.iter_rows() if member.state.row_header else member.read_rows()

    def _decode_member(self, store: ShardStore, key: bytes, stored: bytes) -> MemberHistory:
        member_state = unpack_member_state(stored)
        if member_state.schema_version != self.plans.latest_version:
            self.plans.upgrade_member_state(member_state)
        return MemberHistory(key, member_state, store.pages, self.plans)


class SurrogateKeyResolver:
    """Finds the surrogate keys of facts. Facts far outnumber members, so it caches each member's row start times."""

    def __init__(self, state_reader: StateReader) -> None:
        self._state_reader = state_reader
        self._histories: dict[bytes, tuple[int, ...]] = {}
        """For each member, the starts of its rows and then their keys."""
        self._size_bytes = 0

    def resolve_keys(self, business_keys: Sequence[bytes], times: Sequence[int]) -> Iterator[int | None]:
        """Yield the key of `business_keys[i]` at `times[i]`, or None if the member has no rows."""
        if self._size_bytes > _CACHE_BYTES:
            self._histories, self._size_bytes = {}, 0
        histories, uncached = self._histories, {}
        for key, member in self._state_reader.get_members(set(business_keys).difference(histories)).items():
            if member.state.row_header and member.state.row_header.page_count > _MAX_CACHED_PAGES:
                uncached[key] = member
            elif rows := member.read_rows_for_facts():
                histories[key] = (*[row.start for row in rows], *[row.surrogate_key for row in rows])
                self._size_bytes += len(key) + 120 + 80 * len(rows)  # An estimate of the object sizes.
        for key, time in zip(business_keys, times, strict=True):
            if history := histories.get(key):
                count = len(history) // 2
                yield history[count + find_row_index_at(history[:count], time)]
            else:
                row = uncached[key].find_row_at(time) if key in uncached else None
                yield row.surrogate_key if row else None
