"""Represents the used cells of each row as bytes, without converting them. Rows with equal bytes are read alike."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import groupby, repeat
from operator import itemgetter
from types import NoneType
from typing import Any
from uuid import UUID
from zlib import crc32

import msgspec

from scd_stream.sources.files.tabular_file import (
    OBJECT_OVERHEAD_BYTES,
    ChunkFilter,
    ColumnBatch,
    MalformedRow,
    RawChunk,
    TabularFile,
    UnparsedRows,
)

_NATIVE_TYPES = frozenset({NoneType, bool, int, float, str, bytes})
"""MessagePack tells these apart."""
_TEXT_ENCODED_TYPES = frozenset({date, datetime, time, timedelta, Decimal, UUID})
_pack, _encode_json = msgspec.msgpack.Encoder().encode, msgspec.json.Encoder().encode


@lru_cache(maxsize=16)
def build_line_projector(
    column_count: int, cell_separator: str, used_indexes: tuple[int, ...]
) -> Callable[[list[bytes]], Iterable[bytes]]:
    """Build a function that removes the unused cells from lines. A line that may be malformed stays whole."""
    is_used = [index in used_indexes for index in range(column_count)]
    if all(is_used) or not cell_separator.isascii():
        return lambda lines: lines
    separator = re.escape(cell_separator)
    runs = [(used, len(list(run))) for used, run in groupby(is_used)]
    last_used = max(number for number, (used, _) in enumerate(runs) if used)
    cell = rf'(?:"(?:[^"\n]++|"")*+"|[^{separator}"\n]*+)'
    # The last used cells need no parsing: they are well-formed if they equal those of a cached row. The cells after
    # them are thus matched from the right, where only a cell without a separator is unambiguous.
    trailing_cell = rf'(?:"[^{separator}"\n]*+"|[^{separator}"\n]*+)'
    patterns = []
    for number, (used, count) in enumerate(runs):
        cells = separator.join([trailing_cell if number > last_used else cell] * count)
        patterns.append("(.*)" if number == last_used else f"({cells})" if used else cells)
    find_all = re.compile(rf"{separator.join(patterns)}\n|(.*)\n".encode()).findall
    is_only_last_unused, separator_bytes = all(is_used[:-1]), cell_separator.encode()

    def project_lines(lines: list[bytes]) -> Iterable[bytes]:
        if is_only_last_unused:  # The usual position of an export time. This is several times faster than the pattern.
            suffix = separator_bytes + lines[0].rpartition(separator_bytes)[2]
            if b'"' not in suffix and all(map(bytes.endswith, lines, repeat(suffix))):
                return map(bytes.removesuffix, lines, repeat(suffix))
            parts = list(map(bytes.rpartition, lines, repeat(separator_bytes)))
            if b'"' not in b"".join(map(itemgetter(2), parts)):
                return map(itemgetter(0), parts)
        return map(b"\n".join, find_all(b"\n".join([*lines, b""])))

    return project_lines


def split_columns(
    texts: list[bytes], indexes: Sequence[int], separator: str, create_reader: Callable[[list[str]], Any], padded: bool
) -> list[Sequence[str]] | None:
    """Return the cells of the columns at `indexes`, or None unless each line is a whole row. A missing cell is ""."""
    text, delimiter = b"\n".join([*texts, b""]).decode(), re.escape(separator)
    if "\ufeff" in text:
        return None
    cell = rf"[^{delimiter}\n]*+"
    columns = [re.findall(rf"(?:(?:{cell}{delimiter}){{{index}}}({cell}))?.*+\n", text) for index in indexes]
    if padded or '"' in text:
        lines = {position: line for position, line in enumerate(text.split("\n")[:-1]) if padded or '"' in line}
        try:
            rows = list(create_reader(list(lines.values())))
        except csv.Error:
            return None
        if len(rows) < len(lines):
            return None
        for index, cells in zip(indexes, columns, strict=True):
            for position, row in zip(lines, rows, strict=True):
                cells[position] = row[index] if index < len(row) else ""
    return [*columns]


def iter_typed_chunks(table: TabularFile) -> Iterator[RawChunk]:
    """Return the parts of a table of Python values as chunks that can be filtered."""
    return (RawChunk(iter([part]), partial(_filter_batch, part)) for part in table.parts)


def _filter_batch[T](
    batch: ColumnBatch | MalformedRow, used_indexes: Collection[int], chunk_filter: ChunkFilter[T]
) -> T | None:
    if not (isinstance(batch, ColumnBatch) and isinstance(batch.lines, range)):
        return None
    columns, type_names = [], []
    for cells in map(batch.columns.__getitem__, used_indexes):
        types = set(map(type, cells)) - {NoneType}
        is_native = types <= _NATIVE_TYPES
        if not (is_native or (len(types) == 1 and types <= _TEXT_ENCODED_TYPES)):
            return None
        type_names.append("" if is_native else str(*types))
        columns.append(map(_encode_json, cells) if datetime in types else cells)  # MessagePack drops the UTC offset.

    def select_rows(indexes: Sequence[int]) -> list[ColumnBatch | MalformedRow]:
        selected: list[Any] = [list(map(cells.__getitem__, indexes)) for cells in (batch.lines, *batch.columns)]
        return [ColumnBatch(selected[0], selected[1:])] if indexes else []

    try:
        texts = list(map(_pack, zip(repeat(crc32(_pack(type_names))), *columns)))
    except OverflowError, UnicodeError:
        return None
    size_bytes = sum(map(len, texts)) + len(texts) * len(batch.columns) * OBJECT_OVERHEAD_BYTES
    return chunk_filter(
        UnparsedRows(batch.lines, texts, select_rows, lambda indexes: [batch.columns[i] for i in indexes], size_bytes)
    )
