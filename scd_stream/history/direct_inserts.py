"""Creates the rows that no change event produces: special, inferred and imported ones."""

from datetime import UTC, datetime

from msgspec.structs import astuple, replace

from scd_stream.common.timestamps import to_micros
from scd_stream.history.comparison import get_changed_mask
from scd_stream.history.member_history import MemberHistory, RowRange
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.repair.refold import RefoldRange
from scd_stream.history.transition import apply_observation
from scd_stream.model.member_state import FIRST_ROW_FLAG, SPECIAL_FLAG, AuditValues, MemberState, Row, RowChange
from scd_stream.model.observation import FACT, IMPORTED, IMPORTED_END, MIN_TIME, Observation, Values

DEFAULT_VALID_FROM = to_micros(datetime(1900, 1, 1, tzinfo=UTC))


def upsert_special_member(
    processor: HistoryProcessor, member_state: MemberState, surrogate_key: int, values: Values
) -> None:
    if not member_state.fold_state.rows:
        row = Row(
            surrogate_key,
            DEFAULT_VALID_FROM,
            None,
            values,
            SPECIAL_FLAG | FIRST_ROW_FLAG,
            0,
            AuditValues(1, DEFAULT_VALID_FROM, DEFAULT_VALID_FROM, reason="special"),
        )
        member_state.fold_state.rows.append(row)
        processor.counters.row_count += 1
        processor.counters.count_last_row(row)
        processor.changes.append(RowChange("new", row, "special"))
    elif (row := member_state.fold_state.rows[0]).flags & SPECIAL_FLAG and row.values != values:
        changed_mask = get_changed_mask(row.values, values)
        row.values = values
        processor.changes.append(RowChange("updated_scd1", row, "special", changed_mask))


def infer_member(processor: HistoryProcessor, member_state: MemberState, fact: Observation) -> None:
    """Give a member with no rows an inferred row.

    The fact is stored before all other observations, so that the first real event fills the row whatever its time.
    Under `on_delete = "remove"` it is stored after them, because a stored delete would remove the row.
    """
    can_append = member_state.last_time == MIN_TIME or processor.plans.can_remove_rows
    time = member_state.last_time + 1 if can_append else MIN_TIME + 1
    fact = Observation(
        fact.business_key, FACT, time, fact.values, None, fact.origin, fact.offset, fact.schema_version, 0, fact.time
    )
    if can_append:
        processor.append_observation(member_state, fact)
    else:
        member = processor.open_history(fact.business_key, member_state)
        refold_range = RefoldRange(member, [], time, time)
        refold_range.observations.insert(0, fact)
        processor.rewriter.repair(
            member, refold_range, processor.table_event_index.get_events_for_member(member_state.ordinal), fact
        )
    # The fact needs its key now. The member has no rows to republish, so the rewrite is small.
    if rewrite := processor.rewriter.pending:
        while not processor.rewriter.resume(processor.open_history(fact.business_key, member_state), rewrite):
            pass


def import_row(
    processor: HistoryProcessor, member: MemberHistory, row: Row, origin: str, line: int, schema_version: int
) -> bool:
    """Store `row` unchanged. A member's rows must arrive sorted by start. Return False if it is already stored."""
    member_state, plans = member.state, processor.plans
    rows = member_state.fold_state.rows
    if row.start == row.end:
        if any(other.surrogate_key == row.surrogate_key for other in RowRange(member, row.start, row.start + 1).rows):
            return False
        processor.archive_row(member.business_key, member_state, replace(row))
    elif rows and rows[-1].start >= row.start:
        return False
    else:
        metadata = [row.flags, list(astuple(row.audit)) if row.audit else None]
        start_observation = Observation(
            member.business_key, IMPORTED, row.start, row.values, None, origin, line, schema_version, detail=metadata
        )
        end_observations = (
            []
            if row.end is None
            else [Observation(member.business_key, IMPORTED_END, row.end, (), None, origin, line, schema_version)]
        )
        for observation in [start_observation, *end_observations]:
            processor.append_to_log(member_state, observation)
            if plans.joiner:
                plans.joiner.apply_observation(member_state.fold_state, observation, observation.time, None)
            else:
                apply_observation(member_state.fold_state, observation, observation.time, plans[schema_version])
            if len(member_state.fold_state.rows) > 2:
                processor.archive_row(member.business_key, member_state, member_state.fold_state.rows.pop(0))
            member_state.fold_state.rows[-1].surrogate_key = row.surrogate_key
        row = member_state.fold_state.rows[-1]
    processor.counters.row_count += 1
    processor.counters.count_last_row(row)
    processor.changes.append(RowChange("new", row, "imported"))
    return True
