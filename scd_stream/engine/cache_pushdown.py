"""Looks up a snapshot's unparsed rows in the caches of shards that run in the job's own process.

A hit is never parsed. A miss reaches its shard with the hash of its text, which the shard caches instead of the hash of
its values. No event can intervene, because the job holds the exclusive lock on the state.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.engine.snapshot_cache import build_index
from scd_stream.sources.snapshot_filter import CacheHits, FilteredInput, HashedRows, SnapshotChunk

if TYPE_CHECKING:
    from scd_stream.engine.row_hash_index import RowHashIndex


class CachePushdown:
    """The `SnapshotFilter` of the snapshot at `time`."""

    reads_keys = False

    def __init__(self, shards: list[ShardProcessor], time: int) -> None:
        self._shards, self._time = shards, time
        self._index: RowHashIndex | None = None

    def filter_chunks(self, chunks: Iterator[SnapshotChunk]) -> Iterator[Iterable[FilteredInput]]:
        return (chunk.apply_filter(self._filter_rows) or chunk.read_rows() for chunk in chunks)

    def _filter_rows(self, rows: HashedRows) -> list[FilteredInput] | None:
        views = [view for shard in self._shards if (view := shard.open_cache_view(self._time))]
        if len(views) < len(self._shards):
            return None
        if not any(view.has_saved_entries for view in views):
            return rows.read_all_rows()
        self._index = self._index or build_index(views)
        if not (matches := self._index.match_rows(views, rows.hashes, rows.select_rows)):
            return None

        def build_hits(positions: slice) -> CacheHits:
            ordinals = matches.list_ordinals(positions.start, positions.stop)
            return CacheHits(list(map(len, ordinals)), ordinals)

        return rows.merge_hits(matches.missed_rows, build_hits)
