"""Decides whether a delete ends a member when one source row takes a business key and another leaves it.

A statement that shifts or swaps keys is logged row by row, so two rows hold one key for a moment. With `source.time`,
an insert can also be dated before a delete that the log has ahead of it. In both cases the delete is of another row.
An insert that is dated even before that row's last change takes effect again at that row's delete.
"""

from msgspec.structs import replace

from scd_stream.common.serde import digest_values
from scd_stream.history.repair.binlog import strip_row_number
from scd_stream.history.transition import carry_forward
from scd_stream.model.member_state import FoldState, Handover
from scd_stream.model.observation import (
    CHANGE_KINDS,
    DELETE,
    DELETE_KINDS,
    FULL_BEFORE,
    LEAVES_KEY,
    LOG_DELETE,
    LOG_READ,
    LOG_UPSERT,
    MAY_BE_OTHER_ROW,
    MAY_BE_RESENT,
    TAKES_KEY,
    TRUNCATE,
    UPSERT,
    LogPosition,
    Observation,
    Values,
    get_position_sort_key,
)


def resolve_handover(state: FoldState, pending: Observation | None, observation: Observation) -> Observation | None:
    """Update `state.handover`, and return the observation to apply: None for the delete of a displaced row.

    `pending` is the merge of the earlier observations of the same instant.
    """
    if observation.kind in DELETE_KINDS:
        has_row = observation.values and observation.flags & LEAVES_KEY
        delete = _identify_deleted_row(state, pending, observation) if has_row else observation
        return delete and _resolve_delete(state, pending, delete)
    handover = state.handover
    if handover and observation.commit_time is not None and _precedes_insert(observation, handover):
        _record_displaced_change(state, handover, pending, observation)
    elif observation.flags & TAKES_KEY:
        _record_insert(state, pending, observation)
    elif handover and observation.kind in CHANGE_KINDS:
        state.handover = None if observation.time > handover.commit_time else replace(handover, successor=None)
    return observation


def _record_displaced_change(
    state: FoldState, handover: Handover, pending: Observation | None, change: Observation
) -> None:
    """`change` is of a row that had the key before the insert, but `source.time` dates it after the insert."""
    other_rows = handover.displaced if change.flags & TAKES_KEY else handover.displaced[:-1]
    successor = handover.successor or _get_current_values(state, pending)
    state.handover = replace(handover, displaced=(*other_rows, change.values), successor=successor)


def _record_insert(state: FoldState, pending: Observation | None, insert: Observation) -> None:
    previous, commit_time = state.handover, _get_commit_time(insert)
    if previous and previous.commit_time > commit_time:
        return
    # The deletes of displaced rows are dated by their commit, so they may still be ahead.
    displaced = previous.displaced if previous and previous.commit_time >= min(commit_time, insert.time) else ()
    current_values = (previous and previous.successor) or _get_current_values(state, pending)
    # A snapshot read can already contain the row of a concurrent insert.
    if current_values is not None and not (pending and pending.kind == LOG_READ and current_values == insert.values):
        displaced += (current_values,)
    is_needed = displaced or insert.commit_time is not None
    state.handover = Handover(commit_time, _get_log_position(insert), displaced) if is_needed else None


def _identify_deleted_row(state: FoldState, pending: Observation | None, delete: Observation) -> Observation | None:
    """Return None if `delete`, of a joined table, is of a row that never had the key. Value 0 is a row's identity."""
    current, identity = _get_current_values(state, pending), delete.values[0]
    if current and None not in (identity, current[0]):
        holders = (current, *(state.handover.displaced if state.handover else ()))
        holder = next((values for values in holders if values[0] == identity), None)
        return None if holder is None else replace(delete, values=(), unchanged_mask=0, before=digest_values(holder))
    if delete.flags & MAY_BE_OTHER_ROW:
        compared = [index for index in range(1, len(delete.values)) if not delete.unchanged_mask >> index & 1]
        if pending or not (current and compared and all(delete.values[index] == current[index] for index in compared)):
            return None
    return replace(delete, values=(), unchanged_mask=0)


def _resolve_delete(state: FoldState, pending: Observation | None, delete: Observation) -> Observation | None:
    handover, state.handover = state.handover, None
    is_row_delete = delete.flags & LEAVES_KEY
    if not is_row_delete and delete.kind != TRUNCATE:
        return delete
    current = _get_current_values(state, pending)
    is_current_row = current is not None and delete.before == digest_values(current)
    is_other_row = delete.flags & FULL_BEFORE and not is_current_row
    if handover is None:
        # The row that leaves may never have been seen.
        return None if is_other_row and pending and pending.flags & TAKES_KEY and not pending.unchanged_mask else delete
    is_same_commit = is_row_delete and handover.commit_time == _get_commit_time(delete)
    if delete.flags & MAY_BE_RESENT and (delete.before is None or is_current_row):
        is_same_commit = False
    digests: list[int | None] = [digest_values(values) for values in handover.displaced]
    is_displaced_row = delete.before in digests
    is_before_insert, successor = _precedes_insert(delete, handover), handover.successor
    if successor and delete.before == digest_values(successor) and not (is_displaced_row or is_before_insert):
        return None  # The inserted row leaves again, and the row that the fold shows has a delete of its own.
    if is_same_commit and is_current_row and digests and not is_displaced_row:
        # The row passed through the key, so the row that it displaced has the key again.
        state.handover = replace(handover, displaced=handover.displaced[:-1]) if len(digests) > 1 else None
        return replace(delete, kind=UPSERT if delete.kind == DELETE else LOG_UPSERT, values=handover.displaced[-1])
    if (is_same_commit and digests) or (is_displaced_row and not is_current_row) or is_before_insert:
        if is_current_row and not is_before_insert:
            # It may be the inserted row's own delete, so only the count of rows decides the later deletes.
            if len(digests) == 1 and not successor:
                return None
            handover = replace(handover, position=None)
        index = digests.index(delete.before) if is_displaced_row else 0
        state.handover = replace(handover, displaced=handover.displaced[:index] + handover.displaced[index + 1 :])
        if not successor or state.handover.displaced:
            return None
        state.handover = replace(state.handover, successor=None)
        return replace(delete, kind=UPSERT, values=successor)
    return delete


def _precedes_insert(change: Observation, handover: Handover) -> bool:
    """Time and position must agree, since clocks step back and positions restart."""
    commit_time, position = _get_commit_time(change), _get_log_position(change)
    if change.kind == LOG_DELETE:
        return False  # Log events are folded in the log's order.
    if position is None or handover.position is None:
        return commit_time < handover.commit_time
    return commit_time <= handover.commit_time and get_position_sort_key(position) < get_position_sort_key(
        handover.position
    )


def _get_commit_time(observation: Observation) -> int:
    return observation.time if observation.commit_time is None else observation.commit_time


def _get_log_position(observation: Observation) -> LogPosition:
    return strip_row_number(observation.position if observation.log_position is None else observation.log_position)


def _get_current_values(state: FoldState, pending: Observation | None) -> Values | None:
    """Return the member's values in the source, or None if it is absent."""
    values = state.source_values or state.rows[-1].values if state.is_present and state.rows else None
    if pending is None:
        return values
    if pending.kind in DELETE_KINDS:
        return None
    return (
        carry_forward(pending.values, values, pending.unchanged_mask)
        if values and pending.unchanged_mask
        else pending.values
    )
