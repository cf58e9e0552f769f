"""The base class of all config sections, and validators for durations, timestamps, time zones, names and paths."""

import difflib
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

# Durations in microseconds.
SECOND = 1_000_000
DAY = 86_400 * SECOND
_MICROS_BY_UNIT = {"us": 1, "ms": 1000, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY}
_UNIT_BY_WORD = {"microsecond": "us", "millisecond": "ms", "second": "s", "minute": "m", "hour": "h", "day": "d"}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, settings: Any) -> Any:
        if isinstance(settings, dict):
            known_names = [field.alias or name for name, field in cls.model_fields.items()]
            for key in settings:
                if key not in known_names:
                    raise ValueError(f"unknown setting {key!r}. {suggest_name(key, known_names)}")
        return settings


def suggest_name(word: str, known_names: list[str]) -> str:
    close_matches = difflib.get_close_matches(word.lower(), known_names, n=1, cutoff=0.6)
    return f"Did you mean {close_matches[0]!r}?" if close_matches else f"Choose from: {', '.join(known_names)}."


def parse_duration(duration: str) -> int:
    """Return the microseconds in a duration such as "10ms", "7d" or "day"."""
    match = re.fullmatch(r"(\d{1,12})? ?([a-z]+)", duration.strip().lower())
    word = match[2] if match else ""
    unit = _MICROS_BY_UNIT.get(_UNIT_BY_WORD.get(word.removesuffix("s"), word))
    if not match or not unit:
        units = ", ".join(_MICROS_BY_UNIT)
        raise ValueError(f"{duration!r} is not a duration. Write a number and a unit ({units}), as in '60s'")
    return int(match[1] or 1) * unit


def _validate_duration(text: str) -> str:
    parse_duration(text)
    return text


def _validate_positive_duration(text: str) -> str:
    if not parse_duration(text):
        raise ValueError(f"{text!r} is a duration of zero. Write a positive one, such as '60s'")
    return text


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError(f"{name!r} is not a time zone. Use a name such as 'Europe/Zurich' or 'UTC'") from None
    return name


def _parse_timestamp(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=UTC)
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC)
    raise ValueError(f"{value!r} is not a date. Write one such as 1900-01-01 or 9999-12-31T00:00:00Z")


def _validate_column_name(name: str) -> str:
    if not name or re.search(r'[\x00-\x1f"\\]', name):
        raise ValueError(f"{name!r} is not a valid column name. Use one without quotes or backslashes")
    return name


def _validate_topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,199}", name):
        raise ValueError(f"{name!r} is not a valid topic name. Use up to 200 letters, digits, '.', '_' and '-'")
    return name


def get_config_directory(info: ValidationInfo) -> Path:
    """Return the directory that relative paths are resolved against."""
    directory: Path = (info.context or {}).get("config_directory", Path())
    return directory


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    return get_config_directory(info) / path.expanduser()


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Duration = Annotated[str, AfterValidator(_validate_duration)]
PositiveDuration = Annotated[str, AfterValidator(_validate_positive_duration)]
Zone = Annotated[str, AfterValidator(_validate_timezone)]
Timestamp = Annotated[datetime, BeforeValidator(_parse_timestamp)]
ColumnName = Annotated[str, AfterValidator(_validate_column_name)]
Topic = Annotated[str, AfterValidator(_validate_topic_name)]
LocalPath = Annotated[Path, AfterValidator(_resolve_path)]
OneOrMany = BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])
