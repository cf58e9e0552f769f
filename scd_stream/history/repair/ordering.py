"""Inserts an event among a member's observations, by time and then position.

A function that returns a `RefoldRange` has edited it, and returns None if the event is a duplicate.
"""

from bisect import bisect_right
from operator import attrgetter

from scd_stream.history.fold import Fold, merge_observations
from scd_stream.history.member_history import MemberHistory, PageRange
from scd_stream.history.repair.access_mask import has_real_row
from scd_stream.history.repair.binlog import strip_row_number
from scd_stream.history.repair.redelivery import has_compatible_values
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.repair.table_event_expander import has_table_event_at
from scd_stream.history.repair.tie_search import TIMED_KINDS, narrow_page_range, search_ties
from scd_stream.history.transition import carry_forward
from scd_stream.model.member_state import LogCursor, MemberState
from scd_stream.model.observation import (
    DELETE_KINDS,
    FULL_BEFORE,
    IMPORTED,
    IMPORTED_END,
    LATE_MARKER,
    LOG_DELETE,
    LOG_KINDS,
    LOG_READ,
    MAY_REPEAT,
    SNAPSHOT_KINDS,
    TOMBSTONE,
    TRUNCATE,
    LogPosition,
    Observation,
    get_position_sort_key,
)
from scd_stream.model.table_event import TableEvent

StoredEventLocation = tuple[PageRange, list[Observation], int]
"""A page range, its observations of one instant, and the index of one of them."""
APPROXIMATE_TIME_KINDS = (LOG_READ, TOMBSTONE)
_SORTED_LAST_KINDS = SNAPSHOT_KINDS | {IMPORTED, IMPORTED_END}
_get_time = attrgetter("time")


def insert_observation(observations: list[Observation], new: Observation, *, by_position: bool = True) -> None:
    observations.insert(_find_insert_index(observations, new, by_position), new)


def _find_insert_index(observations: list[Observation], new: Observation, by_position: bool) -> int:
    index = bisect_right(observations, new.time, key=_get_time)
    while (
        index and observations[index - 1].time == new.time and _sorts_after(observations[index - 1], new, by_position)
    ):
        index -= 1
    return index


def _sorts_after(stored: Observation, new: Observation, by_position: bool) -> bool:
    """Whether `stored` sorts after `new`, given that they have the same time."""
    if new.kind in _SORTED_LAST_KINDS or stored.kind in _SORTED_LAST_KINDS:
        return new.kind not in _SORTED_LAST_KINDS
    if stored.kind in APPROXIMATE_TIME_KINDS or not (by_position or stored.kind == TRUNCATE):
        return False
    return is_behind(new, stored.position, stored.origin)


def is_behind(event: Observation, position: LogPosition, origin: str) -> bool:
    if event.position is None or position is None:
        return False
    # A change of primary key is a delete and an insert at one position, which two partitions can swap.
    # Files are not partitions, so there the arrival order holds if the delete shows which row it is of.
    may_be_swapped = event.position == position and event.kind == LOG_DELETE and event.origin != origin
    if may_be_swapped and (not event.flags & FULL_BEFORE or event.origin.rpartition("/")[2].isdigit()):
        return True
    if event.flags & MAY_REPEAT and strip_row_number(event.position) == strip_row_number(position):
        return False
    return get_position_sort_key(event.position) < get_position_sort_key(position)


def has_same_content(one: Observation, other: Observation) -> bool:
    if one.schema_version != other.schema_version or (one.kind in DELETE_KINDS) != (other.kind in DELETE_KINDS):
        return False
    return one.values == other.values and one.unchanged_mask == other.unchanged_mask


def is_duplicate(stored: Observation, event: Observation, replaying: bool) -> bool:
    """Whether `event`, a redelivery or a replay of `stored`, would leave it unchanged."""
    if replaying:
        return has_same_content(stored, event)
    if event.kind in LOG_KINDS:
        if stored.schema_version != event.schema_version and (
            has_compatible_values(stored, event) or stored.kind in DELETE_KINDS
        ):
            return True
        return has_same_content(stored, merge_observations(stored, event))
    return stored.values == event.values and not stored.unchanged_mask & ~event.unchanged_mask


def _find_page_range(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, by_position: bool
) -> PageRange:
    """Return the pages that hold the event's insertion point and the tie just before it."""
    time = event.time
    first, stop = page_range = member.find_log_pages(time, time)
    if stop - first == 1 or has_table_event_at(table_events, time):
        return page_range
    if _find_insert_index(member.read_observations_at(time, (stop - 1, stop)), event, by_position):
        return stop - 1, stop
    is_ordered = by_position and event.position is not None and not event.flags & MAY_REPEAT
    return narrow_page_range(member, page_range, time, event.position) if is_ordered else page_range


def open_refold_range(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, by_position: bool = True
) -> RefoldRange:
    return RefoldRange(
        member, table_events, event.time, event.time, _find_page_range(member, table_events, event, by_position)
    )


def insert_by_event_time(
    member: MemberHistory, table_events: list[TableEvent], event: Observation
) -> RefoldRange | None:
    """Order by time, then sequence, then arrival."""
    page_range = _find_page_range(member, table_events, event, by_position=True)
    tied = member.read_observations_at(event.time, page_range)
    index = _find_insert_index(tied, event, by_position=True)
    if index and _is_tie(before := tied[index - 1], event) and adds_nothing(before, event):
        return None
    refold_range = RefoldRange(member, table_events, event.time, event.time, page_range)
    insert_observation(refold_range.observations, event)
    return refold_range


def replay_by_event_time(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, replay_id: str
) -> RefoldRange | None:
    """Replace the stored event that `event` replays. Ties are matched in their stored order."""
    cursor = get_cursor(member.state, replay_id)
    if (cursor.time, cursor.position) != (event.time, event.position):
        cursor.time, cursor.position, cursor.tie_count = event.time, event.position, 0
    for page_range, tie_count, tied in search_ties(member, event.time, event.position, cursor.tie_count):
        for index, stored in enumerate(tied):
            if not _is_tie(stored, event):
                continue
            tie_count += 1
            if tie_count == cursor.tie_count and has_same_content(stored, event):
                return None  # An event that repeats the one before it was stored once.
            if tie_count > cursor.tie_count:
                cursor.tie_count = tie_count
                if has_compatible_values(stored, event):
                    return _replace_stored_event(member, table_events, (page_range, tied, index), event)
    cursor.tie_count += 1
    refold_range = open_refold_range(member, table_events, event)
    insert_observation(refold_range.observations, event)
    return refold_range


def _is_tie(stored: Observation, event: Observation) -> bool:
    return stored.kind in TIMED_KINDS and (stored.time, stored.position) == (event.time, event.position)


def adds_nothing(stored: Observation, event: Observation) -> bool:
    """Ignore the schema version, because only a replay moves an event to the latest one."""
    return has_compatible_values(stored, event) and not stored.unchanged_mask & ~event.unchanged_mask


def _replace_stored_event(
    member: MemberHistory, table_events: list[TableEvent], location: StoredEventLocation, event: Observation
) -> RefoldRange | None:
    page_range, tied, tie_index = location
    stored = tied[tie_index]
    if has_same_content(stored, event):
        return None
    refold_range = RefoldRange(member, table_events, stored.time, stored.time, page_range)
    copy_indexes = [index for index, other in enumerate(refold_range.observations) if other == stored]
    event.time, event.source_time, event.position = stored.time, stored.source_time, stored.position
    event.detail, refold_range.is_replacement = stored.detail, True
    if not stored.flags:  # Format 1 stored it, and it must still be found by its legacy position.
        event.flags, event.before, event.commit_time, event.log_position = 0, None, None, None
    refold_range.observations[copy_indexes[tied[:tie_index].count(stored)]] = event
    return refold_range


def replace_original(
    member: MemberHistory, table_events: list[TableEvent], original: Observation, event: Observation
) -> RefoldRange | None:
    if not has_same_content(original, event):
        for page_range, _, tied in search_ties(member, original.time, original.position):
            if original in tied:
                return _replace_stored_event(member, table_events, (page_range, tied, tied.index(original)), event)
    return None


def mark_if_late(
    member: MemberHistory, refold_range: RefoldRange, table_events: list[TableEvent], event: Observation
) -> None:
    """Call it after the insertion, which may have moved the last observations back to the event's time."""
    observations = refold_range.observations
    last_time = observations[-1].time if observations and refold_range.at_end else member.state.last_time
    is_late = last_time > event.time or (table_events and table_events[-1].time > event.time)
    if is_late and not refold_range.is_replacement:
        event.detail = LATE_MARKER


def protect_closed_rows(member: MemberHistory, refold_range: RefoldRange, event: Observation) -> None:
    """After type 2 became 1, a late value must not overwrite the version that an older event went on to close."""
    plans, later = member.plans, _find_next_upsert(refold_range, event.time) if event.values else None
    protected_mask = (
        later
        and plans[later.schema_version].versioned_mask
        & ~plans[event.schema_version].versioned_mask
        & ~later.unchanged_mask
    )
    if protected_mask and _has_row_before(member, refold_range, event.time):
        event.values = carry_forward(event.values, (None,) * len(event.values), protected_mask)
        event.unchanged_mask |= protected_mask


def _find_next_upsert(refold_range: RefoldRange, time: int) -> Observation | None:
    checked_count = 0
    while True:
        later = next(
            (other for other in refold_range.observations[checked_count:] if other.time > time and other.values), None
        )
        if later or refold_range.at_end:
            return later
        checked_count = len(refold_range.observations)
        refold_range.load_next_page()


def _has_row_before(member: MemberHistory, refold_range: RefoldRange, time: int) -> bool:
    fold = Fold(refold_range.entry_checkpoint, [], member.plans)
    for observation in refold_range.observations:
        if observation.time < time:
            fold.add_observation(observation)
    fold.advance_to(time)
    return has_real_row(fold.state)


def get_cursor(member_state: MemberState, replay_id: str) -> LogCursor:
    """Call it before `max_source_time` changes, since an implicit stream cursor is relative to that."""
    if origin := member_state.cursor_origin:
        member_state.stream_cursor = LogCursor(member_state.max_source_time, member_state.max_position, origin)
        member_state.cursor_origin = ""
    if not replay_id:
        member_state.stream_cursor = member_state.stream_cursor or LogCursor()
        return member_state.stream_cursor
    if member_state.replay_cursor is None or member_state.replay_cursor.replay_id != replay_id:
        member_state.replay_cursor = LogCursor(replay_id=replay_id)
    return member_state.replay_cursor
