"""Values that a change stream and a dump of the same database represent differently.

No canonical form can unify them without merging distinct values: 1970-01-01 is also a real date, and "08:30:00.000" may
be plain text. So a reader flags the columns in `Observation.ambiguous`, and only there does an equivalent value count
as no change. The stored representation is kept.
"""

import re
from datetime import UTC, datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from scd_stream.common.float32 import round_to_float32, shorten_float32
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.history.comparison import get_changed_mask, iter_set_bits
from scd_stream.history.plan import ColumnPlan
from scd_stream.model.member_state import FoldState
from scd_stream.model.observation import Observation, Values

_match_time = re.compile(
    r"(-?)(\d{1,12}):(\d\d):(\d\d)(?:\.(\d{1,9}))?(Z|([+-])(\d\d)(?::?(\d\d))?)?", re.ASCII
).fullmatch
_DAY_SECONDS = 86_400
_DECIMAL_COUNTS = range(31)  # The D of FLOAT(M,D).
_WIDENED_LENGTH = 16
"""A double with this many characters is not a decimal that someone entered."""


def encode_mask(mask: int) -> bytes:
    """Use bytes, because an int of over 64 bits would take the slow path of `pack` for every row of a wide table."""
    return mask.to_bytes((mask.bit_length() + 7) // 8)


def decode_mask(encoded: bytes) -> int:
    return int.from_bytes(encoded)


def resolve_ambiguous_values(state: FoldState, observation: Observation, plan: ColumnPlan) -> Values:
    """Return the observation's values, with the member's previous value wherever the two are equivalent."""
    if not (observation.ambiguous and state.rows):
        return observation.values
    previous = state.source_values or state.rows[-1].values
    if previous == observation.values:
        return observation.values
    # An uninitialized column holds None, which is not a zero date.
    candidate_mask = (
        decode_mask(observation.ambiguous)
        & ~observation.unchanged_mask
        & ~(plan.lazy_init_mask & ~state.initialized_mask)
    )
    values = list(observation.values)
    for column_index in iter_set_bits(candidate_mask & get_changed_mask(previous, observation.values)):
        if _are_equivalent(previous[column_index], values[column_index], column_index, plan):
            values[column_index] = previous[column_index]
    return tuple(values)


def _are_equivalent(one: Any, other: Any, column_index: int, plan: ColumnPlan) -> bool:
    source, column_type = plan.schema.source, plan.schema.columns[column_index].column.type
    if column_type in ("date", "timestamp"):
        return None in (one, other) and (one or other) in _compute_epochs(source.timezone)
    if type(one) is float and type(other) is float:
        matches = _matches_mysql_float if FORMAT_TRAITS[source.format].has_binlog_values else _matches_widened_float
        return matches(one, other) or matches(other, one)
    if type(one) is str and type(other) is str:
        return (time := _parse_time(one)) is not None and time == _parse_time(other)
    return False


@cache
def _compute_epochs(timezone: str) -> frozenset[str]:
    """Return what Debezium sends for a zero date in NOT NULL columns of type DATE, TIMESTAMP and DATETIME."""
    local_epoch = datetime(1970, 1, 1, tzinfo=ZoneInfo(timezone)).astimezone(UTC)
    return frozenset({"1970-01-01", "1970-01-01T00:00:00Z", f"{local_epoch:%Y-%m-%dT%H:%M:%SZ}"})


def _matches_widened_float(widened: float, other: float) -> bool:
    return len(repr(widened)) >= _WIDENED_LENGTH and shorten_float32(widened) == other


def _matches_mysql_float(exact: float, other: float) -> bool:
    """The binlog has a FLOAT's 32 bits. The server's text has six digits, or the declared number of decimals."""
    rounded = round_to_float32(exact)
    if rounded is None or exact not in (rounded, shortest := shorten_float32(rounded)):
        return False
    if other in (shortest, float(f"{rounded:.6g}")):
        return True
    return round_to_float32(other) == rounded and any(round(rounded, count) == other for count in _DECIMAL_COUNTS)


def _parse_time(text: str) -> tuple[str, int, str] | None:
    """Return (sign and offset marker, seconds, fraction), or None if `text` is not a time."""
    if not (match := _match_time(text)):
        return None
    sign, hours, minutes, seconds, fraction, zone, offset_sign, offset_hours, offset_minutes = match.groups("")
    total = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
    if offset_sign:
        offset = int(offset_hours) * 3600 + int(offset_minutes or 0) * 60
        total = (total - offset if offset_sign == "+" else total + offset) % _DAY_SECONDS
    return sign + "Z" * bool(zone), total, fraction[:6].rstrip("0")
