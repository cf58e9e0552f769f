"""Reads a shard's joined tables for the fold, and indexes the members that refer to their keys."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import merge
from itertools import groupby, islice

from scd_stream.common.msgpack_values import find_value_end
from scd_stream.common.serde import pack
from scd_stream.config import DimensionSchema
from scd_stream.engine.erasures import Erasures
from scd_stream.history.joins.joiner import Joiner
from scd_stream.history.joins.timeline import NO_MATCH, Timeline, build_latest_versions
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.member_codec import unpack_member_state
from scd_stream.model.member_state import MemberState
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.state.shard_store import ShardStore

CHILD_TABLE_PREFIX, BROADCAST_TABLE_PREFIX, REFERENCE_PREFIX = b"a", b"j", b"i"
_REFERENCE_VALUE = b"\x01"
_PACKED_NUMBERS = [pack(number) for number in range(256)]
_CACHE_BYTES = 48 << 20
"""For the timelines of all tables in all shards."""
_TIMELINE_OVERHEAD_BYTES, _DECODED_SIZE_FACTOR = 500, 4


def get_table_root(schema: DimensionSchema, name: str) -> bytes:
    """Return the key prefix of a joined table's nested store."""
    letter = CHILD_TABLE_PREFIX if schema.joins[name].is_child else BROADCAST_TABLE_PREFIX
    return letter + list(schema.joins).index(name).to_bytes(1)


def list_table_schemas(schemas: Sequence[DimensionSchema], name: str) -> list[DimensionSchema]:
    return [schema.joins[name].table for schema in schemas if name in schema.joins]


class TableReader:
    def __init__(self, store: ShardStore, schemas: list[DimensionSchema], cache_bytes: int) -> None:
        self.store, self.plans = store, ColumnPlans(schemas)
        self.timelines: dict[bytes, Timeline] = {}
        """A cache. Whoever changes a key's history must remove its entry."""
        self._max_cache_bytes, self._cache_bytes = cache_bytes, 0
        self._read_history = self.read_history  # One bound method for all timelines.

    def read_history(self, key: bytes) -> MemberHistory | None:
        stored = self.store.members.get(key)
        return MemberHistory(key, self._decode_state(stored), self.store.pages, self.plans) if stored else None

    def load_timeline(self, key: bytes) -> Timeline:
        if self._cache_bytes > self._max_cache_bytes:
            self.timelines.clear()
            self._cache_bytes = 0
        stored = self.store.members.get(key)
        self._cache_bytes += _TIMELINE_OVERHEAD_BYTES + len(stored or b"") * _DECODED_SIZE_FACTOR
        versions = build_latest_versions(self._decode_state(stored)) if stored else [NO_MATCH]
        timeline = self.timelines[key] = Timeline(key, versions, self._read_history)
        return timeline

    def _decode_state(self, stored: bytes) -> MemberState:
        state = unpack_member_state(stored)
        if state.schema_version != self.plans.latest_version:
            self.plans.upgrade_member_state(state)
        return state


class ShardTables:
    """Implements `JoinedTables`. A migration replaces it."""

    def __init__(self, store: ShardStore, schemas: Sequence[DimensionSchema], metadata: ShardMetadata) -> None:
        latest = schemas[-1]
        self._store, self._metadata = store, metadata
        self._references = store.open_prefix(REFERENCE_PREFIX)
        self._is_child = [join.is_child for join in latest.joins.values()]
        self.readers = [
            TableReader(
                store.open_nested_store(get_table_root(latest, name)),
                list_table_schemas(schemas, name),
                _CACHE_BYTES // latest.shards // len(latest.joins),
            )
            for name in latest.joins
        ]

    @property
    def cutover(self) -> int:
        return self._metadata.cutover

    def get_timeline(self, number: int, key: bytes, /) -> Timeline:
        reader = self.readers[number]
        return reader.timelines.get(key) or reader.load_timeline(key)

    def add_reference(self, number: int, key: bytes, business_key: bytes, /) -> None:
        if not self._is_child[number]:
            self._references.put(build_reference_prefix(number, key) + business_key, _REFERENCE_VALUE)

    def open_reference_scan(self, number: int) -> ReferenceScan:
        return ReferenceScan(self._store, number, is_child=self._is_child[number])


class ReferenceScan:
    """Lists the members that have ever referred to a key of one join, including those of uncommitted writes."""

    def __init__(self, store: ShardStore, number: int, *, is_child: bool) -> None:
        self._store, self._number, self._is_child = store, number, is_child
        self._uncommitted: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for entry in () if is_child else store.open_prefix(REFERENCE_PREFIX + pack(number)).list_uncommitted_keys():
            key_end = find_value_end(entry)
            self._uncommitted[entry[:key_end]].append(entry[key_end:])

    def list_members(self, key: bytes, after: bytes, limit: int) -> list[bytes]:
        """Return the first `limit` business keys that are greater than `after`."""
        if self._is_child:
            return [] if after else [key]
        entries = self._store.open_prefix(REFERENCE_PREFIX + build_reference_prefix(self._number, key)).scan(
            after, limit
        )
        uncommitted = sorted(business_key for business_key in self._uncommitted.get(key, ()) if business_key > after)
        merged = groupby(merge((business_key for business_key, _ in entries), uncommitted))
        return [business_key for business_key, _ in islice(merged, limit)]


def build_reference_prefix(number: int, key: bytes) -> bytes:
    """A key is one MessagePack value, so the prefix is two."""
    return _PACKED_NUMBERS[number] + key


def get_join_number(reference: bytes) -> int:
    """Return the join number at the start of a key under REFERENCE_PREFIX."""
    return _PACKED_NUMBERS.index(reference[: find_value_end(reference)])


def get_referring_key(reference: bytes) -> bytes:
    """Return the business key at the end of a key under REFERENCE_PREFIX."""
    return reference[find_value_end(reference, find_value_end(reference)) :]


def attach_tables(
    plans: ColumnPlans, schemas: Sequence[DimensionSchema], store: ShardStore, metadata: ShardMetadata
) -> ShardTables:
    """Make every fold under `plans` read the joined tables in `store`."""
    tables = ShardTables(store, schemas, metadata)
    plans.joiner = Joiner(schemas, plans, tables) if tables.readers else None
    Erasures(store, plans).attach_to_joiner()
    return tables
