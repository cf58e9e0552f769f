"""The published `valid_from` and `valid_to` of a stored row."""

from collections.abc import Callable
from operator import attrgetter

from scd_stream.common.timestamps import to_micros
from scd_stream.config.history import History
from scd_stream.history.granularity import build_unit_shifter
from scd_stream.model.member_state import FIRST_ROW_FLAG, IMPORTED_FLAG, Row


def build_bounds_getter(history: History) -> Callable[[Row], tuple[int, int | None]]:
    """Build a function that applies `first_start`, `open_end` and `end`, and returns the bounds in microseconds."""
    first_start = None if history.first_start is None else to_micros(history.first_start)
    open_end = None if history.open_end is None else to_micros(history.open_end)
    shift_end = build_unit_shifter(history, -1) if history.end == "inclusive" else None
    if first_start is None and open_end is None and shift_end is None:
        return attrgetter("start", "end")

    def get_bounds(row: Row) -> tuple[int, int | None]:
        start, end = row.start, row.end
        if first_start is not None and row.flags & (FIRST_ROW_FLAG | IMPORTED_FLAG) == FIRST_ROW_FLAG and start != end:
            start = min(start, first_start)
        if end is None:
            return start, open_end
        return start, shift_end(end) if shift_end else end

    return get_bounds
