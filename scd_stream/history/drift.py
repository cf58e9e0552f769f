"""Which columns a snapshot row would change, computed without applying the row."""

from scd_stream.history.comparison import get_changed_mask, iter_set_bits
from scd_stream.history.equivalence import resolve_ambiguous_values
from scd_stream.history.fold import Fold
from scd_stream.history.plan import ROLE_DROPPED, ROLE_FIXED
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.table_events import is_within_margin
from scd_stream.model.member_state import FoldState, MemberState
from scd_stream.model.observation import MAX_TIME, Observation


def find_changed_values(processor: HistoryProcessor, member_state: MemberState, row: Observation) -> dict[int, object]:
    """Return, by column index, the member's values at `row.time` that `row` would replace.

    A new or returning member has none, and the first value of an added column is no change.
    """
    state = (
        member_state.fold_state
        if member_state.last_time < row.time
        else _compute_state_at(processor, member_state, row)
    )
    if not (state.is_present and state.rows):
        return {}
    stored_values = state.source_values or state.rows[-1].values
    if stored_values == row.values or is_within_margin(state, row, processor.plans):
        return {}
    plan = processor.plans[row.schema_version]
    values = resolve_ambiguous_values(state, row, plan)
    skipped_mask = row.unchanged_mask | plan.lazy_init_mask & ~state.initialized_mask
    skipped_mask |= bool(plan.schema.joined_table)  # Its column 0 is the row's identity, which a snapshot may lack.
    return {
        column_index: stored_values[column_index]
        for column_index in iter_set_bits(get_changed_mask(stored_values, values) & ~skipped_mask)
        if plan.roles[column_index] not in (ROLE_FIXED, ROLE_DROPPED)
        and not plan.are_equal(column_index, stored_values[column_index], values[column_index])
    }


def _compute_state_at(processor: HistoryProcessor, member_state: MemberState, row: Observation) -> FoldState:
    """Include an earlier run of the same snapshot, so that repeating a forced snapshot changes nothing."""
    refold_range = RefoldRange(processor.open_history(row.business_key, member_state), [], row.time, row.time)
    fold = Fold(refold_range.entry_checkpoint, [], processor.plans)
    for observation in refold_range.observations:
        if observation.time <= row.time:
            fold.add_observation(observation)
    fold.advance_to(MAX_TIME)
    return fold.state
