"""Inserts a log event among a member's observations. Log order takes precedence over source time."""

from scd_stream.common.serde import digest_values
from scd_stream.history.fold import merge_observations
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.binlog import is_earlier_in_transaction
from scd_stream.history.repair.ordering import (
    APPROXIMATE_TIME_KINDS,
    get_cursor,
    insert_observation,
    is_behind,
    open_refold_range,
    replace_original,
)
from scd_stream.history.repair.redelivery import Lookahead, has_compatible_values, is_newest
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.repair.tie_search import search_ties
from scd_stream.model.member_state import LogCursor, MemberState
from scd_stream.model.observation import (
    ARRIVAL_POSITION,
    DELETE_KINDS,
    LOG_DELETE,
    LOG_KINDS,
    LOG_READ,
    LOG_UPSERT,
    MIN_TIME,
    POSITIONED,
    TOMBSTONE,
    Observation,
    get_position_sort_key,
)
from scd_stream.model.table_event import TableEvent

_MAX_TRACKED_ORIGINS = 8
_MAX_STATEMENT_MICROS = 3600 * 1_000_000


def insert_by_log_position(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, replay_id: str, lookahead: Lookahead
) -> RefoldRange | None:
    """Return the edited range, or None for a duplicate. `replay_id` is empty for the live stream."""
    member_state = member.state
    cursor = get_cursor(member_state, replay_id)
    if event.kind == TOMBSTONE and (
        event.origin in cursor.origins_awaiting_tombstone or (replay_id and member_state.has_log_delete)
    ):
        return None
    track_delete_origin(member_state, cursor, event)
    stored = (
        lookahead.find_original(member, cursor, event)
        if event.flags & POSITIONED
        else find_stored_log_event(member, event)
    )
    if stored:
        return _apply_resent_event(member, table_events, event, cursor, stored)
    update_max_position(member_state, event)
    if lookahead.predecessor and lookahead.predecessor.time > event.time:
        member.move_event(event, lookahead.predecessor.time)
    if _is_late_event(member, cursor, event):
        refold_range = open_refold_range(member, table_events, event)
        for new in lookahead.take_new_events(event):
            insert_observation(refold_range.observations, new)
        return refold_range
    if event.time < cursor.time:
        member.move_event(event, cursor.time)
    if cursor.approximate_time > event.time:
        refold_range = RefoldRange(member, table_events, event.time, cursor.approximate_time)
        _move_approximate_events_back(member, refold_range, cursor, event.time)
    else:
        refold_range = open_refold_range(member, table_events, event, by_position=bool(replay_id))
    for new in lookahead.take_new_events(event):
        insert_observation(refold_range.observations, new, by_position=bool(replay_id))
    advance_cursor(cursor, event)
    if replay_id and event.time > (stream_cursor := get_cursor(member_state, "")).time:
        advance_cursor(stream_cursor, event)
    return refold_range


def find_stored_log_event(member: MemberHistory, event: Observation) -> Observation | None:
    """Return the stored event with the same source time and position."""
    if is_newest(member.state, event.time, event.position):
        return None
    time = member.get_stored_time(event.time, event.position)
    identity = event.time, event.position, event.kind in DELETE_KINDS
    # A delete and an insert can share a position, and only one of them may have been moved.
    for stored_time in (time,) if time == event.time else (time, event.time):
        for _, _, tied in search_ties(member, stored_time, event.position):
            for stored in tied:
                if (
                    stored.original_time,
                    stored.position,
                    stored.kind in DELETE_KINDS,
                ) == identity and stored.kind in LOG_KINDS:
                    return stored
    return None


def _apply_resent_event(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, cursor: LogCursor, stored: Observation
) -> RefoldRange | None:
    # Format 1 kept only the last of the updates that share a position, so an earlier one must not replace it.
    is_overwritten = (
        event.flags & POSITIONED
        and not stored.flags
        and type(event.position) is str
        and not has_compatible_values(stored, event)
    )
    if cursor.replay_id:
        if stored.kind not in APPROXIMATE_TIME_KINDS:
            advance_cursor(cursor, stored)
        return (
            None
            if is_overwritten and stored.schema_version == event.schema_version
            else replace_original(member, table_events, stored, event)
        )
    is_last_change = (stored.time, stored.position) == (cursor.time, cursor.position)
    if is_last_change and cursor.approximate_time >= cursor.time and stored.kind not in DELETE_KINDS:
        # The log has this change after those tombstones, so they were redeliveries.
        refold_range = RefoldRange(member, table_events, cursor.time, cursor.approximate_time)
        later_observations = (
            refold_range.observations[refold_range.observations.index(stored) :]
            if stored in refold_range.observations
            else []
        )
        if resent_tombstones := [other for other in later_observations if other.kind == TOMBSTONE]:
            refold_range.observations[:] = [
                other for other in refold_range.observations if other not in resent_tombstones
            ]
            return refold_range
    if is_overwritten or (stored.schema_version != event.schema_version and has_compatible_values(stored, event)):
        return None  # Only a replay moves an event to the latest schema version.
    return replace_original(member, table_events, stored, merge_observations(stored, event))


def _is_late_event(member: MemberHistory, cursor: LogCursor, event: Observation) -> bool:
    if event.time > cursor.time or (event.kind == TOMBSTONE and not cursor.replay_id):
        return False
    is_same_origin = event.origin == cursor.origin
    is_comparable = is_same_origin or not member.plans[event.schema_version].positions_are_offsets
    if event.time == cursor.time:
        if event.kind != LOG_READ and is_earlier_in_transaction(event.position, cursor.position):
            return True
        # Between partitions there is no log order, so the position decides.
        return is_comparable and not is_same_origin and event.kind != LOG_READ and is_behind(event, cursor.position, "")
    if event.position == ARRIVAL_POSITION:
        return not (is_same_origin and _continues_last_change(member.state, cursor, event))
    return not (
        is_comparable
        and cursor.position is not None
        and get_position_sort_key(event.position) > get_position_sort_key(cursor.position)
    )


def _continues_last_change(member_state: MemberState, cursor: LogCursor, event: Observation) -> bool:
    """MySQL dates a change by the start of its statement, so one that waited for a lock has an earlier time.

    Without positions, only the `before` image shows that such an event follows the last change.
    """
    state = member_state.fold_state
    if cursor.time - event.time > _MAX_STATEMENT_MICROS or not (state.is_present and state.rows):
        return False
    return event.before == digest_values(state.source_values or state.rows[-1].values)


def _move_approximate_events_back(
    member: MemberHistory, refold_range: RefoldRange, cursor: LogCursor, time: int
) -> None:
    min_time = cursor.approximate_time if cursor.replay_id else time + 1  # A replay moves only its own read.
    approximate_events = [
        o
        for o in refold_range.observations
        if o.kind in APPROXIMATE_TIME_KINDS and min_time <= o.time <= cursor.approximate_time
    ]
    refold_range.observations[:] = [other for other in refold_range.observations if other not in approximate_events]
    for approximate_event in approximate_events:
        member.move_event(approximate_event, time)
        insert_observation(refold_range.observations, approximate_event, by_position=False)
    cursor.approximate_time = time


def update_max_position(member_state: MemberState, event: Observation) -> None:
    if is_newest(member_state, event.time, event.position):
        member_state.max_source_time, member_state.max_position = event.time, event.position


def record_newest_event(member_state: MemberState, event: Observation) -> None:
    """Advance the stream's cursor to `event`, which is later than all stored log events."""
    if event.kind == LOG_UPSERT and member_state.stream_cursor is None and event.origin:
        member_state.cursor_origin = event.origin
    else:
        cursor = get_cursor(member_state, "")
        track_delete_origin(member_state, cursor, event)
        advance_cursor(cursor, event)
        if event.origin and cursor == LogCursor(event.time, event.position, event.origin):
            member_state.stream_cursor, member_state.cursor_origin = None, event.origin
    member_state.max_source_time, member_state.max_position = event.time, event.position


def track_delete_origin(member_state: MemberState, cursor: LogCursor, event: Observation) -> None:
    """Record the origins from which a tombstone may come next."""
    if cursor.origins_awaiting_tombstone:
        cursor.origins_awaiting_tombstone = tuple(
            origin for origin in cursor.origins_awaiting_tombstone if origin != event.origin
        )
    if event.kind == LOG_DELETE:
        cursor.origins_awaiting_tombstone = (
            *cursor.origins_awaiting_tombstone[1 - _MAX_TRACKED_ORIGINS :],
            event.origin,
        )
        member_state.has_log_delete = True


def advance_cursor(cursor: LogCursor, event: Observation) -> None:
    if event.kind in APPROXIMATE_TIME_KINDS:
        cursor.approximate_time = max(cursor.approximate_time, event.time)
    else:
        cursor.time, cursor.position, cursor.origin = event.time, event.position, event.origin
        if cursor.approximate_time != MIN_TIME and cursor.approximate_time <= event.time:
            cursor.approximate_time = MIN_TIME
