"""Dates events whose local time occurs twice, when a time zone's clocks go back.

They are decoded as the first occurrence. In sequence order, the member's events belong to the second occurrence from
the first one whose local time is earlier than that of an event before it.
"""

from itertools import groupby

from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.ordering import insert_observation
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.model.observation import MIN_TIME, Observation, get_position_sort_key
from scd_stream.model.table_event import TableEvent


def resolve_repeated_hour(
    member: MemberHistory, table_events: list[TableEvent], event: Observation
) -> RefoldRange | None:
    """Set `event.time`. If `event` moves stored events, return the edited range, which also holds `event`."""
    member_state, shift = member.state, event.clock_shift
    if member_state.last_time < event.time - shift:
        return None
    for last in member.decode_entries(member_state, -1):
        if (
            last.clock_shift
            and last.time < event.time + 2 * shift
            and get_position_sort_key(last.position) < get_position_sort_key(event.position)
        ):
            if last.is_moved or event.time < last.time:
                _move_to_second_occurrence(event)
            return None
    refold_range = RefoldRange(member, table_events, event.time - shift, event.time + 2 * shift)
    ambiguous = [
        stored
        for stored in refold_range.observations
        if stored.clock_shift and abs(stored.original_time - event.time) < shift
    ]
    moved = [other for other in _select_second_occurrences([*ambiguous, event]) if not other.is_moved]
    moved_ids = set(map(id, moved))
    refold_range.observations[:] = [stored for stored in refold_range.observations if id(stored) not in moved_ids]
    for other in moved:
        _move_to_second_occurrence(other)
    stored_moves = [other for other in moved if other is not event]
    if not stored_moves:
        return None
    event.legacy = None
    for other in [*stored_moves, event]:
        insert_observation(refold_range.observations, other)
    return refold_range


def _select_second_occurrences(events: list[Observation]) -> list[Observation]:
    events.sort(key=lambda event: get_position_sort_key(event.position))
    latest, index = MIN_TIME, 0
    for _, tied in groupby(events, lambda event: event.position):
        times = [event.original_time for event in tied]
        if min(times) < latest:
            break
        latest, index = max(times), index + len(times)
    return events[index:]


def _move_to_second_occurrence(event: Observation) -> None:
    event.source_time, event.time = event.time, event.time + event.clock_shift
