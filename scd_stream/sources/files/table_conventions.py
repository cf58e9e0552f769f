"""Scans a whole text table before any row is applied, to determine its null marker and each column's conventions."""

from collections.abc import Mapping, Sequence
from typing import Any

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.errors import UsageError
from scd_stream.sources.files.column_conventions import (
    NUMBER_TYPES,
    ColumnEvidence,
    get_default_decimal_mark,
    is_date_column,
)
from scd_stream.sources.files.tabular_file import NULL_CANDIDATES, NullCandidate, TabularFile


def infer_conventions(
    table: TabularFile, files: Files, columns: Mapping[str, Column], column_indexes: Mapping[str, int]
) -> dict[str, Files]:
    """Set the null markers of `table`, and return the settings of each field that differ from `files`.

    Raises UsageError if a cell is ambiguous, or if two cells of a column contradict each other.
    """
    scanner, default_mark = table.scanner, get_default_decimal_mark(table.separator)
    if scanner is None:
        return {}
    detects_null = "null" not in files.model_fields_set
    evidence = {
        field: ColumnEvidence(table.name, field, columns[field], files)
        for field in column_indexes
        if columns[field].type in NUMBER_TYPES or (is_date_column(columns[field]) and not files.date_order)
    }
    patterns = {column_indexes[field]: _get_plain_pattern(columns[field], default_mark) for field in evidence}
    if scanner.has_only_plain_cells(patterns, detects_null):
        return {}

    null_markers: set[str] = set()
    first_candidate: tuple[int, str, str] | None = None
    for batch in scanner.scan_batches():
        for field, index in column_indexes.items():
            cells = batch.columns[index]
            if detects_null and (candidates := _find_null_candidates(cells)):
                if columns[field].type != "string":
                    null_markers |= candidates.keys() - ({"null"} if columns[field].type == "json" else set())
                elif not first_candidate and (text := next(filter("null".__ne__, candidates), None)):
                    first_candidate = batch.lines[candidates[text]], field, text
            if field in evidence:
                evidence[field].add_cells(batch.lines, cells)
    if first_candidate and not null_markers:
        line, field, text = first_candidate
        raise UsageError(
            f"{table.name}, line {line}, column {field!r}: {text} may be null or text, and only text columns have it. "
            f"Set files.null = ['{text}'] if it is null, or files.null = [] if it is text."
        )
    scanner.add_null_markers(null_markers)
    settings = {field: column_evidence.infer_settings(default_mark) for field, column_evidence in evidence.items()}
    marks = [(field, value.date_order, value.decimal_mark, value.thousands_mark) for field, value in settings.items()]
    table.conventions += repr((sorted(null_markers), marks))
    return settings


def _get_plain_pattern(column: Column, default_mark: str | None) -> bytes:
    """Return a pattern for the cells whose meaning does not depend on other cells."""
    if column.type == "int":
        return rb"[0-9-]*+"
    if column.type in NUMBER_TYPES:
        fraction = rb"\.[0-9e+-]*+" if default_mark else rb"\.(?![0-9]{3}(?![0-9]))[0-9]*+"
        return rb"[0-9-]*+(?:%b|)" % fraction
    return rb"(?:[0-9]{4}[0-9TZ:.+ -]*+|)"


def _find_null_candidates(cells: Sequence[Any]) -> dict[str, int]:
    """Return the index of the first unquoted occurrence of each possible null marker."""
    indexes: dict[str, int] = {}
    if not NULL_CANDIDATES.keys().isdisjoint(cells):
        for index, cell in enumerate(cells):
            if type(cell) is NullCandidate:
                indexes.setdefault(str(cell), index)
    return indexes
