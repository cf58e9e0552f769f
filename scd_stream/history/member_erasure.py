"""Erases a member's stored history without changing the intervals of its rows.

Without their values, the observations would fold to fewer rows. So each observation that changed an erased column
records that fact as `ErasedChanges`, and every later fold repeats the change.

The entries and rows are replaced one page at a time. The pages' checkpoints keep the old values, from which the next
page is folded, until `Rewriter.rebuild` replaces them and publishes every row.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter

from scd_stream.history.comparison import get_changed_mask, iter_set_bits
from scd_stream.history.eraser import Eraser
from scd_stream.history.fold import Fold, get_effective_time, open_fold
from scd_stream.history.joins.fold import JoinedFold
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.outcome import Outcome
from scd_stream.history.repair.access_mask import has_real_row
from scd_stream.model.log_entries import LogSegment, append_entry, clear_entries
from scd_stream.model.member_state import FoldCheckpoint, FoldState, Row
from scd_stream.model.observation import (
    IMPORTED,
    IMPORTED_END,
    JOINED,
    MAX_TIME,
    MAY_BE_OTHER_ROW,
    ErasedChanges,
    Observation,
)
from scd_stream.model.pages import LogPage, RowPage
from scd_stream.model.table_event import TableEvent

_OPENING_OUTCOMES = (Outcome.NEW, Outcome.VERSIONED, Outcome.RETURNED, Outcome.REPLACED)


def _add_to_fold(fold: Fold, observation: Observation) -> Outcome:
    """A child table's filtered row may differ from the joined row only in erased values, so stop comparing them."""
    outcome = fold.add_observation(observation)
    if outcome is Outcome.DISPLACED and observation.flags & MAY_BE_OTHER_ROW:
        observation.unchanged_mask |= (1 << len(observation.values)) - 2  # Value 0 is the row's identity.
    return outcome


class MemberEraser:
    def __init__(self, member: MemberHistory, eraser: Eraser, table_events: list[TableEvent]) -> None:
        self._member, self._eraser, self._table_events = member, eraser, table_events
        self.joined_changes: list[ErasedChanges] = []
        """What the changes of joined tables did in the pages so far. The caller stores them in the `Erasure`."""

    def erase_pages(self, first_page: int) -> Iterator[None]:
        """Erase the log pages and then the row pages, from the `first_page` of both. Yield after each."""
        member = self._member
        log_pages, row_pages = member.get_log_pages(), member.get_row_pages()
        log_page_count = len(log_pages.start_times)
        bounds = [*log_pages.start_times, log_pages.header.tail_start_time]
        for index in range(first_page, log_page_count):
            page = log_pages.read(index)
            self._erase_entries(page, index, bounds[index + 1])
            log_pages.replace(index, index + 1, [page], log_pages.access_masks[index : index + 1])
            yield
        for index in range(max(first_page - log_page_count, 0), len(row_pages.start_times)):
            rows = self._erase_rows(member.read_row_page(row_pages, index))
            row_pages.replace(
                index, index + 1, [RowPage(row_pages.start_times[index], member.plans.latest_version, rows)]
            )
            yield

    def erase_tail(self) -> None:
        """Erase what `MemberState` holds. Call it after `erase_pages`."""
        member_state = self._member.state
        self._erase_entries(member_state, len(self._member.get_log_pages().start_times), MAX_TIME)
        self._erase_rows(member_state.older_rows + member_state.fold_state.rows)

    def _erase_rows(self, rows: list[Row]) -> list[Row]:
        """A rebuild keeps the empty rows as they are, since no fold produces them."""
        for row in rows:
            row.values = self._eraser.erase_values(row.values)
        return rows

    def _erase_entries(self, segment: LogSegment, page_index: int, end_time: int) -> None:
        member, table_events = self._member, self._table_events
        entry = member.read_log_page(page_index - 1).exit_checkpoint if page_index else FoldCheckpoint(FoldState())
        fold, observations = open_fold(entry, table_events, member.plans), member.decode_entries(segment)
        changes: list[tuple[Observation, ErasedChanges]] = []
        for time, group in groupby((each for each in observations if each.kind != JOINED), attrgetter("time")):
            applied = [observation for observation in group if _add_to_fold(fold, observation) is Outcome.PENDING]
            # An instant that continues on the next page is applied there.
            if applied and time < end_time and (pending := fold.pending):
                effective_time = get_effective_time(fold.state, pending, table_events, member.plans)
                if pending.kind not in (IMPORTED, IMPORTED_END):
                    self._apply_joined_changes(fold, effective_time)
                step = partial(fold.advance_to, time + 1)
                if erased_changes := self._measure_step(fold, step, effective_time, pending):
                    changes.append((applied[-1], erased_changes))
        if end_time == MAX_TIME:
            self._apply_joined_changes(fold, MAX_TIME)
        elif isinstance(segment, LogPage) and (joined := segment.exit_checkpoint.state.joined):
            self._apply_joined_changes(fold, joined.time + 1)
        for observation, erased_changes in changes:
            observation.detail = erased_changes._asdict()
        clear_entries(segment)
        for observation in observations:
            self._eraser.erase_observation(observation)
            append_entry(segment, observation)

    def _apply_joined_changes(self, fold: Fold, before_time: int) -> None:
        while isinstance(fold, JoinedFold) and (time := fold.get_next_change_time()) < before_time:
            if erased_changes := self._measure_step(fold, fold.apply_next_change, time, None):
                self.joined_changes.append(erased_changes)

    def _measure_step(
        self, fold: Fold, step: Callable[[], Outcome | None], time: int, observation: Observation | None
    ) -> ErasedChanges | None:
        """Run `step`, which applies `observation` or a joined change, and return what it did to the erased columns."""
        state, plans, erased_mask = fold.state, self._member.plans, self._eraser.mask
        old_values, initialized_mask = state.rows[-1].values if has_real_row(state) else None, state.initialized_mask
        outcome = step()
        fold.finished_rows.clear()
        if not state.rows or outcome in (Outcome.IMPORTED, Outcome.ENDED):
            return None
        version = (observation or state.joined or plans.latest).schema_version
        plan, row = plans.joiner.get_plan(version) if plans.joiner else plans[version], state.rows[-1]
        versioned_mask = plan.versioned_mask & ~(plan.lazy_init_mask & ~initialized_mask)
        initial_values = {}
        if old_values is None:
            replacements = self._eraser.erase_values((None,) * len(row.values))
            initial_values = {n: replacements[n] for n in plan.previous_value_columns if replacements[n] is not None}
            overwritten_mask = sum(1 << index for index in initial_values)
        else:
            overwritten_mask = get_changed_mask(old_values, row.values) & ~versioned_mask
        if outcome not in _OPENING_OUTCOMES or not self._has_row_from(row.start):
            versioned_mask = 0
        elif len(state.rows) > 1 and (previous_row := state.rows[-2]).end == row.start:
            versioned_mask = sum(
                1 << index
                for index in iter_set_bits(versioned_mask)
                if not plan.are_equal(index, previous_row.values[index], row.values[index])
            )
        pinned_mask = versioned_mask & erased_mask
        if outcome is Outcome.REPLACED and old_values and get_changed_mask(old_values, row.values) & erased_mask:
            pinned_mask = pinned_mask or versioned_mask  # It reverts the erased column, and still replaces the row.
        changes = ErasedChanges(pinned_mask, overwritten_mask & erased_mask, time, initial_values)
        changes = changes.merge(observation.erased_changes if observation else self._eraser.find_joined_changes(time))
        return changes if changes.versioned_mask or changes.overwritten_mask else None

    def _has_row_from(self, start: int) -> bool:
        """False if a later observation in the same unit of `history.granularity` removed the row again."""
        member = self._member
        if member.plans.latest.truncate_time is None and len(member.plans) == 1:
            return True
        return any(row.end != start for row in member.iter_rows(start, start + 1))
