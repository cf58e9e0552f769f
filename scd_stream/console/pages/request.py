"""The query string of a page, and the URLs of its links."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qs, urlencode

from scd_stream.common.timestamps import to_micros
from scd_stream.console.formatting import format_typed_value
from scd_stream.console.monitor import DimensionMonitor
from scd_stream.errors import ScdError, UsageError
from scd_stream.values.converters import ConversionError
from scd_stream.values.temporal import build_timestamp_parser

PAGE_SIZE = 50


class NotFoundError(ScdError):
    """The URL names a dimension, a row or a job that does not exist."""


class PageRequest:
    def __init__(self, monitors: dict[str, DimensionMonitor], path: str, query_string: str) -> None:
        self.monitors, self.path = monitors, path
        self._fields = parse_qs(query_string, keep_blank_values=True)
        self.monitor = monitors.get(self.get_text("dimension")) or next(iter(monitors.values()))
        """That of the parameter `dimension`, or else the first."""

    def require_dimension(self) -> None:
        if (name := self.get_text("dimension")) and name not in self.monitors:
            raise NotFoundError(f"This console has no dimension {name}. It has {', '.join(self.monitors)}.")

    def get_texts(self, name: str) -> list[str]:
        return self._fields.get(name, [])

    def get_text(self, name: str) -> str:
        return self._fields.get(name, [""])[0]

    def parse_integer(self, name: str, label: str) -> int | None:
        if not (text := self.get_text(name).strip()):
            return None
        if not re.fullmatch("-?[0-9]{1,19}", text):
            raise UsageError(f"{label}: {text!r:.100} is not an integer. Enter only digits.")
        return int(text)

    def parse_page_number(self, item_count: int, page_size: int = PAGE_SIZE) -> int:
        """Return the parameter `page`, limited to the pages that exist. The first is 1."""
        return max(min(self.parse_integer("page", "Page") or 1, -(-item_count // page_size)), 1)

    def parse_time(self, name: str, label: str) -> int | None:
        """Return epoch microseconds. A time without an offset is in UTC, like all times that the pages show."""
        if not (text := self.get_text(name).strip()):
            return None
        try:
            return to_micros(build_timestamp_parser("UTC")(text))
        except ConversionError:
            raise UsageError(f"{label}: {text!r:.100} is not a time. Enter one such as 2024-03-01 09:00.") from None

    def build_url(self, path: str, **fields: Any) -> str:
        """Return a URL within this dimension. A field that is None or empty is omitted."""
        if len(self.monitors) > 1:
            fields = {"dimension": self.monitor.config.name} | fields
        query = urlencode({name: value for name, value in fields.items() if value not in (None, "")}, doseq=True)
        return f"{path}?{query}" if query else path

    def build_changed_url(self, **fields: Any) -> str:
        return self.build_url(self.path, **self._fields | fields)

    def build_member_url(self, key_values: Iterable[Any], **fields: Any) -> str:
        return self.build_url("/member", key=list(map(format_typed_value, key_values)), **fields)
