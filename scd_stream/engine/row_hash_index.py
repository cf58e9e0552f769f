"""Looks up the hashes of a snapshot's rows in the shards' snapshot caches, in vectorized batches.

A hash has 96 bits, so ten million new rows collide with ten million cached ones once in 10^14 snapshots.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from scd_stream.engine.snapshot_cache import ENTRY_BYTES, MAX_MEMBERS, CacheView
from scd_stream.sources.snapshot_filter import SnapshotInput

_INDEX_MASK = np.uint64(MAX_MEMBERS - 1)
# `key` is the CRC-32 of the business key. An entry whose `high` is 0 is empty.
_ENTRY = np.dtype([("high", "<u8"), ("low", "<u4"), ("key", "<u4")])
Indexes = NDArray[np.intp]


class _HashLookup:
    """Sorted 64-bit words of a hash's top 40 bits and its 24-bit cache index, with a radix table over the top bits."""

    def __init__(self, highs: NDArray[np.uint64]) -> None:
        self._sorted = np.arange(len(highs) + 1, dtype=np.uint64)
        self._sorted[:-1] |= highs & ~_INDEX_MASK
        self._sorted[-1] = ~_INDEX_MASK  # Sentinel that ends every search.
        self._sorted.sort()
        self._sorted = self._sorted[np.searchsorted(self._sorted, _INDEX_MASK, "right") :]  # Without the empty entries.
        bits = max(len(highs).bit_length() - 2, 1)
        self._shift = np.uint64(64 - bits)
        self._starts = np.searchsorted(self._sorted, np.arange(1 << bits, dtype=np.uint64) << self._shift)

    def find_indexes(self, highs: NDArray[np.uint64]) -> Indexes:
        """Return a candidate cache index for each hash. Of two hashes with equal top bits, only one is found."""
        prefixes = highs & ~_INDEX_MASK
        cursors = self._starts.take((prefixes >> self._shift).view(np.intp))
        lagging = np.flatnonzero(self._sorted.take(cursors) < prefixes)
        while lagging.size:
            cursors[lagging] += 1
            lagging = lagging[self._sorted.take(cursors[lagging]) < prefixes[lagging]]
        return (self._sorted.take(cursors) & _INDEX_MASK).view(np.intp)


class Matches[Row](NamedTuple):
    missed_rows: list[Row]
    hit_positions: Indexes
    """The positions of the other rows in the batch, ascending."""
    cache_indexes: Indexes
    """For each hit: the member ordinal times the number of caches, plus the number of its cache."""
    cache_count: int

    def list_ordinals(self, start: int = 0, stop: int | None = None) -> list[list[int]]:
        """Return, for each cache, the member ordinals of the hits at the positions from `start` to before `stop`."""
        positions = self.hit_positions
        hits = slice(positions.searchsorted(start), None if stop is None else positions.searchsorted(stop))
        ordinals: list[list[int]] = [[] for _ in range(self.cache_count)]
        for cache_number, _, cache_ordinals in _group_by_cache(self.cache_indexes[hits], self.cache_count):
            ordinals[cache_number] = cache_ordinals.tolist()
        return ordinals


class RowHashIndex:
    """Finds the entries that the caches held at its creation. Each match is verified against the current entry."""

    def __init__(self, views: Sequence[CacheView]) -> None:
        highs = np.zeros((max(len(view.entries) for view in views) // ENTRY_BYTES, len(views)), np.uint64)
        for cache_number, view in enumerate(views):
            highs[: len(view.entries) // ENTRY_BYTES, cache_number] = np.frombuffer(view.entries, _ENTRY)["high"]
        self._lookup = _HashLookup(highs.ravel()[:MAX_MEMBERS])

    def match_rows[Row: SnapshotInput](
        self, views: Sequence[CacheView], row_hashes: list[bytes], select_rows: Callable[[list[int]], list[Row] | None]
    ) -> Matches[Row] | None:
        """`select_rows` returns the rows at the given positions. Return None if it does."""
        hashes = np.frombuffer(b"".join(row_hashes), _ENTRY)
        cache_indexes, entries, is_hit = self._find_entries(views, hashes)
        rows = select_rows(np.flatnonzero(~is_hit).tolist())
        if rows is not None and (shared_keys := _find_shared_keys(entries["key"][is_hit], rows)).size:
            # Of rows that share a key, the first counts. The rules decide that, so none of them is a hit.
            is_hit &= ~np.isin(entries["key"], shared_keys)
            rows = select_rows(np.flatnonzero(~is_hit).tolist())
        return None if rows is None else Matches(rows, np.flatnonzero(is_hit), cache_indexes[is_hit], len(views))

    def match_hashes(self, view: CacheView, row_hashes: bytes) -> tuple[list[int], bytes]:
        """Return the member ordinals of the hits, and a bitmap of their positions in the concatenated `row_hashes`."""
        ordinals, _, is_hit = self._find_entries([view], np.frombuffer(row_hashes, _ENTRY))
        return ordinals[is_hit].tolist(), np.packbits(is_hit).tobytes()

    def _find_entries(
        self, views: Sequence[CacheView], hashes: NDArray[np.void]
    ) -> tuple[Indexes, NDArray[np.void], NDArray[np.bool_]]:
        """Return for each hash its candidate's cache index and entry, and whether that is a hit."""
        cache_indexes = self._lookup.find_indexes(hashes["high"])
        entries, is_hit = np.zeros(len(hashes), _ENTRY), np.zeros(len(hashes), np.bool_)
        for cache_number, positions, ordinals in _group_by_cache(cache_indexes, len(views)):
            if (view := views[cache_number]).entries:
                entries.put(positions, np.frombuffer(view.entries, _ENTRY).take(ordinals, mode="clip"))
                is_hit[positions] = _get_bits(view.validity, ordinals) & ~_get_bits(view.seen, ordinals)
        is_hit &= (entries["high"] == hashes["high"]) & (entries["low"] == hashes["low"])
        return cache_indexes, entries, is_hit


def _group_by_cache(cache_indexes: Indexes, cache_count: int) -> Iterator[tuple[int, Indexes, Indexes]]:
    """Yield the number of each cache, its positions in `cache_indexes`, and their member ordinals."""
    ordinals, cache_numbers = np.divmod(cache_indexes, cache_count)
    order, start = cache_numbers.astype(np.uint16).argsort(kind="stable"), 0
    for cache_number, count in enumerate(np.bincount(cache_numbers).tolist()):
        if count:
            positions, start = order[start : start + count], start + count
            yield cache_number, positions, ordinals.take(positions)


def _get_bits(bits: bytearray, ordinals: Indexes) -> NDArray[np.bool_]:
    if not bits:
        return np.zeros(len(ordinals), np.bool_)
    is_set: NDArray[np.bool_] = (
        np.frombuffer(bits, np.uint8).take(ordinals >> 3, mode="clip") >> (ordinals & 7) & 1 == 1
    )
    return is_set & (ordinals < len(bits) * 8)


def _find_shared_keys(hit_keys: NDArray[np.uint32], missed_rows: Sequence[SnapshotInput]) -> NDArray[np.uint32]:
    """Return the key checksums that a hit shares with any other row."""
    if not hit_keys.size:
        return hit_keys
    missed_keys = np.array(list({crc32(row.business_key or b"") for row in missed_rows}), np.uint32)
    keys = np.sort(np.concatenate([hit_keys, missed_keys]))
    return np.extract(keys[1:] == keys[:-1], keys[1:])
