"""Stores a member's refolded or overwritten rows, and emits a change for each difference."""

from msgspec.structs import replace

from scd_stream.history.key_allocator import KeyAllocator
from scd_stream.history.member_history import MemberHistory, RowRange
from scd_stream.history.repair.refold import RefoldResult
from scd_stream.history.row_diff import (
    NO_KEY,
    classify_insert,
    classify_update,
    collapse_interval,
    get_delete_reason,
    reuse_surrogate_keys,
)
from scd_stream.history.transition import propagate_overwrites
from scd_stream.model.counters import ShardCounters
from scd_stream.model.member_state import FIRST_ROW_FLAG, INFERRED_FLAG, MemberState, Row, RowChange
from scd_stream.model.observation import DELETE_KINDS, MAX_TIME, MIN_TIME, Observation

_ALL_STARTS = range(MIN_TIME, MAX_TIME)


class RowUpdater:
    def __init__(self, counters: ShardCounters, key_allocator: KeyAllocator, changes: list[RowChange]) -> None:
        self._counters, self._key_allocator, self.changes = counters, key_allocator, changes

    def overwrite_older_rows(self, member: MemberHistory, changed_mask: int, starts: range = _ALL_STARTS) -> None:
        row_range = RowRange(member, starts.start, starts.stop)
        rows = [row for row in row_range.rows if row.start in starts]
        self.changes += [
            RowChange("updated_scd1", row, "overwritten", changed_mask)
            for row in propagate_overwrites(rows, member.state.fold_state, member.plans)
        ]
        row_range.save(row_range.rows)

    def apply_refold_result(
        self,
        member: MemberHistory,
        refold_result: RefoldResult,
        cause: Observation | None,
        starts: range,
        previous_row: Row | None,
    ) -> None:
        """Replace the stored rows that start within `starts` with the refolded rows, and emit the differences.

        `fold.finished_rows` must be the rows of that range, and `previous_row` the one before them. The member's fold
        state is replaced with the range that ends at MAX_TIME.
        """
        member_state, plans = member.state, member.plans
        fold, converged = refold_result.fold, refold_result.converged
        replaces_state = not converged and starts.stop == MAX_TIME
        old_state = member_state.fold_state
        state = old_state if converged else fold.state
        if fold.removed_at is not None:
            member_state.removed_at = fold.removed_at
        start, stop, empty_stop = _get_replaced_bounds(refold_result)
        new_rows = fold.finished_rows + state.rows if replaces_state else fold.finished_rows

        def is_replaced(row: Row) -> bool:
            return start <= row.start < (empty_stop if row.start == row.end else stop)

        affected_starts = get_affected_starts(member_state, refold_result)
        row_range = RowRange(member, max(affected_starts.start, starts.start), min(affected_starts.stop, starts.stop))
        stored_rows = [row for row in row_range.rows if row.start in starts] + (
            old_state.rows if replaces_state else []
        )
        old_rows_by_key = {row.surrogate_key: row for row in stored_rows}
        unmatched_rows = reuse_surrogate_keys([row for row in stored_rows if is_replaced(row)], new_rows, plans)
        removed_rows = [row for row in unmatched_rows if fold.removed_at is not None and row.start <= fold.removed_at]
        older_rows = [replace(row) for row in stored_rows if not is_replaced(row)]
        older_rows += [
            collapse_interval(row) for row in unmatched_rows if fold.removed_at is None or row.start > fold.removed_at
        ]
        older_rows += fold.finished_rows
        if state.overwritten_values:
            list(propagate_overwrites(older_rows, state, plans))

        reason = get_delete_reason(cause.kind) if cause and cause.kind in DELETE_KINDS else "repair"
        changes = [RowChange("deleted", _close_row(row, fold.removed_at), reason, removed=True) for row in removed_rows]
        inserted_rows = [
            (row, predecessor)
            for predecessor, row in zip([previous_row, *new_rows], new_rows, strict=False)
            if row.surrogate_key == NO_KEY
        ]
        changes += [
            classify_insert(self._key_allocator.allocate_key(row), predecessor, plans)
            for row, predecessor in inserted_rows
        ]
        newest = cause if cause and not converged and state.time <= cause.time else None
        for row in older_rows + state.rows if replaces_state else older_rows:
            if row.surrogate_key in old_rows_by_key and (
                change := classify_update(old_rows_by_key[row.surrogate_key], row, newest, plans)
            ):
                changes.append(change)
        # Closed rows come first, because a target may have a unique index on the current row.
        self.changes += sorted(changes, key=lambda change: (change.row.end is None, change.row.start))
        row_range.save([row for row in row_range.rows if row.start not in starts] + older_rows)
        self._counters.row_count -= len(removed_rows)
        if replaces_state:
            member_state.fold_state = state
            self._counters.count_last_row(old_state.rows[-1] if old_state.rows else None, -1)
            self._counters.count_last_row(state.rows[-1] if state.rows else None)


def is_overwrite(member_state: MemberState, refold_result: RefoldResult) -> bool:
    """Whether the fold has changed the values that all versions share."""
    old_state, new_state = member_state.fold_state, refold_result.fold.state
    return not refold_result.converged and (new_state.overwritten_values, new_state.overwrite_time) != (
        old_state.overwritten_values,
        old_state.overwrite_time,
    )


def get_affected_starts(member_state: MemberState, refold_result: RefoldResult) -> range:
    start, _, empty_stop = _get_replaced_bounds(refold_result)
    return _ALL_STARTS if is_overwrite(member_state, refold_result) else range(start, empty_stop)


def _get_replaced_bounds(refold_result: RefoldResult) -> tuple[int, int, int]:
    """Return (start, stop, empty_stop). Rows in [start, stop) are replaced, and empty rows up to `empty_stop`."""
    fold = refold_result.fold
    stop = _get_first_open_start(fold.state.rows) if refold_result.converged else MAX_TIME
    if fold.removed_at is None:
        return refold_result.start, stop, stop
    # A removal also deletes the empty rows up to its time, which the fold does not track.
    return MIN_TIME, stop, max(stop, fold.removed_at + 1)


def _get_first_open_start(rows: list[Row]) -> int:
    """Return a lower bound for the start of any row that the fold can still change or open."""
    if not rows or (len(rows) == 1 and rows[0].flags & INFERRED_FLAG and rows[0].flags & FIRST_ROW_FLAG):
        return MIN_TIME
    return rows[0].start


def _close_row(row: Row, time: int | None) -> Row:
    return row if row.end is not None else replace(row, end=time)
