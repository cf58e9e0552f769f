"""The interface between the lakehouse sink and a table format: a list of Parquet files, with optimistic commits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scd_stream.sinks.base import SinkCheckpoint
from scd_stream.sinks.lakehouse.storage import Storage

IntArray = NDArray[np.int64]
NO_POSITIONS: IntArray = np.empty(0, np.int64)


class CommitConflictError(Exception):
    """Another writer has committed since the last `refresh`."""


class WriterState(msgspec.Struct, frozen=True, omit_defaults=True):
    """Committed with the rows as JSON, in a form that survives another engine's compaction and snapshot expiry."""

    checkpoint: SinkCheckpoint | None = None
    deleted_since: float | None = None
    """The Unix time since which live data files have held deleted rows."""
    locked_until: float = 0
    """The Unix time until which other writers wait, so that a long resync can commit."""


@dataclass(frozen=True, eq=False)
class DataFile:
    path: str
    size: int
    row_count: int
    """Includes the deleted rows."""
    key_range: tuple[int, int] | None
    """The minimum and maximum non-null surrogate key, if they are known."""
    deleted_positions: IntArray = field(default_factory=lambda: NO_POSITIONS)
    """Sorted and unique."""

    @property
    def live_row_count(self) -> int:
        return self.row_count - len(self.deleted_positions)


@dataclass(frozen=True)
class TableEdit:
    """One atomic commit."""

    state: WriterState
    added_files: Sequence[DataFile] = ()
    removed_files: Sequence[DataFile] = ()
    deleted_positions: Mapping[str, IntArray] = field(default_factory=dict)
    """By path, all deleted positions of each remaining file that has new ones. Empty if the purge interval is 0."""
    schema: pa.Schema | None = None
    """A new schema. It only appends columns, unless the edit removes every file."""


@dataclass(frozen=True)
class FileLimits:
    """A data file ends at whichever limit it reaches first."""

    max_rows: int
    max_bytes: int


class LakehouseTable(Protocol):
    """The attributes and methods refer to the table version that the last `refresh` loaded."""

    transient_errors: ClassVar[tuple[type[Exception], ...]]
    """The library's exceptions, besides OSError, after which a retry may succeed."""
    file_limits: FileLimits
    name: str
    schema: pa.Schema | None
    """None if the table does not exist. `storage` is then unset."""
    state: WriterState
    """Has no checkpoint if another engine has rolled the table back past it."""
    storage: Storage

    def refresh(self) -> None:
        """Load the latest version. Raises UsageError if the table uses an unsupported feature."""

    def create(self, schema: pa.Schema) -> None:
        """Create the table, unless another writer has just done so."""

    def assign_field_ids(self, schema: pa.Schema) -> pa.Schema:
        """Return the next `schema`, with the metadata that data files need for its new fields."""

    def list_files(self, key_name: str | None) -> list[DataFile]:
        """Return the live data files. `key_range` describes the column `key_name`."""

    def commit(self, edit: TableEdit, key_name: str) -> None:
        """Commit once, without a retry. Raises CommitConflictError."""

    def expire_versions(self, retention_seconds: float) -> None:
        """Delete the versions and files that were superseded over `retention_seconds` ago, and old orphan files."""
