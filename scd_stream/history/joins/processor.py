"""Applies a member's own observations, and the changes of the rows that it refers to.

Invariant: between two calls, each member has applied every stored change of the joined tables, also those that are
later than its own observations. The exception is the members that a running fan-out has yet to visit.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from scd_stream.history.fold import get_effective_time
from scd_stream.history.joins.fold import has_open_row
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ColumnPlan
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.repair.ordering import insert_observation
from scd_stream.history.repair.refold import RefoldRange, RefoldResult, get_first_movable_time
from scd_stream.model.member_state import FoldCheckpoint, FoldState, MemberState
from scd_stream.model.observation import (
    FACT,
    JOINED,
    LEAVES_KEY,
    MAX_TIME,
    MIN_TIME,
    SNAPSHOT_ROW,
    ErasedChanges,
    Observation,
)
from scd_stream.model.table_event import TableEvent

if TYPE_CHECKING:
    from scd_stream.history.joins.joiner import Joiner
    from scd_stream.history.joins.lookup import Lookup


class JoinedHistoryProcessor(HistoryProcessor):
    _lookup: Lookup | None = None
    """While a joined change is appended: the lookup before it."""
    _keeps_joined_values = False
    """Whether the observation that is being appended needs no lookup."""

    @cached_property
    def _joiner(self) -> Joiner:
        assert self.plans.joiner
        return self.plans.joiner

    def append_observation(self, member_state: MemberState, observation: Observation) -> None:
        state, time = member_state.fold_state, observation.time
        self._keeps_joined_values = self._joiner.keeps_joined_values(state, observation)
        if self._keeps_joined_values:
            return super().append_observation(member_state, observation)
        if observation.source_time is not None:
            time = get_effective_time(state, observation, self._get_table_events(member_state), self.plans)
        if state.joined and time <= state.joined.time:
            member = self.open_history(observation.business_key, member_state)
            refold_range = RefoldRange(member, [], observation.time, observation.time)
            insert_observation(refold_range.observations, observation)
            self.rewriter.repair(member, refold_range, self._get_table_events(member_state), observation)
        elif self._is_single_step(state, observation, time):
            super().append_observation(member_state, observation)
        else:
            self._append_and_fold(member_state, observation)
        return None

    def apply_table_event(self, member_state: MemberState, observation: Observation, table_event: TableEvent) -> bool:
        row_time = observation.source_time
        has_passed_row_time = (
            observation.kind == SNAPSHOT_ROW
            and row_time is not None
            and row_time <= min(member_state.last_time, observation.time)
            and member_state.fold_state.time not in range(row_time, observation.time)
        )
        if has_passed_row_time and row_time is not None:
            self._remove_joined_entries(member_state, observation, row_time)
        return super().apply_table_event(member_state, observation, table_event) or has_passed_row_time

    def apply_joined_change(self, business_key: bytes, member_state: MemberState, time: int) -> bool:
        state, joiner = member_state.fold_state, self._joiner
        if member_state.last_time == MIN_TIME:
            return False
        if time <= member_state.last_time or (state.joined and time <= state.joined.time):
            self._refold_from(business_key, member_state, time)
            return True
        if not has_open_row(state) or (lookup := joiner.look_up_cursor(state)).next_time == MAX_TIME:
            return False
        if lookup.next_time <= member_state.last_time:  # Another key of the same fan-out changed earlier.
            self._refold_from(business_key, member_state, lookup.next_time)
            return True
        change = joiner.build_change(state, lookup.next_time)
        is_last = joiner.look_up(state.source_values or (), change.time).next_time == MAX_TIME
        if is_last and change.schema_version == self.plans.latest_version:
            self._lookup, self._keeps_joined_values = lookup, False
            super().append_observation(member_state, change)
        else:
            self._append_and_fold(member_state, change)
        return True

    def _apply_observation(
        self,
        state: FoldState,
        observation: Observation,
        time: int,
        plan: ColumnPlan,
        erased: ErasedChanges | None = None,
    ) -> tuple[Outcome, int]:
        joiner = self._joiner
        if self._keeps_joined_values:
            return joiner.apply_without_join(state, observation, time, plan)
        return joiner.apply_observation(state, observation, time, self._lookup if observation.kind == JOINED else None)[
            :2
        ]

    def _is_single_step(self, state: FoldState, observation: Observation, time: int) -> bool:
        """Whether no joined change follows `observation`, so that the fast path can apply it."""
        joiner = self._joiner
        if observation.schema_version != self.plans.latest_version or state.handover or observation.flags & LEAVES_KEY:
            return observation.kind == FACT
        if not observation.values or observation.kind == FACT:
            return True
        return (
            not observation.unchanged_mask & joiner.key_mask
            and joiner.look_up(observation.values, time).next_time == MAX_TIME
        )

    def _append_and_fold(self, member_state: MemberState, observation: Observation) -> None:
        member, state = self.open_history(observation.business_key, member_state), member_state.fold_state
        self.append_to_log(member_state, observation)
        fold = self._joiner.open_fold(FoldCheckpoint(state), self._get_table_events(member_state))
        fold.add_observation(observation)
        fold.advance_to(MAX_TIME)
        self.rewriter.apply_result(member, RefoldResult(fold, get_first_movable_time(state)), observation)

    def _refold_from(self, business_key: bytes, member_state: MemberState, time: int) -> None:
        """The fold cannot converge, because the change may affect any later time at which the member refers to it."""
        member, joined = self.open_history(business_key, member_state), member_state.fold_state.joined
        is_newest = joined is not None and time >= joined.time
        cause = Observation(business_key, JOINED, time, schema_version=self.plans.latest_version) if is_newest else None
        self.rewriter.repair(
            member, RefoldRange.open_whole_log(member, time), self._get_table_events(member_state), cause
        )

    def _remove_joined_entries(self, member_state: MemberState, row: Observation, row_time: int) -> None:
        """Let the snapshot row `row` take effect at `row_time`. This changes checkpoints, and no row."""
        refold_range = RefoldRange(self.open_history(row.business_key, member_state), [], row_time, row.time)
        refold_range.observations[:] = [
            other
            for other in refold_range.observations
            if other.kind != JOINED or not row_time <= other.time <= row.time
        ]
        refold_range.refold(self._get_table_events(member_state))

    def _get_table_events(self, member_state: MemberState) -> list[TableEvent]:
        return self.table_event_index.get_events_for_member(member_state.ordinal)
