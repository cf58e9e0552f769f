"""Browses the members, and searches them by a column's value."""

from functools import partial
from typing import NamedTuple

from scd_stream.console.pages.member_scan import ScanStep, scan_members
from scd_stream.console.pages.rendering import Context
from scd_stream.console.pages.request import PageRequest
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.member_search import iter_matching_rows
from scd_stream.inspection.row_filter import Condition, RowFilter, RowQuery
from scd_stream.inspection.row_state import get_row_state
from scd_stream.model.member_state import Row

_MAX_COLUMNS = 6


class RowMatch(NamedTuple):
    """A member's newest matching row."""

    row: Row
    state: str


def build_context(request: PageRequest) -> Context:
    monitor, column = request.monitor, request.get_text("column") or None
    text, is_substring = request.get_text("value"), request.get_text("match") == "contains"
    query = RowQuery(
        [Condition(column, text, is_substring)] if text else [], None, request.parse_time("as_of", "As of")
    )
    with monitor.state.open_state_reader() as state_reader:
        schema = state_reader.schema
        row_filter = RowFilter(monitor.config, schema, query)
        select = partial(_select_row, row_filter)
        if key := row_filter.business_key:
            match = (member := state_reader.get_member(key.encoded)) and select(member)
            step = ScanStep([(key, match)] if match else [])
        else:
            step = scan_members(request, state_reader, select)
    other_columns = [name for name in schema.column_indexes if name not in schema.business_key]
    shown_columns = sorted(other_columns, key=lambda name: name != column)[:_MAX_COLUMNS]
    return {"step": step, "column_indexes": {name: schema.column_indexes[name] for name in shown_columns}}


def _select_row(row_filter: RowFilter, member: MemberHistory) -> RowMatch | None:
    """Prefer a row with a duration, since an empty row only reserves its key."""
    rows = iter_matching_rows(member, row_filter)
    row = max(rows, key=lambda row: (row.start != row.end, row.start), default=None)
    return None if row is None else RowMatch(row, get_row_state(row))
