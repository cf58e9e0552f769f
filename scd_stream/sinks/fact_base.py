"""The interface between a fact table and `apply` and `verify`.

Invariant: after every commit, each fact has the key of the row that the dimension's table holds for the fact's member
and time. So a fact's key is looked up in the transaction that writes the fact, and a transaction that changes a
member's intervals re-keys that member's facts. Both lock the fact table's checkpoint first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import msgspec

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.facts import Fact
from scd_stream.sinks.base import SinkCheckpoint

if TYPE_CHECKING:
    from scd_stream.sources.fact_rows import FactChange


class DimensionReference(NamedTuple):
    """One `[facts.<name>]` section, which gives a fact table one key column."""

    config: Config
    name: str

    @property
    def fact(self) -> Fact:
        return self.config.facts[self.name]

    @property
    def column(self) -> str:
        return self.config.get_fact_column(self.name)


@dataclass(frozen=True)
class FactTable:
    name: str
    primary_key: list[str]
    columns: dict[str, Column]
    topic: str | None
    references: list[DimensionReference]
    """One that reads another's keyed topic follows it. The first reads `topic`."""

    @property
    def key_columns(self) -> list[str]:
        return sorted(reference.column for reference in self.references)


class FactCheckpoint(msgspec.Struct, frozen=True):
    """Stored in the target as JSON."""

    topic_id: str
    offsets: dict[int, int]
    """By partition, the next offset to read."""
    key_columns: list[str]
    identity: str = ""
    """That of the dimension whose config names the topic."""


class FactSink(Protocol):
    """A fact table. Methods block and raise like those of `Sink`."""

    name: str

    def ensure_schema(self, schemas: list[list[DimensionSchema]]) -> None:
        """Create the table, or add its missing columns. `schemas` has the versions of each reference's dimension."""

    def read_checkpoint(self) -> FactCheckpoint | None: ...

    def read_dimension_checkpoints(self) -> list[SinkCheckpoint | None]:
        """Return the position of each reference's table, or None while that table cannot give facts their keys."""

    def write_changes(
        self, changes: Sequence[FactChange], checkpoints: tuple[FactCheckpoint | None, FactCheckpoint] | None
    ) -> bool:
        """Commit `changes`. `checkpoints` is the expected and the new one, as for `Sink.write_batch`."""

    def on_idle(self) -> None: ...


class WrongFactKey(NamedTuple):
    column: str
    """The key column, qualified by its table."""
    primary_key: list[Any]
    actual: int | None
    expected: int | None


class FactKeyReport(NamedTuple):
    problems: list[str]
    wrong_count: int
    examples: list[WrongFactKey]


@runtime_checkable
class FactKeyChecker(Protocol):
    """The `Sink` of a dimension with fact tables. Its writes keep their keys right."""

    def check_fact_keys(self, limit: int) -> FactKeyReport:
        """Compare each fact's key with the dimension's table, and list up to `limit` that differ."""
