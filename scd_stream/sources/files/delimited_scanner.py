"""Passes over a whole CSV or TSV file that precede the one which reads its rows."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.non_data_rows import count_trailing_non_data_rows
from scd_stream.sources.files.tabular_file import NULL_CANDIDATES, ColumnBatch, MalformedRow

_FOOTER_BYTES = 1 << 14


@dataclass
class DelimitedScanner:
    stream: FileStream
    start: int
    end: int
    """The byte range of the data rows."""
    separator: str
    null_values: dict[str, Any]
    """The replacement of each null marker, which the parser of the rows shares."""
    parse: Callable[[dict[str, Any]], Iterator[ColumnBatch | MalformedRow]]
    """Starts another pass with the given `null_values`."""

    def has_only_plain_cells(self, patterns: Mapping[int, bytes], detects_null: bool) -> bool:
        """Match the raw bytes, which is several times faster than parsing them."""
        if not re.fullmatch(r"[,;|\t]", self.separator):
            return False
        match_unquoted, match_quoted = (
            re.compile(_build_rows_pattern(patterns, self.separator, has_quotes)).match for has_quotes in (False, True)
        )
        remainder = b""
        for block in self.stream.iter_blocks(self.start, self.end):
            block = remainder + block
            if detects_null and (b"NULL" in block or (b"\\" in block and b"\\N" in block)):
                return False
            match = (match_quoted if b'"' in block else match_unquoted)(block)
            remainder = block[match.end() :] if match else block
            if len(remainder) > MAX_MESSAGE_BYTES:
                return False
        match = match_quoted(remainder + b"\n")
        return match is not None and match.end() >= len(remainder)

    def scan_batches(self) -> Iterator[ColumnBatch]:
        return (part for part in self.parse(NULL_CANDIDATES | self.null_values) if isinstance(part, ColumnBatch))

    def add_null_markers(self, markers: Iterable[str]) -> None:
        self.null_values.update(dict.fromkeys(markers))


def _build_rows_pattern(patterns: Mapping[int, bytes], separator: str, has_quotes: bool) -> bytes:
    """Build a pattern for consecutive rows in which the cell at each index of `patterns` matches."""
    delimiter = re.escape(separator.encode())
    any_cell, rest_of_row = rb"[^%b]*+" % delimiter, rb".*+"
    if has_quotes:
        any_cell, rest_of_row = rb'(?:(?:"[^"]*+")++|%b)' % any_cell, rb'[^"\n]*+(?:"[^"]*+"[^"\n]*+)*+'
        patterns = {index: b'"?+%b"?+' % pattern for index, pattern in patterns.items()}
    if not patterns:
        return rb"(?s:.*)"
    cells = delimiter.join(patterns.get(index, any_cell) for index in range(max(patterns) + 1))
    return rb"(?:%b(?:%b%b\n|\r?\n)|\r?\n)*+" % (cells, delimiter, rest_of_row)


def find_data_end(stream: FileStream, start: int, separator: str, key_indexes: Collection[int]) -> int:
    """Return the offset at which the footer begins, or the file's size if it has none."""
    tail_start = max(start, stream.size - _FOOTER_BYTES)
    lines = stream.open_range(tail_start).read().splitlines(keepends=True)[tail_start > start :]
    rows = []
    for line in reversed(lines):
        if line.count(b'"') % 2:  # It may belong to a multi-line cell.
            break
        rows.append(next(csv.reader([line.decode()], delimiter=separator, skipinitialspace=True), []))

    def read_rows() -> Iterator[list[str]]:
        text = io.TextIOWrapper(stream.open_range(start, stream.size), "utf-8", newline="")
        with suppress(csv.Error):  # The pass that reads the rows reports it.
            yield from csv.reader(text, delimiter=separator, skipinitialspace=True)

    footer_line_count = count_trailing_non_data_rows(stream.name, rows[::-1], key_indexes, read_rows)
    return stream.size - sum(map(len, lines[len(lines) - footer_line_count :]))
