"""Reads the stored history of one key of a joined table as a function of time."""

from bisect import bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Final

from msgspec import Struct

from scd_stream.history.member_history import MemberHistory, filter_non_empty_rows
from scd_stream.model.member_state import MemberState, Row
from scd_stream.model.observation import (
    ABSENT,
    DELETE_KINDS,
    LOG_READ,
    MAX_TIME,
    MIN_TIME,
    SNAPSHOT_READ,
    SNAPSHOT_SKIPPED,
    TRUNCATE,
    Observation,
    Values,
)

_get_start = attrgetter("start")


class JoinedVersion(Struct, frozen=True, gc=False):
    """What a key matches in [start, end)."""

    start: int
    end: int
    values: Values | None
    """None if the table has no row with the key."""
    schema_version: int = 0
    """The schema version of the change at `start`, if it closed a row."""


NO_MATCH: Final = JoinedVersion(MIN_TIME, MAX_TIME, None)


class Timeline:
    """Starts with the latest versions of `key`, and calls `read_history` only when an earlier time is requested."""

    __slots__ = ("_key", "_read_history", "_versions")

    def __init__(
        self, key: bytes, latest_versions: list[JoinedVersion], read_history: Callable[[bytes], MemberHistory | None]
    ) -> None:
        self._key, self._versions, self._read_history = key, latest_versions, read_history

    def find_version(self, time: int) -> JoinedVersion:
        versions = self._versions
        if versions and time >= versions[-1].start:
            return versions[-1]
        if not versions or time < versions[0].start:
            history = self._read_history(self._key)
            self._versions = versions = _read_versions_from(history, time) if history else [NO_MATCH]
        return versions[bisect_right(versions, time, key=_get_start) - 1]


def is_read(observation: Observation) -> bool:
    return observation.kind == LOG_READ or bool(observation.flags & SNAPSHOT_READ)


def find_initial_read(history: MemberHistory) -> Observation | None:
    """Return the key's first observation if it is a connector's snapshot read, which holds from MIN_TIME on."""
    first = next(filter(_is_of_joined_row, history.iter_observations()), None)
    return first if first and is_read(first) else None


def _is_of_joined_row(observation: Observation) -> bool:
    """A table event is of no particular row, and a delete with values may be of another row with the same key."""
    is_other_row = observation.kind in DELETE_KINDS and bool(observation.values)
    return not (is_other_row or observation.kind in (ABSENT, TRUNCATE, SNAPSHOT_SKIPPED))


def _build_versions(rows: list[Row]) -> list[JoinedVersion]:
    """Return a version for each row, and for each gap after a row."""
    versions, schema_version = [], 0
    rows = filter_non_empty_rows(rows)
    for row, next_start in zip(rows, [*map(_get_start, rows[1:]), MAX_TIME], strict=False):
        end = MAX_TIME if row.end is None else row.end
        versions.append(JoinedVersion(row.start, end, row.values, schema_version))
        schema_version = row.closing_schema_version
        if end < next_start:
            versions.append(JoinedVersion(end, next_start, None, schema_version))
    return versions


def build_latest_versions(state: MemberState) -> list[JoinedVersion]:
    """Read no page. The first version lacks its `schema_version`, so it is left out if that is in an earlier row."""
    rows = state.fold_state.rows
    if len(rows) == 1 and rows[0].end is None and not (state.older_rows or state.row_header):
        return [JoinedVersion(rows[0].start, MAX_TIME, rows[0].values)]
    return _build_versions(rows)[bool(state.older_rows or state.row_header) :]


def _read_versions_from(history: MemberHistory, time: int) -> list[JoinedVersion]:
    """Return the version at `time` and all later ones. Only the pages of their rows are read."""
    page_starts = history.get_row_pages().start_times
    for page_index in reversed(range(1, bisect_right(page_starts, time))):
        versions = _build_versions(list(history.iter_rows(page_starts[page_index])))[1:]
        if versions and versions[0].start <= time:
            return versions
    versions = _build_versions(history.read_rows())
    first_start = versions[0].start if versions else MAX_TIME
    read = find_initial_read(history)
    read_time = min(read.time, first_start) if read else MIN_TIME
    earlier = [
        JoinedVersion(MIN_TIME, read_time, read.values if read else None),
        JoinedVersion(read_time, first_start, None),
    ]
    return [version for version in earlier if version.start < version.end] + versions
