"""A fold that also steps through the changes of the rows that the member refers to.

It applies a joined change only when it must: before a later observation, past a JOINED entry, or at the end of the log.
So a snapshot row that is dated before its snapshot still precedes the joined changes in between.
"""

from typing import TYPE_CHECKING

from scd_stream.history.fold import Fold, get_effective_time
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ColumnPlan, ColumnPlans
from scd_stream.history.repair.access_mask import ROW_BOUNDS, has_real_row
from scd_stream.model.member_state import FoldCheckpoint, FoldState
from scd_stream.model.observation import FACT, IMPORTED, IMPORTED_END, JOINED, MAX_TIME, ErasedChanges, Observation
from scd_stream.model.table_event import TableEvent

if TYPE_CHECKING:
    from scd_stream.history.joins.joiner import Joiner
    from scd_stream.history.joins.lookup import Lookup


def has_open_row(state: FoldState) -> bool:
    """Whether the member refers to joined rows now. An inferred or a special member refers to none."""
    return state.joined is not None and has_real_row(state) and state.rows[-1].end is None


class JoinedFold(Fold):
    def __init__(
        self, start: FoldCheckpoint, table_events: list[TableEvent], plans: ColumnPlans, joiner: Joiner
    ) -> None:
        self._joiner = joiner
        super().__init__(start, table_events, plans)

    def resume(self, start: FoldCheckpoint) -> None:
        super().resume(start)
        self.lookup: Lookup | None = None
        """The lookup of the last step, if it made one."""
        self._entry_time = MAX_TIME
        """The time of a JOINED entry that the fold has not passed yet."""

    def take_access_mask(self) -> int:
        return ROW_BOUNDS  # Any step may read a foreign key, so no page can be skipped.

    def add_observation(self, observation: Observation) -> Outcome:
        outcome = super().add_observation(observation)
        if observation.kind == JOINED:
            self._entry_time = observation.time
        return outcome

    def advance_to(self, time: int) -> Outcome | None:
        outcome = super().advance_to(time)
        if time == MAX_TIME or self._entry_time < time:
            self._apply_changes_before(time if time == MAX_TIME else self._entry_time + 1)
            self._entry_time = MAX_TIME
        return outcome

    def get_next_change_time(self) -> int:
        """Return the time of the first joined change that has not been applied, or MAX_TIME."""
        if not has_open_row(self.state):
            return MAX_TIME
        self.lookup = self.lookup or self._joiner.look_up_cursor(self.state)
        return self.lookup.next_time

    def apply_next_change(self) -> Outcome:
        return super()._apply(self._joiner.build_change(self.state, self.get_next_change_time()))

    def _apply_changes_before(self, time: int) -> None:
        while self.get_next_change_time() < time:
            self.apply_next_change()

    def _apply(self, observation: Observation) -> Outcome:
        # An imported row keeps its values until its end, whatever the joined tables held then.
        if observation.kind not in (FACT, IMPORTED, IMPORTED_END):
            self._apply_changes_before(get_effective_time(self.state, observation, self._table_events, self._plans))
        return super()._apply(observation)

    def _apply_observation(
        self,
        state: FoldState,
        observation: Observation,
        time: int,
        plan: ColumnPlan,
        erased: ErasedChanges | None = None,
    ) -> tuple[Outcome, int]:
        outcome, changed_mask, self.lookup = self._joiner.apply_observation(state, observation, time, self.lookup)
        return outcome, changed_mask
