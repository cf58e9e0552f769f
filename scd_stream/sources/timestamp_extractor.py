"""Extracts an event's time and sequence from the fields `source.time` and `source.sequence`."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final
from zoneinfo import ZoneInfo

from scd_stream.common.clock import get_current_micros
from scd_stream.common.limits import MAX_KEY_BYTES
from scd_stream.common.timestamps import EPOCH, MICROSECOND, format_timestamp, to_micros
from scd_stream.config import Column
from scd_stream.config.base import DAY
from scd_stream.config.history import Source
from scd_stream.errors import UsageError
from scd_stream.model.observation import LogPosition
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import MISSING, Cells
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.values.converters import build_converter
from scd_stream.values.scalars import BINARY, MAX_INT, MIN_INT, ConversionError, is_number, to_decimal, truncate_repr
from scd_stream.values.temporal import build_timestamp_parser

# Leaves room to convert to any zone, truncate to a day or a week, and step back one unit for an inclusive end.
MIN_EVENT_TIME: Final = to_micros(datetime(1, 2, 1, tzinfo=UTC))
_MAX_FORMATTABLE_TIME = to_micros(datetime.max.replace(tzinfo=UTC))


def build_missing_time_error() -> UsageError:
    return UsageError("These rows have no time of their own. Pass --as-of TIME, or set source.time in the config.")


def list_ordering_fields(source: Source) -> list[str]:
    return [field for field in (source.time, *source.sequence_fields) if field]


def _get_utc_offset(timezone: str, time: int, fold: int | None = None) -> int:
    local = (EPOCH + time * MICROSECOND).astimezone(ZoneInfo(timezone))
    return ((local if fold is None else local.replace(fold=fold)).utcoffset() or timedelta()) // MICROSECOND


@lru_cache(maxsize=16_384)
def _has_clock_change(timezone: str, day: int) -> bool:
    return _get_utc_offset(timezone, day * DAY) != _get_utc_offset(timezone, (day + 2) * DAY)


class TimestampExtractor:
    """`setting` is the name of the time field's setting, for error messages."""

    def __init__(self, source: Source, row_mapper: RowMapper, as_of: int | None, setting: str = "source.time") -> None:
        self.field, self._setting, self._as_of = source.time, setting, as_of
        self.sequence_field = next(iter(source.sequence_fields), None)
        self._max_time, self._timezone = 0, source.timezone
        self.has_zone = source.timezone != "UTC"
        self._parse_time = build_timestamp_parser(source.timezone, source.time_unit, None, "source.time_unit")
        if source.time:
            self._time_cell_index = row_mapper.layout.cell_indexes[source.time]
            # A field that is also a column is read as that column is.
            column = row_mapper.layout.find_column(source.time, "timestamp", "date") or Column(type="timestamp")
            unit = source.time_unit or column.unit
            self._decode_time = row_mapper.decoders.build_decoder(source.time, column.model_copy(update={"unit": unit}))
            self._parse_time = build_timestamp_parser(source.timezone, unit, column.format, "source.time_unit")
            self._other_zone_parsers = [
                build_timestamp_parser(zone, unit, column.format) for zone in ("UTC", "Etc/GMT-1")
            ]
        self._to_text, self._sequence_readers = build_converter(Column(), source.timezone), []
        for field in source.sequence_fields:
            # In a list, a numeric field may follow a hexadecimal one.
            is_typed = isinstance(source.sequence, list) and row_mapper.layout.find_column(field, "int", "decimal")
            decode, is_text = row_mapper.decoders.build_decoder(field, Column()), source.sequence_as_text
            self._sequence_readers.append(
                (field, row_mapper.layout.cell_indexes[field], decode, is_text and not is_typed)
            )

    def validate_time(self, time: int) -> int:
        if not MIN_EVENT_TIME <= time <= self._max_time:
            self._max_time = get_current_micros() + DAY
            if time < MIN_EVENT_TIME:
                raise DecodeError(
                    "bad_time", "the event's time is before February of the year 1. Fix the source row.", self.field
                )
            if time > self._max_time:
                time_text = format_timestamp(min(time, _MAX_FORMATTABLE_TIME))
                remedy = "Check the source's clock, and the time's unit."
                raise DecodeError(
                    "future_time", f"the event's time, {time_text}, is more than a day ahead. {remedy}", self.field
                )
        return time

    def resolve_time(self, time: int | None) -> int:
        """Validate `time`, or return the default time if it is None."""
        if time is None:
            return self.get_default_time()
        return time if MIN_EVENT_TIME <= time <= self._max_time else self.validate_time(time)

    def extract_event_time(self, cells: Cells) -> int | None:
        """Return the validated value of the time field, or None if it is missing or null."""
        time = self._extract_unvalidated_time(cells)
        return None if time is None else self.validate_time(time)

    def get_clock_shift(self, cells: Cells, time: int) -> int:
        """If the time field is a local time that occurs twice, return the shift to its second occurrence, or else 0."""
        if not _has_clock_change(self._timezone, time // DAY) or self.try_extract_event_time(cells) != time:
            return 0
        value = cells[self._time_cell_index]
        value = self._decode_time(value) if self._decode_time else value
        if len({parse(value) for parse in self._other_zone_parsers}) == 1:
            return 0  # It has an offset of its own.
        return _get_utc_offset(self._timezone, time) - _get_utc_offset(self._timezone, time, fold=1)

    def extract_snapshot_row_time(self, cells: Cells) -> int | None:
        """Return a snapshot row's own time, if readable. A future time is accepted, so that no clock affects it."""
        try:
            time = self._extract_unvalidated_time(cells)
        except DecodeError:
            return None
        return None if time is None or time < MIN_EVENT_TIME else time

    def _extract_unvalidated_time(self, cells: Cells) -> int | None:
        if not self.field:
            return None
        value = cells[self._time_cell_index]
        if value is None or value is MISSING:
            return None
        try:
            instant = self._parse_time(self._decode_time(value) if self._decode_time else value)
        except ConversionError as error:
            raise DecodeError("bad_time", f"{self.field}: {error}", self.field) from None
        return (instant - EPOCH) // MICROSECOND

    def try_extract_event_time(self, cells: Cells) -> int | None:
        try:
            return self.extract_event_time(cells)
        except DecodeError:
            return None

    def get_default_time(self) -> int:
        """Return `as_of` for input without a time. Raises DecodeError if that is not set."""
        if self._as_of is not None:
            return self._as_of
        if self.field:
            remedy = f"Send it, or fix {self._setting}."
            raise DecodeError("bad_time", f"the time field {self.field!r} is missing or null. {remedy}", self.field)
        raise DecodeError("bad_time", "the event has no time of its own. Pass --as-of TIME, or set source.time.")

    def extract_position(self, cells: Cells | None, default: LogPosition, required: bool = True) -> LogPosition:
        """Return the value of the sequence field, or `default` if `source.sequence` is not set."""
        if not self.sequence_field:
            return default
        if cells is None:
            return None
        positions = []
        for field, cell_index, decode, is_text in self._sequence_readers:
            value = cells[cell_index]
            if value is MISSING and required:
                remedy = "Send it, or fix source.sequence."
                raise DecodeError("bad_sequence", f"the field {field!r} is missing. {remedy}", field)
            try:
                is_null = value is None or value is MISSING
                positions.append(None if is_null else self._to_position(decode(value) if decode else value, is_text))
            except ConversionError as error:
                raise DecodeError("bad_sequence", f"{field}: {error}", field) from None
        return positions[0] if len(positions) == 1 else _join_positions(positions)

    def _to_position(self, value: Any, is_text: bool) -> LogPosition:
        if not is_text:
            if type(value) is int and MIN_INT <= value <= MAX_INT:
                return value
            if type(value) in (int, float, Decimal) or (type(value) is str and is_number(value)):
                return _to_sequence_number(value)
            if isinstance(value, date) or (type(value) is str and value[4:5] == value[7:8] == "-"):
                return to_micros(self._parse_time(value))
        text: str = bytes(value).hex() if isinstance(value, BINARY) else self._to_text(value)
        if len(text) > MAX_KEY_BYTES:
            raise ConversionError(
                f"{truncate_repr(value)} is over {MAX_KEY_BYTES:,} characters long. Choose a shorter field."
            )
        return text


def _join_positions(positions: list[LogPosition]) -> LogPosition:
    """Return text that sorts as `positions` do under `get_position_sort_key`. It is stored: do not change it."""
    if all(position is None for position in positions):
        return None
    parts = []
    for position in positions:
        if position is None or isinstance(position, str):
            parts.append("0" if position is None else f"2{position}")
        else:
            whole = math.floor(position)
            fraction = f"{position - whole:.17f}"[1:] if position != whole else ""
            parts.append(f"1{whole - MIN_INT:020}{fraction}")
    return "\x01".join(parts)


def _to_sequence_number(value: Any) -> int | float:
    digits = to_decimal(value)
    if not MIN_INT <= Decimal(digits) <= MAX_INT:
        raise ConversionError(
            f"{truncate_repr(value)} does not fit 64 bits. If its width is fixed, set source.sequence_as_text."
        )
    return float(digits) if "." in digits else int(digits)
