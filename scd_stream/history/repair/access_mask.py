"""Access masks: which parts of the fold state a sequence of steps reads or writes.

Invariant: steps have the same effect on any two states that differ only outside their mask, and change nothing there.
So a page's exit state is kept valid only under its mask, the rest is taken from earlier pages, and a repair skips the
pages that do not access what it changed.
"""

from typing import Final

from msgspec.structs import replace

from scd_stream.history.plan import ColumnPlan, ColumnPlans
from scd_stream.history.transition import propagate_overwrites
from scd_stream.model.member_state import INFERRED_FLAG, FoldState

ROW_BOUNDS: Final = 1  # A row opened or closed, which counts as accessing everything.
AUDIT_TIMES: Final = 2  # The times of the last overwrite.
_FIRST_COLUMN_BIT: Final = 2


def get_column_access_mask(plan: ColumnPlan) -> int:
    """Return the mask of an observation's values: all columns of its schema version."""
    return (1 << len(plan.schema.columns)) - 1 << _FIRST_COLUMN_BIT


def has_real_row(state: FoldState) -> bool:
    return bool(state.rows) and not state.rows[-1].flags & INFERRED_FLAG


def merge_states(base: FoldState, overlay: FoldState, access_mask: int, plans: ColumnPlans) -> FoldState:
    """Return the parts of `overlay` under `access_mask`, and all other parts of `base`."""
    if access_mask & ROW_BOUNDS:
        return overlay
    column_count = (access_mask >> _FIRST_COLUMN_BIT).bit_length()
    rows = [replace(row) for row in base.rows]
    row, overlay_row = rows[-1], overlay.rows[-1]
    source_values = (overlay.source_values or overlay_row.values)[:column_count] + (base.source_values or row.values)[
        column_count:
    ]
    row.values = overlay_row.values[:column_count] + row.values[column_count:]
    if access_mask & AUDIT_TIMES and row.audit and overlay_row.audit:
        row.audit = replace(
            row.audit, overwritten_at=overlay_row.audit.overwritten_at, changed_at=overlay_row.audit.changed_at
        )
    overwritten_values = {
        column_index: value for column_index, value in overlay.overwritten_values.items() if column_index < column_count
    }
    overwritten_values |= {
        column_index: value for column_index, value in base.overwritten_values.items() if column_index >= column_count
    }
    state = replace(
        overlay,
        rows=rows,
        overwritten_values=overwritten_values,
        source_values=None if source_values == row.values else source_values,
        overwrite_time=(overlay if access_mask & AUDIT_TIMES else base).overwrite_time,
        initialized_mask=overlay.initialized_mask & (1 << column_count) - 1
        | base.initialized_mask >> column_count << column_count,
    )
    if overwritten_values:
        list(propagate_overwrites(rows[:-1], state, plans))
    return state


def are_equal_under_mask(one: FoldState, other: FoldState, access_mask: int, plans: ColumnPlans) -> bool:
    """Whether steps with `access_mask` cannot distinguish the two states."""
    if access_mask & ROW_BOUNDS or not (has_real_row(one) and has_real_row(other)):
        return False
    return (one.rows[-1].end is None) == (other.rows[-1].end is None) and merge_states(
        one, other, access_mask, plans
    ) == one
