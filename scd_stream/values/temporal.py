"""Dates, timestamps and times of day in canonical form."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Any, Final
from zoneinfo import ZoneInfo

from msgspec import to_builtins

from scd_stream.common.timestamps import EPOCH, MICROSECOND
from scd_stream.values.date_spellings import format_iso, match_unambiguous_date
from scd_stream.values.scalars import ConversionError, is_number, to_decimal, truncate_repr

MIN_TIMESTAMP: Final = datetime.min.replace(tzinfo=UTC)
MAX_TIMESTAMP: Final = datetime.max.replace(tzinfo=UTC)
WALL_EPOCH: Final = datetime(1970, 1, 1)
NANOS_PER_UNIT: Final = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
INTERVAL_UNIT_SECONDS: Final = (31_557_600, 2_629_800, 86_400, 3600, 60, 1)
"""From years to seconds. Debezium counts a month as a twelfth of 365.25 days."""
is_zero_date = re.compile(r"\d{4}-(?:00-\d\d|\d\d-00)(?!\d)", re.ASCII).match
"""MySQL allows a zero month or day, and Debezium treats such a date like 0000-00-00."""
_EXCESS_FRACTION_DIGITS = re.compile(r"(?<=\d[.,:]\d{6})\d+")
_FRACTION_DIRECTIVE = re.compile(r"[.,:]%f")
_INFINITIES = {"infinity": MAX_TIMESTAMP, "+infinity": MAX_TIMESTAMP, "-infinity": MIN_TIMESTAMP}
# Postgres's driver marks infinity with numbers near the ends of 64 bits, whatever the unit.
_INFINITE_COUNT = 9_223_372_036_800_000_000


class ZeroDateError(ConversionError):
    """A column reads it as null, since that is what Debezium sends for it."""


def from_epoch_count(count: int | Decimal, unit: str, epoch: datetime = EPOCH) -> datetime:
    """Return `epoch` plus `count` units. Pass WALL_EPOCH for a wall-clock time."""
    if not -_INFINITE_COUNT < count < _INFINITE_COUNT:
        return MAX_TIMESTAMP if count > 0 else MIN_TIMESTAMP
    try:
        return epoch + MICROSECOND * (int(count * NANOS_PER_UNIT[unit]) // 1000)
    except OverflowError:
        raise ConversionError(
            f"{truncate_repr(count)} {unit} since 1970 is outside the years 1 to 9999. Check the unit."
        ) from None


def build_timestamp_parser(
    timezone: str, unit: str | None = None, pattern: str | None = None, unit_setting: str = "the column's `unit`"
) -> Callable[[Any], datetime]:
    """Build a parser that returns a datetime in UTC."""
    zone: tzinfo = UTC if timezone == "UTC" else ZoneInfo(timezone)

    def parse(value: Any) -> datetime:
        timestamp = value if type(value) is datetime else _parse_datetime(value, unit, pattern, unit_setting)
        if timestamp.tzinfo is UTC:
            return timestamp
        if timestamp.tzinfo is None:
            is_infinite = timestamp.year in (1, 9999) and timestamp in (datetime.min, datetime.max)
            timestamp = datetime.combine(timestamp, timestamp.time(), UTC if is_infinite else zone)
        try:
            return timestamp.astimezone(UTC)
        except OverflowError:
            return MAX_TIMESTAMP if timestamp.year > 1 else MIN_TIMESTAMP

    return parse


def build_timestamp_converter(timezone: str, unit: str | None, pattern: str | None) -> Callable[[Any], Any]:
    parse_timestamp = build_timestamp_parser(timezone, unit, pattern)

    def convert(value: Any) -> Any:
        try:
            return to_builtins(parse_timestamp(value))
        except ZeroDateError:
            return None

    return convert


def build_date_converter(unit: str | None, pattern: str | None) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if type(value) is date:
            return to_builtins(value)  # Faster than `isoformat`.
        if type(value) is str and len(value) in (8, 10) and not pattern:
            try:
                return to_builtins(date.fromisoformat(value))
            except ValueError:
                pass  # `_parse_datetime` reports the error.
        try:
            timestamp = _parse_datetime(value, unit, pattern, "the column's `format` (such as '%Y%m%d'), or its `unit`")
        except ZeroDateError:
            return None
        if timestamp.time() != time.min and timestamp.replace(tzinfo=None) != datetime.max:
            raise ConversionError(f'{truncate_repr(value)} has a time of day. Give the column type = "timestamp".')
        return timestamp.date().isoformat()

    return convert


def _parse_by_pattern(text: str, pattern: str) -> datetime:
    """Like `strptime`, but `%f` matches any number of digits. A fraction may also be absent, with its mark."""
    try:
        return datetime.strptime(text, pattern)
    except ValueError:
        if "%f" not in pattern:
            raise
    truncated_text = _EXCESS_FRACTION_DIGITS.sub("", text)
    if truncated_text != text:
        return datetime.strptime(truncated_text, pattern)
    return datetime.strptime(text, _FRACTION_DIRECTIVE.sub("", pattern))


def _parse_datetime(value: Any, unit: str | None, pattern: str | None, unit_setting: str) -> datetime:
    value_type = type(value)
    if pattern and (value_type is str or (value_type is int and not unit and value.bit_length() < 64)):
        try:
            return _parse_by_pattern(str(value).strip(), pattern)
        except ValueError:
            pass  # The same column comes in ISO 8601 from an export or another source.
    # Only with its dashes or its T is text safely ISO 8601: Python reads 1701011012345 as a day in 1701.
    if value_type is str and (value[4:5] == "-" or value[8:9] == "T"):
        try:
            return datetime.fromisoformat(value)
        except ValueError:
            pass
    if isinstance(value, date):
        return datetime.combine(value, value.timetz() if isinstance(value, datetime) else time.min)
    if value_type in (int, float, Decimal) or (value_type is str and is_number(value)):
        if not unit:
            raise ConversionError(
                f"{truncate_repr(value)} is a number, and no schema says what it counts. Set "
                f"{unit_setting}: s, ms, us or ns."
            )
        return from_epoch_count(value if value_type is int else Decimal(to_decimal(value)), unit)
    if value_type is str and value != value.strip():
        return _parse_datetime(value.strip(), unit, pattern, unit_setting)
    if value_type is str and (infinity := _INFINITIES.get(value.lower())):
        return infinity
    if value_type is str and is_zero_date(value):
        raise ZeroDateError(f"{truncate_repr(value)} is MySQL's zero date, which is not a time. Fix the source row.")
    if pattern:
        raise ConversionError(
            f"{truncate_repr(value)} does not match {pattern!r}. Fix the value, or the column's `format`."
        )
    if value_type is str and (match := match_unambiguous_date(value)):
        with suppress(ValueError):
            return datetime.fromisoformat(format_iso(match, match["day"], match["month"]))
    raise ConversionError(
        f"{truncate_repr(value)} is not a date in ISO 8601. Fix the value, or set the column's `format`."
    )


def format_time_of_day(value: time | timedelta) -> str:
    """Format a time or an interval as Postgres does. A time with an offset is converted to UTC."""
    suffix = ""
    if isinstance(value, time):
        offset = value.utcoffset()
        suffix = "" if offset is None else "Z"
        since_midnight = datetime.combine(WALL_EPOCH, value, None) - WALL_EPOCH
        value = (since_midnight - (offset or timedelta())) % timedelta(days=1)
    seconds, fraction = divmod(abs(value) // MICROSECOND, 10**6)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}".rstrip("0").rstrip(".")
    return f"{'-' if value < timedelta() else ''}{text}{suffix}"


def format_temporal(value: date | time | timedelta) -> str:
    """Format a date or time for a `string` or `json` column."""
    if isinstance(value, time | timedelta):
        return format_time_of_day(value)
    if isinstance(value, datetime):
        value = datetime.combine(value, value.timetz())
        value = _to_utc(value) if value.tzinfo else value
    return str(to_builtins(value))


_to_utc = build_timestamp_parser("UTC")
