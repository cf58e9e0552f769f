"""Formats values, times and messages for the templates."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup, escape

from scd_stream.common.timestamps import to_datetime

_MAX_INLINE_CHARACTERS = 100
_MESSAGE_TOKEN = re.compile(
    r"""(?<!\w)(?P<double_quoted>"(?:[^"\\]|\\.)*")
    | (?<!\w)b?'(?P<single_quoted>(?:[^'\\]|\\.)*)'(?!\w)
    | `(?P<name>[^`]+)`
    | Decimal\('(?P<number>[^']*)'\)
    | \b(?P<constant>True|False|None)(?=\ is\ |[],}])""",
    re.VERBOSE,
)
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def format_typed_value(value: Any) -> str:
    """Return the text that a user would type for a canonical value."""
    return value if isinstance(value, str) else json.dumps(value)


def format_time(time: datetime | int | str) -> str:
    """Format a time, epoch microseconds or ISO 8601 text in UTC, to the second."""
    if not isinstance(time, datetime):
        time = to_datetime(time) if isinstance(time, int) else datetime.fromisoformat(time)
    return time.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "seconds")


def truncate_text(text: str) -> str:
    if len(text) <= _MAX_INLINE_CHARACTERS:
        return text
    return f"{text[: _MAX_INLINE_CHARACTERS - 20]}… ({len(text):,} characters)"


def format_message(message: str) -> Markup:
    """Convert a message that was written for a terminal: names in backticks and Python literals become code."""
    parts: list[str] = []
    end = 0
    for match in _MESSAGE_TOKEN.finditer(message):
        text = match[match.lastgroup or 0]
        if match.lastgroup == "single_quoted":
            text = '"' + text.replace("\\'", "'").replace('"', '\\"') + '"'
        elif match.lastgroup == "constant":
            text = _JSON_CONSTANTS[text]
        parts += [escape(message[end : match.start()]), Markup("<code>{}</code>").format(text)]
        end = match.end()
    return Markup().join([*parts, escape(message[end:])])
