"""Decodes the logical types `io.debezium.time.Structured*`, which hold a date or time as a struct."""

from datetime import date, datetime, time, timedelta, timezone
from typing import Any, Final

from scd_stream.values.scalars import ConversionError, truncate_repr
from scd_stream.values.temporal import INTERVAL_UNIT_SECONDS

_DATE_FIELDS = {"year", "month", "day"}
_TIME_FIELDS = ("hour", "minute", "second")
_DURATION_FIELDS = ("years", "months", "days", "hours", "minutes", "seconds")
_INFINITIES: Final = {"POSITIVE_INFINITY": (date.max, datetime.max), "NEGATIVE_INFINITY": (date.min, datetime.min)}


def decode_structured_time(value: Any) -> Any:
    """Recognize the struct by its fields, so it needs no schema. Return None for MySQL's zero date."""
    if type(value) is not dict:
        return value
    try:
        if value.keys() >= _DATE_FIELDS:
            return _decode_date(value)
        if value.keys() >= {*_TIME_FIELDS, "nanos"}:
            return _decode_time(value)
        if value.keys() >= {*_DURATION_FIELDS, "nanos"}:
            counts = (int(value[field] or 0) for field in _DURATION_FIELDS)
            seconds = sum(count * unit for count, unit in zip(counts, INTERVAL_UNIT_SECONDS, strict=True))
            return timedelta(seconds=seconds, microseconds=(value["nanos"] or 0) // 1000)
    except LookupError, TypeError, ValueError, ArithmeticError:
        raise ConversionError(
            f"{truncate_repr(value)} is not a date or time in the years 1 to 9999. Fix the source row."
        ) from None
    return value


def _decode_date(value: dict[str, Any]) -> date | None:
    has_time = "hour" in value
    if special_value := value.get("specialValue"):
        return _INFINITIES[special_value][has_time]
    if 0 in (value["month"], value["day"]):
        return None
    day = date(value["year"], value["month"], value["day"])
    return datetime.combine(day, _decode_time(value)) if has_time else day


def _decode_time(value: dict[str, Any]) -> time:
    offset = value.get("offsetSeconds")
    zone = None if offset is None else timezone(timedelta(seconds=offset))
    return time(value["hour"], value["minute"], value["second"], (value["nanos"] or 0) // 1000, zone)
