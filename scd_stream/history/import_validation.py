"""Checks that one member's rows in an existing table form a valid history."""

from itertools import chain, pairwise, starmap

from msgspec import Struct
from msgspec.structs import replace

from scd_stream.config.columns import Table
from scd_stream.history.direct_inserts import DEFAULT_VALID_FROM
from scd_stream.model.member_state import Row
from scd_stream.model.observation import MAX_TIME


class ImportCandidate(Struct, gc=False):
    row: Row
    current: bool | None
    """The value of the current-row flag, or None if the table has none."""
    line: int


def normalize_intervals(candidates: list[ImportCandidate], table: Table) -> list[str]:
    """Sort `candidates`, derive the bounds that the table has no column for, and return the errors."""
    if not table.valid_from:
        candidates.sort(key=lambda c: (c.row.end or MAX_TIME, bool(c.current), c.row.surrogate_key))
        for index, candidate in enumerate(candidates):
            candidate.row.start = (candidates[index - 1].row.end if index else None) or DEFAULT_VALID_FROM + index
    else:
        candidates.sort(key=lambda c: (c.row.start, MAX_TIME if c.row.end is None else c.row.end, bool(c.current)))
    if not table.valid_to:
        for candidate, successor in zip(candidates, [*candidates[1:], None], strict=True):
            is_superseded = successor and table.valid_from and candidate.current is None
            if candidate.current is False or is_superseded:
                candidate.row.end = successor.row.start if successor else candidate.row.start + 1
    non_empty_rows = [candidate.row for candidate in candidates if candidate.row.start != candidate.row.end]
    for version, row in enumerate(non_empty_rows, 1):
        if row.audit and row.audit.version is None:
            row.audit = replace(row.audit, version=version)
    return list(
        filter(None, chain(map(_validate_row, candidates), starmap(_validate_adjacent_rows, pairwise(non_empty_rows))))
    )


def _validate_row(candidate: ImportCandidate) -> str | None:
    row = candidate.row
    if row.end is not None and row.end < row.start:
        return f"row {row.surrogate_key} ends before it starts"
    if candidate.current and row.end is not None:
        return f"row {row.surrogate_key} is flagged as current, yet has an end"
    if candidate.current is False and row.end is None:
        return f"row {row.surrogate_key} is flagged as closed, yet has no end"
    return None


def _validate_adjacent_rows(row: Row, next_row: Row) -> str | None:
    if row.end is None and next_row.end is None:
        return f"rows {row.surrogate_key} and {next_row.surrogate_key} are both current"
    if row.end is None or row.end > next_row.start:
        return f"rows {row.surrogate_key} and {next_row.surrogate_key} overlap"
    return None
