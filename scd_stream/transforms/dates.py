"""Date and timestamp functions. The session time zone is always UTC."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from scd_stream.transforms.errors import EvaluationError
from scd_stream.transforms.intervals import MICROSECOND, MICROSECONDS_PER_DAY, Interval, convert_to_midnight
from scd_stream.transforms.numbers import EXACT
from scd_stream.transforms.overloads import Registry
from scd_stream.transforms.terms import Function

_EPOCH = datetime(1970, 1, 1)
type _Units = dict[str, Function]


def _convert_to_seconds(microseconds: int) -> Decimal:
    return Decimal(microseconds).scaleb(-6, EXACT)


def _get_remainder(value: int, modulus: int) -> int:
    return value % modulus if value >= 0 else -(-value % modulus)


def _get_interval_epoch(interval: Interval) -> Decimal:
    years = int(interval.months / 12)
    quarter_days = years * 1461 + 4 * (30 * (interval.months - 12 * years) + interval.days)
    return _convert_to_seconds(quarter_days * MICROSECONDS_PER_DAY // 4 + interval.microseconds)


_DATE_PARTS: _Units = {
    "century": lambda value: (value.year + 99) // 100,
    "decade": lambda value: value.year // 10,
    "year": lambda value: value.year,
    "isoyear": lambda value: value.isocalendar().year,
    "quarter": lambda value: (value.month + 2) // 3,
    "month": lambda value: value.month,
    "week": lambda value: value.isocalendar().week,
    "day": lambda value: value.day,
    "dow": lambda value: value.isoweekday() % 7,
    "isodow": lambda value: value.isoweekday(),
    "doy": lambda value: value.timetuple().tm_yday,
    "epoch": lambda value: (value - _EPOCH.date()).days * 86_400,
}
_TIMESTAMP_PARTS: _Units = _DATE_PARTS | {
    "hour": lambda value: value.hour,
    "minute": lambda value: value.minute,
    "second": lambda value: _convert_to_seconds(value.second * 1_000_000 + value.microsecond),
    "millisecond": lambda value: Decimal(value.second * 1_000_000 + value.microsecond).scaleb(-3, EXACT),
    "microsecond": lambda value: value.second * 1_000_000 + value.microsecond,
    "epoch": lambda value: _convert_to_seconds((value - _EPOCH) // MICROSECOND),
}
_INTERVAL_PARTS: _Units = {
    "year": lambda value: int(value.months / 12),
    "month": lambda value: _get_remainder(value.months, 12),
    "day": lambda value: value.days,
    "hour": lambda value: int(value.microseconds / 3_600_000_000),
    "minute": lambda value: int(_get_remainder(value.microseconds, 3_600_000_000) / 60_000_000),
    "second": lambda value: _convert_to_seconds(_get_remainder(value.microseconds, 60_000_000)),
    "epoch": _get_interval_epoch,
}
_TRUNCATIONS: _Units = {
    "century": lambda value: datetime((value.year - 1) // 100 * 100 + 1, 1, 1),
    "decade": lambda value: datetime(value.year // 10 * 10, 1, 1),
    "year": lambda value: datetime(value.year, 1, 1),
    "quarter": lambda value: datetime(value.year, (value.month - 1) // 3 * 3 + 1, 1),
    "month": lambda value: datetime(value.year, value.month, 1),
    "week": lambda value: convert_to_midnight(value) - timedelta(value.weekday()),
    "day": convert_to_midnight,
    "hour": lambda value: value.replace(minute=0, second=0, microsecond=0),
    "minute": lambda value: value.replace(second=0, microsecond=0),
    "second": lambda value: value.replace(microsecond=0),
    "millisecond": lambda value: value.replace(microsecond=value.microsecond // 1000 * 1000),
    "microsecond": lambda value: value,
}


def _get_unit_function(units: _Units, unit: str) -> Function:
    if function := units.get(unit) or units.get(unit.lower().removesuffix("s")):
        return function
    raise EvaluationError(f"the unit is not one of {', '.join(units)}")


def _add_unit_function(name: str, signature: str, units: _Units, convert: Function) -> None:
    FUNCTIONS.add(
        name,
        f"string, {signature}",
        lambda unit, value: convert(_get_unit_function(units, unit)(value)),
        validate=lambda unit, _: unit is None or _get_unit_function(units, unit),
    )


def _load_zone(name: str) -> ZoneInfo:
    try:
        # These two names resolve to the machine's own settings.
        if name not in ("localtime", "posixrules"):
            return ZoneInfo("UTC" if name == "utc" else name)
    except KeyError, ValueError, OSError:
        pass
    raise EvaluationError("the time zone is not an IANA name such as 'Europe/Oslo'")


def _validate_zone(name: str | None, _: object) -> None:
    if name is not None:
        _load_zone(name)


def _convert_to_local(zone_name: str, timestamp: datetime) -> datetime:
    return timestamp.replace(tzinfo=UTC).astimezone(_load_zone(zone_name)).replace(tzinfo=None, fold=0)


def _convert_to_utc(zone_name: str, local: datetime) -> datetime:
    """Of the two readings of a skipped or repeated local time, Postgres takes the later instant."""
    zone = _load_zone(zone_name)
    return max(local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)).replace(tzinfo=None)


FUNCTIONS = Registry()
for _type in ("timestamp", "local timestamp"):
    _add_unit_function("extract", f"{_type} -> decimal", _TIMESTAMP_PARTS, Decimal)
    _add_unit_function("date_part", f"{_type} -> float", _TIMESTAMP_PARTS, float)
    _add_unit_function("date_trunc", f"{_type} -> {_type}", _TRUNCATIONS, lambda value: value)
_add_unit_function("extract", "date -> decimal", _DATE_PARTS, Decimal)
_add_unit_function("extract", "interval -> decimal", _INTERVAL_PARTS, Decimal)
_add_unit_function("date_part", "interval -> float", _INTERVAL_PARTS, float)
FUNCTIONS.add("timezone", "string, timestamp -> local timestamp", _convert_to_local, _validate_zone)
FUNCTIONS.add("timezone", "string, local timestamp -> timestamp", _convert_to_utc, _validate_zone)
FUNCTIONS.add("date", "timestamp -> date", datetime.date)
FUNCTIONS.add("make_date", "int, int, int -> date", date)
FUNCTIONS.add("to_timestamp", "float -> timestamp", lambda seconds: _EPOCH + timedelta(seconds=seconds))
