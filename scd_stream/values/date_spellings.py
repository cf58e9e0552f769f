"""Converts common date spellings to ISO 8601."""

import re
from datetime import date
from functools import partial

_compile = partial(re.compile, flags=re.ASCII | re.IGNORECASE)
_TIME_OF_DAY = (
    r"(?:(?:,? +|T)(?P<hour>\d\d?):(?P<minute>\d\d)(?P<seconds>:\d\d(?:[.,]\d+)?)?"
    r"(?: ?(?P<meridiem>[ap])m)?(?: ?(?P<offset>Z|UTC|[+-]\d\d(?::?\d\d)?))?)?"
)
AMBIGUOUS_DATE = _compile(r"(?P<first>\d\d?)([/.-]) ?(?P<second>\d\d?)\2 ?(?P<year>\d{4})" + _TIME_OF_DAY)
_UNAMBIGUOUS_DATES = [
    _compile(r"(?P<year>\d{4})[/.-](?P<month>\d\d?)[/.-](?P<day>\d\d?)" + _TIME_OF_DAY),
    _compile(r"(?P<day>\d\d?)[ -](?P<month>[a-z]{3,9})\.?[ -](?P<year>\d{4})" + _TIME_OF_DAY),
    _compile(r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})" + _TIME_OF_DAY),
]
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905


def match_unambiguous_date(text: str) -> re.Match[str] | None:
    """Match a date whose text alone gives the groups `day` and `month`."""
    return next((match for pattern in _UNAMBIGUOUS_DATES if (match := pattern.fullmatch(text))), None)


def format_iso(match: re.Match[str], day: str, month: str) -> str:
    """Raises ValueError, whose message follows the quoted text, if there is no such date or time."""
    month_numbers = (number for number, name in enumerate(_MONTHS, 1) if name.startswith(month.lower()))
    hour, meridiem = int(match["hour"] or 0), (match["meridiem"] or "").lower()
    try:
        text = date(int(match["year"]), int(month) if month.isdigit() else next(month_numbers, 0), int(day)).isoformat()
    except ValueError:
        raise ValueError("is not a valid date. Fix it, or set the column's `format`.") from None
    if not match["hour"]:
        return text
    if meridiem:
        if not 1 <= hour <= 12:
            raise ValueError("is not a valid 12-hour time. Write an hour from 1 to 12.")
        hour = hour % 12 + 12 * (meridiem == "p")
    offset = (match["offset"] or "").upper().replace("UTC", "Z")
    return f"{text}T{hour:02}:{match['minute']}{match['seconds'] or ''}{offset}"
