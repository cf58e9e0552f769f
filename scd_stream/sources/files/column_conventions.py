"""Derives a column's date order and number marks from its own cells."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.errors import UsageError
from scd_stream.sources.files.cell_errors import build_cell_error
from scd_stream.sources.files.locale_parsing import (
    FRACTIONAL_NUMBER,
    GROUPED_NUMBER,
    get_thousands_mark,
    split_currency_sign,
)
from scd_stream.values.date_spellings import AMBIGUOUS_DATE
from scd_stream.values.scalars import truncate_repr

NUMBER_TYPES = ("int", "float", "decimal")
_OTHER_MARK = {".": ",", ",": "."}
_REMEDIES = {
    "date_order": 'Fix the cell, or set files.date_order = "dmy" or "mdy".',
    "decimal_mark": 'Fix the cell, or set files.decimal_mark = "." or ",".',
    "thousands_mark": "Fix the cell, or set files.thousands_mark.",
    "currency": "Convert the amounts to one currency, or move the currency to a column of its own.",
}


class _Cell(NamedTuple):
    line: int
    text: str


def is_date_column(column: Column) -> bool:
    """Whether the column's dates are parsed without a `format`."""
    return column.type in ("date", "timestamp") and not column.format


class ColumnEvidence:
    """Collects the conventions that the cells of a number or date column prove."""

    def __init__(self, table_name: str, field: str, column: Column, files: Files) -> None:
        self._table_name, self._field, self._type, self._files = table_name, field, column.type, files
        self._add_cell = self._add_number if column.type in NUMBER_TYPES else self._add_date
        self._configured = {
            "date_order": files.date_order,
            "decimal_mark": files.decimal_mark or _OTHER_MARK.get(files.thousands_mark or ""),
            "thousands_mark": files.thousands_mark,
        }
        self._proofs: dict[str, tuple[str, _Cell]] = {}
        """The value of each setting, with the first cell that proves it."""
        self._ambiguous_cells: dict[str, _Cell] = {}
        """The first ambiguous number with each mark, or the first ambiguous date."""
        self._has_fraction_digits = False

    def add_cells(self, lines: Sequence[int], cells: Sequence[Any]) -> None:
        """Raises UsageError if a cell contradicts an earlier one."""
        seen_cells = set()
        for line, cell in zip(lines, cells, strict=True):
            if cell and cell not in seen_cells and not cell.isdigit():
                seen_cells.add(cell)
                self._add_cell(_Cell(line, cell.strip()))

    def infer_settings(self, default_mark: str | None) -> Files:
        """Return the column's settings. Raises UsageError if a cell stays ambiguous.

        `default_mark` is the decimal mark of a non-integer column in which no cell proves one.
        """
        settings = {name: value for name, (value, _) in self._proofs.items() if name != "currency"}
        if self._type in NUMBER_TYPES:
            settings |= self._infer_marks(settings, default_mark)
        elif not self._files.date_order and not settings:
            if cell := self._ambiguous_cells.get("date"):
                raise self._build_error(
                    cell,
                    "has an ambiguous order of day and month, and no day in the column is above 12. "
                    'Set files.date_order = "dmy" or "mdy".',
                )
            settings["date_order"] = "dmy"  # Any such date has equal day and month.
        return self._files.model_copy(update=settings)

    def _infer_marks(self, proven: dict[str, str], default_mark: str | None) -> dict[str, str]:
        decimal_mark, marks = proven.get("decimal_mark") or self._configured["decimal_mark"], [*self._ambiguous_cells]
        if marks and not decimal_mark:
            if self._type == "int" and len(marks) == 1 and marks != [default_mark] and self._has_fraction_digits:
                # 1,234 is an integer in one reading only.
                return {"decimal_mark": _OTHER_MARK[marks[0]], "thousands_mark": marks[0]}
            if self._type == "int" or marks != [default_mark]:
                raise self._build_error(
                    self._ambiguous_cells[marks[-1]],
                    "may have a decimal mark or a thousands mark, and no other cell in the column shows which. "
                    "Set files.decimal_mark, and files.thousands_mark if it is one.",
                )
        if not decimal_mark:
            return {"decimal_mark": marks[0]} if marks else {}
        if "decimal_mark" in proven and not self._files.thousands_mark:
            return {"thousands_mark": proven.get("thousands_mark", _OTHER_MARK[decimal_mark])}
        return {"decimal_mark": decimal_mark}

    def _add_date(self, cell: _Cell) -> None:
        if match := AMBIGUOUS_DATE.fullmatch(cell.text):
            first, second = int(match["first"]), int(match["second"])
            if 1 <= min(first, second) <= 12 < max(first, second) <= 31:
                self._add_proof("date_order", "dmy" if first > 12 else "mdy", cell)
            elif first != second and 1 <= min(first, second) <= max(first, second) <= 12:
                self._ambiguous_cells.setdefault("date", cell)

    def _add_number(self, cell: _Cell) -> None:
        text, currency_sign = split_currency_sign(cell.text)
        if currency_sign:
            self._add_proof("currency", currency_sign, cell)
        grouped, fraction = GROUPED_NUMBER.fullmatch(text), FRACTIONAL_NUMBER.fullmatch(text)
        if grouped and fraction:
            self._ambiguous_cells.setdefault(fraction[1], cell)
            self._has_fraction_digits |= not text.endswith("000")
        elif fraction:
            self._add_proof("decimal_mark", fraction[1], cell)
        elif grouped:
            decimal_mark = grouped[2] or _OTHER_MARK.get(grouped[1])
            if decimal_mark:
                self._add_proof("decimal_mark", decimal_mark, cell)
            if not decimal_mark or self._configured["decimal_mark"] in (None, decimal_mark):
                self._add_proof("thousands_mark", get_thousands_mark(grouped[1]), cell)

    def _add_proof(self, setting: str, value: str, cell: _Cell) -> None:
        if self._configured.get(setting) not in (None, value):
            return  # The setting wins, and the cell is invalid.
        proven_value, proof = self._proofs.setdefault(setting, (value, cell))
        if proven_value != value:
            raise self._build_error(
                cell,
                f"contradicts the {setting.replace('_', ' ')} of {truncate_repr(proof.text)} in line {proof.line}. "
                f"{_REMEDIES[setting]}",
                truncate_repr(proof.text),
            )

    def _build_error(self, cell: _Cell, message: str, *quotations: str) -> UsageError:
        location = f"{self._table_name}, line {cell.line}, column {self._field!r}"
        quotation = truncate_repr(cell.text)
        return build_cell_error(f"{location}: {quotation} {message}", quotation, *quotations)


def get_default_decimal_mark(separator: str | None) -> str | None:
    """Spreadsheets separate cells by semicolons where the comma is the decimal mark, so `1.234` is ambiguous there."""
    return None if separator == ";" else "."


def infer_column_conventions(column: Column, files: Files, cells: Iterable[Any], separator: str | None) -> Files:
    """Return `files` with the settings that `cells` prove, or unchanged if they are ambiguous or contradictory."""
    if column.type not in NUMBER_TYPES and not is_date_column(column):
        return files
    evidence, cell_list = ColumnEvidence("", "", column, files), list(cells)
    try:
        evidence.add_cells(range(len(cell_list)), cell_list)
        return evidence.infer_settings(get_default_decimal_mark(separator))
    except UsageError:
        return files
