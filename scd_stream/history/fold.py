"""Folds a member's sorted observations into rows, one instant at a time."""

from msgspec.structs import replace

from scd_stream.history.equivalence import decode_mask, encode_mask, resolve_ambiguous_values
from scd_stream.history.handover import resolve_handover
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ColumnPlans
from scd_stream.history.repair.access_mask import AUDIT_TIMES, ROW_BOUNDS, get_column_access_mask, has_real_row
from scd_stream.history.table_events import build_unchanged_row, get_previous_observation_time, is_within_margin
from scd_stream.history.transition import apply_observation, carry_forward, propagate_overwrites
from scd_stream.model.member_state import FoldCheckpoint, FoldState, Row
from scd_stream.model.observation import (
    ABSENT,
    CHANGE_KINDS,
    DELETE_KINDS,
    FACT,
    IMPORTED,
    IMPORTED_END,
    JOINED,
    MOVES_KEY,
    SNAPSHOT_KINDS,
    SNAPSHOT_ROW,
    SNAPSHOT_SKIPPED,
    Observation,
)
from scd_stream.model.table_event import TableEvent


def get_skip_outcome(state: FoldState, observation: Observation, plans: ColumnPlans) -> Outcome | None:
    """Return why an observation of SNAPSHOT_KINDS must not be applied, or None if it must be."""
    if observation.kind == SNAPSHOT_SKIPPED:
        return Outcome.SPARED
    return Outcome.SILENCED if is_within_margin(state, observation, plans) else None


def get_effective_time(
    state: FoldState, observation: Observation, table_events: list[TableEvent], plans: ColumnPlans
) -> int:
    """Return when the change takes effect: a snapshot row's own time, if that is after the previous observation."""
    row_time, time = observation.source_time, observation.time
    if row_time is None or observation.kind != SNAPSHOT_ROW:
        return time
    if erased_changes := observation.erased_changes:
        return erased_changes.time
    return min(row_time, time) if get_previous_observation_time(state, time, table_events, plans) < row_time else time


def merge_observations(earlier: Observation, later: Observation) -> Observation:
    """Merge two observations of one instant. `later` wins, and `earlier` fills the columns that it omits."""
    if later.schema_version < earlier.schema_version:
        later = replace(later, schema_version=earlier.schema_version)
    if later.kind == IMPORTED_END:  # The next imported row may start here.
        return replace(later, values=earlier.values, unchanged_mask=earlier.unchanged_mask)
    if earlier.detail and earlier.erased_changes and not later.erased_changes and later.kind != IMPORTED:
        later = replace(later, detail=earlier.detail)
    if later.ambiguous != earlier.ambiguous and earlier.values:  # The earlier one may be a real change.
        later = replace(later, ambiguous=encode_mask(decode_mask(later.ambiguous) & decode_mask(earlier.ambiguous)))
    if not (later.unchanged_mask and later.values and earlier.values):
        return later
    values = carry_forward(later.values, earlier.values, later.unchanged_mask)
    return replace(later, values=values, unchanged_mask=later.unchanged_mask & earlier.unchanged_mask)


def is_implied(
    state: FoldState,
    observation: Observation,
    table_event: TableEvent,
    table_events: list[TableEvent],
    plans: ColumnPlans,
) -> bool:
    """Whether `derive_observation` would reproduce `observation` from `table_event`, so that it need not be stored."""
    if observation.kind != SNAPSHOT_ROW:
        if observation.kind == ABSENT and is_within_margin(state, table_event, plans):
            return True
        return not state.is_present and observation.kind == table_event.build_absence(b"").kind
    if not state.is_present:
        return False
    values, unchanged_mask = build_unchanged_row(state, table_event, plans)
    if observation.unchanged_mask != unchanged_mask or (
        observation.values != values
        and resolve_ambiguous_values(state, observation, plans[table_event.schema_version]) != values
    ):
        return False
    if is_within_margin(state, table_event, plans):
        return False  # Stored, so that a duplicate row in the snapshot can be compared with it.
    if observation.source_time is not None:
        # A late event can invalidate the previous snapshot, but only from within its margin.
        min_previous_time = (
            get_previous_observation_time(state, table_event.time, table_events, plans) - plans.max_margin
        )
        if max(state.event_time, min_previous_time) < observation.source_time <= table_event.time:
            return False
    # After a migration, the same values can mean a change.
    return len(plans) == 1 or changes_nothing(state, observation, plans)


def changes_nothing(state: FoldState, observation: Observation, plans: ColumnPlans) -> bool:
    before, after = copy_without_keys(state), copy_without_keys(state)
    apply = plans.joiner.apply_frozen if plans.joiner else apply_observation
    apply(after, observation, observation.time, plans[observation.schema_version])
    after.time = before.time
    return after == before


def copy_without_keys(state: FoldState) -> FoldState:
    """Copy `state` with surrogate keys of 0, as the fold produces them."""
    return replace(
        state,
        rows=[replace(row, surrogate_key=0) for row in state.rows],
        overwritten_values=state.overwritten_values.copy(),
    )


def open_fold(start: FoldCheckpoint, table_events: list[TableEvent], plans: ColumnPlans) -> Fold:
    """Return a fold that produces the member's rows, including their joined columns."""
    return plans.joiner.open_fold(start, table_events) if plans.joiner else Fold(start, table_events, plans)


class Fold:
    """Folds from a checkpoint, and collects in `finished_rows` the rows whose bounds are final.

    It reads no joined table, which suffices to learn the member's state in the source. See `open_fold`.
    """

    _apply_observation = staticmethod(apply_observation)

    def __init__(self, start: FoldCheckpoint, table_events: list[TableEvent], plans: ColumnPlans) -> None:
        self.resume(start)
        self.finished_rows: list[Row] = []
        self.removed_at: int | None = None
        """The time of the last delete under `on_delete = "remove"`."""
        self._table_events, self._plans = table_events, plans

    def resume(self, start: FoldCheckpoint) -> None:
        self.state = copy_without_keys(start.state)
        self.pending = start.pending
        self._access_mask = 0 if has_real_row(self.state) else ROW_BOUNDS

    def take_access_mask(self) -> int:
        """Return the parts of the state that were read or written since the last call."""
        access_mask, self._access_mask = self._access_mask, 0 if has_real_row(self.state) else ROW_BOUNDS
        return ROW_BOUNDS if access_mask & ROW_BOUNDS else access_mask

    def add_observation(self, observation: Observation) -> Outcome:
        """Add the next observation in history order. If the result is PENDING, `advance_to` gives the final one."""
        self.advance_to(observation.time)
        state, pending = self.state, self.pending
        if observation.kind in (FACT, JOINED):
            return self._apply(observation) if observation.kind == FACT else Outcome.UNCHANGED
        if observation.kind in CHANGE_KINDS:
            state.event_time = observation.time
        elif observation.kind in SNAPSHOT_KINDS and (outcome := get_skip_outcome(state, observation, self._plans)):
            if not (observation.erased_changes and (pending.values if pending else state.is_present)):
                return outcome
            # The event that suppresses this row has no erased values, so it cannot make the row's change instead.
            column_count = len(observation.values)
            observation = replace(observation, values=(None,) * column_count, unchanged_mask=(1 << column_count) - 1)
        if state.handover or observation.flags & MOVES_KEY:
            self._access_mask = ROW_BOUNDS  # A handover compares all columns, whatever the schema version.
            resolved = resolve_handover(state, pending, observation)
            if resolved is None:
                return Outcome.DISPLACED
            observation = resolved
        if pending and self._is_ignored(observation):
            return Outcome.IGNORED
        self.pending = merge_observations(pending, observation) if pending else observation
        return Outcome.PENDING

    def advance_to(self, time: int) -> Outcome | None:
        """Apply the pending observation if it is before `time`, and return its outcome."""
        if self.pending and self.pending.time < time:
            observation, self.pending = self.pending, None
            return self._apply(observation)
        return None

    def create_checkpoint(self) -> FoldCheckpoint:
        return FoldCheckpoint(copy_without_keys(self.state), self.pending)

    def _is_ignored(self, observation: Observation) -> bool:
        """An ignored delete must not supersede the pending observation."""
        is_delete = observation.kind in DELETE_KINDS and observation.kind != IMPORTED_END
        return is_delete and self._plans[observation.schema_version].on_delete == "ignore"

    def _apply(self, observation: Observation) -> Outcome:
        state, plan = self.state, self._plans[observation.schema_version]
        last_row = None if self._access_mask & ROW_BOUNDS else state.rows[-1]
        old_end = last_row and last_row.end
        time = get_effective_time(state, observation, self._table_events, self._plans)
        erased_changes = observation.erased_changes if observation.detail else None
        outcome, changed_mask = self._apply_observation(state, observation, time, plan, erased_changes)
        rows = state.rows
        if last_row is None or not rows or rows[-1] is not last_row or last_row.end != old_end:
            self._access_mask = ROW_BOUNDS
        elif observation.values:
            self._access_mask |= get_column_access_mask(plan) | (AUDIT_TIMES if changed_mask else 0)
        if len(rows) > 2:
            self.finished_rows.append(rows.pop(0))
        if state.overwritten_values and len(rows) == 2:
            next(propagate_overwrites(rows[:1], state, self._plans), None)
        if not rows and plan.on_delete == "remove" and observation.kind in DELETE_KINDS:
            self.finished_rows.clear()
            self.removed_at = observation.time
        return outcome
