"""The order of log positions within one transaction."""

import re

from scd_stream.model.observation import LogPosition

_BINLOG_POSITION = re.compile(r"(\d{10,}\.\d{12,})\.\d{8}")
# SQL Server's commit LSN and `command_id`, or Oracle's commit SCN and `txSeq`.
_NUMBERED_POSITION = re.compile(r"(\w+:\w+:\w+|\d{20})(?:\.\d{20})?\.(?!0{10})(\d{10})\.")


def strip_row_number(position: LogPosition) -> LogPosition:
    """Drop MySQL's row number. It restarts with each statement of a compressed transaction, so it gives no order."""
    match = _BINLOG_POSITION.fullmatch(position) if type(position) is str else None
    return match[1] if match else position


def is_earlier_in_transaction(position: LogPosition, other: LogPosition) -> bool:
    """Whether the database numbered both changes within one transaction, and `position` has the lower number."""
    if type(position) is not str or type(other) is not str or position >= other:
        return False
    match, other_match = _NUMBERED_POSITION.match(position), _NUMBERED_POSITION.match(other)
    return bool(match and other_match and match[1] == other_match[1] and match[2] < other_match[2])
