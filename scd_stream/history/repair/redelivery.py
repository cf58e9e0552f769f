"""Distinguishes a redelivered row event from a new one, when events of a member share a time and a log position.

The stored events of one position form a run. A connector resends a suffix of the run, in order. So an event is a
redelivery if it equals a stored one, and either the events after it repeat the rest of the run or it cannot follow the
run's last event. Any other event is appended, so the last to arrive wins an ambiguous case.
"""

from collections import defaultdict
from collections.abc import Iterable
from heapq import merge

from msgspec.structs import replace

from scd_stream.common.serde import digest_values
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.binlog import strip_row_number
from scd_stream.history.repair.tie_search import search_ties
from scd_stream.model.member_state import LogCursor, MemberState
from scd_stream.model.observation import (
    CHANGE_KINDS,
    DELETE_KINDS,
    LOG_KINDS,
    MAY_REPEAT,
    MOVES_KEY,
    POSITIONED,
    TAKES_KEY,
    LogPosition,
    Observation,
    get_position_sort_key,
)

TimeAndPosition = tuple[int, LogPosition]


def is_newest(member_state: MemberState, time: int, position: LogPosition) -> bool:
    return time > member_state.max_source_time or (
        time == member_state.max_source_time
        and get_position_sort_key(position) > get_position_sort_key(member_state.max_position)
    )


def has_compatible_values(stored: Observation, event: Observation) -> bool:
    unchanged_mask = stored.unchanged_mask | event.unchanged_mask
    pairs = enumerate(zip(stored.values, event.values, strict=False))
    return stored.kind == event.kind and all(
        unchanged_mask >> column_index & 1 or a == b for column_index, (a, b) in pairs
    )


class _Run(list[Observation]):
    """The stored events of one position, indexed by fingerprint so that a new event need not scan them."""

    def __init__(self, events: Iterable[Observation]) -> None:
        super().__init__(events)
        self._indexes: defaultdict[int | None, list[int]] = defaultdict(list)
        self._indexed_count = 0

    def find_candidates(self, event: Observation) -> Iterable[int]:
        """Return, in descending order, the indexes of the events that may be copies of `event`."""
        if event.fingerprint is None:
            return reversed(range(len(self)))
        for index in range(self._indexed_count, len(self)):
            self._indexes[self[index].fingerprint].append(index)
        self._indexed_count = len(self)
        return merge(reversed(self._indexes[event.fingerprint]), reversed(self._indexes[None]), reverse=True)

    def replace_event(self, index: int, event: Observation) -> None:
        self[index], self._indexed_count = event, 0
        self._indexes.clear()


class Lookahead:
    """One batch's events of one member and position. It caches their stored runs until the batch ends."""

    def __init__(self, events: list[Observation]) -> None:
        self._events = events
        self._indexes = {id(event): index for index, event in enumerate(events)}
        self._runs: dict[tuple[object, ...], _Run] = {}
        self._misjudged_events: list[Observation] = []
        self.predecessor: Observation | None = None
        """The previous event in the run of the last new event."""

    def find_original(self, member: MemberHistory, cursor: LogCursor, event: Observation) -> Observation | None:
        """Return the stored event that `event` redelivers. If none, the caller must store `take_new_events`."""
        legacy, event.legacy = event.legacy, None
        key = event.time, strip_row_number(event.position), event.commit_time, strip_row_number(event.log_position)
        if key not in self._runs:
            # In log order, a new position needs no read.
            if legacy is None and event.kind in LOG_KINDS and is_newest(member.state, event.time, event.position):
                self.predecessor = None
                return None
            self._runs[key] = _Run(read_run(member, event, legacy))
        run, expected = self._runs[key], cursor.redelivery
        cursor.redelivery = None
        index = expected_index = expected[2] if expected and expected[:2] == key[:2] else len(run)
        start, cursor.redelivery_start = cursor.redelivery_start, 0
        if index >= len(run) or not _is_copy(run[index], event):
            index = self._find_index(run, event, is_replay=bool(cursor.replay_id))
        if index < len(run):
            if index + 1 < len(run):
                cursor.redelivery = event.time, key[1], index + 1
                cursor.redelivery_start = start if index == expected_index else index
            return run[index]
        if event.kind in LOG_KINDS and (original := self._find_stale_copy(run, event)):
            return original
        self.predecessor = run[-1] if run else None
        if expected_index < len(run) and run[start].flags & TAKES_KEY and not any(_is_copy(o, event) for o in run):
            # A redelivery reaches the end of the run before any new event, so the row had returned to the key.
            self._misjudged_events = run[start:expected_index]
            run += self._misjudged_events
        run.append(event)
        return None

    def take_new_events(self, event: Observation) -> list[Observation]:
        """Return the events to store: those that `event` has proved not to be redeliveries, and then `event`."""
        copies, self._misjudged_events = self._misjudged_events, []
        times = {"time": event.time, "source_time": event.source_time}
        return [*(replace(copy, flags=copy.flags | MAY_REPEAT, **times) for copy in copies), event]

    def _find_index(self, run: _Run, event: Observation, is_replay: bool) -> int:
        """Return the index of the copy of `event` in `run`, or `len(run)` if there is none."""
        last_copy_index, values, is_partial = len(run), event.values, event.unchanged_mask
        # While two rows hold the key, an insert or a delete can follow any event.
        may_overlap = event.flags & MOVES_KEY and event.flags & MAY_REPEAT
        for index in run.find_candidates(event):
            stored = run[index]
            if (stored.values == values or is_partial or stored.unchanged_mask) and _is_copy(stored, event):
                repeated_count = self._count_repeated(run, index + 1, event)
                is_same_message = event.offset and (stored.origin, stored.offset) == (event.origin, event.offset)
                if repeated_count == len(run) or (is_replay and is_same_message):
                    return index
                if last_copy_index == len(run) and (repeated_count is not None or not may_overlap):
                    last_copy_index = index
        # A delete can be of any row that has come since its copy.
        predecessors = run[last_copy_index + 1 :] if event.kind in DELETE_KINDS else run[-1:]
        if last_copy_index < len(run) and event.kind not in DELETE_KINDS and event.before is not None:
            predecessors += _find_surviving_row(run, last_copy_index)
        return len(run) if any(_can_follow(other, event) for other in predecessors) else last_copy_index

    def _count_repeated(self, run: list[Observation], index: int, event: Observation) -> int | None:
        """Return the index up to which the events after `event` repeat `run[index:]`, or None if one is new."""
        for event_index in range(self._indexes[id(event)] + 1, len(self._events)):
            following = self._events[event_index]
            if index == len(run):
                break
            if _is_copy(run[index], following):
                index += 1
            # A cycle that the source itself repeated is stored once.
            elif not any(_is_copy(run[earlier], following) for earlier in range(index - 1, -1, -1)):
                return None
        return index

    def _find_stale_copy(self, run: _Run, event: Observation) -> Observation | None:
        """Find the same event with other values: decoded under another schema version, or overwritten in format 1."""
        if not run or (run[-1].flags and run[0].schema_version == run[-1].schema_version == event.schema_version):
            return None
        following = self._events[self._indexes[id(event)] + 1 :]
        if _can_follow(run[-1], event) and not any(_is_copy(run[-1], other) for other in following):
            is_certain = event.before is not None and run[-1].schema_version == event.schema_version
            if is_certain or event.flags & TAKES_KEY:
                return None
        for index, stored in enumerate(run):
            is_stale = not stored.flags or (
                stored.schema_version != event.schema_version and stored.position == event.position
            )
            if is_stale and stored.kind == event.kind:
                run.replace_event(index, event if stored.flags else stored)
                return stored
        return None


def build_lookaheads(events: list[Observation]) -> dict[int, Lookahead]:
    """Map the `id` of each event whose position may repeat to its lookahead."""
    business_keys = {event.business_key for event in events if event.flags & MAY_REPEAT}
    groups: defaultdict[tuple[bytes, int, LogPosition], list[Observation]] = defaultdict(list)
    for event in events if business_keys else ():
        if event.business_key in business_keys and event.flags & POSITIONED:
            time, position = event.legacy or (event.time, event.position)
            groups[event.business_key, time, strip_row_number(position)].append(event)
    lookaheads: dict[int, Lookahead] = {}
    for group in groups.values():
        lookaheads |= dict.fromkeys(map(id, group), Lookahead(group))
    return lookaheads


def read_run(member: MemberHistory, event: Observation, legacy: TimeAndPosition | None) -> list[Observation]:
    """Return the stored events with the event's source time and position, after those stored at `legacy`."""
    commit = event.commit_time, strip_row_number(event.log_position)
    run = [
        stored
        for stored in _read_changes(member, event, (event.time, event.position))
        if not stored.flags & POSITIONED or (stored.commit_time, strip_row_number(stored.log_position)) == commit
    ]
    if legacy:
        run[:0] = [stored for stored in _read_changes(member, event, legacy) if not stored.flags and stored not in run]
    return run


def _read_changes(
    member: MemberHistory, event: Observation, time_and_position: TimeAndPosition
) -> Iterable[Observation]:
    time, position = time_and_position
    is_log_event = event.kind in LOG_KINDS
    if is_log_event and time > member.state.max_source_time:
        return
    first = strip_row_number(position)
    last = position if first == position else f"{first}~"
    for stored_time in sorted({time, member.get_stored_time(time, position) if is_log_event else time}):
        for _, _, tied in search_ties(member, stored_time, first, last=last):
            for stored in tied:
                source_time = stored.original_time if is_log_event else stored.time
                is_match = stored.position == position or strip_row_number(stored.position) == first
                if is_match and source_time == time and stored.kind in CHANGE_KINDS:
                    yield stored


def _is_copy(stored: Observation, event: Observation) -> bool:
    if stored.flags and (stored.position != event.position or (stored.flags ^ event.flags) & TAKES_KEY):
        return False
    if None not in (stored.fingerprint, event.fingerprint) and stored.fingerprint != event.fingerprint:
        return False
    is_comparable = (
        stored.schema_version == event.schema_version and stored.before is not None and event.before is not None
    )
    return has_compatible_values(stored, event) and not (is_comparable and stored.before != event.before)


def _find_surviving_row(run: list[Observation], min_index: int) -> list[Observation]:
    """Return the last upsert from `min_index` on, if only the deletes of other rows follow it."""
    deleted_digests: set[int | None] = set()
    for index in range(len(run) - 1, min_index - 1, -1):
        stored = run[index]
        if stored.kind not in DELETE_KINDS:
            return [stored] if deleted_digests.isdisjoint((None, digest_values(stored.values))) else []
        deleted_digests.add(stored.before)
    return []


def _can_follow(last: Observation, event: Observation) -> bool:
    """Whether `event` can be the change after `last` at the same position."""
    if not event.flags & MAY_REPEAT or (last.kind in DELETE_KINDS) != bool(event.flags & TAKES_KEY):
        return False
    if event.before is None or last.unchanged_mask or last.schema_version != event.schema_version:
        return True
    return event.before == digest_values(last.values)
