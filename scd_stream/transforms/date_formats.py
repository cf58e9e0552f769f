"""`to_char`, `to_date` and `to_timestamp` with Postgres's template patterns. Names are always English."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from scd_stream.transforms.errors import EvaluationError
from scd_stream.transforms.limits import check_pattern_length
from scd_stream.transforms.overloads import Registry
from scd_stream.transforms.terms import Function

_MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTH_NUMBERS = {name[:length].upper(): index for index, name in enumerate(_MONTHS, 1) for length in (3, None)}
# Each pattern's padded width and its value. A longer pattern precedes its prefixes.
_PATTERNS: dict[str, tuple[int, Function]] = {
    "YYYY": (4, lambda value: value.year),
    "IYYY": (4, lambda value: value.isocalendar().year),
    "YY": (2, lambda value: value.year % 100),
    "MONTH": (9, lambda value: _MONTHS[value.month - 1]),
    "MON": (3, lambda value: _MONTHS[value.month - 1][:3]),
    "MM": (2, lambda value: value.month),
    "DAY": (9, lambda value: _DAYS[value.weekday()]),
    "DY": (3, lambda value: _DAYS[value.weekday()][:3]),
    "DDD": (3, lambda value: value.timetuple().tm_yday),
    "DD": (2, lambda value: value.day),
    "D": (1, lambda value: value.isoweekday() % 7 + 1),
    "ID": (1, lambda value: value.isoweekday()),
    "IW": (2, lambda value: value.isocalendar().week),
    "WW": (2, lambda value: (value.timetuple().tm_yday + 6) // 7),
    "Q": (1, lambda value: (value.month + 2) // 3),
    "HH24": (2, lambda value: value.hour),
    "HH12": (2, lambda value: value.hour % 12 or 12),
    "HH": (2, lambda value: value.hour % 12 or 12),
    "MI": (2, lambda value: value.minute),
    "SS": (2, lambda value: value.second),
    "MS": (3, lambda value: f"{value.microsecond // 1000:03}"),
    "US": (6, lambda value: f"{value.microsecond:06}"),
    "AM": (2, lambda value: "PM" if value.hour >= 12 else "AM"),
    "PM": (2, lambda value: "PM" if value.hour >= 12 else "AM"),
}
_INPUT_COMPONENTS = {
    "YYYY": "year", "YY": "year", "MONTH": "month", "MON": "month", "MM": "month", "DD": "day",
    "HH24": "hour", "MI": "minute", "SS": "second", "MS": "microsecond", "US": "microsecond",
}  # fmt: skip
_match_token = re.compile(
    rf'"([^"\\]*)"|(?!SSSS|IDDD|YYY(?!Y)|Y,YYY)(FM)?({"|".join(_PATTERNS)})|([^a-z"\\]|T(?![HMZ])|T(?=HH)|Z)',
    re.IGNORECASE | re.ASCII,
).match


def _split_template(template: str) -> Iterator[tuple[str, str, bool]]:
    """Yields a literal or a pattern, the other being empty, and whether the pattern has the prefix FM."""
    check_pattern_length(template)
    index = 0
    while index < len(template):
        if not (match := _match_token(template, index)):
            raise EvaluationError(
                f"the template has a pattern other than {', '.join(_PATTERNS)}; put literal text in double quotes"
            )
        yield match[1] or match[4] or "", match[3] or "", bool(match[2])
        index = match.end()


def _build_formatter(literal: str, pattern: str, is_unpadded: bool) -> Function:
    if not pattern:
        return lambda value: literal
    width, get_value = _PATTERNS[pattern.upper()]
    width = 0 if is_unpadded else width
    if isinstance(get_value(datetime.min), int):
        return lambda value: str(get_value(value)).zfill(width)
    convert_case = str.upper if pattern.isupper() else str.lower if pattern.islower() else str
    return lambda value: convert_case(get_value(value)).ljust(width)


@lru_cache(maxsize=256)
def _compile_output_template(template: str) -> list[Function]:
    return [_build_formatter(*token) for token in _split_template(template)]


def _format_timestamp(timestamp: datetime, template: str) -> str:
    return "".join([format_token(timestamp) for format_token in _compile_output_template(template)])


@lru_cache(maxsize=256)
def _compile_input_template(template: str) -> tuple[re.Pattern[str], list[str]]:
    source, patterns = "", []
    for literal, spelling, _ in _split_template(template):
        if not (pattern := spelling.upper()):
            source += "".join(re.escape(char) if char.isalnum() else "[^a-z0-9]" for char in literal)
            continue
        if pattern not in _INPUT_COMPONENTS:
            raise EvaluationError(f"the input template has a pattern other than {', '.join(_INPUT_COMPONENTS)}")
        patterns.append(pattern)
        # Possessive quantifiers keep the match linear.
        source += rf" *+({'[a-z]' if pattern.startswith('MON') else r'\d'}{{1,{_PATTERNS[pattern][0]}}}+)"
    return re.compile(source, re.IGNORECASE | re.ASCII), patterns


def _parse_timestamp(text: str, template: str) -> datetime:
    regex, patterns = _compile_input_template(template)
    # As in Postgres, text after the template is ignored. A further digit would mean a truncated number.
    match = regex.match(text)
    if not match or text[match.end() : match.end() + 1].isdigit():
        raise EvaluationError("a string does not match the date template")
    components = {"year": 1, "month": 1, "day": 1}
    for pattern, token in zip(patterns, match.groups(), strict=True):
        if pattern.startswith("MON"):
            number = _MONTH_NUMBERS.get(token.upper(), 0)
        else:
            number = int(token.ljust(6, "0") if pattern in ("MS", "US") else token)
        if pattern == "YY":
            number += 2000 if number < 70 else 1900
        components[_INPUT_COMPONENTS[pattern]] = number
    return datetime(**components, tzinfo=None)


def _validate_input_template(_: object, template: str | None) -> None:
    _compile_input_template(template or "")


FUNCTIONS = Registry()
_add = FUNCTIONS.add
_add("to_char", "timestamp, string -> string", _format_timestamp, lambda _, text: _compile_output_template(text or ""))
_add("to_date", "string, string -> date", lambda *texts: _parse_timestamp(*texts).date(), _validate_input_template)
_add("to_timestamp", "string, string -> timestamp", _parse_timestamp, _validate_input_template)
