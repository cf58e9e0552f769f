"""The transition function: the effect of one instant on a member's last rows. All SCD types are decided here.

Invariants:
- A step reads only the state, the observation and its plan, so the same sorted observations give the same rows.
- It changes at most the last two rows. Overwrites reach earlier rows through `propagate_overwrites`.
- Only the last row may be empty. The next row to open replaces it.
- It assigns no surrogate keys: a new row has key 0.
"""

from collections.abc import Iterable, Iterator

from scd_stream.history import audit_columns
from scd_stream.history.comparison import iter_set_bits
from scd_stream.history.equivalence import resolve_ambiguous_values
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ROLE_FIXED, ColumnPlan, ColumnPlans
from scd_stream.model.member_state import (
    FIRST_ROW_FLAG,
    IMPORTED_FLAG,
    INFERRED_FLAG,
    PINNED_FLAG,
    AuditValues,
    FoldState,
    Row,
)
from scd_stream.model.observation import (
    CHANGE_KINDS,
    DELETE_KINDS,
    FACT,
    IMPORTED,
    IMPORTED_END,
    ErasedChanges,
    Observation,
    Values,
)
from scd_stream.model.value_deltas import apply_delta, find_differences

_UNMERGED_FLAGS = IMPORTED_FLAG | PINNED_FLAG


def apply_observation(
    state: FoldState, observation: Observation, time: int, plan: ColumnPlan, erased: ErasedChanges | None = None
) -> tuple[Outcome, int]:
    """Apply `observation` as of `time`. Return its outcome, and the mask of the columns that an update changed."""
    state.time = observation.time
    kind, rows = observation.kind, state.rows
    if kind in DELETE_KINDS:
        return _apply_delete(state, kind, time, plan), 0
    if kind == IMPORTED:
        return _apply_imported_row(state, observation, plan), 0
    if kind == FACT:
        return _apply_fact(state, observation, plan), 0
    if rows and not rows[-1].flags & INFERRED_FLAG:
        return _apply_update(state, observation, time, plan, erased)
    return _apply_insert(state, observation, time, plan, erased), 0


def propagate_overwrites(rows: Iterable[Row], state: FoldState, plans: ColumnPlans) -> Iterator[Row]:
    """Write `state.overwritten_values` into earlier rows, and yield the rows that changed."""
    overwritten_values, time = state.overwritten_values.items(), state.overwrite_time
    for row in rows:
        if row.flags & INFERRED_FLAG:
            continue
        values, old_audit = list(row.values), row.audit
        frozen_mask = plans[row.closing_schema_version].frozen_mask if row.closing_schema_version else 0
        for column_index, value in overwritten_values:
            if not frozen_mask >> column_index & 1:
                values[column_index] = value
        if old_audit and time is not None and (old_audit.added_at is None or old_audit.added_at < time):
            row.audit = audit_columns.record_overwrite(old_audit, time)
        if (new_values := tuple(values)) != row.values or row.audit is not old_audit:
            row.values = new_values
            yield row


def _apply_update(
    state: FoldState, observation: Observation, time: int, plan: ColumnPlan, erased: ErasedChanges | None
) -> tuple[Outcome, int]:
    row = state.rows[-1]
    source_values = state.source_values or row.values
    values = resolve_ambiguous_values(state, observation, plan) if observation.ambiguous else observation.values
    state.is_present = True
    if observation.unchanged_mask:
        reset_mask = plan.versioned_mask if row.end is not None else 0
        values = carry_forward(values, source_values, observation.unchanged_mask & ~reset_mask)
    differing_indexes, initializing_mask = find_differences(row.values, values), 0
    if plan.lazy_init_mask:
        initializing_mask = plan.lazy_init_mask & ~observation.unchanged_mask & ~state.initialized_mask
        state.initialized_mask |= initializing_mask
    elif not differing_indexes and row.end is None and source_values is row.values and not erased:
        return Outcome.UNCHANGED, 0

    differing_mask = 0
    for column_index in differing_indexes:
        differing_mask |= 1 << column_index
    changed_mask = differing_mask & plan.copied_mask
    if changed_mask & plan.conditional_mask:
        for column_index in iter_set_bits(changed_mask & plan.conditional_mask):
            row_value = row.values[column_index]
            if plan.are_equal(column_index, values[column_index], row_value) or (
                plan.roles[column_index] == ROLE_FIXED and not plan.is_null(column_index, row_value)
            ):
                changed_mask ^= 1 << column_index
    versioned_mask = changed_mask & plan.versioned_mask & ~initializing_mask
    overwritten_mask = changed_mask ^ versioned_mask
    pinned_mask = erased.versioned_mask if erased else 0
    opens_row = versioned_mask or pinned_mask or (row.end is not None and plan.versioned_mask)
    row_values = values
    if differing_mask != changed_mask:  # A new row takes every type 2 value, even one that compares as equal.
        kept_mask = differing_mask & ~changed_mask
        row_values = carry_forward(values, row.values, kept_mask & ~plan.versioned_mask if opens_row else kept_mask)
    if plan.previous_value_columns:
        previous_values = {}
        for column_index, current_value_index in plan.previous_value_columns.items():
            source_index = current_value_index if initializing_mask >> column_index & 1 else column_index
            if source_index is not None and not observation.unchanged_mask >> column_index & 1:
                previous_value = source_values[source_index]
                if previous_value != row_values[column_index] and not plan.are_equal(
                    column_index, values[column_index], previous_value
                ):
                    previous_values[column_index] = previous_value
                    overwritten_mask |= 1 << column_index
        row_values = apply_delta(previous_values, row_values)

    if erased:
        row_values = erased.fill_initial_values(row_values)
        overwritten_mask |= erased.overwritten_mask

    if overwritten_mask & plan.all_versions_mask:
        for column_index in iter_set_bits(overwritten_mask & plan.all_versions_mask):
            state.overwritten_values[column_index] = row_values[column_index]
        if plan.has_audit_columns:
            state.overwrite_time = time
    if opens_row:
        outcome = _open_row(state, row_values, time, versioned_mask | pinned_mask, plan, pinned_mask)
    else:
        outcome = Outcome.OVERWRITTEN if overwritten_mask else Outcome.UNCHANGED
        if row.end is not None:
            outcome = Outcome.REOPENED
            _reopen_row(row, time)
        if overwritten_mask:
            _overwrite_row(row, row_values, time)
    state.source_values = None if values == state.rows[-1].values else values
    return outcome, versioned_mask | overwritten_mask


def carry_forward(values: Values, previous: Values, mask: int) -> Values:
    carried = list(values)
    for column_index in iter_set_bits(mask):
        carried[column_index] = previous[column_index]
    return tuple(carried)


def _open_row(
    state: FoldState, values: Values, time: int, changed_mask: int, plan: ColumnPlan, pinned_mask: int = 0
) -> Outcome:
    """`pinned_mask` has the erased columns in which the row differs from the previous row."""
    rows = state.rows
    last_row = rows[-1]
    is_return = last_row.end is not None
    start = (
        _close_row(last_row, time, plan)
        if last_row.end is None
        else max(plan.truncate_time(time) if plan.truncate_time else time, last_row.end)
    )
    flags = PINNED_FLAG if pinned_mask else 0
    if last_row.start == last_row.end:
        flags |= rows.pop().flags & (FIRST_ROW_FLAG | _UNMERGED_FLAGS if last_row.start == start else FIRST_ROW_FLAG)
    previous_row = rows[-1] if rows else None
    if previous_row and previous_row.end == start and (previous_row is not last_row or is_return):
        # The last change was in the same unit, so compare with the row from before that unit.
        is_return = False
        changed_mask = pinned_mask | sum(
            1 << column_index
            for column_index in plan.versioned_indexes
            if not plan.are_equal(column_index, previous_row.values[column_index], values[column_index])
        )
        if not changed_mask and not flags & _UNMERGED_FLAGS and not previous_row.flags & INFERRED_FLAG:
            _resume_previous_row(previous_row, carry_forward(values, previous_row.values, plan.versioned_mask), time)
            return Outcome.UNDONE
    elif previous_row and previous_row.end != start:
        is_return = True
    row = Row(0, start, None, values, flags)
    if plan.has_audit_columns:
        names = ", ".join(plan.schema.columns[column_index].name for column_index in iter_set_bits(changed_mask))
        row.audit = audit_columns.record_open(previous_row, time, "returned" if is_return else f"changed: {names}")
        if flags & FIRST_ROW_FLAG:
            row.audit = audit_columns.record_open(None, time, "new")
    rows.append(row)
    if last_row.start == start:
        return Outcome.REPLACED
    if previous_row is None:
        return Outcome.NEW
    return Outcome.VERSIONED if previous_row.end == start else Outcome.RETURNED


def _close_row(row: Row, time: int, plan: ColumnPlan) -> int:
    row.end = end = max(plan.truncate_time(time) if plan.truncate_time else time, row.start)
    row.closing_schema_version = plan.schema_version
    if row.audit:
        row.audit = audit_columns.record_close(row.audit, time)
    return end


def _reopen_row(row: Row, time: int) -> None:
    row.end, row.closing_schema_version = None, 0
    if row.audit:
        row.audit = audit_columns.record_close(row.audit, time)


def _resume_previous_row(row: Row, values: Values, time: int) -> None:
    row.end, row.closing_schema_version = None, 0
    if row.audit:
        row.audit = audit_columns.undo_close(row.audit, row.flags)
    if values != row.values:
        _overwrite_row(row, values, time)


def _overwrite_row(row: Row, values: Values, time: int) -> None:
    row.values = values
    if row.audit:
        row.audit = audit_columns.record_overwrite(row.audit, time)


def _apply_insert(
    state: FoldState, observation: Observation, time: int, plan: ColumnPlan, erased: ErasedChanges | None
) -> Outcome:
    """Apply the member's first source values. They fill an inferred row, unless a delete has closed that row."""
    values = row_values = observation.values
    if plan.previous_value_columns:
        row_values = tuple(
            None if column_index in plan.previous_value_columns else value for column_index, value in enumerate(values)
        )
        if erased:
            row_values = erased.fill_initial_values(row_values)
    state.is_present, state.source_values = True, None if row_values == values else values
    state.initialized_mask = plan.lazy_init_mask & ~observation.unchanged_mask
    start = plan.truncate_time(time) if plan.truncate_time else time
    inferred_row = state.rows[-1] if state.rows else None
    if inferred_row is None:
        audit = audit_columns.record_open(None, time, "new") if plan.has_audit_columns else None
        state.rows.append(Row(0, start, None, row_values, FIRST_ROW_FLAG, 0, audit))
        return Outcome.NEW
    if inferred_row.end in (None, inferred_row.start) or not plan.versioned_indexes:
        inferred_row.end, inferred_row.closing_schema_version, inferred_row.flags = (
            None,
            0,
            inferred_row.flags & ~INFERRED_FLAG,
        )
        if inferred_row.flags & FIRST_ROW_FLAG:
            inferred_row.start = min(start, inferred_row.start)
        _overwrite_row(inferred_row, row_values, time)
        return Outcome.FILLED
    return _open_row(state, row_values, time, 0, plan)


def _apply_delete(state: FoldState, kind: int, time: int, plan: ColumnPlan) -> Outcome:
    state.is_present = False
    if not state.rows:
        return Outcome.UNCHANGED
    if plan.on_delete == "ignore" and kind != IMPORTED_END:
        return Outcome.IGNORED
    row = state.rows[-1]
    if row.end is not None:
        return Outcome.UNCHANGED
    if kind == IMPORTED_END:
        row.end, row.closing_schema_version = max(time, row.start), plan.schema_version
        return Outcome.ENDED
    if row.flags & INFERRED_FLAG and kind not in CHANGE_KINDS:
        return Outcome.UNCHANGED
    if plan.on_delete == "remove":
        state.rows, state.source_values, state.initialized_mask = [], None, 0
        state.overwritten_values, state.overwrite_time = {}, None
        return Outcome.REMOVED
    _close_row(row, time, plan)
    return Outcome.DELETED


def _apply_fact(state: FoldState, fact: Observation, plan: ColumnPlan) -> Outcome:
    if state.rows:
        return Outcome.UNCHANGED
    values = carry_forward(
        plan.inferred_values, fact.values, sum(1 << column_index for column_index in plan.key_indexes)
    )
    start = plan.truncate_time(fact.fact_time) if plan.truncate_time else fact.fact_time
    audit = audit_columns.record_open(None, fact.fact_time, "inferred") if plan.has_audit_columns else None
    state.rows.append(Row(0, start, None, values, FIRST_ROW_FLAG | INFERRED_FLAG, 0, audit))
    return Outcome.INFERRED


def _apply_imported_row(state: FoldState, imported: Observation, plan: ColumnPlan) -> Outcome:
    """Open a row at the imported start, which is not truncated to `history.granularity`."""
    rows, time, values = state.rows, imported.time, imported.values
    carried_mask = imported.unchanged_mask if rows and rows[-1].end is None else 0  # Columns that were added since.
    if carried_mask:
        values = carry_forward(values, rows[-1].values, carried_mask)
    _apply_delete(state, IMPORTED_END, time, plan)
    if rows and rows[-1].start == rows[-1].end:
        rows.pop()
    flags, audit_values = imported.imported_row_metadata
    audit = None
    if plan.has_audit_columns:
        audit = (
            AuditValues(*audit_values)
            if audit_values
            else audit_columns.record_open(rows[-1] if rows else None, time, "imported")
        )
    rows.append(Row(0, time, None, values, flags if rows else flags | FIRST_ROW_FLAG, 0, audit))
    state.is_present, state.source_values = not flags & INFERRED_FLAG, None
    initialized_mask = (
        plan.lazy_init_mask
        & ~imported.unchanged_mask
        & ~sum(1 << column_index for column_index in plan.previous_value_columns)
    )
    state.initialized_mask = initialized_mask | state.initialized_mask & carried_mask
    for column_index in state.overwritten_values:
        state.overwritten_values[column_index] = values[column_index]
    return Outcome.IMPORTED
