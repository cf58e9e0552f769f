"""Snapshots and truncates, which apply to every member without a record for each.

Invariant: for each table event and member, either the member's log holds an observation for the table event, or the
table event agreed with the member's state at its time. So `derive_observation` can always reconstruct it.
"""

from bisect import bisect_left
from collections.abc import Container
from operator import attrgetter

from scd_stream.history.comparison import iter_set_bits
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.member_state import FoldState
from scd_stream.model.observation import (
    MIN_TIME,
    SNAPSHOT_ROW,
    TRUNCATE,
    Observation,
    get_position_sort_key,
)
from scd_stream.model.table_event import TableEvent

TableEventKey = tuple[int, bool, tuple[int, int | float | str]]
_get_time = attrgetter("time")


def get_table_event_key(item: TableEvent | Observation) -> TableEventKey:
    """Return a sort key that is equal for a table event and its observations."""
    return item.time, item.kind != TRUNCATE, get_position_sort_key(item.position)


def insert_table_event(table_events: list[TableEvent], table_event: TableEvent) -> list[TableEvent]:
    index = bisect_left(table_events, get_table_event_key(table_event), key=get_table_event_key)
    return [
        *table_events[:index],
        table_event,
        *table_events[index + (find_table_event(table_events, table_event) is not None) :],
    ]


def find_table_event(table_events: list[TableEvent], item: TableEvent | Observation) -> TableEvent | None:
    key = get_table_event_key(item)
    index = bisect_left(table_events, key, key=get_table_event_key)
    return (
        table_events[index] if index < len(table_events) and get_table_event_key(table_events[index]) == key else None
    )


def find_first_index_from(table_events: list[TableEvent], time: int) -> int:
    return bisect_left(table_events, time, key=_get_time)


class TableEventIndex:
    """A shard's finished table events, and its running snapshots with the members that each has seen."""

    def __init__(self, finished: list[TableEvent]) -> None:
        self.finished = sorted(finished, key=get_table_event_key)
        self._running: dict[str, tuple[TableEvent, Container[int]]] = {}
        self.max_time = MIN_TIME
        """The time of the latest finished or running table event."""
        self._update_max_time()

    def get_events_for_member(self, ordinal: int) -> list[TableEvent]:
        table_events = self.finished
        for table_event, seen_ordinals in self._running.values():
            if ordinal in seen_ordinals:
                table_events = insert_table_event(table_events, table_event)
        return table_events

    def add_running(self, job_id: str, table_event: TableEvent, seen_ordinals: Container[int]) -> None:
        self._running[job_id] = table_event, seen_ordinals
        self._update_max_time()

    def remove_running(self, job_id: str) -> None:
        self._running.pop(job_id, None)
        self._update_max_time()

    def add_finished(self, table_event: TableEvent) -> None:
        self.finished = insert_table_event(self.finished, table_event)
        self._update_max_time()

    def _update_max_time(self) -> None:
        table_events = [*self.finished[-1:], *(table_event for table_event, _ in self._running.values())]
        self.max_time = max(map(_get_time, table_events), default=MIN_TIME)


def is_within_margin(state: FoldState, item: TableEvent | Observation, plans: ColumnPlans) -> bool:
    """Whether a change event lies within `snapshot.margin` before `item`. The snapshot may have missed it."""
    return item.kind != TRUNCATE and state.event_time >= item.time - plans[item.schema_version].margin


def derive_observation(
    state: FoldState, table_event: TableEvent, business_key: bytes, plans: ColumnPlans
) -> Observation | None:
    """Reconstruct the observation of `table_event` for a member whose log has none."""
    if is_within_margin(state, table_event, plans):
        return None
    if table_event.kind == TRUNCATE or not state.is_present:
        return table_event.build_absence(business_key)
    observation = table_event.build_observation(business_key, SNAPSHOT_ROW)
    observation.values, observation.unchanged_mask = build_unchanged_row(state, table_event, plans)
    return observation


def build_unchanged_row(
    state: FoldState, table_event: TableEvent, plans: ColumnPlans
) -> tuple[tuple[object, ...], int]:
    """Return the values and the `unchanged_mask` of the snapshot row that would not change a present member."""
    plan = plans[table_event.schema_version]
    values = state.source_values or state.rows[-1].values
    unchanged_mask = table_event.unchanged_mask | plan.lazy_init_mask & ~state.initialized_mask
    if plan is not plans.latest:
        unchanged_mask |= (1 << len(values)) - (1 << len(plan.schema.columns))
    if plan.keep_on_null_mask:
        unchanged_mask |= sum(
            1 << column_index for column_index in iter_set_bits(plan.keep_on_null_mask) if values[column_index] is None
        )
    if unchanged_mask:
        values = tuple(
            None if unchanged_mask >> column_index & 1 else value for column_index, value in enumerate(values)
        )
    return values, unchanged_mask


def get_previous_observation_time(
    state: FoldState, time: int, table_events: list[TableEvent], plans: ColumnPlans
) -> int:
    """Return the time of the member's last observation before `time`, including implied ones."""
    index = find_first_index_from(table_events, time)
    if index and not is_within_margin(state, table_events[index - 1], plans):
        return max(state.time, table_events[index - 1].time)
    return state.time
