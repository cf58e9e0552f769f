"""The observations that snapshots and truncates imply, which a repair needs and the log does not store."""

from collections.abc import Callable, Iterator

from scd_stream.history.fold import Fold
from scd_stream.history.member_history import MemberHistory
from scd_stream.history.repair.access_mask import get_column_access_mask
from scd_stream.history.table_events import (
    derive_observation,
    find_first_index_from,
    get_table_event_key,
    is_within_margin,
)
from scd_stream.model.member_state import FoldCheckpoint
from scd_stream.model.observation import (
    DELETE_KINDS,
    FACT,
    JOINED,
    LEAVES_KEY,
    MAX_TIME,
    MIN_TIME,
    SNAPSHOT_KINDS,
    SNAPSHOT_SKIPPED,
    TABLE_EVENT_KINDS,
    TAKES_KEY,
    TRUNCATE,
    Observation,
)
from scd_stream.model.pages import LogPage
from scd_stream.model.table_event import TableEvent


def has_table_event_at(table_events: list[TableEvent], time: int) -> bool:
    index = find_first_index_from(table_events, time)
    return index < len(table_events) and table_events[index].time == time


class TableEventExpander:
    """Materializes implied observations, as far as an edit could change what the table events imply."""

    def __init__(
        self,
        member: MemberHistory,
        table_events: list[TableEvent],
        entry_checkpoint: FoldCheckpoint,
        start: int,
        last: int,
    ) -> None:
        self._member, self._table_events, self._entry_checkpoint = member, table_events, entry_checkpoint
        self._next_index = find_first_index_from(table_events, start)
        self.last = last
        self._max_affected_time = last + member.plans.max_margin
        self._fold: Fold | None = None
        self._unfolded: list[Observation] = []
        self._is_deleted = False
        self._insert_time = MIN_TIME

    def expand(self, stored: list[Observation], until: int) -> list[Observation]:
        if self._next_index >= len(self._table_events):
            return stored
        candidates = stored
        if stored and stored[-1].time == until and self._awaits_truncate(until):  # It may be on a later page.
            candidates = stored + self._member.read_observations_at(until, self._member.find_log_pages(until, until))
        stored_keys = {
            get_table_event_key(observation) for observation in candidates if observation.kind in TABLE_EVENT_KINDS
        }
        expanded = []
        for observation in [*stored, None]:
            for table_event in self._iter_table_events_before(observation, until):
                if not self._is_deleted and get_table_event_key(table_event) not in stored_keys:
                    fold = self._fold_to(table_event.time)
                    implied = (
                        None
                        if fold.pending
                        else derive_observation(fold.state, table_event, self._member.business_key, self._member.plans)
                    )
                    if implied:
                        expanded.append(implied)
                        self._track_observation(implied)
            if observation:
                self._unfolded.append(observation)
                expanded.append(observation)
                self._track_observation(observation)
        if self._next_index < len(self._table_events):
            self._fold_to(MIN_TIME)  # Fold them now, because the edit may move these observations.
        return expanded

    def _awaits_truncate(self, time: int) -> bool:
        index = max(self._next_index, find_first_index_from(self._table_events, time))
        return any(
            (table_event.time, table_event.kind) == (time, TRUNCATE)
            for table_event in self._table_events[index : index + 1]
        )

    def _fold_to(self, time: int) -> Fold:
        """Fold the stored history on demand only, because the effect of most edits ends before the next table event."""
        self._fold = fold = self._fold or Fold(self._entry_checkpoint, self._table_events, self._member.plans)
        for observation in self._unfolded:
            fold.add_observation(observation)
        self._unfolded.clear()
        fold.advance_to(time)
        fold.finished_rows.clear()
        return fold

    def find_first_affected_time(self, is_unaffected: Callable[[int], bool]) -> int:
        """Return the time of the first remaining table event whose implied row the edit may have changed."""
        plans = self._member.plans
        affected_times = (
            table_event.time
            for table_event in self._table_events[self._next_index :]
            if not is_unaffected(get_column_access_mask(plans[table_event.schema_version]))
        )
        return next(affected_times, MAX_TIME)

    def resume(self, page: LogPage, time: int) -> bool:
        """Continue after `page`, which ends at `time`. Return False if that is inside a table event's instant."""
        if self._next_index < len(self._table_events):
            if has_table_event_at(self._table_events, time) and self._member.decode_entries_at(time, page):
                return False
            self._next_index = max(self._next_index, find_first_index_from(self._table_events, time))
            self._entry_checkpoint, self._fold, self._unfolded, self._is_deleted = page.exit_checkpoint, None, [], False
            self._insert_time = time
        return True

    def get_unfinished_table_events(self) -> list[TableEvent]:
        """Return all table events, or none once no later one can imply anything new."""
        return self._table_events if self._next_index < len(self._table_events) else []

    def _iter_table_events_before(self, observation: Observation | None, until: int) -> Iterator[TableEvent]:
        while self._next_index < len(self._table_events):
            table_event = self._table_events[self._next_index]
            # An implied truncate sorts first at its instant, and a snapshot last.
            sorts_first = observation is not None and table_event.kind == TRUNCATE
            if table_event.time >= (observation.time if observation else until) + sorts_first:
                return
            self._next_index += 1
            yield table_event

    def _track_observation(self, observation: Observation) -> None:
        """Stop expanding once an observation has overridden the edit: later table events imply the same as before."""
        self._is_deleted = False
        kind, plans = observation.kind, self._member.plans
        if observation.time <= self._max_affected_time or kind in (SNAPSHOT_SKIPPED, FACT, JOINED):
            return
        if kind in SNAPSHOT_KINDS and is_within_margin(self._fold_to(observation.time).state, observation, plans):
            return
        if observation.flags & TAKES_KEY:
            self._insert_time = observation.time
        if observation.commit_time is not None or observation.time <= self._insert_time:
            return  # An insert may still cancel a delete, and the edit can change whether it does.
        if kind in DELETE_KINDS:
            self._is_deleted = not observation.flags & LEAVES_KEY and kind != TRUNCATE
        elif not observation.unchanged_mask:
            self._next_index = len(self._table_events)
