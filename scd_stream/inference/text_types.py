"""Infers column types from the text values in a sample."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.config.history import Source
from scd_stream.errors import UsageError
from scd_stream.inference import name_patterns
from scd_stream.inference.name_patterns import matches_name
from scd_stream.inference.samples import Sample
from scd_stream.sources.files.column_conventions import (
    NUMBER_TYPES,
    ColumnEvidence,
    get_default_decimal_mark,
    is_date_column,
)
from scd_stream.sources.files.locale_parsing import UnparsedCell, build_cell_normalizer
from scd_stream.sources.registry import get_source_format
from scd_stream.values.converters import ConversionError, Converter, build_converter
from scd_stream.values.scalars import is_number, truncate_repr

InferredSettings = dict[str, Any]
DATE_PATTERN = (
    r"([0-9]{1,2}|[0-9]{4})[ /.-]+([0-9]{1,2}|[A-Za-z]{3,9})[ /.-]+[0-9]{1,4}"
    r"|[A-Za-z]{3,9}\.? [0-9]{1,2},? [0-9]{4}"
)
# No leading zeros or plus signs: 007 and +4179 are text. So is 1E5.
_INTEGER = r"0|-?[1-9][0-9]{0,18}"
_NUMBER = r"-?(0|[1-9][0-9]*|(?=\.))(\.[0-9]+([eE][+-][0-9]+)?)?"
_NUMERIC_CHARACTERS = r"\D{0,6}[0-9eE\W]+\D{0,6}"
"""With room for a currency sign."""
_NUMERIC_CODE = r"\([0-9]+\)|[0-9]+-|[0-9]+(\s[0-9]+)+"
"""Among other numbers, `(7)` and `7-` are negative. A column with only these or `123 456 789` is text."""
_JSON_STRING_PATTERNS = {
    "date": DATE_PATTERN,
    "timestamp": rf"({DATE_PATTERN}).*",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4,12}){4}",
}
_CSV_CELL_PATTERNS = {"bool": r"(?i:true|false)", "int": _INTEGER, "decimal": _NUMBER} | _JSON_STRING_PATTERNS
_is_integer_list = re.compile(r"0|[1-9][0-9]*(,(0|[1-9][0-9]*))*").fullmatch
_MAX_EXPLAINED_CELLS = 1000


def infer_column_text_type(name: str, texts: Collection[str], sample: Sample, files: Files) -> str:
    """Like `infer_text_type`, but keep lists and codes as text, although they parse as numbers."""
    type_name = infer_text_type(texts, sample, files)
    if type_name not in ("int", "decimal"):
        return type_name
    is_code = matches_name(name_patterns.CONTACT_CODE, name) or (
        # As a decimal, version 1.10 would equal version 1.1.
        matches_name(rf"{name_patterns.IDENTIFIER}|.*version", name)
        and any(re.search(r"\.0*[1-9]", text) for text in texts)
        and not matches_name(rf"{name_patterns.MEASURE}|.*paid", name)
    )
    return "string" if is_code or _may_be_lists(name, texts, sample) else type_name


def _may_be_lists(name: str, texts: Collection[str], sample: Sample) -> bool:
    """Return whether cells such as `2,2` may be lists of integers. `0,5`, `3,05` and `1.234,5` are numbers."""
    cells = [text.strip() for text in texts if text.strip()]
    if not (any("," in cell for cell in cells) and all(map(_is_integer_list, cells))):
        return False
    # A file with semicolons comes from a locale in which the comma is the decimal mark.
    has_comma_locale = sample.separator == ";" and not matches_name(name_patterns.LIST, name)
    return not (has_comma_locale or matches_name(name_patterns.MEASURE, name))


def infer_text_type(texts: Collection[str], sample: Sample, files: Files) -> str:
    """Return the narrowest type that accepts all `texts`. A blank cell is null for every type but `string`."""
    non_blank = [text for text in texts if text.strip() or not sample.separator]
    type_names = (_CSV_CELL_PATTERNS if sample.separator else _JSON_STRING_PATTERNS) if non_blank else {}
    return next(
        (type_name for type_name in type_names if _all_have_type(type_name, non_blank, sample, files)), "string"
    )


def _all_have_type(type_name: str, texts: list[str], sample: Sample, files: Files) -> bool:
    def all_match(pattern: str, cells: Iterable[Any]) -> bool:
        return all(re.fullmatch(pattern, str(cell).strip()) for cell in cells)

    normalized = texts
    if type_name in ("int", "decimal"):
        if not all_match(_NUMERIC_CHARACTERS, texts) or all_match(_NUMERIC_CODE, texts):
            return False
        is_long_id = type_name == "decimal" and all_match("[0-9]+", texts)
        if is_long_id:
            return False
        column = Column(type="decimal")
        if (conventions := infer_conventions(texts, column, sample, files)) is None:
            return False
        normalized = _normalize_cells(texts, column, conventions)
    return (
        all_match(_CSV_CELL_PATTERNS[type_name], normalized)
        and try_convert_cells(texts, {"type": type_name}, sample, files) is not None
    )


def _is_normalized(cells: list[Any], column: Column, sample: Sample) -> bool:
    return bool(sample.separator) or (
        sample.has_local_dates and is_date_column(column) and all(cell is None or type(cell) is str for cell in cells)
    )


def infer_conventions(cells: list[Any], column: Column, sample: Sample, files: Files) -> Files | None:
    """Return the settings that the reader derives from `cells`, or None if it would refuse them."""
    if not (_is_normalized(cells, column, sample) and (column.type in NUMBER_TYPES or is_date_column(column))):
        return files
    evidence = ColumnEvidence(sample.name, "", column, files)
    try:
        evidence.add_cells(range(len(cells)), cells)
        return evidence.infer_settings(get_default_decimal_mark(sample.separator))
    except UsageError:
        return None


def explain_string_type(texts: list[str], sample: Sample, files: Files) -> str | None:
    """If most cells of a string column are numbers or dates, explain why the others are not."""
    cells = [text.strip() for text in texts if text.strip()]
    # Include the last cells, because a totals row comes last.
    cells = cells[: _MAX_EXPLAINED_CELLS // 2] + cells[_MAX_EXPLAINED_CELLS // 2 :][-_MAX_EXPLAINED_CELLS // 2 :]
    column = Column(type="decimal")
    conventions = infer_conventions(cells, column, sample, files)
    if conventions is None and all(re.fullmatch(r"-?[0-9][0-9.,]*", cell) for cell in cells):
        return "Its cells do not determine the decimal mark. If they are numbers, pass --decimal-mark and --type."
    if infer_text_type(cells, sample, files) in NUMBER_TYPES and any("," in cell for cell in cells):
        return "Its cells may be lists. If they are numbers, pass --type."
    numbers = _normalize_cells(cells, column, conventions or files)
    unparsed = [number for number in numbers if isinstance(number, UnparsedCell)]
    outliers = [
        cell
        for cell, number in zip(cells, numbers, strict=True)
        if not isinstance(number, UnparsedCell) and infer_text_type([cell], sample, files) == "string"
    ]
    if 2 * len(outliers) >= len(cells):
        return None
    if text := next((cell for cell in outliers if not cell.lstrip("+").isdigit()), None):
        return (
            f"{truncate_repr(text)} is unlike most of its cells. Fix or remove that row, or "
            "add the value to files.null."
        )
    return unparsed[0].message if unparsed else None


def try_convert_cells(
    cells: list[Any], options: InferredSettings, sample: Sample, files: Files, name: str = ""
) -> list[Any] | None:
    """Return the canonical values, or None if the column's converter rejects any cell."""
    column = Column.model_validate(options)
    if (conventions := infer_conventions(cells, column, sample, files)) is None:
        return None
    convert, normalized = (
        build_converter(column, "UTC"),
        _normalize_cells(cells, column, conventions) if _is_normalized(cells, column, sample) else cells,
    )
    if any(isinstance(cell, UnparsedCell) for cell in normalized):
        return None
    try:
        if name and (decode := _build_decoder(name, column, cells, sample)):
            normalized = [None if cell is None else decode(cell) for cell in normalized]
        return [None if cell is None else convert(cell) for cell in normalized]
    except ConversionError:
        return None


def _build_decoder(name: str, column: Column, cells: list[Any], sample: Sample) -> Converter | None:
    """Return the format's decoder of a field that has no schema."""
    if not sample.traits.has_envelope or sample.has_schema or sample.has_documents:
        return None
    is_text = all(is_number(cell) for cell in cells if type(cell) is str)
    source = Source(decimals="text" if is_text else "base64")
    return get_source_format(sample.format_name).build_decoders(None, source).build_decoder(name, column)


def _normalize_cells(cells: list[Any], column: Column, files: Files) -> list[Any]:
    normalize = build_cell_normalizer(column, files)
    return list(normalize(cells)) if normalize else cells
