"""The state of a row, as `explain` and the console name it."""

from scd_stream.model.member_state import INFERRED_FLAG, SPECIAL_FLAG, Row

ROW_STATE_NOTES = {
    "special": "A special member. Its values come from the config.",
    "empty": "Its validity interval has zero length. It is kept because facts may refer to its key.",
}


def get_row_state(row: Row) -> str:
    if row.flags & SPECIAL_FLAG:
        return "special"
    if row.end is not None:
        return "empty" if row.start == row.end else "closed"
    return "inferred" if row.flags & INFERRED_FLAG else "current"
