"""The types that all table formats are read into."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Protocol

BATCH_ROWS = 1000
OBJECT_OVERHEAD_BYTES = 48


class ColumnBatch(NamedTuple):
    lines: Sequence[int]
    """The first line number of each row, or its row number in a format without lines."""
    columns: Sequence[Sequence[Any]]
    """The cells of each header column. Null is None."""


class MalformedRow(NamedTuple):
    """A row that cannot be parsed into the header's columns."""

    line: int
    reason: str
    message: str
    raw: bytes
    cells: Sequence[Any] = ()
    """The result of lenient parsing, from which the business key may still be readable."""
    size: int | None = None
    """The row's full length, if `raw` is truncated."""


LineSubsetParser = Callable[[Sequence[int]], list[ColumnBatch | MalformedRow] | None]
"""Parses only the lines at the given indexes. Returns None if one of them is not a complete row."""


class UnparsedRows(NamedTuple):
    lines: range
    texts: Iterable[bytes]
    """The used cells of each row. Rows with equal texts are read alike."""
    parse_rows: LineSubsetParser
    parse_columns: Callable[[Sequence[int]], Sequence[Sequence[Any]] | None]
    """Parses only the columns at the given indexes. Returns None if `parse_rows` might. A doubtful cell is None."""
    size_bytes: int
    """An estimate of the memory that the rows hold."""


type ChunkFilter[T] = Callable[[UnparsedRows], T | None]


class RawChunk(NamedTuple):
    """Rows that are not parsed yet."""

    parts: Iterator[ColumnBatch | MalformedRow]
    apply_filter: Callable[[tuple[int, ...], ChunkFilter[Any]], Any]
    """Receives the used columns' indexes, and returns the filter's result. If that is None, `parts` must be read."""


class NullCandidate(str):
    """An unquoted cell that is null if it is the file's null marker, and text otherwise."""

    __slots__ = ()


NULL_CANDIDATES: dict[str, Any] = {text: NullCandidate(text) for text in ("NULL", "\\N", "null")}


class TableScanner(Protocol):
    """Inspects all cells of a text table without consuming its `parts`."""

    def has_only_plain_cells(self, patterns: Mapping[int, bytes], detects_null: bool) -> bool:
        """Return True only if each column matches its pattern and, if `detects_null`, no cell is NULL or \\N."""

    def scan_batches(self) -> Iterator[ColumnBatch]:
        """Yield the well-formed rows, with a `NullCandidate` for each possible null marker."""

    def add_null_markers(self, markers: Iterable[str]) -> None:
        """Must be called before `parts` is read."""


@dataclass
class TabularFile:
    name: str
    header: list[str]
    parts: Iterator[ColumnBatch | MalformedRow]
    separator: str | None = None
    """Set for CSV, TSV and workbooks, whose cells are text instead of typed values."""
    get_read_fraction: Callable[[], float | None] = lambda: None
    read_chunk: Callable[[int], RawChunk | None] | None = None
    """If the rows have an unparsed form: consumes the given number of blocks from `parts`. Returns None at the end."""
    padded: bool = False
    """Whether a space follows each separator."""
    scanner: TableScanner | None = None
    conventions: str = ""
    """Describes what was detected about the cells. Equal lines are equal rows only under equal conventions."""


def build_tabular_file(name: str, header: list[str], rows: Iterable[Sequence[Any]]) -> TabularFile:
    def iter_batches() -> Iterator[ColumnBatch]:
        line = 1
        for batch in batched(rows, BATCH_ROWS, strict=False):
            yield ColumnBatch(range(line, line + len(batch)), list(zip(*batch, strict=True)))
            line += len(batch)

    return TabularFile(name, header, iter_batches())
