"""Intervals, and arithmetic on dates and timestamps."""

import calendar
import re
from datetime import date, datetime, timedelta
from fractions import Fraction
from typing import NamedTuple

from scd_stream.transforms.numbers import check_int
from scd_stream.transforms.overloads import Registry

MICROSECOND = timedelta(microseconds=1)
MICROSECONDS_PER_DAY = 86_400_000_000


class Interval(NamedTuple):
    months: int
    days: int
    microseconds: int


_UNITS = {
    name: Interval(*size)
    for names, size in {
        "year years y yr yrs": (12, 0, 0),
        "month months mon mons": (1, 0, 0),
        "week weeks w": (0, 7, 0),
        "day days d": (0, 1, 0),
        "hour hours h hr hrs": (0, 0, 3_600_000_000),
        "minute minutes m min mins": (0, 0, 60_000_000),
        "second seconds s sec secs": (0, 0, 1_000_000),
        "millisecond milliseconds ms": (0, 0, 1000),
        "microsecond microseconds us": (0, 0, 1),
    }.items()
    for name in names.split()
}
_match_component = re.compile(
    r"\s*([+-]?)(?:(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d{1,6})?))?|(\d{1,18}(?:\.\d{1,18})?)\s*([a-z]+))", re.ASCII
).match


def parse_interval(text: str) -> Interval:
    text, index, total = text.strip().lower(), 0, Interval(0, 0, 0)
    while index < len(text) or not index:
        if not (match := _match_component(text, index)) or (match[6] and match[6] not in _UNITS):
            raise ValueError
        sign, hours, minutes, seconds, quantity, unit = match.groups()
        if hours:
            factor, unit = int(hours) * 3600 + int(minutes) * 60 + Fraction(seconds or 0), "s"
        else:
            factor = Fraction(quantity)
        factor = -factor if sign == "-" else factor
        if _UNITS[unit].months == 12:  # A fraction of a year is rounded to whole months.
            factor = Fraction(round(factor * 12), 12)
        total, index = _add_intervals(total, _scale_interval(_UNITS[unit], factor)), match.end()
    return total


def get_comparison_key(interval: Interval) -> int:
    return (interval.months * 30 + interval.days) * MICROSECONDS_PER_DAY + interval.microseconds


def _add_intervals(left: Interval, right: Interval) -> Interval:
    return Interval(*(check_int(a + b) for a, b in zip(left, right, strict=True)))


def _negate_interval(interval: Interval) -> Interval:
    return Interval(-interval.months, -interval.days, -interval.microseconds)


def _scale_interval(interval: Interval, factor: float | Fraction) -> Interval:
    """A fraction of a month carries into days at 30 days a month, and a fraction of a day into microseconds."""
    months, days = interval.months * factor, interval.days * factor
    month_days = round((months - int(months)) * 30, 6)
    seconds = round((days - int(days) + month_days - int(month_days)) * 86_400, 6)
    carried_days = int(seconds / 86_400)
    microseconds = round(interval.microseconds * factor + (seconds - carried_days * 86_400) * 1_000_000)
    return Interval(*map(check_int, (int(months), int(days) + int(month_days) + carried_days, microseconds)))


def _add_to_timestamp(timestamp: datetime, interval: Interval) -> datetime:
    if interval.months:
        year, month_index = divmod(timestamp.year * 12 + timestamp.month - 1 + interval.months, 12)
        last_day = calendar.monthrange(year, month_index + 1)[1]
        timestamp = timestamp.replace(year, month_index + 1, min(timestamp.day, last_day))
    return timestamp + timedelta(interval.days, 0, interval.microseconds)


def _subtract_timestamps(left: datetime, right: datetime) -> Interval:
    days, microseconds = divmod(abs(left - right) // MICROSECOND, MICROSECONDS_PER_DAY)
    return Interval(0, days, microseconds) if left >= right else Interval(0, -days, -microseconds)


def _add_days(day: date, day_count: int) -> date:
    return date.fromordinal(day.toordinal() + day_count)


FUNCTIONS = Registry()
_add = FUNCTIONS.add
_add("+", "date, int -> date", _add_days)
_add("+", "int, date -> date", lambda day_count, day: _add_days(day, day_count))
_add("-", "date, int -> date", lambda day, day_count: _add_days(day, -day_count))
_add("-", "date, date -> int", lambda left, right: (left - right).days)
for _type in ("timestamp", "local timestamp"):
    _add("+", f"{_type}, interval -> {_type}", _add_to_timestamp)
    _add("+", f"interval, {_type} -> {_type}", lambda interval, timestamp: _add_to_timestamp(timestamp, interval))
    _add("-", f"{_type}, interval -> {_type}", lambda left, right: _add_to_timestamp(left, _negate_interval(right)))
    _add("-", f"{_type}, {_type} -> interval", _subtract_timestamps)


def convert_to_midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day)


def _add_to_date(day: date, interval: Interval) -> datetime:
    return _add_to_timestamp(convert_to_midnight(day), interval)


_add("+", "date, interval -> local timestamp", _add_to_date)
_add("+", "interval, date -> local timestamp", lambda interval, day: _add_to_date(day, interval))
_add("-", "date, interval -> local timestamp", lambda day, interval: _add_to_date(day, _negate_interval(interval)))
_add("+", "interval, interval -> interval", _add_intervals)
_add("-", "interval, interval -> interval", lambda left, right: _add_intervals(left, _negate_interval(right)))
_add("-", "interval -> interval", _negate_interval)
_add("*", "interval, float -> interval", _scale_interval)
_add("*", "float, interval -> interval", lambda factor, interval: _scale_interval(interval, factor))
