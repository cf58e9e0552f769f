"""Builds the records of new shards from an archive's chunks, without decoding the members.

Invariant: the writes depend only on the chunks and the shard count. So a restore resumes by reading the archive
again, and discarding the writes that it has already committed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from scd_stream.backup.archive import Chunk, Manifest
from scd_stream.common.msgpack_values import find_first_element, find_value_end
from scd_stream.common.serde import pack
from scd_stream.config import DimensionSchema
from scd_stream.engine.joins.tables import BROADCAST_TABLE_PREFIX, get_referring_key, get_table_root, list_table_schemas
from scd_stream.history.comparison import get_shard
from scd_stream.model.counters import ShardCounters
from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.state.member_index import KEYS_PER_PAGE, MemberIndex
from scd_stream.state.prefixes import PREFIX_SCOPES, Scope
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import MEMBER_INDEX_PREFIX, MEMBER_PREFIX, ShardStore

ShardWrites = tuple[int, list[tuple[bytes, bytes | None]]]
"""A shard's id, and writes of its state."""


class _ShardBuilder:
    def __init__(self, store: ShardStore) -> None:
        self.store = store
        self.totals = ShardCounters(next_key=0)
        self._unindexed_keys: list[bytes] = []
        self._tables: dict[bytes, _ShardBuilder] = {}

    def add_members(self, chunk: Chunk, indexes: Sequence[int]) -> None:
        totals, keys = self.totals, [chunk.keys[index] for index in indexes]
        values = [
            _replace_ordinal(chunk.values[index], ordinal) for ordinal, index in enumerate(indexes, totals.member_count)
        ]
        self.store.members.put_all(keys, values)
        member_totals = [(0, 0, 0)] if chunk.root else [chunk.member_totals[index] for index in indexes]
        rows, current, inferred = map(sum, zip(*member_totals, strict=True))
        totals.member_count += len(keys)
        totals.row_count += rows
        totals.current_count += current
        totals.inferred_count += inferred
        self._unindexed_keys += keys
        # Whole pages only, since extending a partial page would read it back.
        self.index_members(len(self._unindexed_keys) // KEYS_PER_PAGE * KEYS_PER_PAGE)

    def index_members(self, count: int | None = None) -> None:
        """Add the first `count` unindexed members (default: all) to the member index."""
        keys = self._unindexed_keys[:count]
        first_ordinal = self.totals.member_count - len(self._unindexed_keys)
        MemberIndex(self.store.open_prefix(MEMBER_INDEX_PREFIX)).extend(first_ordinal, keys)
        del self._unindexed_keys[: len(keys)]

    def finish(self, schemas: list[DimensionSchema], metadata: ShardMetadata) -> None:
        self.index_members()
        for schema in schemas:
            self.store.schemas.put(schema.version.to_bytes(4), schema.to_json().encode())
        self.store.metadata.put(b"", pack(metadata))

    def open_table(self, root: bytes) -> _ShardBuilder:
        """Return the builder of the joined table at `root`, or this one if `root` is empty."""
        if root and root not in self._tables:
            self._tables[root] = _ShardBuilder(self.store.open_nested_store(root))
        return self._tables.get(root, self)


class Resharder:
    def __init__(self, empty_database: RocksDBStore, shard_count: int) -> None:
        self._shards = [_ShardBuilder(ShardStore(empty_database, shard_id)) for shard_id in range(shard_count)]

    def route_chunk(self, chunk: Chunk) -> Iterator[ShardWrites]:
        for shard_id, indexes in self._group_by_shard(chunk).items():
            shard = self._shards[shard_id].open_table(chunk.root)
            if chunk.prefix == MEMBER_PREFIX:
                shard.add_members(chunk, indexes)
            else:
                keys, values = [chunk.keys[index] for index in indexes], [chunk.values[index] for index in indexes]
                shard.store.open_prefix(chunk.prefix).put_all(keys, values)
            yield shard_id, shard.store.write_buffer.take_writes()

    def finish_shards(self, manifest: Manifest, schemas: list[DimensionSchema], next_key: int) -> Iterator[ShardWrites]:
        """Yield each shard's last writes, which end with its `ShardMetadata`."""
        for shard_id, shard in enumerate(self._shards):
            for name in schemas[-1].joins:
                table = shard.open_table(get_table_root(schemas[-1], name))
                table.totals.next_key = manifest.table_next_key
                table.finish(list_table_schemas(schemas, name), ShardMetadata(table.totals, FORMAT_VERSION))
            shard.totals.next_key = next_key + shard_id
            # A consumer that deduplicates by `_seq` must not discard the first messages.
            sequence = max(manifest.sequences)
            metadata = ShardMetadata(shard.totals, FORMAT_VERSION, sequence=sequence, cutover=manifest.cutover)
            shard.finish(schemas, metadata)
            yield shard_id, shard.store.write_buffer.take_writes()

    def _group_by_shard(self, chunk: Chunk) -> Mapping[int, Sequence[int]]:
        """Return the indexes of each shard's records."""
        shard_count = len(self._shards)
        if PREFIX_SCOPES[chunk.prefix] is Scope.REPLICATED or chunk.root.startswith(BROADCAST_TABLE_PREFIX):
            return {shard_id: range(len(chunk.keys)) for shard_id in range(shard_count)}
        business_keys = chunk.keys
        if PREFIX_SCOPES[chunk.prefix] is Scope.REFERENCES:
            business_keys = list(map(get_referring_key, chunk.keys))
        elif chunk.prefix != MEMBER_PREFIX:
            business_keys = [key[: find_value_end(key)] for key in chunk.keys]
        indexes: defaultdict[int, list[int]] = defaultdict(list)
        for index, business_key in enumerate(business_keys):
            indexes[get_shard(business_key, shard_count)].append(index)
        return indexes


def _replace_ordinal(stored: bytes, ordinal: int) -> bytes:
    """A stored `MemberState` of any format is an array whose first element is the ordinal."""
    start = find_first_element(stored)
    return stored[:start] + pack(ordinal) + stored[find_value_end(stored, start) :]
