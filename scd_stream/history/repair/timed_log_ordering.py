"""Inserts the events of a database log when `source.time` dates them."""

from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.ordering import (
    adds_nothing,
    get_cursor,
    insert_observation,
    open_refold_range,
    replace_original,
)
from scd_stream.history.repair.redelivery import Lookahead
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.model.observation import CHANGE_KINDS, DELETE, LEAVES_KEY, Observation
from scd_stream.model.table_event import TableEvent


def insert_timed_log_event(
    member: MemberHistory, table_events: list[TableEvent], event: Observation, replay_id: str, lookahead: Lookahead
) -> RefoldRange | None:
    """Return the edited range, or None if the event's log position shows that it is a duplicate."""
    stored = lookahead.find_original(member, get_cursor(member.state, replay_id), event)
    refold_range = (
        None if replay_id or event.kind == DELETE else _remove_earlier_tombstones(member, table_events, event)
    )
    if stored is None:
        refold_range = refold_range or open_refold_range(member, table_events, event)
        for new in lookahead.take_new_events(event):
            insert_observation(refold_range.observations, new)
    elif refold_range is None and (replay_id or not adds_nothing(stored, event)):
        refold_range = replace_original(member, table_events, stored, event)
    return refold_range


def is_paired_tombstone(member: MemberHistory, event: Observation) -> bool:
    """Whether `event` is the tombstone of the member's last change, separated from it by a restart or a resend."""
    last = _get_last_change(member) if _is_tombstone(event) else None
    return last is not None and bool(last.flags & LEAVES_KEY) and last.origin == event.origin


def _remove_earlier_tombstones(
    member: MemberHistory, table_events: list[TableEvent], event: Observation
) -> RefoldRange | None:
    """Remove the tombstones that precede `event` in the log, but whose Kafka timestamps are after it."""
    last = _get_last_change(member)
    if last is None or not _is_tombstone(last) or last.origin != event.origin or last.time <= event.time:
        return None
    refold_range = RefoldRange(member, table_events, event.time, last.time)
    later = [other for other in refold_range.observations if other.time > event.time and other.kind in CHANGE_KINDS]
    if not all(_is_tombstone(other) or other.commit_time == event.commit_time for other in later):
        return None
    tombstones = list(filter(_is_tombstone, later))
    refold_range.observations[:] = [other for other in refold_range.observations if other not in tombstones]
    return refold_range


def _is_tombstone(observation: Observation) -> bool:
    return observation.kind == DELETE and not observation.flags and observation.position is None


def _get_last_change(member: MemberHistory) -> Observation | None:
    for observation in reversed(member.decode_entries(member.state)):
        if observation.kind in CHANGE_KINDS:
            return observation
    return None
