"""Counters of a shard's inputs, outputs and rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import msgspec

from scd_stream.model.member_state import INFERRED_FLAG, Row

Counts = dict[str, dict[str, int]]


@dataclass
class ProcessingCounters:
    outcomes: Counter[str] = field(default_factory=Counter)
    """By outcome. Every input has exactly one."""
    outputs: Counter[str] = field(default_factory=Counter)
    invalid: Counter[str] = field(default_factory=Counter)
    """By reason."""
    versioned: Counter[str] = field(default_factory=Counter)
    """New versions, by changed column."""
    members: Counter[str] = field(default_factory=Counter)
    """For a snapshot: the members `present` before it, `deletable` by it, and `drifted` from it."""
    causes: Counter[str] = field(default_factory=Counter)
    """Invalid inputs, by reason and column."""

    @classmethod
    def from_counts(cls, counts: Counts) -> Self:
        return cls(**{name: Counter(values) for name, values in counts.items()})

    def to_counts(self) -> Counts:
        return {name: dict(+counter) for name, counter in vars(self).items() if counter}

    def add(self, other: ProcessingCounters) -> Self:
        for total, counter in zip(vars(self).values(), vars(other).values(), strict=True):
            for name, count in counter.items():
                total[name] += count
        return self

    @property
    def input_count(self) -> int:
        return self.outcomes.total()


class ShardCounters(msgspec.Struct, gc=False):
    """One shard's totals. They are stored: only add fields, with defaults."""

    next_key: int
    member_count: int = msgspec.field(default=0, name="heads")
    row_count: int = msgspec.field(default=0, name="rows")
    current_count: int = msgspec.field(default=0, name="current")
    inferred_count: int = msgspec.field(default=0, name="inferred")
    """The number of current rows that are inferred."""

    def count_last_row(self, row: Row | None, sign: int = 1) -> None:
        """Count (`sign` 1) or uncount (`sign` -1) the last row of a member."""
        if row and row.end is None:
            self.current_count += sign
            self.inferred_count += sign if row.flags & INFERRED_FLAG else 0
