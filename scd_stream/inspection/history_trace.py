"""Folds a member's whole history, and records the outcome of each observation."""

from collections.abc import Callable, Iterator
from heapq import merge
from itertools import groupby

from msgspec import Struct

from scd_stream.history.fold import Fold, get_effective_time, open_fold
from scd_stream.history.joins.fold import JoinedFold
from scd_stream.history.joins.lookup import Lookup
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ColumnPlans
from scd_stream.history.repair.refold import iter_history
from scd_stream.history.table_events import get_table_event_key, is_within_margin
from scd_stream.model.member_state import INFERRED_FLAG, FoldCheckpoint, FoldState, Row
from scd_stream.model.observation import (
    FACT,
    IMPORTED,
    IMPORTED_END,
    JOINED,
    MAX_TIME,
    SNAPSHOT_ROW,
    TABLE_EVENT_KINDS,
    Observation,
    Values,
)
from scd_stream.model.table_event import TableEvent

CauseFinder = Callable[[Lookup, int], list[tuple[str, Observation]]]
"""Returns the name and the observation of each join whose matched row changed at a time."""


class ObservationEffect(Struct, gc=False):
    observation: Observation
    outcome: Outcome
    time: int
    """When the observation took effect."""
    row: Row | None = None
    """The fold's last row after the observation's instant. Later observations mutate it. It has no surrogate key."""
    before: Values = ()
    after: Values = ()
    join: str | None = None
    """The joined table that `observation` is of. None for the member's own."""


def trace_history(
    member: MemberHistory, table_events: list[TableEvent], find_causes: CauseFinder = lambda lookup, time: []
) -> Iterator[ObservationEffect]:
    """Yield the effects in history order, each once the start of its row is final."""
    removed_at = member.state.removed_at
    buffered: list[ObservationEffect] = []
    for effect in _iter_effects(member, table_events, find_causes):
        if removed_at is not None and (effect.time if effect.join else effect.observation.time) <= removed_at:
            effect.row = None
        buffered.append(effect)
        if not (effect.row and effect.row.flags & INFERRED_FLAG):  # Filling an inferred row can move its start.
            yield from buffered
            buffered.clear()
    yield from buffered


def _iter_effects(
    member: MemberHistory, table_events: list[TableEvent], find_causes: CauseFinder
) -> Iterator[ObservationEffect]:
    history = ((observation, True) for observation in iter_history(member, table_events) if observation.kind != JOINED)
    # An absence within the margin is neither stored nor implied, so it is added here.
    absences = ((table_event.build_absence(member.business_key), False) for table_event in table_events)
    fold = open_fold(FoldCheckpoint(FoldState()), table_events, member.plans)
    for time, group in groupby(merge(history, absences, key=_get_time), _get_time):
        entries = list(group)
        table_event_keys = {
            get_table_event_key(observation)
            for observation, is_in_history in entries
            if is_in_history and observation.kind in TABLE_EVENT_KINDS
        }
        # Lazy, because the margin depends on the change events of this instant.
        observations = (
            observation
            for observation, is_in_history in entries
            if is_in_history
            or (
                get_table_event_key(observation) not in table_event_keys
                and is_within_margin(fold.state, observation, member.plans)
            )
        )
        yield from _fold_instant(fold, time, observations, table_events, member.plans, find_causes)
        fold.finished_rows.clear()
    yield from _fold_joined_changes(fold, MAX_TIME, find_causes)


def _fold_joined_changes(fold: Fold, before_time: int, find_causes: CauseFinder) -> Iterator[ObservationEffect]:
    while isinstance(fold, JoinedFold) and (time := fold.get_next_change_time()) < before_time:
        old_values = fold.state.rows[-1].values
        outcome = fold.apply_next_change()
        fold.finished_rows.clear()
        effects = _list_merged_changes(fold, time, find_causes)
        if effects:
            effects[0].outcome, effects[0].before = outcome, old_values
        yield from effects


def _list_merged_changes(fold: Fold, time: int, find_causes: CauseFinder) -> list[ObservationEffect]:
    """Return an effect for each joined table that changed in the fold's last step, at `time`."""
    if not (isinstance(fold, JoinedFold) and fold.lookup):
        return []
    row = fold.state.rows[-1]
    return [
        ObservationEffect(observation, Outcome.MERGED, time, row, row.values, row.values, join)
        for join, observation in find_causes(fold.lookup, time)
    ]


def _get_time(entry: tuple[Observation, bool]) -> int:
    return entry[0].time


def _fold_instant(
    fold: Fold,
    time: int,
    observations: Iterator[Observation],
    table_events: list[TableEvent],
    plans: ColumnPlans,
    find_causes: CauseFinder,
) -> list[ObservationEffect]:
    state = fold.state
    was_present, old_values = state.is_present, state.rows[-1].values if state.rows else ()
    effects: list[ObservationEffect] = []
    applied_effect = None
    for observation in observations:
        effects.append(effect := ObservationEffect(observation, fold.add_observation(observation), time))
        if effect.outcome is Outcome.PENDING:
            applied_effect, effect.outcome = effect, Outcome.SUPERSEDED
            effect.time = get_effective_time(state, observation, table_events, plans)
        elif observation.kind == FACT:
            effect.time = observation.fact_time
    earlier_changes, merged_changes = [], []
    if applied_effect and applied_effect.observation.kind not in (IMPORTED, IMPORTED_END):
        earlier_changes = list(_fold_joined_changes(fold, applied_effect.time, find_causes))
        old_values = earlier_changes[-1].after if earlier_changes else old_values
    if applied_effect and (outcome := fold.advance_to(time + 1)):
        applied_effect.outcome = outcome
        merged_changes = _list_merged_changes(fold, applied_effect.time, find_causes)
    row = state.rows[-1] if state.rows else None
    for effect in effects:
        effect.row, effect.after = row, row.values if row else ()
        effect.before = old_values if effect is applied_effect or effect.observation.kind == FACT else effect.after
    return [*earlier_changes, *(effect for effect in effects if _is_relevant(effect, was_present)), *merged_changes]


def _is_relevant(effect: ObservationEffect, was_present: bool) -> bool:
    """Exclude the absence of a member that does not exist, and the end of an imported row that has a successor."""
    kind = effect.observation.kind
    if kind == IMPORTED_END:
        return effect.outcome is not Outcome.SUPERSEDED
    is_absence = kind in TABLE_EVENT_KINDS and kind != SNAPSHOT_ROW
    return was_present or not is_absence or effect.outcome is Outcome.SILENCED
