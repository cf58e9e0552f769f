"""Chooses a restored dimension's first surrogate key, above the keys that were published after the backup.

The dimension that published them may be gone, so the choice cannot depend on it. Instead the first key is a reading
of a clock that advances by a million keys a second. A dimension uses keys more slowly than that on average, so the
clock stays ahead of the original and of every earlier restore, whichever backup that started from.
"""

from typing import NamedTuple

from scd_stream.backup.archive import Manifest
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import GuardError, UsageError
from scd_stream.sinks.base import MAX_SURROGATE_KEY
from scd_stream.sinks.registry import open_sink

_CLOCK_START_MICROS = 1_767_225_600_000_000  # 2026-01-01.
_CLOCK_PERIOD = 10**15
"""A dimension whose keys are above the clock's reading continues in a later period."""
_MIN_FREE_KEYS = 10**12
"""A key column is narrow if it cannot hold this many keys after the clock's reading."""
_NARROW_GAP_DIVISOR = 8
_MIN_NARROW_GAP = 1_000_000


class NextKey(NamedTuple):
    value: int
    notice: str | None = None
    """The assumption under which `value` is safe, if it is not a reading of the clock."""


def compute_clock_key(unused_key: int, backup_time: int, now: int) -> int:
    """Return the first reading of the clock above the keys from `unused_key` on that `now` can have seen."""
    lower_bound = unused_key + max(now - backup_time, 0)
    return lower_bound + (now - _CLOCK_START_MICROS - lower_bound) % _CLOCK_PERIOD


def choose_next_key(
    config: Config, manifest: Manifest, schemas: list[DimensionSchema], now: int, requested_key: int | None
) -> NextKey:
    """Read the target's key column, unless `requested_key` is set. Raises GuardError if it leaves no safe gap."""
    unused_key = max(manifest.next_key, config.keys.start)
    if requested_key is not None:
        if not unused_key <= requested_key <= MAX_SURROGATE_KEY - _MIN_FREE_KEYS:
            raise UsageError(
                f"--next-key: expected a key from {unused_key}, the backup's first unused one, to "
                f"{MAX_SURROGATE_KEY - _MIN_FREE_KEYS}, found {requested_key}."
            )
        return NextKey(requested_key)
    clock_key = compute_clock_key(unused_key, manifest.time, now)
    if not _has_target_table(config, schemas):
        return NextKey(clock_key)
    with open_sink(config, "read") as sink:
        max_key = sink.describe_table(schemas).max_key
        if clock_key + _MIN_FREE_KEYS <= max_key:
            return NextKey(clock_key)
        with sink.scan_rows() as scan:
            unused_key = max(unused_key, max((row[0] + 1 for row in scan.rows if type(row[0]) is int), default=0))
    gap = (max_key - unused_key) // _NARROW_GAP_DIVISOR
    problem = f"The key column of {sink.name}, or of its fact tables, holds keys only up to {max_key:,}"
    if gap < _MIN_NARROW_GAP:
        raise GuardError(
            f"target: {problem}, and keys below {unused_key:,} are used. That leaves no safe gap for the keys that "
            "were published after the backup. Alter the column to a 64-bit type, or pass --next-key with a key above "
            "all of them."
        )
    return NextKey(
        unused_key + gap, f"{problem}, so the {gap:,} keys after those of the table and the backup are skipped."
    )


def _has_target_table(config: Config, schemas: list[DimensionSchema]) -> bool:
    if config.target is None:
        return False
    with open_sink(config, "check") as sink:
        return sink.describe_table(schemas).exists
