"""The dimension that every implementation maintains, and a canonical form of its rows for comparison."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: A row's values in column order, then valid_from, valid_to and is_current.
Row = tuple[Any, ...]


class Column(NamedTuple):
    name: str
    type: str
    scd: int | None  # None for the business key, which comes first


class ResultMismatchError(Exception):
    """An implementation's result differs from the expected one, so its time is invalid."""


CUSTOMER = (
    Column("id", "int", None),
    Column("name", "string", 1),
    Column("email", "string", 1),
    Column("phone", "string", 1),
    Column("city", "string", 2),
    Column("country", "string", 2),
    Column("segment", "int", 2),
    Column("credit_limit", "decimal", 2),
    Column("active", "bool", 2),
    Column("score", "float", 1),
    Column("joined", "date", 0),
    Column("verified_at", "timestamp", 1),
)


def build_columns(width: int) -> tuple[Column, ...]:
    return CUSTOMER + tuple(Column(f"note_{n}", "string", 1 + n % 2) for n in range(width - len(CUSTOMER)))


def format_config(name: str, columns: Sequence[Column]) -> str:
    """Return the name, business key and columns of scd-stream's config."""
    lines = [f'name = "{name}"', f'business_key = ["{columns[0].name}"]', "[columns]"]
    for column in columns:
        scd = "" if column.scd is None else f", scd = {column.scd}"
        lines.append(f'{column.name} = {{ type = "{column.type}"{scd} }}')
    return "\n".join(lines) + "\n"


def write_csv(path: Path, names: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(names)
        writer.writerows([str(cell).lower() if isinstance(cell, bool) else cell for cell in row] for row in rows)


def format_timestamp(microseconds: int) -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec="microseconds")[:-6] + "Z"


def _parse_timestamp(text: str) -> datetime:
    timestamp = datetime.fromisoformat(text)
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "string": str,
    "int": int,
    "float": float,
    "decimal": lambda value: Decimal(str(value)),
    "bool": {True: True, False: False, "true": True, "false": False}.__getitem__,
    "date": str,
    "timestamp": _parse_timestamp,
}


def normalize_rows(columns: Sequence[Column], records: Iterable[Mapping[str, Any]]) -> Counter[Row]:
    """Convert records to canonical rows. Surrogate keys are omitted, since each implementation assigns its own."""
    fields = [(column.name, _PARSERS[column.type]) for column in columns]
    fields += [("valid_from", _parse_timestamp), ("valid_to", _parse_timestamp), ("is_current", _PARSERS["bool"])]
    rows = (
        tuple([None if (value := each[name]) is None else parse(value) for name, parse in fields]) for each in records
    )
    # A repair may leave a row with an empty interval, which is not part of the history.
    return Counter(row for row in rows if row[-3] != row[-2])


def require_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ResultMismatchError(f"{description}: expected {expected!r:.300}, found {actual!r:.300}")


def check_rows(implementation: str, actual: Counter[Row], expected: Counter[Row]) -> None:
    if actual.items() != expected.items():
        lines = [f"{implementation} returned {actual.total():,} rows and the model {expected.total():,}"]
        for label, rows in (("missing", expected - actual), ("unexpected", actual - expected)):
            first = sorted(rows, key=lambda row: (row[0], row[-3]))[:3]
            lines += [f"{rows.total():,} {label}", *("  " + ", ".join(map(str, row)) for row in first)]
        raise ResultMismatchError("\n".join(lines))
