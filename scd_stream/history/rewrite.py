"""Applies a change to one member in resumable steps, so that no commit exceeds a bounded size.

A repair has two passes. The first refolds the log and spools the new rows, and publishes nothing. The second compares
them with the stored rows, in order of start. An overwrite or a removal needs only the second pass.

Invariants:
- Step boundaries depend on `pages.STEP_BYTES` and the member's state, never on commits.
- After each step the stored rows equal the published rows, and no two overlap.
- All messages about current rows are in one step: the first for an in-order overwrite, and otherwise the last.
- Nothing else modifies the shard's members until the last step is done.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, takewhile

from msgspec.structs import replace

from scd_stream.common.serde import pack
from scd_stream.history import pages
from scd_stream.history.fold import Fold
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.refold import RefoldRange, RefoldResult
from scd_stream.history.row_updater import RowUpdater, get_affected_starts, is_overwrite
from scd_stream.model.member_state import FoldCheckpoint, FoldState, MemberState, Row, RowChange
from scd_stream.model.observation import MAX_TIME, MIN_TIME, Observation
from scd_stream.model.rewrite_state import Rewrite
from scd_stream.model.table_event import TableEvent


class Rewriter:
    """Each method runs one step. A method that starts a change and cannot finish it sets `pending`."""

    def __init__(self, row_updater: RowUpdater) -> None:
        self._row_updater = row_updater
        self.pending: Rewrite | None = None

    def take_pending(self) -> Rewrite | None:
        """Return and clear `pending`. The caller must store it and call `resume` until that returns True."""
        rewrite, self.pending = self.pending, None
        return rewrite

    def repair(
        self,
        member: MemberHistory,
        refold_range: RefoldRange,
        table_events: list[TableEvent],
        cause: Observation | None,
    ) -> None:
        self._refold(member, Rewrite(member.business_key, cause, table_events), refold_range)

    def rebuild(self, member: MemberHistory, table_events: list[TableEvent], erased_mask: int | None) -> None:
        self._refold(
            member,
            Rewrite(member.business_key, None, table_events, republishes=True, erased_mask=erased_mask),
            RefoldRange.open_whole_log(member),
        )

    def apply_result(self, member: MemberHistory, refold_result: RefoldResult, cause: Observation) -> None:
        self._start_second_pass(member, Rewrite(member.business_key, cause), refold_result)

    def overwrite_older_rows(self, member: MemberHistory, changed_mask: int) -> None:
        if _find_step_end(member, member.iter_rows(), (), member.state.fold_state, MAX_TIME) == MAX_TIME:
            self._row_updater.overwrite_older_rows(member, changed_mask)
        else:
            self.pending = Rewrite(member.business_key, overwritten_slots=changed_mask)

    def resume(self, member: MemberHistory, rewrite: Rewrite) -> bool:
        """Run the next step, and leave `pending` unset. Return True after the last step."""
        self.pending = None
        if rewrite.continuation:
            self._refold(member, rewrite, RefoldRange.resume(member, rewrite.continuation))
        elif rewrite.overwritten_slots:
            stop = _find_step_end(member, member.iter_rows(rewrite.next_start), (), member.state.fold_state, MAX_TIME)
            self._row_updater.overwrite_older_rows(member, rewrite.overwritten_slots, range(rewrite.next_start, stop))
            self._advance(rewrite, stop)
        else:
            self._apply_spooled_rows(member, rewrite)
        is_done, self.pending = self.pending is None, None
        return is_done

    def _refold(self, member: MemberHistory, rewrite: Rewrite, refold_range: RefoldRange) -> None:
        member_state = member.state
        refold_result = refold_range.refold(rewrite.table_events, max_bytes=pages.STEP_BYTES)
        fold = refold_result.fold
        if rewrite.continuation:
            if fold.removed_at is None:
                fold.removed_at = rewrite.removed_at
            else:
                _trim_spool(member, rewrite, MAX_TIME)
            refold_result = refold_result._replace(
                start=rewrite.start, times=range(rewrite.times[0], refold_result.times.stop)
            )
        rewrite.continuation = refold_result.continuation
        if refold_result.continuation:
            self._defer(member, rewrite, refold_result)
        elif member_state.removed_at is not None and member_state.removed_at >= refold_result.times.stop:
            _trim_spool(member, rewrite, MAX_TIME)  # A later delete removed every affected row.
        elif _needs_whole_history(member_state, refold_result):
            _trim_spool(member, rewrite, MAX_TIME)
            member_state.removed_at = None
            self._refold(member, rewrite, RefoldRange.open_whole_log(member))
        else:
            self._start_second_pass(member, rewrite, refold_result)

    def _start_second_pass(self, member: MemberHistory, rewrite: Rewrite, refold_result: RefoldResult) -> None:
        fold = refold_result.fold
        # Otherwise it affects only the rows of the log that one step has folded.
        may_be_large = rewrite.republishes or fold.removed_at is not None or is_overwrite(member.state, refold_result)
        if rewrite.state or (
            may_be_large and _plan_step(member, refold_result, MIN_TIME, fold.finished_rows) != MAX_TIME
        ):
            self._defer(member, rewrite, refold_result)
        else:
            self._apply_range(member, rewrite, refold_result, MAX_TIME)

    def _defer(self, member: MemberHistory, rewrite: Rewrite, refold_result: RefoldResult) -> None:
        fold, (first, stop) = refold_result.fold, rewrite.spool
        if fold.finished_rows:
            member.write_spooled_rows(stop, fold.finished_rows)
            rewrite.spool = first, stop + 1
        rewrite.state, rewrite.removed_at = fold.state, fold.removed_at
        rewrite.start, rewrite.times = refold_result.start, (refold_result.times.start, refold_result.times.stop)
        self.pending = rewrite

    def _apply_spooled_rows(self, member: MemberHistory, rewrite: Rewrite) -> None:
        assert rewrite.state is not None
        fold = Fold(FoldCheckpoint(rewrite.state), [], member.plans)
        fold.removed_at = rewrite.removed_at
        refold_result = RefoldResult(fold, rewrite.start, range(*rewrite.times))
        stop = _plan_step(member, refold_result, rewrite.next_start, _iter_spool(member, rewrite))
        fold.finished_rows = list(takewhile(lambda row: row.start < stop, _iter_spool(member, rewrite)))
        _trim_spool(member, rewrite, stop)
        self._apply_range(member, rewrite, refold_result, stop)
        if fold.finished_rows:
            rewrite.previous_row = fold.finished_rows[-1]
        self._advance(rewrite, stop)

    def _apply_range(self, member: MemberHistory, rewrite: Rewrite, refold_result: RefoldResult, stop: int) -> None:
        changes = self._row_updater.changes
        first = len(changes)
        self._row_updater.apply_refold_result(
            member, refold_result, rewrite.cause, range(rewrite.next_start, stop), rewrite.previous_row
        )
        if rewrite.republishes:
            changes[first:] = build_republished_changes(member.iter_rows(rewrite.next_start, stop), rewrite.erased_mask)

    def _advance(self, rewrite: Rewrite, stop: int) -> None:
        rewrite.next_start = stop
        self.pending = None if stop == MAX_TIME else rewrite


def build_republished_changes(rows: Iterable[Row], erased_mask: int | None) -> list[RowChange]:
    reason = "migration" if erased_mask is None else "erased"
    return [RowChange("corrected", row, reason, erased_mask or 0, replace(row)) for row in rows]


def _plan_step(member: MemberHistory, refold_result: RefoldResult, next_start: int, new_rows: Iterable[Row]) -> int:
    """Return the end of the range of row starts for the next step of the second pass."""
    member_state, state = member.state, refold_result.fold.state
    affected_starts = get_affected_starts(member_state, refold_result)
    stored_rows = member.iter_rows(max(next_start, affected_starts.start), affected_starts.stop)
    max_end = min((row.start for row in chain(member_state.fold_state.rows, state.rows)), default=MAX_TIME)
    return _find_step_end(
        member, stored_rows, new_rows, member_state.fold_state if refold_result.converged else state, max_end
    )


def _find_step_end(
    member: MemberHistory, stored_rows: Iterable[Row], new_rows: Iterable[Row], state: FoldState, max_end: int
) -> int:
    """Return the first row start up to `max_end` with STEP_BYTES of rows before it, or else MAX_TIME.

    It is never inside one of `new_rows`, which takes its surrogate key from the stored rows that it covers.
    """
    overhead, size, min_end = member.estimate_row_overhead(state), 0, MIN_TIME
    # Each row is paired with the earliest time after it at which a step may end.
    entries = (
        ((row, row.start) for row in stored_rows),
        ((row, row.start if row.end is None else row.end) for row in new_rows),
    )
    for row, end in merge(*entries, key=lambda entry: entry[0].start):
        if row.start > max_end:
            break
        if size > pages.STEP_BYTES and row.start >= min_end:
            return row.start
        size += len(pack(row)) + overhead
        min_end = max(min_end, end, row.start + 1)
    return MAX_TIME


def _iter_spool(member: MemberHistory, rewrite: Rewrite) -> Iterator[Row]:
    for number in range(*rewrite.spool):
        yield from (row for row in member.read_spooled_rows(number) if row.start >= rewrite.next_start)


def _trim_spool(member: MemberHistory, rewrite: Rewrite, before: int) -> None:
    """Delete the spooled lists whose rows all start before `before`."""
    first, stop = rewrite.spool
    while first < stop and member.read_spooled_rows(first)[-1].start < before:
        member.write_spooled_rows(first, None)
        first += 1
    rewrite.spool = first, stop


def _needs_whole_history(member_state: MemberState, refold_result: RefoldResult) -> bool:
    """Whether the edit undid a removal or an overwrite, so that only the log has the earlier values."""
    removed_at = refold_result.fold.removed_at
    if (
        member_state.removed_at is not None
        and member_state.removed_at in refold_result.times
        and (removed_at or MIN_TIME) < member_state.removed_at
    ):
        return True
    if refold_result.converged or refold_result.start == MIN_TIME:
        return False
    old_state, new_state = member_state.fold_state, refold_result.fold.state
    is_overwrite_earlier = old_state.overwrite_time is not None and (
        new_state.overwrite_time is None or new_state.overwrite_time < old_state.overwrite_time
    )
    return is_overwrite_earlier or not old_state.overwritten_values.keys() <= new_state.overwritten_values.keys()
