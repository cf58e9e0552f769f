"""Aligns row bounds to `history.granularity` in `history.timezone`."""

from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from scd_stream.common.timestamps import MICROSECOND, to_datetime, to_micros
from scd_stream.config.base import parse_duration
from scd_stream.config.history import History

_WALL_EPOCH = datetime(1970, 1, 1)
# Converting a time in year 1 to local time can underflow `datetime`.
_YEAR_ONE, _YEAR_TWO = (to_micros(datetime(year, 1, 1, tzinfo=UTC)) for year in (1, 2))


def build_time_truncator(history: History) -> Callable[[int], int] | None:
    """Return a function that rounds a time down to the start of its unit, or None for a unit of one microsecond."""
    unit = parse_duration(history.granularity)
    if unit == 1:
        return None
    if history.timezone == "UTC":
        return lambda time: max(time - time % unit, _YEAR_ONE)
    zone = ZoneInfo(history.timezone)

    def truncate(time: int) -> int:
        if time < _YEAR_TWO + unit:
            return time
        local = to_datetime(time).astimezone(zone)
        wall = local.replace(tzinfo=None)
        start = (wall - (wall - _WALL_EPOCH) % (MICROSECOND * unit)).replace(tzinfo=zone)
        # A repeated local hour is two units. The day that contains it is one.
        return min(time, to_micros(start.replace(fold=local.fold if unit <= parse_duration("1h") else 0)))

    return truncate


def build_unit_shifter(history: History, units: int) -> Callable[[int], int]:
    """Return a function that adds `units` units to a bound, for inclusive ends. A local day has 23 to 25 hours."""
    unit = parse_duration(history.granularity)
    if history.timezone == "UTC" or unit <= parse_duration("1h"):
        return lambda time: max(time + units * unit, _YEAR_ONE)
    zone = ZoneInfo(history.timezone)

    def shift(time: int) -> int:
        if time < _YEAR_TWO + unit:
            return max(time + units * unit, _YEAR_ONE)
        return to_micros(to_datetime(time).astimezone(zone) + MICROSECOND * unit * units)

    return shift
