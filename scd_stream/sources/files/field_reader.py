"""Reads a table by the config's field names: matches the header and normalizes text cells."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

from scd_stream.common.formula_escape import unescape_formulas
from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.model.observation import InvalidInput
from scd_stream.sources.cells import Record
from scd_stream.sources.files.cell_errors import build_cell_error
from scd_stream.sources.files.header import RequiredColumn, locate_fields, require_columns
from scd_stream.sources.files.locale_parsing import UnparsedCell, build_cell_normalizer
from scd_stream.sources.files.table_conventions import infer_conventions
from scd_stream.sources.files.tabular_file import ColumnBatch, MalformedRow, TabularFile, UnparsedRows
from scd_stream.values.scalars import truncate_repr

SAMPLED_BLOCKS = 4


class FieldBatch(NamedTuple):
    lines: Sequence[int]
    cells: dict[str, Sequence[Any]]

    def get_record(self, index: int) -> Record:
        return {field: cells[index] for field, cells in self.cells.items()}


class FieldReader:
    """Validates the header and the columns' formats on construction, so that a bad file changes nothing."""

    def __init__(
        self,
        table: TabularFile,
        files: Files,
        columns: Mapping[str, Column],
        required: Sequence[RequiredColumn],
        key_fields: Sequence[str] = (),
        export_column: str | None = None,
    ) -> None:
        """If `key_fields` is set, a malformed row gets a business key only if those fields are certainly intact.

        A CSV file that has `export_column` is taken for the output of `export`, whose formulas are escaped.
        """
        require_columns(table.name, table.header, required)
        self.table, self.is_textual = table, table.separator is not None
        self.column_indexes = dict(sorted(locate_fields(table.name, table.header, columns).items(), key=itemgetter(1)))
        self._key_indexes = {self.column_indexes[field] for field in key_fields if field in self.column_indexes}
        settings = infer_conventions(table, files, columns, self.column_indexes)
        self._normalizers = {
            field: build_cell_normalizer(columns[field], settings.get(field, files))
            for field in self.column_indexes
            if self.is_textual
        }
        chunk = table.read_chunk and table.read_chunk(SAMPLED_BLOCKS)
        self.sampled_parts = list(chunk.parts if chunk else islice(table.parts, 1))
        """The first parts, which were consumed from the table."""
        batches = [part for part in self.sampled_parts if isinstance(part, ColumnBatch)]
        for field, normalize in self._normalizers.items():
            if normalize:
                cells = [cell for batch in batches for cell in batch.columns[self.column_indexes[field]]]
                if format_error := _find_column_format_error(cells, normalize(cells)):
                    lines = chain.from_iterable(batch.lines for batch in batches)
                    line = next(
                        number
                        for number, cell in zip(lines, cells, strict=True)
                        if (cell or "").strip() == format_error.text
                    )
                    message = f"{table.name}, line {line}, column {field!r}: {format_error.message}"
                    raise build_cell_error(message, truncate_repr(format_error.text))
        is_export = export_column and table.scanner and table.read_chunk and export_column in table.header
        if is_export and files.escape_formulas:
            table.conventions += "escaped formulas"
            for field in self.column_indexes:
                if columns[field].type in ("string", "json", "bytes"):
                    self._normalizers[field] = unescape_formulas

    def read_rows[Item](
        self,
        read: Callable[[Record, int], Item | InvalidInput],
        read_batch: Callable[[FieldBatch], Sequence[Item | None]] | None = None,
        parts: Iterable[ColumnBatch | MalformedRow] | None = None,
    ) -> Iterator[Item | InvalidInput]:
        """Return one item for each row of `parts`, or of the whole table.

        `read_batch` is an optional fast path. Each row for which it returns None is passed to `read`.
        """
        parts = chain(self.sampled_parts, self.table.parts) if parts is None else parts
        return chain.from_iterable(self._read_part(part, read, read_batch) for part in parts)

    def _read_part(
        self,
        part: ColumnBatch | MalformedRow,
        read: Callable[[Record, int], Any],
        read_batch: Callable[[FieldBatch], Sequence[Any]] | None,
    ) -> Sequence[Any]:
        if isinstance(part, MalformedRow):
            return [self._build_invalid_input(part, read)]
        batch = self._select_fields(part)
        if read_batch is None:
            rows = zip(batch.lines, zip(*batch.cells.values(), strict=True), strict=True)
            return [_read_record(read, dict(zip(batch.cells, row, strict=True)), line) for line, row in rows]
        items = read_batch(batch)
        if all(items):
            return items
        return [
            item or _read_record(read, batch.get_record(index), batch.lines[index]) for index, item in enumerate(items)
        ]

    def read_fields(self, rows: UnparsedRows, fields: Sequence[str]) -> FieldBatch | None:
        """Parse only `fields`. Return None unless each line is a whole row."""
        columns = rows.parse_columns([self.column_indexes[field] for field in fields])
        return self._normalize_cells(rows.lines, dict(zip(fields, columns, strict=True))) if columns else None

    def _select_fields(self, batch: ColumnBatch) -> FieldBatch:
        cells = {field: batch.columns[index] for field, index in self.column_indexes.items()}
        return self._normalize_cells(batch.lines, cells)

    def _normalize_cells(self, lines: Sequence[int], cells: dict[str, Sequence[Any]]) -> FieldBatch:
        normalized = {field: normalize(cells[field]) for field in cells if (normalize := self._normalizers.get(field))}
        return FieldBatch(lines, cells | normalized)

    def _build_invalid_input(self, malformed: MalformedRow, read: Callable[[Record, int], Any]) -> InvalidInput:
        """Recover the business key if possible, so that a snapshot does not delete the malformed row's member."""
        cells = [*self._select_key_cells(malformed), *[None] * len(self.table.header)]
        batch = self._select_fields(ColumnBatch([malformed.line], [[cell] for cell in cells]))
        business_key = getattr(read(batch.get_record(0), malformed.line), "business_key", None) or None
        return InvalidInput(
            malformed.reason,
            malformed.message,
            None,
            self.table.name,
            malformed.line,
            malformed.raw,
            business_key=business_key,
            original_size=malformed.size,
        )

    def _select_key_cells(self, malformed: MalformedRow) -> Sequence[Any]:
        """Return the cells with all but the key set to None, or nothing if the key may be shifted or damaged."""
        cells, column_indexes = malformed.cells, self._key_indexes
        if not column_indexes:
            return cells
        width = len(self.table.header)
        if len(cells) >= 2 * width - 1 > width + 1:  # Two rows may have lost the line end between them.
            return []
        is_aligned = len(cells) == width
        # In a ragged row only leading cells cannot have shifted, and only a later cell proves that they are complete.
        is_leading = max(column_indexes) + 1 == len(column_indexes) < len(cells) + (malformed.size is not None)
        if not (is_aligned or is_leading) or any(
            "\N{REPLACEMENT CHARACTER}" in (cells[index] or "") for index in column_indexes
        ):
            return []
        return [cell if index in column_indexes else None for index, cell in enumerate(cells)]


def _read_record(read: Callable[[Record, int], Any], record: Record, line: int) -> Any:
    item = read(record, line)
    if isinstance(item, InvalidInput):
        for cell in record.values():
            if isinstance(cell, UnparsedCell) and truncate_repr(cell) in item.message:
                item.message = f"{item.column}: {cell.message}"
                break
    return item


def _find_column_format_error(cells: Sequence[Any], normalized: Sequence[Any]) -> UnparsedCell | None:
    """Return an unparsed cell whose format may be that of the whole column, because no other cell disproves it."""
    pairs = zip(cells, normalized, strict=True)
    parsed_text = "\n".join(cell.strip() for cell, normalized_cell in pairs if isinstance(normalized_cell, str))
    cell_by_pattern = {
        cell.counterexample_pattern: cell
        for cell in reversed(normalized)
        if isinstance(cell, UnparsedCell) and cell.counterexample_pattern
    }
    return next(
        (cell for pattern, cell in cell_by_pattern.items() if not re.search(pattern, parsed_text, re.MULTILINE)), None
    )
