"""Loads the range of a member's log that a late observation affects, and folds it again until it converges."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple, Self

from msgspec.structs import replace

from scd_stream.common.serde import pack
from scd_stream.history.fold import Fold, changes_nothing, is_implied, open_fold
from scd_stream.history.member_history import MemberHistory, PageRange
from scd_stream.history.pages import is_page_full, should_split_page
from scd_stream.history.repair.access_mask import ROW_BOUNDS, are_equal_under_mask, merge_states
from scd_stream.history.repair.page_builder import PageBuilder
from scd_stream.history.repair.table_event_expander import TableEventExpander
from scd_stream.history.table_events import find_first_index_from, find_table_event
from scd_stream.model.log_entries import LogSegment
from scd_stream.model.member_state import FIRST_ROW_FLAG, FoldCheckpoint, FoldState
from scd_stream.model.observation import (
    CHANGE_KINDS,
    LOG_READ,
    MAX_TIME,
    MIN_TIME,
    MOVES_KEY,
    SNAPSHOT_KINDS,
    TABLE_EVENT_KINDS,
    Observation,
)
from scd_stream.model.pages import LogPage
from scd_stream.model.rewrite_state import Continuation
from scd_stream.model.table_event import TableEvent

_EMPTY_PAGE = LogPage(MIN_TIME, 0, [], FoldCheckpoint(FoldState()))
"""The predecessor of a member's first page."""


class RefoldResult(NamedTuple):
    fold: Fold
    start: int
    """The fold produced every row that starts at or after this time."""
    times: range = range(MAX_TIME, MAX_TIME)
    """The time range of the stored observations that were folded."""
    continuation: Continuation | None = None
    """Set if the refold paused before it finished."""

    @property
    def converged(self) -> bool:
        """Whether the fold reached a stored checkpoint's state, so that the later history is unchanged."""
        return self.times.stop != MAX_TIME


def get_first_movable_time(state: FoldState) -> int:
    """Return the time before which no row can be changed by a fold from `state`."""
    return state.rows[0].start if state.rows and not state.rows[0].flags & FIRST_ROW_FLAG else MIN_TIME


class RefoldRange:
    """Holds every observation in [start, last], including those that table events only imply.

    Edit `observations` within that range, then call `refold`.
    """

    def __init__(
        self,
        member: MemberHistory,
        table_events: list[TableEvent],
        start: int,
        last: int,
        page_range: PageRange | None = None,
    ) -> None:
        """With `page_range`, the caller edits only those pages, so that a long instant need not be read."""
        self._member = member
        self._is_exhaustive = False
        """Whether `refold` runs to the end of the log even where it converges."""
        self.is_replacement = False
        """Whether the edit replaces a stored event instead of inserting one."""
        self._pages = pages = member.get_log_pages()
        self._bounds = [*pages.start_times, pages.header.tail_start_time, MAX_TIME]
        self._tail_index = len(self._bounds) - 2
        self._first_index, stop = page_range or member.find_log_pages(start, last)
        self._next_index = self._first_index
        previous_page = member.read_log_page(self._first_index - 1) if self._first_index else _EMPTY_PAGE
        self._previous_page = self._last_loaded_page = previous_page
        self.entry_checkpoint = previous_page.exit_checkpoint
        self._expander = TableEventExpander(member, table_events, self.entry_checkpoint, start, last)
        self.observations: list[Observation] = []
        while self._next_index < stop:
            self.load_next_page()

    @classmethod
    def open_whole_log(cls, member: MemberHistory, start: int = MIN_TIME) -> Self:
        """Return a range whose `refold` covers the whole log from `start` on, loading one page at a time."""
        first_index = member.find_log_pages(start, start)[0]
        refold_range = cls(member, [], MIN_TIME, MIN_TIME, (first_index, first_index + 1))
        refold_range._is_exhaustive = True
        return refold_range

    @classmethod
    def resume(cls, member: MemberHistory, continuation: Continuation) -> Self:
        index = len(member.get_log_pages().start_times) - continuation.remaining_pages
        refold_range = cls(
            member, continuation.old_table_events, MIN_TIME, continuation.last_edited_time, (index, index)
        )
        refold_range._is_exhaustive, refold_range._last_loaded_page = continuation.is_exhaustive, continuation.old_page
        refold_range._expander.resume(continuation.old_page, refold_range._bounds[index])
        refold_range.load_next_page()
        return refold_range

    @property
    def at_end(self) -> bool:
        return self._next_index > self._tail_index

    def load_next_page(self) -> None:
        segment: LogSegment = self._member.state
        if self._next_index < self._tail_index:
            self._last_loaded_page = self._member.read_log_page(
                self._next_index, self._last_loaded_page.exit_checkpoint.state
            )
            segment = self._last_loaded_page
        self._next_index += 1
        self.observations += self._expander.expand(self._member.decode_entries(segment), self._bounds[self._next_index])

    def load_past(self, time: int) -> None:
        """Load pages until `observations` holds one after `time`."""
        while not (self.at_end or (self.observations and self.observations[-1].time > time)):
            self.load_next_page()

    def refold(
        self, table_events: list[TableEvent], compact_before: int = MIN_TIME, max_bytes: int | None = None
    ) -> RefoldResult:
        """Fold the edited observations, and later ones until the fold converges, and store the new pages.

        Pause at a page boundary once the observations and rows so far exceed `max_bytes`. Events before
        `compact_before` that change nothing are dropped.
        """
        member_state, header, bounds = self._member.state, self._pages.header, self._bounds
        fold = open_fold(self.entry_checkpoint, table_events, self._member.plans)
        builder = PageBuilder(
            self._member, self._first_index, bounds[self._first_index], self._previous_page.tie_summary
        )
        finished_builders: list[tuple[PageBuilder, int]] = []
        folded_count = size = 0
        continuation = None
        while True:
            finished_row_count, entry_bytes = len(fold.finished_rows), builder.total_size
            self._fold_into(builder, fold, self.observations[folded_count:], table_events, compact_before)
            folded_count, bound = len(self.observations), bounds[self._next_index]
            fold.advance_to(bound)
            if self.at_end:
                member_state.log, member_state.log_origin = builder.log, builder.log_origin
                member_state.log_values, member_state.log_size = builder.log_values, builder.log_size
                member_state.last_time, header.tail_start_time = builder.last_time, builder.start_time
                finished_builders.append((builder, self._tail_index))
                break
            new_checkpoint, old_checkpoint, stop = (
                fold.create_checkpoint(),
                self._last_loaded_page.exit_checkpoint,
                self._next_index,
            )
            is_aligned = not self._is_exhaustive and new_checkpoint.pending == old_checkpoint.pending
            is_aligned = is_aligned and builder.get_tie_summary_at(bound) == self._last_loaded_page.tie_summary
            if is_aligned and new_checkpoint.state == old_checkpoint.state:
                builder.finish_page(fold, bound)
                finished_builders.append((builder, stop))
                break
            # A page's exit checkpoint counts as three rows.
            row_count = max(len(fold.finished_rows) - finished_row_count, 0) + 3
            row_size = len(pack(new_checkpoint.state.rows[-1:])) + self._member.estimate_row_overhead(
                member_state.fold_state
            )
            size += builder.total_size - entry_bytes + row_count * row_size
            if max_bytes is not None and size > max_bytes and (continuation := self._pause()):
                builder.finish_page(fold, bound)
                finished_builders.append((builder, stop))
                break
            if is_aligned and (checkpoint := self._skip_unaffected_pages(new_checkpoint.state)):
                builder.finish_page(fold, bound)
                finished_builders.append((builder, stop))
                builder = PageBuilder(
                    self._member, self._next_index, bounds[self._next_index], self._last_loaded_page.tie_summary
                )
                fold.resume(checkpoint)
            elif is_page_full(len(builder.log), builder.log_size * 2, header):
                builder.finish_page(fold, bound)
            self.load_next_page()
        for builder, stop in reversed(finished_builders):
            self._pages.replace(builder.first, stop, builder.pages, builder.access_masks)
        member_state.log_header = header if header.page_count else None
        times = range(bounds[self._first_index], bounds[self._next_index])
        return RefoldResult(fold, get_first_movable_time(self.entry_checkpoint.state), times, continuation)

    def _pause(self) -> Continuation | None:
        """Return None if the page boundary is inside a table event's instant."""
        expander = self._expander
        if not expander.resume(self._last_loaded_page, self._bounds[self._next_index]):
            return None
        page = replace(self._last_loaded_page, log=[], log_values=())
        table_events = expander.get_unfinished_table_events()
        return Continuation(self._tail_index - self._next_index, page, table_events, expander.last, self._is_exhaustive)

    def _fold_into(
        self,
        builder: PageBuilder,
        fold: Fold,
        observations: list[Observation],
        table_events: list[TableEvent],
        compact_before: int,
    ) -> None:
        """Fold `observations` and add them to `builder`, except the redundant ones."""
        header, count = self._pages.header, len(observations)
        for index, observation in enumerate(observations):
            time = observation.time
            if observation.kind in TABLE_EVENT_KINDS or time < compact_before:
                fold.advance_to(time)
                next_observation = observations[index + 1] if index + 1 < count else None
                if fold.pending is None and self._is_redundant(fold.state, observation, next_observation, table_events):
                    continue
            if should_split_page(len(builder.log), builder.log_size, count - index, header):
                fold.advance_to(time)
                builder.finish_page(fold, time)
            fold.add_observation(observation)
            builder.append(observation)

    def _skip_unaffected_pages(self, new_state: FoldState) -> FoldCheckpoint | None:
        """Skip the pages that access nothing in which `new_state` differs from the stored history.

        Return the fold's checkpoint after them, or None if no page can be skipped.
        """
        member, plans, old_state = self._member, self._member.plans, self._last_loaded_page.exit_checkpoint.state
        stop, access_mask = self._next_index, 0
        if self._pages.access_masks[stop : stop + 1] in ([], [ROW_BOUNDS]):
            return None
        is_unaffected = cache(lambda mask: are_equal_under_mask(new_state, old_state, mask, plans))
        if not is_unaffected(self._pages.access_masks[stop]):
            return None
        max_stop = bisect_left(self._bounds, self._expander.find_first_affected_time(is_unaffected)) - 1
        for mask, run in groupby(self._pages.access_masks[stop : max(max_stop, 0)]):
            if not is_unaffected(mask):
                break
            stop += len(list(run))
            access_mask |= mask
        if stop == self._next_index:
            return None
        # After a pause the earlier pages are rewritten, so the stored history continues from `old_state`.
        page = member.read_log_page(stop - 1, member.compose_entry_state(stop - 1, self._next_index, old_state))
        if not self._expander.resume(page, self._bounds[stop]):
            return None
        self._next_index, self._last_loaded_page = stop, page
        return FoldCheckpoint(
            merge_states(new_state, page.exit_checkpoint.state, access_mask, plans), page.exit_checkpoint.pending
        )

    def _is_redundant(
        self,
        state: FoldState,
        observation: Observation,
        next_observation: Observation | None,
        table_events: list[TableEvent],
    ) -> bool:
        """Whether a table event implies `observation`, or it is an old event that changes nothing."""
        plans, time = self._member.plans, observation.time
        if observation.erased_changes:
            return False
        if observation.kind in TABLE_EVENT_KINDS:
            table_event = find_table_event(table_events, observation)
            return table_event is not None and is_implied(state, observation, table_event, table_events, plans)
        if observation.kind not in CHANGE_KINDS | {LOG_READ} or observation.flags & MOVES_KEY or state.handover:
            return False
        # An event that changed nothing may still suppress or date the next snapshot.
        if next_observation is None or next_observation.time == time or next_observation.kind in SNAPSHOT_KINDS:
            return False
        next_index = find_first_index_from(table_events, time)
        if next_index < len(table_events) and table_events[next_index].time <= time + plans.max_margin:
            return False
        return changes_nothing(state, observation, plans)


def iter_history(member: MemberHistory, table_events: list[TableEvent]) -> Iterator[Observation]:
    """Yield every observation, including implied ones. One page is in memory at a time."""
    refold_range = RefoldRange(member, table_events, MIN_TIME, MAX_TIME, (0, 1))
    while True:
        yield from refold_range.observations
        if refold_range.at_end:
            return
        refold_range.observations.clear()
        refold_range.load_next_page()
