"""The interface of the filters that drop a snapshot's cached rows before they are parsed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.sources.files.tabular_file import ColumnBatch, MalformedRow, RawChunk, UnparsedRows


class CacheHits(Struct, gc=False):
    """Replaces the rows that the filter removed. One without `row_counts` makes the partitioner flush."""

    row_counts: list[int] = []
    """By shard."""
    ordinals: list[list[int]] = []
    """By shard, the member ordinals of the rows. Empty if the shards have marked those members as seen already."""


class DeletedRow(Struct, gc=False):
    """A snapshot row that matches `source.delete_when`. It is only counted, so its member is absent."""

    offset: int
    business_key: None = field(default=None, name="member")


SnapshotInput = Observation | InvalidInput | DeletedRow
FilteredInput = SnapshotInput | CacheHits
RowSelector = Callable[[Sequence[int]], list[SnapshotInput] | None]
ReadParts = Callable[[Iterable[ColumnBatch | MalformedRow]], Iterator[SnapshotInput]]


class HashedRows(NamedTuple):
    """Consecutive rows that are not parsed yet. Rows with equal hashes are read alike."""

    lines: range
    hashes: list[bytes]
    select_rows: RowSelector
    """Reads the rows at the given positions. Returns None if a row continues on another line."""
    read_keys: Callable[[], list[bytes] | None]
    """Returns each row's business key, or b"" if it has none. Unless that fails, `select_rows` never returns None."""
    size_bytes: int

    def read_all_rows(self) -> list[FilteredInput] | None:
        """Read the rows with their hashes, so that the next snapshot can look them up."""
        rows = self.select_rows(range(len(self.lines)))
        return None if rows is None else self.merge_hits(rows, lambda _: CacheHits())

    def merge_hits(
        self, missed_rows: list[SnapshotInput], build_hits: Callable[[slice], CacheHits]
    ) -> list[FilteredInput]:
        """Give each missed row its hash, and add the hits. `build_hits` receives a slice of positions."""
        filtered: list[FilteredInput] = []
        start, first_line, has_hits = 0, self.lines.start, len(missed_rows) < len(self.lines)
        for row in missed_rows:
            if type(row) is Observation:
                row.detail = self.hashes[row.offset - first_line]
            elif type(row) is InvalidInput and has_hits:
                # It stays in order among the hits, since `source.max_invalid` is measured over a window.
                filtered.append(build_hits(slice(start, start := row.offset - first_line)))
            filtered.append(row)
        return [*filtered, build_hits(slice(start, len(self.lines)))]


class SnapshotChunk(NamedTuple):
    raw_chunk: RawChunk
    used_indexes: tuple[int, ...]
    hash_rows: Callable[[UnparsedRows], HashedRows]
    read_parts: ReadParts

    def apply_filter[T](self, row_filter: Callable[[HashedRows], T | None]) -> T | None:
        """If the result is None, the caller must consume `read_rows` before the next chunk."""
        filtered: T | None = self.raw_chunk.apply_filter(
            self.used_indexes, lambda rows: row_filter(self.hash_rows(rows))
        )
        return filtered

    def read_rows(self) -> Iterator[SnapshotInput]:
        return self.read_parts(self.raw_chunk.parts)


class SnapshotFilter(Protocol):
    reads_keys: bool
    """Whether it calls `HashedRows.read_keys`, which needs each business key column to be a plain field."""

    def filter_chunks(self, chunks: Iterator[SnapshotChunk]) -> Iterator[Iterable[FilteredInput]]:
        """Yield the rows in groups, in order. Each group is sent to the shards before the iterator resumes."""
