"""Matches the field names in the config with a file's header."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scd_stream.errors import UsageError
from scd_stream.sources.files.cell_errors import build_cell_error


class RequiredColumn(NamedTuple):
    """A column that a table must have, under any one of its names."""

    names: Sequence[str]
    remedy: str = ""
    is_key: bool = False


def clean_name(name: str) -> str:
    """Remove the surrounding whitespace and any stray byte-order mark."""
    return name.replace("\ufeff", "").strip()


def normalize_name(name: str) -> str:
    """Return the form in which names are compared, so that "First Name " matches first_name."""
    return "_".join(unicodedata.normalize("NFC", clean_name(name)).casefold().split())


def find_missing_columns(required: Iterable[RequiredColumn], header: Iterable[str]) -> list[RequiredColumn]:
    present = set(map(normalize_name, header))
    return [column for column in required if present.isdisjoint(map(normalize_name, column.names))]


def locate_keys(header: list[str], required: Iterable[RequiredColumn]) -> set[int]:
    """Return the column indexes of the business key, or of the first column if no key is known."""
    names = {normalize_name(name) for column in required if column.is_key for name in column.names}
    return {index for index, name in enumerate(header) if normalize_name(name) in names} or {0}


def require_columns(table_name: str, header: list[str], required: Sequence[RequiredColumn]) -> None:
    if missing := find_missing_columns(required, header):
        remedies = {" or ".join(map(repr, column.names)): column.remedy for column in missing}
        lines = [f"{table_name} has no column {names}. {remedy}" for names, remedy in remedies.items()]
        name_by_normalized = {normalize_name(name): name for name in header}
        if close_matches := difflib.get_close_matches(
            normalize_name(missing[0].names[0]), name_by_normalized, n=1, cutoff=0.7
        ):
            lines[0] += f" Is it {name_by_normalized[close_matches[0]]!r}?"
        names = f"{str(header)[1:-1]:.500}"
        # A first line without any required column may be a data row.
        quotations = (
            [names, *(repr(name_by_normalized[name]) for name in close_matches)]
            if len(missing) == len(required)
            else []
        )
        raise build_cell_error("\n".join([*lines, f"Its columns are {names}."]), *quotations)


def locate_fields(table_name: str, header: list[str], fields: Iterable[str]) -> dict[str, int]:
    """Return the column index of each of `fields` that is in `header`."""
    indexes_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(header):
        indexes_by_name.setdefault(normalize_name(name), []).append(index)
    index_by_field = {}
    for field in fields:
        normalized_matches = indexes_by_name.get(normalize_name(field), [])
        matches = [index for index in normalized_matches if header[index] == field] or normalized_matches
        if len(matches) > 1:
            column_numbers = " and ".join(str(index + 1) for index in matches)
            raise UsageError(f"{table_name}: columns {column_numbers} are both named {field!r}. Rename or remove one.")
        if matches:
            index_by_field[field] = matches[0]
    return index_by_field
