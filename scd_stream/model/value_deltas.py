"""Reverse deltas: the values of an earlier row or observation, stored as their differences from a later one."""

from itertools import compress, count
from operator import ne
from typing import Any

from scd_stream.model.observation import Values

ValueDelta = dict[int, Any]
"""The earlier values, by column index."""
_last_comparison: tuple[Values, Values, list[int]] = (), (), []


def find_differences(earlier: Values, later: Values) -> list[int]:
    """Return the indexes at which two tuples of one length differ. The caller must not modify the result.

    The last result is cached by identity, since the log, the transition and the closed row compare the same tuples.
    """
    global _last_comparison
    last_earlier, last_later, indexes = _last_comparison
    if earlier is not last_earlier or later is not last_later:
        indexes = list(compress(count(), map(ne, earlier, later)))  # noqa: B912
        _last_comparison = earlier, later, indexes
    return indexes


def compute_delta(earlier: Values, later: Values) -> ValueDelta:
    return {index: earlier[index] for index in find_differences(earlier, later)}


def apply_delta(delta: ValueDelta, later: Values) -> Values:
    """Return the earlier values."""
    values = list(later)
    for index, value in delta.items():
        values[index] = value
    return tuple(values)
