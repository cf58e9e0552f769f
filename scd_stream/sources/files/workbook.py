"""Reads one sheet of an `.xlsx` workbook. Its cells become text, so that the rules for CSV files apply."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from itertools import batched, islice
from typing import Any

from scd_stream.config.files import Files
from scd_stream.errors import UsageError
from scd_stream.sources.files.file_stream import CorruptFileError, FileStream
from scd_stream.sources.files.header import (
    RequiredColumn,
    clean_name,
    find_missing_columns,
    locate_keys,
    normalize_name,
)
from scd_stream.sources.files.header_detection import HEADER_SEARCH_LINES, find_header
from scd_stream.sources.files.non_data_rows import count_trailing_non_data_rows, is_rule
from scd_stream.sources.files.tabular_file import BATCH_ROWS, NULL_CANDIDATES, ColumnBatch, MalformedRow, TabularFile
from scd_stream.sources.files.workbook_package import WorkbookPackage
from scd_stream.values.json import encode_record_json
from scd_stream.values.temporal import format_temporal

_FOOTER_ROWS = 100
_MAX_HEADER_CELL_LENGTH = 1000


class _ErrorCell(str):
    """The description of a cell that has no value."""

    __slots__ = ()


def read_workbook(
    stream: FileStream, files: Files, required: Sequence[RequiredColumn], fields: Collection[str] | None
) -> TabularFile:
    stream.make_seekable()
    try:
        sheet = _select_sheet(stream, files, required)
    except UsageError:
        raise
    except Exception as error:  # The parsers of the archive, the XML and the cells each have their own exceptions.
        raise CorruptFileError(f"{type(error).__name__}: {error!s:.200}") from None
    sheet.trim_footer(stream.name, required)
    return TabularFile(stream.name, sheet.header, sheet.read_parts(fields), "\t", scanner=sheet)


def _select_sheet(stream: FileStream, files: Files, required: Sequence[RequiredColumn]) -> _Sheet:
    """Return the sheet that lacks the fewest `required` columns, and among those the longest."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    package = WorkbookPackage(stream.name, stream.bytes)
    stream.bytes.seek(0)
    workbook = CalamineWorkbook.from_filelike(stream.bytes)
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [
        sheet.name
        for sheet in worksheets
        if (sheet.name == files.sheet if files.sheet else sheet.visible == SheetVisibleEnum.Visible)
    ]
    if not names:
        raise UsageError(
            f"{stream.name} has no sheet {files.sheet or 'that is visible'!r}. "
            f"Set files.sheet to one of {[sheet.name for sheet in worksheets]}."
        )
    best: _Sheet | None = None
    for name in names:
        uncalculated_cells = package.inspect_sheet(name)
        sheet = _Sheet(workbook.get_sheet_by_name(name, load_merged_cells=True), uncalculated_cells, files, required)
        if best and required and not (best.missing_count or sheet.missing_count):
            raise UsageError(
                f"{stream.name}: sheets {best.name!r} and {name!r} both have the columns. Set files.sheet to one."
            )
        if sheet.header and (not best or (sheet.missing_count, -sheet.height) < (best.missing_count, -best.height)):
            best = sheet
    if best is None:
        raise UsageError(f"{stream.name} is empty, or has no header. Start it with a row of column names.")
    return best


class _Sheet:
    def __init__(
        self, sheet: Any, uncalculated_cells: list[tuple[int, int]], files: Files, required: Sequence[RequiredColumn]
    ) -> None:
        self.name, self._decimal_mark = sheet.name, files.decimal_mark or "."
        self._null_values: dict[str, Any] = dict.fromkeys(["", *files.null])
        self._rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        self._fill_merged_cells(sheet.merged_cell_ranges)
        self._mark_uncalculated_cells(uncalculated_cells)
        self.height = len(self._rows)
        top_rows = [self._format_row(row) for row in islice(self._rows, 2 * HEADER_SEARCH_LINES)]
        header = find_header(list(map(_format_line, top_rows)), "\t", required)
        self._header_number = header.end_line if header else 0
        self.header = list(map(clean_name, top_rows[self._header_number - 1])) if header else []
        self.missing_count = len(find_missing_columns(required, self.header))

    def trim_footer(self, table_name: str, required: Sequence[RequiredColumn]) -> None:
        last_rows = self._rows[max(self._header_number, len(self._rows) - _FOOTER_ROWS) :]
        # A total is usually a formula, whose result may be missing.
        texts = [["-" if type(cell) is _ErrorCell else cell for cell in self._format_row(row)] for row in last_rows]
        row_count = count_trailing_non_data_rows(
            table_name, texts, locate_keys(self.header, required), lambda: (cells for _, cells in self._iter_rows())
        )
        del self._rows[len(self._rows) - row_count :]

    def has_only_plain_cells(self, patterns: Mapping[int, bytes], detects_null: bool) -> bool:
        return False

    def add_null_markers(self, markers: Iterable[str]) -> None:
        self._null_values.update(dict.fromkeys(markers))

    def scan_batches(self) -> Iterator[ColumnBatch]:
        """A stored 1.234 is not ambiguous, so it gets a trailing zero, with which it proves the decimal mark."""
        for rows in batched(self._iter_rows(fraction_suffix="0"), BATCH_ROWS, strict=False):
            yield _build_batch(rows, NULL_CANDIDATES | self._null_values)

    def read_parts(self, fields: Collection[str] | None) -> Iterator[ColumnBatch | MalformedRow]:
        names = set(map(normalize_name, filter(None, self.header) if fields is None else fields))
        read_indexes = [index for index, name in enumerate(self.header) if normalize_name(name) in names]
        rows: list[tuple[int, list[str]]] = []
        for line, cells in self._iter_rows():
            error_index = next((index for index in read_indexes if type(cells[index]) is _ErrorCell), None)
            if error_index is None:
                rows.append((line, cells))
            if rows and (error_index is not None or len(rows) == BATCH_ROWS):
                yield _build_batch(rows, self._null_values)
                rows = []
            if error_index is not None:
                values = [None if type(cell) is _ErrorCell else cell or None for cell in cells]
                raw = encode_record_json({self.header[index]: values[index] for index in read_indexes})
                # Like any malformed row, it is not replayed: its error cell would be read as null.
                message = f"{self.header[error_index]}: the cell has {cells[error_index]}"
                yield MalformedRow(line, "wrong_type", message, b"[%b]" % raw, values)
        if rows:
            yield _build_batch(rows, self._null_values)

    def _iter_rows(self, fraction_suffix: str = "") -> Iterator[tuple[int, list[str]]]:
        for line, row in islice(enumerate(self._rows, 1), self._header_number, None):
            cells = self._format_row(row, fraction_suffix)
            if "".join(cells).strip() and cells != self.header and not is_rule(cells):
                yield line, cells

    def _fill_merged_cells(self, ranges: Iterable[tuple[tuple[int, int], tuple[int, int]]]) -> None:
        """A cell that is merged across rows has its value in each of them."""
        for (top, column), (bottom, _) in ranges:
            for row in self._rows[top + 1 : bottom + 1]:
                if column < len(row):
                    row[column] = self._rows[top][column]

    def _mark_uncalculated_cells(self, cells: list[tuple[int, int]]) -> None:
        if not cells:
            return
        width = max(len(self._rows[0]) if self._rows else 0, 1 + max(column for _, column in cells))
        self._rows += [[] for _ in range(1 + max(row for row, _ in cells) - len(self._rows))]
        for row in self._rows:
            row += [""] * (width - len(row))
        error = _ErrorCell("a formula without a stored result. Open the workbook in a spreadsheet, and save it.")
        for row_index, column_index in cells:
            self._rows[row_index][column_index] = error

    def _format_row(self, row: list[Any], fraction_suffix: str = "") -> list[str]:
        return [cell if isinstance(cell, str) else self._format_cell(cell, fraction_suffix) for cell in row]

    def _format_cell(self, cell: Any, fraction_suffix: str) -> str:
        if isinstance(cell, float):
            return _format_number(cell, fraction_suffix).replace(".", self._decimal_mark)
        if isinstance(cell, int):
            return str(cell).lower()
        if isinstance(cell, date | time | timedelta):
            return format_temporal(cell)
        return _ErrorCell(f"the error {cell.value}. Fix the cell.")


def _format_number(number: float, fraction_suffix: str) -> str:
    if abs(number) >= 1e15:  # A spreadsheet keeps 15 digits, so a longer integer must not pass for an exact one.
        return f"{number:.15G}"
    if number.is_integer():
        return str(int(number))
    rounded = f"{number:.15g}"  # It is short if the other digits are an error of binary arithmetic, as in 0.1 + 0.2.
    text = rounded if len(rounded) <= 13 else repr(number)
    return text + fraction_suffix if "." in text and "e" not in text else text


def _format_line(cells: list[str]) -> str:
    texts = (" ".join(cell[:_MAX_HEADER_CELL_LENGTH].split()) for cell in cells)
    csv.writer(line := io.StringIO(), delimiter="\t").writerow(texts)
    return line.getvalue()


def _build_batch(rows: Sequence[tuple[int, list[str]]], null_values: dict[str, Any]) -> ColumnBatch:
    columns = zip(*(cells for _, cells in rows), strict=True)
    return ColumnBatch(
        [line for line, _ in rows], [list(map(null_values.get, cells, cells, strict=True)) for cells in columns]
    )
