"""Allocates surrogate keys. A shard's keys are `shard_count` apart, so shards need no coordination."""

from collections.abc import Container

from scd_stream.model.counters import ShardCounters
from scd_stream.model.member_state import Row


class KeyAllocator:
    def __init__(self, counters: ShardCounters, shard_count: int, reserved_keys: Container[int]) -> None:
        self._counters, self._stride, self._reserved_keys = counters, shard_count, reserved_keys

    def allocate_key(self, row: Row) -> Row:
        """Assign the next free key to `row`, count it as a new row, and return it."""
        counters = self._counters
        while counters.next_key in self._reserved_keys:
            counters.next_key += self._stride
        row.surrogate_key = counters.next_key
        counters.next_key += self._stride
        counters.row_count += 1
        return row

    def advance_next_key(self, min_key: int) -> None:
        """Raise the next key to at least `min_key`, by a multiple of the stride."""
        distance = min_key - self._counters.next_key
        if distance > 0:
            self._counters.next_key += -(-distance // self._stride) * self._stride
