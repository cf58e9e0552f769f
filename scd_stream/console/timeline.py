"""The time axis of a member's timeline chart."""

from datetime import datetime

from scd_stream.inspection.explain import RowVersion

_OPEN_END_WIDTH = 0.1
"""The fraction of the axis that follows the last timestamp. Only a row without an end extends into it."""


class TimelineAxis:
    def __init__(self, rows: list[RowVersion]) -> None:
        times = [
            datetime.fromisoformat(timestamp)
            for row in rows
            for timestamp in (row.start, row.end, *(entry.time for entry in row.observations))
            if timestamp
        ]
        self._start, self._duration = min(times), max(times) - min(times)

    def get_position(self, timestamp: str | None) -> float:
        """Return a fraction of the axis's width. None is the open end."""
        if timestamp is None:
            return 1
        if not self._duration:
            return 0
        return (datetime.fromisoformat(timestamp) - self._start) / self._duration * (1 - _OPEN_END_WIDTH)

    def format_ticks(self) -> list[str]:
        pattern = "%Y-%m-%d" if self._duration.days > 3 else "%Y-%m-%d %H:%M:%S"
        offsets = [self._duration * 0, self._duration / 2, self._duration] if self._duration else [self._duration]
        return [(self._start + offset).strftime(pattern) for offset in offsets]
