"""The stream's invalid input, counted by reason and column for `status`. It holds no row values."""

from collections.abc import Iterable, Mapping

from scd_stream.config.base import parse_duration
from scd_stream.model.observation import InvalidInput
from scd_stream.model.shard_metadata import CauseCount, CauseCounts

_RETENTION_MICROS = parse_duration("7d")
"""A cause that has not occurred for this long is dropped."""


def describe_cause(invalid: InvalidInput) -> str:
    return f"{invalid.reason} in column {invalid.column}" if invalid.column else invalid.reason


def add_causes(stored: CauseCounts, counts: Mapping[str, int], now: int) -> CauseCounts:
    return merge_causes([stored, {cause: CauseCount(count, now, now) for cause, count in counts.items()}], now)


def merge_causes(parts: Iterable[CauseCounts], now: int) -> CauseCounts:
    merged: CauseCounts = {}
    for part in parts:
        for cause, added in part.items():
            if now - added.last_time < _RETENTION_MICROS:
                total = merged.setdefault(cause, CauseCount(0, added.first_time, added.last_time))
                total.count += added.count
                total.first_time = min(total.first_time, added.first_time)
                total.last_time = max(total.last_time, added.last_time)
    return merged
