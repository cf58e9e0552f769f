"""A member's state at a snapshot's time, for `snapshot.max_deleted`, duplicate keys and the snapshot cache."""

from scd_stream.history.fold import Fold, is_implied
from scd_stream.history.processor import HistoryProcessor, find_stored_observation
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.table_events import find_table_event, is_within_margin
from scd_stream.history.validation import ObservationValidator
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import ABSENT, MAX_TIME, SNAPSHOT_KINDS, SNAPSHOT_ROW, Observation
from scd_stream.model.table_event import TableEvent


def get_presence(
    processor: HistoryProcessor,
    business_key: bytes,
    member_state: MemberState,
    table_event: TableEvent,
    *,
    is_listed: bool,
) -> tuple[bool, bool]:
    """Return whether the member was present before this snapshot, and whether its absence would delete it."""
    state, plans, stored_kind = member_state.fold_state, processor.plans, None
    if member_state.last_time >= table_event.time:
        refold_range = RefoldRange(
            processor.open_history(business_key, member_state), [], table_event.time, table_event.time
        )
        fold = Fold(refold_range.entry_checkpoint, [], plans)
        for observation in refold_range.observations:
            if observation.time == table_event.time and observation.kind in SNAPSHOT_KINDS:
                stored_kind = observation.kind
            elif observation.time <= table_event.time:
                fold.add_observation(observation)
        fold.advance_to(MAX_TIME)
        state = fold.state
    is_present = state.is_present and stored_kind != ABSENT
    if stored_kind == SNAPSHOT_ROW and not is_present:
        # An earlier snapshot with the same time inserted this member. If its deletes were withheld, exclude a
        # listed member from the present count, which is the denominator of the `snapshot.max_deleted` check.
        previous_run = find_table_event(processor.table_event_index.finished, table_event)
        is_present = not is_listed or (previous_run is not None and not previous_run.deletes_withheld)
    if is_listed or not is_present:
        return is_present, False
    return True, not is_within_margin(state, table_event, plans) and plans[
        table_event.schema_version
    ].on_delete != "ignore"


def repeats_first_row(
    processor: HistoryProcessor, member_state: MemberState, row: Observation, table_event: TableEvent
) -> bool:
    """Whether a second row with this business key equals the snapshot's first row for it."""
    table_events = processor.table_event_index.get_events_for_member(member_state.ordinal)
    first_row = find_stored_observation(
        RefoldRange(
            processor.open_history(row.business_key, member_state), table_events, table_event.time, table_event.time
        ),
        table_event,
    )
    if first_row is None or first_row.kind != SNAPSHOT_ROW or first_row.unchanged_mask != row.unchanged_mask:
        return False
    plan = processor.plans[row.schema_version]
    return all(
        plan.are_equal(column_index, first_row.values[column_index], row.values[column_index])
        for column_index in plan.column_indexes
    )


def is_cacheable(
    validator: ObservationValidator, member_state: MemberState, row: Observation, table_event: TableEvent
) -> bool:
    """Whether every later snapshot may skip an identical row, until `member_state` changes.

    A row that is implied regardless of other table events stays implied, unless its own time is in the future.
    """
    return (
        row.kind == SNAPSHOT_ROW
        and member_state.last_time <= table_event.time
        and (row.source_time is None or row.source_time <= table_event.time)
        and is_implied(member_state.fold_state, row, table_event, [], validator.processor.plans)
        and validator.accepts_values(member_state, row)
    )
