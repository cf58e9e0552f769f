"""Finds the header line and the separator of a delimited file, which may start with title lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from statistics import mode
from typing import NamedTuple

from scd_stream.sources.files.header import RequiredColumn, find_missing_columns

HEADER_SEARCH_LINES = 50


class Header(NamedTuple):
    names: list[str]
    end_line: int
    """The number of the header's last line, counted from 1."""
    separator: str
    padded: bool
    """Whether a space follows each separator."""


def find_header(lines: list[str], separators: Iterable[str], required: Sequence[RequiredColumn]) -> Header | None:
    """Return the first line that lacks the fewest `required` columns, or None if all lines are blank.

    `init` has no config, so `required` is empty and the expected names are inferred from the shape of the rows.
    """
    required = required or _infer_required_columns(lines[: 2 * HEADER_SEARCH_LINES], separators)

    def count_missing(header: Header) -> int:
        return len(find_missing_columns(required, header.names))

    candidates = []
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        if declaration := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', line, re.IGNORECASE):
            separators = declaration[1]
        elif line.strip():
            header = min(
                (_parse_header(lines, index, separator) for separator in separators),
                key=lambda header: (count_missing(header), -len(header.names)),
            )
            if not count_missing(header):
                return header
            candidates.append(header)
    return min(candidates, key=count_missing, default=None)


def _parse_header(lines: list[str], index: int, separator: str) -> Header:
    padded = separator != " " and 0 < lines[index].count(separator + " ") >= lines[index].count(separator) / 2
    reader = csv.reader(lines[index:], delimiter=separator, skipinitialspace=padded)
    return Header(next(reader), index + reader.line_num, separator, padded)


def _infer_required_columns(lines: list[str], separators: Iterable[str]) -> list[RequiredColumn]:
    candidates = filter(None, (_find_first_full_row(lines, separator) for separator in separators))
    _, names = min(candidates, key=lambda candidate: (candidate[0], -len(candidate[1])), default=(0, []))
    return [RequiredColumn([name]) for name in names]


def _find_first_full_row(lines: list[str], separator: str) -> tuple[int, list[str]] | None:
    """Return the line number and non-blank cells of the first row that is about as wide as most rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error:
        return None
    width = mode(len(row) for _, row in reversed(rows)) if rows else 0
    candidates = []
    for line_number, row in rows if width > 1 else ():
        names = [cell.strip() for cell in row if cell.strip()]
        if 2 * len(names) > width and len(row) <= width:
            candidates.append((line_number, names))
        if len(names) == width:
            break
    # A header with an unnamed column has fewer cells than the first data row, so prefer a row without numbers.
    return max(
        candidates, key=lambda candidate: (all(map(_has_letters, candidate[1])), len(candidate[1])), default=None
    )


def _has_letters(cell: str) -> bool:
    return not re.fullmatch(r"[\d\W]+", cell)
