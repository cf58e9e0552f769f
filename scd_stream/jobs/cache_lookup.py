"""Asks shards in other processes which rows of a snapshot their caches hold, and parses only the other rows.

The job parses each row's business key, and sends the row's hash to that shard. The shard marks the members of the hits
as seen in its input order, so a hit cannot race a change event. It responds with a bitmap of the hits.

Invariant: all earlier rows reach the shards before a lookup, and no two rows of a lookup have the same business key.
The first row of a key therefore counts, as without the cache.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from scd_stream.jobs.job import Job
from scd_stream.model.shard_records import CacheLookup, LookupPhase
from scd_stream.sources.snapshot_filter import CacheHits, FilteredInput, HashedRows, SnapshotChunk

_WINDOW_ROWS, _WINDOW_BYTES = 100_000, 24 << 20
"""A window ends at either size. The job reads the next window while the shards look up the previous one."""
_MAX_HASHES_PER_RECORD = 50_000
_HASH = np.dtype("V16")


class _Window(NamedTuple):
    chunks: list[HashedRows]
    shards: NDArray[np.intp]
    """The shard of each row."""
    requests: dict[LookupPhase, list[NDArray[np.intp]]]
    """For each lookup and shard, the positions of the rows whose hashes were sent."""


class RemoteCacheFilter:
    """The `SnapshotFilter` of one snapshot."""

    reads_keys = True

    def __init__(self, get_job: Callable[[], Job]) -> None:
        self._get_job = get_job
        self._chunks: list[HashedRows] = []
        self._key_checksums: list[NDArray[np.uint32]] = []
        self._sent_window: _Window | None = None
        self._lookup_count = 0
        self._may_hit = True

    def filter_chunks(self, chunks: Iterator[SnapshotChunk]) -> Iterator[Iterable[FilteredInput]]:
        for chunk in chunks:
            if not self._may_hit or chunk.apply_filter(self._buffer_rows) is None:
                yield from self._advance_window()
                yield from self._receive_window()
                # Rows that no job can look up go without a hash, so that the shard hashes their values.
                yield (not self._may_hit and chunk.apply_filter(HashedRows.read_all_rows)) or chunk.read_rows()
            elif self._is_window_full():
                yield from self._advance_window()
        yield from self._advance_window()
        yield from self._receive_window()

    def _buffer_rows(self, rows: HashedRows) -> HashedRows | None:
        if (keys := rows.read_keys()) is None:
            return None
        self._chunks.append(rows)
        self._key_checksums.append(np.fromiter(map(crc32, keys), np.uint32, len(keys)))
        return rows

    def _is_window_full(self) -> bool:
        row_count, size_bytes = sum(map(len, self._key_checksums)), sum(rows.size_bytes for rows in self._chunks)
        return row_count >= _WINDOW_ROWS or size_bytes >= _WINDOW_BYTES

    def _advance_window(self) -> Iterator[list[FilteredInput]]:
        """Yield the rows of the sent window, and then send the buffered one."""
        yield from self._receive_window()
        if self._chunks:
            self._sent_window = self._send_window(self._chunks, np.concatenate(self._key_checksums))
            self._chunks, self._key_checksums = [], []

    def _send_window(self, chunks: list[HashedRows], key_checksums: NDArray[np.uint32]) -> _Window:
        job = self._get_job()
        shard_count = job.backend.config.shards
        assert job.record.table_event
        hashes = np.frombuffer(b"".join([b"".join(rows.hashes) for rows in chunks]), _HASH)
        window = _Window(chunks, (key_checksums % shard_count).astype(np.intp), {})  # `get_shard`, vectorized.
        sorted_checksums = np.sort(key_checksums)
        repeated_checksums = sorted_checksums[1:][sorted_checksums[1:] == sorted_checksums[:-1]]
        positions = np.flatnonzero(~np.isin(key_checksums, repeated_checksums))
        shards = window.shards[positions].astype(np.uint16)
        ends = np.bincount(shards, minlength=shard_count).cumsum()
        positions_by_shard = np.split(positions[shards.argsort(kind="stable")], ends[:-1])
        for start in range(0, max(map(len, positions_by_shard)), _MAX_HASHES_PER_RECORD):
            self._lookup_count += 1
            phase = LookupPhase(f"lookup-{self._lookup_count}")
            window.requests[phase] = [each[start : start + _MAX_HASHES_PER_RECORD] for each in positions_by_shard]
            for shard, sent_positions in enumerate(window.requests[phase]):
                record = CacheLookup(job.id, job.record.table_event, phase, hashes[sent_positions].tobytes())
                job.transaction.send(shard, record)
        job.save()
        return window

    def _receive_window(self) -> Iterator[list[FilteredInput]]:
        job, window, self._sent_window = self._get_job(), self._sent_window, None
        if window is None:
            return
        is_hit = np.zeros(len(window.shards), np.bool_)
        for phase, positions_by_shard in window.requests.items():
            responses = job.backend.wait_for_responses(job.id, phase, on_poll=job.save_if_due)
            job.transaction.delete_responses(job.id, phase, len(responses))
            self._may_hit = any(response.cache_hits is not None for response in responses)
            for positions, response in zip(positions_by_shard, responses, strict=True):
                if response.cache_hits:
                    is_hit[positions] = np.unpackbits(np.frombuffer(response.cache_hits, np.uint8))[: len(positions)]
        start = 0
        for rows in window.chunks:
            span = slice(start, start := start + len(rows.lines))
            missed_rows = rows.select_rows(np.flatnonzero(~is_hit[span]).tolist())
            assert missed_rows is not None
            yield rows.merge_hits(missed_rows, partial(_count_hits, window.shards[span], is_hit[span]))


def _count_hits(shards: NDArray[np.intp], is_hit: NDArray[np.bool_], positions: slice) -> CacheHits:
    return CacheHits(np.bincount(shards[positions][is_hit[positions]], minlength=1).tolist())
