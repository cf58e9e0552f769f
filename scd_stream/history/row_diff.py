"""Matches refolded rows to stored rows, and classifies each difference as an output message."""

from bisect import bisect_left

from msgspec.structs import replace

from scd_stream.history.comparison import get_changed_mask, iter_set_bits
from scd_stream.history.member_history import get_start_time
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.member_state import FIRST_ROW_FLAG, INFERRED_FLAG, Row, RowChange
from scd_stream.model.observation import ABSENT, DELETE_KINDS, TRUNCATE, Observation

NO_KEY = -(2**63)


def reuse_surrogate_keys(old_rows: list[Row], new_rows: list[Row], plans: ColumnPlans) -> list[Row]:
    """Give each new row the key of the old row that it continues, or NO_KEY. Return the unmatched old rows.

    A row continues the old row with the same start, or else the earliest unmatched one whose start it covers.
    """
    unclaimed = sorted(old_rows, key=lambda row: (row.start, row.start == row.end, row.surrogate_key))
    claimed: set[int] = set()
    unkeyed_rows = new_rows
    inferred = next((row for row in unclaimed if row.flags & INFERRED_FLAG and row.flags & FIRST_ROW_FLAG), None)
    if inferred and new_rows and new_rows[0].flags & FIRST_ROW_FLAG:
        new_rows[0].surrogate_key, unkeyed_rows = inferred.surrogate_key, new_rows[1:]
        claimed.add(inferred.surrogate_key)

    def claim_key(row: Row, start: int | None, end: int | None) -> bool:
        first = 0 if start is None else bisect_left(unclaimed, start, key=get_start_time)
        for index in range(first, len(unclaimed)):
            candidate = unclaimed[index]
            if end is not None and candidate.start >= end:
                break
            if candidate.surrogate_key not in claimed:
                row.surrogate_key = candidate.surrogate_key
                claimed.add(row.surrogate_key)
                return True
        return False

    unkeyed_rows = [row for row in unkeyed_rows if not claim_key(row, row.start, row.start + 1)]
    unkeyed_rows = [row for row in unkeyed_rows if not claim_key(row, row.start, row.end)]
    if not plans.latest.versioned_indexes:
        unkeyed_rows = [row for row in unkeyed_rows if not claim_key(row, None, None)]
    for row in unkeyed_rows:
        row.surrogate_key = NO_KEY
    return [row for row in unclaimed if row.surrogate_key not in claimed]


def collapse_interval(row: Row) -> Row:
    """Return a copy with an empty interval. A row that a repair eliminates keeps its surrogate key."""
    if row.start == row.end and not row.flags & FIRST_ROW_FLAG:
        return replace(row)
    audit = replace(row.audit, version=0) if row.audit else None
    return replace(row, end=row.start, flags=row.flags & ~FIRST_ROW_FLAG, audit=audit)


def get_delete_reason(kind: int) -> str:
    return "truncate" if kind == TRUNCATE else "snapshot" if kind == ABSENT else "delete"


def classify_insert(row: Row, previous_row: Row | None, plans: ColumnPlans) -> RowChange:
    if row.flags & INFERRED_FLAG:
        return RowChange("new", row, "inferred")
    if previous_row is None:
        return RowChange("new", row, "new")
    if previous_row.end != row.start:
        return RowChange("new", row, "returned")
    changed_mask = get_changed_mask(previous_row.values, row.values)
    for index in iter_set_bits(changed_mask):
        # A new version takes the new spelling of a value that compares equal, as under `ignore_case`.
        if plans.latest.are_equal(index, previous_row.values[index], row.values[index]):
            changed_mask ^= 1 << index
    return RowChange("new_scd2", row, "versioned", changed_mask)


def classify_update(old_row: Row, row: Row, newest: Observation | None, plans: ColumnPlans) -> RowChange | None:
    """Return None if nothing visible changed. `newest` is the cause, unless a later observation exists."""
    has_same_interval = (old_row.start, old_row.end) == (row.start, row.end)
    has_same_flags = not (old_row.flags ^ row.flags) & plans.visible_flags
    if has_same_interval and has_same_flags and old_row.values == row.values and old_row.audit == row.audit:
        return None
    changed_mask = get_changed_mask(old_row.values, row.values)
    if old_row.flags & ~row.flags & INFERRED_FLAG:
        return RowChange("inferred_update", row, "filled", changed_mask)
    if newest and old_row.start == row.start:
        is_delete, plan = newest.kind in DELETE_KINDS, plans[newest.schema_version]
        if old_row.end is None and row.end is not None and is_delete:
            return RowChange("deleted", row, get_delete_reason(newest.kind), changed_mask)
        if not changed_mask & plan.versioned_mask:
            if old_row.end is None and row.end is not None and row.end != row.start:
                return RowChange("expired_scd2", row, "versioned", changed_mask)
            if old_row.end is not None and row.end is None and not plan.versioned_indexes:
                return RowChange("new", row, "returned", changed_mask)
            if has_same_interval and changed_mask:
                return RowChange("updated_scd1", row, "overwritten", changed_mask)
    return RowChange("corrected", row, "repair", changed_mask, old_row)
