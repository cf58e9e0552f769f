"""Normalizes locale-specific numbers and dates to the forms that `scd_stream.values` converts.

Ambiguous text is never guessed: it becomes an `UnparsedCell` whose message names the setting that resolves it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.values.date_spellings import AMBIGUOUS_DATE, format_iso, match_unambiguous_date
from scd_stream.values.scalars import truncate_repr
from scd_stream.values.temporal import is_zero_date

ColumnCells = Sequence[Any]

_compile = partial(re.compile, flags=re.ASCII | re.IGNORECASE)
_THOUSANDS_MARK_VARIANTS = {".": ".", ",": ",", " ": " \xa0\u202f", "'": "'\u2019"}
GROUPED_NUMBER = _compile(  # The Indian system has groups of two digits.
    rf"[+-]?[1-9]\d{{0,2}}([{''.join(_THOUSANDS_MARK_VARIANTS.values())}])(?:\d{{2,3}}\1)*\d{{3}}"
    r"(?:(?!\1)([.,])\d*)?"
)
FRACTIONAL_NUMBER = _compile(r"[+-]?\d*([.,])\d+(?:e[+-]?\d+)?")
_ACCOUNTING_NEGATIVE = _compile(r"\((\d[^()]*)\)|(\d[^-]*)-")
_CURRENCY_SIGN = r"[A-Z]{0,2}[$\xa2-\xa5\u0e3f\u20a0-\u20c0]|kr\.?|zł|Kč|CHF|EUR|USD|GBP"
_AMOUNT = re.compile(
    rf"(?P<before>[(+-]?)\s?(?:(?P<prefix>{_CURRENCY_SIGN})\s*)?(?P<number>[(+-]?[\d.,](?:[\d.,'\u2019\s]*\d)?[)-]?)"
    rf"(?(prefix)|\s*(?P<suffix>{_CURRENCY_SIGN}))(?P<after>[)-]?)"
)
_MAX_AMOUNT_LENGTH = 64
_SCIENTIFIC_NUMBER = _compile(r"[+-]?\d\.(\d{1,15})e\+(\d{2,3})")
_ABOVE_TWELVE = r"(?:1[3-9]|[23]\d)"


@dataclass(eq=False, repr=False)
class UnparsedCell:
    """Replaces a cell that is ambiguous or malformed. No column type accepts it."""

    text: str
    error_message: str
    counterexample_pattern: str | None = None
    """Set if the whole column may have this format. A parsed cell that matches the pattern proves otherwise."""

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)

    @property
    def message(self) -> str:
        return f"{truncate_repr(self.text)} {self.error_message}"


def build_cell_normalizer(column: Column, files: Files) -> Callable[[ColumnCells], ColumnCells] | None:
    """Return a function that normalizes one column of a batch, or None if the type needs no normalization."""
    normalize: Callable[[str], Any]
    if column.type in ("string", "bytes"):
        return None
    if column.type in ("int", "float", "decimal"):
        normalize = partial(_normalize_number, column.type, files)
        point_is_decimal_mark = column.type != "int" and "." not in (
            files.thousands_mark,
            _get_unused_decimal_mark(files),
        )
        irregular_pattern = r"[^0-9\n.-]" if point_is_decimal_mark else r"[^0-9\n-]"
    elif column.type in ("date", "timestamp") and not column.format:
        normalize, irregular_pattern = (
            partial(_normalize_timestamp, column, files),
            r"\n(?!\d\d\d\d-\d\d-\d\d(?:[T ]\d\d:[\d:.+Z-]++)?+(?:\n|$))",
        )
    else:
        normalize, irregular_pattern = str, r"\n\s"
    needs_normalization = re.compile(irregular_pattern, re.ASCII).search

    @lru_cache(maxsize=4096)
    def normalize_cell(cell: str | None) -> Any:
        return normalize(text) if cell and (text := cell.strip()) else None

    def normalize_column(cells: ColumnCells) -> ColumnCells:
        if all(cells) or "" not in cells:
            joined = "\n" + "\n".join(filter(None, cells))
            if not (needs_normalization(joined) or "-\n" in joined + "\n"):
                return cells
        return [(normalize_cell if cell and len(cell) < 64 else normalize_cell.__wrapped__)(cell) for cell in cells]

    return normalize_column


def _get_unused_decimal_mark(files: Files) -> str:
    return "." if files.decimal_mark == "," else ","


def _build_ambiguous_mark_cell(text: str) -> UnparsedCell:
    message = (
        "may have a decimal mark or a thousands mark. Set files.decimal_mark, and files.thousands_mark if it is one."
    )
    return UnparsedCell(text, message, r"\.(?!\d{3}$)\d+$")


def get_thousands_mark(character: str) -> str:
    """Return the value of `files.thousands_mark` that accepts `character`."""
    return next(mark for mark, variants in _THOUSANDS_MARK_VARIANTS.items() if character in variants)


def split_currency_sign(cell: str) -> tuple[str, str | None]:
    """Return the number, with a leading minus if it is negative, and its currency sign."""
    text, currency_sign = cell.replace("\u2212", "-"), None
    if len(text) <= _MAX_AMOUNT_LENGTH and (amount := _AMOUNT.fullmatch(text)):
        text, currency_sign = amount.expand(r"\g<before>\g<number>\g<after>"), amount["prefix"] or amount["suffix"]
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return text, currency_sign


def _normalize_number(column_type: str, files: Files, cell: str) -> Any:
    text, decimal_mark = split_currency_sign(cell)[0], files.decimal_mark or "."
    grouped, fraction = GROUPED_NUMBER.fullmatch(text), FRACTIONAL_NUMBER.fullmatch(text)
    if (
        grouped
        and grouped[1] in _THOUSANDS_MARK_VARIANTS.get(files.thousands_mark or "", "")
        and grouped[2] in (None, decimal_mark)
    ):
        return text.replace(grouped[1], "").replace(",", ".")
    if fraction and fraction[1] == decimal_mark:
        if grouped and column_type == "int" and not files.decimal_mark:
            return _build_ambiguous_mark_cell(cell)
        text = text.replace(",", ".")
    elif grouped and fraction:
        return _build_ambiguous_mark_cell(cell)
    elif grouped:
        mark = get_thousands_mark(grouped[1])
        settings = f'files.thousands_mark = "{mark}"'
        if "." in (mark, decimal_mark) and (mark == "." or grouped[2] == ","):
            settings += ' and files.decimal_mark = ","'
        elif decimal_mark == "," and (mark == "," or grouped[2] == "."):
            settings += ' and files.decimal_mark = "."'
        return UnparsedCell(cell, f"has its digits grouped. Set {settings}.", r"^[+-]?\d{4}")
    elif fraction:
        message = f'does not use the decimal mark "{decimal_mark}". Set files.decimal_mark = "{fraction[1]}".'
        return UnparsedCell(cell, message, r"\d" if column_type == "int" else rf"[{decimal_mark}](?!\d{{3}}$)\d+$")
    # From twelve digits on, a spreadsheet saves only the first few.
    if (
        column_type == "decimal"
        and (rounded := _SCIENTIFIC_NUMBER.fullmatch(text))
        and int(rounded[2]) > max(10, len(rounded[1]))
    ):
        return UnparsedCell(cell, "has lost its last digits, as in a spreadsheet. Save the number with all of them.")
    return text


def _normalize_timestamp(column: Column, files: Files, text: str) -> Any:
    if is_zero_date(text):
        return text
    if match := AMBIGUOUS_DATE.fullmatch(text):
        if not files.date_order:
            message = 'has an ambiguous order of day and month. Set files.date_order = "dmy" or "mdy".'
            return UnparsedCell(text, message, r"^\d{4}-")
        day_first = files.date_order == "dmy"
        day, month = match.group("first", "second") if day_first else match.group("second", "first")
        if int(day) <= 12 < int(month):
            counterexample = rf"^{_ABOVE_TWELVE}\D" if day_first else rf"^\d\d?\D{_ABOVE_TWELVE}\D"
            return UnparsedCell(
                text,
                f'contradicts files.date_order = "{files.date_order}". Fix the cell or the setting.',
                counterexample,
            )
        return _format_iso(match, day, month)
    if match := match_unambiguous_date(text):
        return _format_iso(match, match["day"], match["month"])
    if not column.unit and re.fullmatch(r"\d{5}(?:[.,]\d+)?", text):
        message = "looks like a spreadsheet's serial date. Format the cells as dates, and save again."
        return UnparsedCell(text, message, r"\d[/.-]\d\d?[/.-]|[A-Za-z]")
    return text


def _format_iso(match: re.Match[str], day: str, month: str) -> Any:
    try:
        return format_iso(match, day, month)
    except ValueError as error:
        return UnparsedCell(match[0], str(error))
