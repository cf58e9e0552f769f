"""The interface between a target table and `apply`, `verify` and `check`.

Invariant: the table's rows are the dimension's rows at its checkpoint. So a sink commits rows and checkpoint
atomically, and only if the stored checkpoint is still the one that the write was computed from. A lock and an
optimistic commit both satisfy this.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import msgspec

from scd_stream.backends.change_reader import ChangeOffset
from scd_stream.config import DimensionSchema
from scd_stream.errors import ScdError
from scd_stream.sinks.target_layout import ComparableRow, TargetLayout

MAX_SURROGATE_KEY = 2**63 - 1
SinkMode = Literal["read", "write", "check"]
"""`read` and `check` must create nothing. `check` also accepts a missing database that `write` would create."""


class RowRejectedError(ScdError):
    """The table cannot store a row. The message identifies the row by surrogate key, and contains no row value."""


class SinkCheckpoint(msgspec.Struct, frozen=True):
    """Stored in the target as JSON."""

    position: ChangeOffset
    schema_version: int = msgspec.field(name="config")
    """The version of the dimension schema under which the rows were written."""


@dataclass(frozen=True)
class SinkBatch:
    """Deletes, followed by upserts by surrogate key. No key occurs twice in `rows`."""

    deleted_keys: Sequence[int | None] = ()
    """None selects the rows whose surrogate key is null, which only another writer can have inserted."""
    rows: Sequence[ComparableRow] = ()


@dataclass(frozen=True)
class TableDescription:
    exists: bool
    missing_columns: list[str]
    """The published columns that the table lacks: all of them, if it does not exist."""
    max_key: int = MAX_SURROGATE_KEY
    """The largest value that the surrogate key column holds."""


@dataclass(frozen=True)
class TableScan:
    """The checkpoint and the rows of one committed version of the table. A missing column reads as null."""

    checkpoint: SinkCheckpoint | None
    rows: Iterator[ComparableRow]


@dataclass(frozen=True)
class RowReplacement:
    """The writes that make a scanned table equal to the dimension at `checkpoint`. `batches` can exceed memory.

    Their deletes precede their upserts, and no key is upserted twice.
    """

    batches: Iterable[SinkBatch]
    checkpoint: SinkCheckpoint


class Sink(Protocol):
    """A target table. Other processes may write to it concurrently through their own sinks.

    Every method blocks. Calls never overlap, but may come from different threads. Any method can raise OutageError
    for a transient failure, after which the caller opens a new sink, or UsageError for a wrong config or table.
    `schemas` is the list of the dimension's schema versions, oldest first.
    """

    name: str
    """Identifies the table in messages, so it must contain no secret."""
    layout: TargetLayout
    """Set by `describe_table` and `ensure_schema`. Call one of them before scanning or writing rows."""

    def describe_table(self, schemas: list[DimensionSchema]) -> TableDescription:
        """Read the table's columns, without changing the table."""

    def ensure_schema(self, schemas: list[DimensionSchema]) -> None:
        """Create the table, or add and rename columns to match `schemas[-1]`. Idempotent."""

    def check_compatibility(self, schemas: list[DimensionSchema], samples: Mapping[str, Collection[Any]]) -> list[str]:
        """Predict `ensure_schema` and `write_batch` without changing the table, and return warnings.

        `samples` has non-null canonical values by column name. Raises UsageError if `apply` would fail.
        """

    def is_empty(self) -> bool:
        """Return whether the table has no rows or does not exist."""

    def read_checkpoint(self) -> SinkCheckpoint | None:
        """Return the last committed checkpoint of any writer, or None if there is none."""

    def scan_rows(self) -> AbstractContextManager[TableScan]:
        """Open a consistent scan, in any row order. The caller uses no other method until the block ends."""

    def scan_superseded_rows(self, surrogate_keys: Collection[int]) -> Iterator[ComparableRow]:
        """Yield the old versions of these rows, and any removed rows, that the sink's own files still hold."""

    def write_batch(
        self, batch: SinkBatch, expected_checkpoint: SinkCheckpoint, new_checkpoint: SinkCheckpoint
    ) -> bool:
        """Compare and set: commit `batch` and `new_checkpoint` atomically, even if `batch` is empty.

        Returns False, with nothing written, if the stored checkpoint is not `expected_checkpoint`.
        Raises RowRejectedError, with nothing written, if a value would be rejected, rounded or truncated.
        """

    def replace_rows(self, plan_replacement: Callable[[TableScan], RowReplacement]) -> None:
        """Scan the table, and commit the replacement that `plan_replacement` returns for that scan, atomically.

        No other writer's commit may fall between the scan and this commit. A sink either holds a lock, or calls
        `plan_replacement` again with a new scan after a conflict. If the callback or its `batches` raise, nothing is
        written. Raises RowRejectedError like `write_batch`.
        """

    def on_idle(self) -> None:
        """Release anything that blocks other processes, and do any maintenance that is due.

        Called whenever a poll of `changes` returns nothing, and at the end of a run.
        """
