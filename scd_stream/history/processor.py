"""Applies an observation to a member: one fold step if it is the newest, and otherwise a repair."""

from bisect import insort

from scd_stream.history.fold import get_effective_time, get_skip_outcome, is_implied, open_fold
from scd_stream.history.handover import resolve_handover
from scd_stream.history.key_allocator import KeyAllocator
from scd_stream.history.member_history import MemberHistory, get_start_time
from scd_stream.history.pages import PageStore, is_page_full
from scd_stream.history.plan import ColumnPlans
from scd_stream.history.repair import log_ordering, ordering, timed_log_ordering
from scd_stream.history.repair.redelivery import Lookahead, build_lookaheads
from scd_stream.history.repair.refold import RefoldRange, RefoldResult, get_first_movable_time
from scd_stream.history.repair.repeated_hour import resolve_repeated_hour
from scd_stream.history.rewrite import Rewriter, build_republished_changes
from scd_stream.history.row_diff import get_delete_reason
from scd_stream.history.row_updater import RowUpdater
from scd_stream.history.table_events import TableEventIndex, find_table_event, get_table_event_key, insert_table_event
from scd_stream.history.transition import apply_observation, propagate_overwrites
from scd_stream.model.counters import ShardCounters
from scd_stream.model.log_entries import append_entry
from scd_stream.model.member_codec import expand_rows
from scd_stream.model.member_state import (
    INFERRED_FLAG,
    FoldCheckpoint,
    FoldState,
    MemberState,
    Row,
    RowChange,
)
from scd_stream.model.observation import (
    CHANGE_KINDS,
    DELETE,
    DELETE_KINDS,
    FACT,
    LOG_KINDS,
    MAX_TIME,
    MIN_TIME,
    MOVES_KEY,
    POSITIONED,
    SNAPSHOT_KINDS,
    SNAPSHOT_ROW,
    SNAPSHOT_SKIPPED,
    TABLE_EVENT_KINDS,
    TOMBSTONE,
    TRUNCATE,
    Observation,
)
from scd_stream.model.table_event import TableEvent


class HistoryProcessor:
    """Applies the SCD rules for one shard. Each method mutates its `member_state` and appends to `changes`.

    A large change is left unfinished in `rewriter.pending`, and must be resumed before any other call.
    """

    _apply_observation = staticmethod(apply_observation)

    def __init__(
        self, plans: ColumnPlans, table_event_index: TableEventIndex, page_store: PageStore, counters: ShardCounters
    ) -> None:
        self.plans, self.table_event_index, self._page_store = plans, table_event_index, page_store
        schema = plans.latest.schema
        self.counters = counters
        self.changes: list[RowChange] = []
        """Rows are mutable, so emit and clear these before the next observation is applied."""
        self.key_allocator = KeyAllocator(counters, schema.shards, schema.special)
        self.rewriter = Rewriter(RowUpdater(counters, self.key_allocator, self.changes))
        self._lookaheads: dict[int, Lookahead] = {}

    def create_member_state(self) -> MemberState:
        counters = self.counters
        counters.member_count += 1
        return MemberState(counters.member_count - 1, self.plans.latest_version, FoldState())

    def open_history(self, business_key: bytes, member_state: MemberState) -> MemberHistory:
        return MemberHistory(business_key, member_state, self._page_store, self.plans)

    def apply_event(self, member_state: MemberState, event: Observation, replay_id: str = "") -> bool:
        """Apply a change event of the live stream, or of the replay `replay_id`. Return False for a duplicate."""
        time, kind, refold_range = event.time, event.kind, None
        if kind == DELETE and timed_log_ordering.is_paired_tombstone(
            self.open_history(event.business_key, member_state), event
        ):
            return False
        if event.clock_shift:
            member, table_events = (
                self.open_history(event.business_key, member_state),
                self.table_event_index.get_events_for_member(member_state.ordinal),
            )
            refold_range = resolve_repeated_hour(member, table_events, event)
            time = event.time
        min_time = event.legacy[0] if event.legacy else time
        if (
            min_time > member_state.last_time
            and time > self.table_event_index.max_time
            and not replay_id
            and not refold_range
        ):
            is_log_event = kind in LOG_KINDS
            if not is_log_event or (min_time > member_state.max_source_time and kind != TOMBSTONE):
                if is_log_event:
                    log_ordering.record_newest_event(member_state, event)
                if event.legacy:
                    event.legacy = None
                self.append_observation(member_state, event)
                return True
        if not refold_range:
            member, table_events = (
                self.open_history(event.business_key, member_state),
                self.table_event_index.get_events_for_member(member_state.ordinal),
            )
            refold_range = self._insert_event(member, table_events, event, replay_id)
        if refold_range:
            ordering.mark_if_late(member, refold_range, table_events, event)
            if len(self.plans) > 1 and not replay_id:
                ordering.protect_closed_rows(member, refold_range, event)
            self.rewriter.repair(member, refold_range, table_events, event)
        return refold_range is not None

    def begin_batch(self, events: list[Observation]) -> None:
        """Register the next events for `apply_event`, since a later event can prove an earlier one a redelivery."""
        self._lookaheads = build_lookaheads(events)

    def _insert_event(
        self, member: MemberHistory, table_events: list[TableEvent], event: Observation, replay_id: str
    ) -> RefoldRange | None:
        lookahead = self._lookaheads.pop(id(event), None) or Lookahead([event])
        if event.kind in LOG_KINDS:
            return log_ordering.insert_by_log_position(member, table_events, event, replay_id, lookahead)
        if event.flags & POSITIONED:
            return timed_log_ordering.insert_timed_log_event(member, table_events, event, replay_id, lookahead)
        if replay_id:
            return ordering.replay_by_event_time(member, table_events, event, replay_id)
        return ordering.insert_by_event_time(member, table_events, event)

    def apply_table_event(self, member_state: MemberState, observation: Observation, table_event: TableEvent) -> bool:
        """Apply the member's observation of a snapshot or a truncate, replacing that of an earlier run.

        Return False if `member_state` is unchanged.
        """
        table_events = self.table_event_index.get_events_for_member(member_state.ordinal)
        if observation.time > member_state.last_time:
            if is_implied(member_state.fold_state, observation, table_event, table_events, self.plans):
                return False
            if observation.time >= self.table_event_index.max_time and not (
                table_events and get_table_event_key(table_events[-1]) >= get_table_event_key(table_event)
            ):
                self.append_observation(member_state, observation)
                return True
        member = self.open_history(observation.business_key, member_state)
        refold_range = RefoldRange(member, table_events, observation.time, observation.time)
        # The table event can change the effective time of the next snapshot row, so that row is refolded.
        refold_range.load_past(observation.time)
        earlier = find_stored_observation(refold_range, table_event)
        if earlier is None:
            ordering.insert_observation(refold_range.observations, observation)
        elif observation.kind == TRUNCATE:  # A repeated truncate cannot be recognized, so it goes last again.
            refold_range.observations.remove(earlier)
            ordering.insert_observation(refold_range.observations, observation)
        elif (earlier.kind, earlier.source_time) == (
            observation.kind,
            observation.source_time,
        ) and ordering.has_same_content(earlier, observation):
            if find_table_event(table_events, table_event) == table_event:
                return False
        elif (earlier.kind, observation.kind) != (SNAPSHOT_ROW, SNAPSHOT_SKIPPED):  # A skip never replaces a row.
            observation.detail = earlier.detail  # It may hold `erased_changes`.
            refold_range.observations[refold_range.observations.index(earlier)] = observation
        self.rewriter.repair(member, refold_range, insert_table_event(table_events, table_event), observation)
        return True

    def append_observation(self, member_state: MemberState, observation: Observation) -> None:
        """Apply an observation that is later than all stored ones. This is the fast path."""
        self.append_to_log(member_state, observation)
        plans, changes, state, kind = self.plans, self.changes, member_state.fold_state, observation.kind
        if kind in CHANGE_KINDS:
            state.event_time = observation.time
        elif kind in SNAPSHOT_KINDS and get_skip_outcome(state, observation, plans):
            return
        if (state.handover or observation.flags & MOVES_KEY) and kind != FACT:
            if (resolved := resolve_handover(state, None, observation)) is None:
                return
            observation, kind = resolved, resolved.kind
        plan, rows, time = plans[observation.schema_version], state.rows, observation.time
        if observation.source_time is not None:
            table_events = self.table_event_index.get_events_for_member(member_state.ordinal)
            time = get_effective_time(state, observation, table_events, plans)
        if not rows and not member_state.older_rows and not member_state.row_header:
            self._apply_observation(state, observation, time, plan)
            if rows:
                row = self.key_allocator.allocate_key(rows[0])
                changes.append(RowChange("new", row, "inferred" if row.flags & INFERRED_FLAG else "new"))
                self.counters.count_last_row(row)
            return
        if (
            not rows
            or (row := rows[-1]).end is not None
            or row.flags & INFERRED_FLAG
            or (plan.truncate_time(time) if plan.truncate_time else time) <= row.start
            or (plans.can_remove_rows and kind in DELETE_KINDS)
        ):
            self._append_with_diff(member_state, observation)
            return

        # This step reads only the last row, so the earlier rows of a collapsed state can stay packed.
        if len(rows) > 1:
            expand_rows(member_state)
        old_values = row.values
        _, changed_mask = self._apply_observation(state, observation, time, plan)
        if not changed_mask:
            if row.end is not None:
                changes.append(RowChange("deleted", row, get_delete_reason(kind)))
                self.counters.current_count -= 1
            return
        all_versions_mask = changed_mask & plan.all_versions_mask
        if member_state.packed_rows and (all_versions_mask or row.values is not old_values):
            expand_rows(member_state, old_values)
        if len(rows) > 2:
            self.archive_row(observation.business_key, member_state, rows.pop(0))
        if all_versions_mask and (len(rows) > 1 or member_state.older_rows or member_state.row_header):
            self._overwrite_earlier_rows(observation.business_key, member_state, row, all_versions_mask)
        if row.end is None:
            changes.append(RowChange("updated_scd1", row, "overwritten", changed_mask))
        else:
            changes.append(RowChange("expired_scd2", row, "versioned", all_versions_mask))
            changes.append(RowChange("new_scd2", self.key_allocator.allocate_key(rows[-1]), "versioned", changed_mask))

    def _append_with_diff(self, member_state: MemberState, observation: Observation) -> None:
        """Apply a step that may move or drop a row, and find its changes by a diff."""
        member, state = self.open_history(observation.business_key, member_state), member_state.fold_state
        table_events = self.table_event_index.get_events_for_member(member_state.ordinal)
        fold = open_fold(FoldCheckpoint(state, observation), table_events, self.plans)
        fold.advance_to(MAX_TIME)
        self.rewriter.apply_result(member, RefoldResult(fold, get_first_movable_time(state)), observation)

    def _overwrite_earlier_rows(
        self, business_key: bytes, member_state: MemberState, updated_row: Row, changed_mask: int
    ) -> None:
        """Propagate the overwrites to all rows but the last. The caller emits the change of `updated_row`."""
        state = member_state.fold_state
        rows = state.rows[:-1]
        if member_state.row_header:
            self.rewriter.overwrite_older_rows(self.open_history(business_key, member_state), changed_mask)
        else:
            rows = member_state.older_rows + rows
        for row in propagate_overwrites(rows, state, self.plans):
            if row is not updated_row:
                self.changes.append(RowChange("updated_scd1", row, "overwritten", changed_mask))

    def archive_row(self, business_key: bytes, member_state: MemberState, row: Row) -> None:
        if member_state.row_header and row.start < member_state.row_header.tail_start_time:
            self.open_history(business_key, member_state).insert_paged_row(row)
        else:
            insort(member_state.older_rows, row, key=get_start_time)

    def append_to_log(self, member_state: MemberState, observation: Observation) -> None:
        """Append the newest observation to the log. Call this before applying it to the fold state."""
        log = member_state.log
        if (
            log
            and observation.time > member_state.last_time
            and is_page_full(len(log), member_state.log_size, member_state.log_header)
        ):
            member = self.open_history(observation.business_key, member_state)
            if self.plans.repair_window:
                self._compact_log(member, member_state.last_time - self.plans.repair_window)
            member.roll_page(observation.time)
        append_entry(member_state, observation)
        member_state.last_time = observation.time

    def apply_joined_change(self, business_key: bytes, member_state: MemberState, time: int) -> bool:
        """Apply a change from `time` on in a row that the member has referred to. Return False if it has no effect."""
        return False

    def rebuild_history(self, member: MemberHistory, erased_mask: int | None = None) -> None:
        """Refold the whole history and republish every row, after a migration or the erasure of `erased_mask`."""
        if member.state.last_time == MIN_TIME:
            self.changes += build_republished_changes(member.read_rows(), erased_mask)
        else:
            table_events = self.table_event_index.get_events_for_member(member.state.ordinal)
            self.rewriter.rebuild(member, table_events, erased_mask)

    def _compact_log(self, member: MemberHistory, before_time: int) -> None:
        member_state = member.state
        if before_time > member_state.compacted_until:
            table_events = self.table_event_index.get_events_for_member(member_state.ordinal)
            RefoldRange(member, [], member_state.compacted_until, before_time).refold(
                table_events, compact_before=before_time
            )
            member_state.compacted_until = before_time


def find_stored_observation(refold_range: RefoldRange, table_event: TableEvent) -> Observation | None:
    table_event_key = get_table_event_key(table_event)
    return next(
        (
            o
            for o in refold_range.observations
            if o.kind in TABLE_EVENT_KINDS and get_table_event_key(o) == table_event_key
        ),
        None,
    )
