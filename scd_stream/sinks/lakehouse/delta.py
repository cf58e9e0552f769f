"""Commits data files to a Delta table, through the public API of deltalake.

The writer state is a JSON file under `_scd_stream/`, which VACUUM ignores. The table's application transaction
version names the current file, so the two commit atomically, and log checkpoints and OPTIMIZE preserve it. A table
property would instead make every commit conflict with other writers, and stop streaming readers.
"""

import json
import math
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.fs import DeltaStorageHandler
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import fs, parquet

from scd_stream.config.target import ORPHAN_AGE_SECONDS, Target, reveal_secrets
from scd_stream.sinks.base import SinkMode
from scd_stream.sinks.lakehouse.errors import build_unsupported_error, redact_urls
from scd_stream.sinks.lakehouse.sink import LakehouseSink
from scd_stream.sinks.lakehouse.storage import Storage
from scd_stream.sinks.lakehouse.table import CommitConflictError, DataFile, FileLimits, TableEdit, WriterState

_APPLICATION_ID = "scd-stream"
_STATE_DIRECTORY = "_scd_stream/"
_RANDOM_BITS = 31
"""A state id is the table version of its commit, followed by these bits, which distinguish racing writers."""
_HOUR_SECONDS = 3600
_WRITE_BUFFER_BYTES = 64 << 20
"""Larger than any one write, which Arrow would pass on as a buffer object. deltalake's streams take only bytes."""
_SUPPORTED_WRITER_FEATURES = {"appendOnly", "invariants", "deletionVectors", "changeDataFeed", "timestampNtz"}


class DeltaLakeTable:
    """See `LakehouseTable` for the contract of each public method."""

    transient_errors: ClassVar[tuple[type[Exception], ...]] = (CommitFailedError,)
    file_limits = FileLimits(max_rows=100_000, max_bytes=16 << 20)
    """Small, because a commit rewrites each file that has a changed row."""

    def __init__(self, target: Target) -> None:
        self._url, self._options = target.url.get_secret_value(), reveal_secrets(target.storage)
        self.name = redact_urls(self._url)
        self.schema: pa.Schema | None = None
        self.state = WriterState()

    def refresh(self) -> None:
        try:
            self._table = DeltaTable(self._url, storage_options=self._options)
        except TableNotFoundError:
            self.schema, self.state = None, WriterState()
            return
        self._require_supported_features()
        self.schema = pa.schema(field.remove_metadata() for field in pa.schema(self._table.schema().to_arrow()))
        self.storage = self._open_storage()
        self._state_id = self._table.transaction_version(_APPLICATION_ID) or 0
        self.state = self._read_state()

    def create(self, schema: pa.Schema) -> None:
        try:
            DeltaTable.create(
                self._url,
                schema,
                configuration={"delta.checkpointInterval": "10"} | _build_retention_properties(0),
                storage_options=self._options,
                commit_properties=CommitProperties(max_commit_retries=0),
            )
        except DeltaError:
            if not DeltaTable.is_deltatable(self._url, self._options):
                raise

    def assign_field_ids(self, schema: pa.Schema) -> pa.Schema:
        return schema

    def list_files(self, key_name: str | None) -> list[DataFile]:
        actions = pa.table(self._table.get_add_actions(flatten=True))
        min_name, max_name, deleted_name = f"min.{key_name}", f"max.{key_name}", "deletion_vector.cardinality"
        names = {"path", "size_bytes", "num_records", min_name, max_name, deleted_name}
        files = []
        for action in actions.select(list(names.intersection(actions.column_names))).to_pylist():
            path, row_count = action["path"], action.get("num_records")
            if action.get(deleted_name) is not None:
                raise build_unsupported_error(self.name, "deletion vectors")
            if "%" in path or ":" in path:
                raise build_unsupported_error(self.name, "a data file with an absolute or escaped path")
            if row_count is None:
                with self.storage.open_input(path) as stream:
                    row_count = parquet.read_metadata(stream).num_rows
            minimum, maximum = action.get(min_name), action.get(max_name)
            key_range = None if minimum is None or maximum is None else (minimum, maximum)
            files.append(DataFile(path, action["size_bytes"], row_count, key_range))
        return files

    def commit(self, edit: TableEdit, key_name: str) -> None:
        assert self.schema
        if edit.schema and list(edit.schema)[: len(self.schema)] == list(self.schema):
            fields = Schema.from_arrow(edit.schema).fields[len(self.schema) :]
            self._commit_once(lambda properties: self._table.alter.add_columns(fields, commit_properties=properties))
            return
        state_id = (self._table.version() + 1) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        with self.storage.open_output(_get_state_path(state_id)) as stream:
            stream.write(msgspec.json.encode(edit.state))
        now_ms = int(time.time() * 1000)
        actions: list[AddAction | RemoveAction] = [
            AddAction(file.path, file.size, {}, now_ms, True, _format_statistics(file, key_name))
            for file in edit.added_files
        ]
        if not edit.schema:  # An overwrite removes every file itself.
            actions += (RemoveAction(file.path, True, now_ms, file.size, {}) for file in edit.removed_files)
        mode, schema = ("overwrite", edit.schema) if edit.schema else ("append", self._table.schema())
        self._commit_once(
            lambda properties: self._table.create_write_transaction(
                actions, mode, schema, commit_properties=properties
            ),
            [Transaction(_APPLICATION_ID, state_id)],
        )

    def expire_versions(self, retention_seconds: float) -> None:
        table, storage = self._table, self.storage
        retention_hours = math.ceil(retention_seconds / _HOUR_SECONDS)
        settings = _build_retention_properties(retention_hours)
        if not settings.items() <= table.metadata().configuration.items():
            self._commit_once(
                lambda properties: table.alter.set_table_properties(settings, commit_properties=properties)
            )
        # A real VACUUM would add two commits, and a full one would delete files that are not the table's.
        expired_paths = set(table.vacuum(retention_hours, dry_run=True, enforce_retention_duration=False))
        orphan_hours = max(retention_hours, ORPHAN_AGE_SECONDS // _HOUR_SECONDS)
        orphan_paths = set(table.vacuum(orphan_hours, dry_run=True, enforce_retention_duration=False, full=True))
        # A reader that has just loaded the previous version still needs its state file.
        oldest_state_path = _get_state_path(max((self._state_id >> _RANDOM_BITS) - 2, 0) << _RANDOM_BITS)
        creation_time = (table.metadata().created_time or math.inf) / 1000
        for path, modification_time in storage.list_files("").items():
            # If `apply` has not run for a day, the log no longer records the other engines' files that it removed.
            is_table_file = storage.is_own_file(path) or (
                path.startswith("part-") and modification_time > creation_time
            )
            is_old_state = path.startswith(_STATE_DIRECTORY) and path < oldest_state_path
            if path in expired_paths or (path in orphan_paths and is_table_file) or is_old_state:
                storage.delete_file(path)

    def _commit_once(
        self, operation: Callable[[CommitProperties], Any], transactions: list[Transaction] | None = None
    ) -> None:
        """By default, deltalake would retry on top of the other writer's commit."""
        version = self._table.version()
        try:
            operation(CommitProperties(max_commit_retries=0, app_transactions=transactions))
        except DeltaError:
            if DeltaTable(self._url, storage_options=self._options).version() != version:
                raise CommitConflictError from None
            raise

    def _open_storage(self) -> Storage:
        table_id = str(self._table.metadata().id)
        if "://" not in self._url:
            return Storage(lambda path: (fs.LocalFileSystem(), str(Path(self._url, path))), "", table_id)
        filesystem = fs.PyFileSystem(DeltaStorageHandler(self._url, self._options))
        return Storage(lambda path: (filesystem, path), "", table_id, _WRITE_BUFFER_BYTES)

    def _read_state(self) -> WriterState:
        # RESTORE rolls back the rows, but not the transaction version.
        later_commit_count = self._table.version() - (self._state_id >> _RANDOM_BITS)
        later_commits = islice(self._table.history(later_commit_count), later_commit_count)
        if self._state_id and all(commit.get("operation") != "RESTORE" for commit in later_commits):
            with suppress(FileNotFoundError), self.storage.open_input(_get_state_path(self._state_id)) as stream:
                return msgspec.json.decode(stream.read(), type=WriterState)
        return WriterState()

    def _require_supported_features(self) -> None:
        """The low-level commit does not check the rows of its files, or map their columns."""
        metadata = self._table.metadata()
        features = set(self._table.protocol().writer_features or ()) - _SUPPORTED_WRITER_FEATURES
        if metadata.partition_columns:
            raise build_unsupported_error(self.name, "partition columns")
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        if any(name.startswith("delta.constraints.") for name in metadata.configuration):
            features.add("checkConstraints")
        if metadata.configuration.get("delta.appendOnly") == "true":
            features.add("appendOnly")
        if features:
            raise build_unsupported_error(self.name, f"the feature {min(features)}")


def open_delta_sink(target: Target, mode: SinkMode) -> AbstractContextManager[LakehouseSink]:
    return nullcontext(LakehouseSink(DeltaLakeTable(target), target))


def _get_state_path(state_id: int) -> str:
    return f"{_STATE_DIRECTORY}{state_id:020}.json"


def _format_statistics(file: DataFile, key_name: str) -> str:
    """Only the surrogate key has bounds, so that the log holds no value that could be erased."""
    bounds = zip(("minValues", "maxValues"), file.key_range or (), strict=False)
    return json.dumps({"numRecords": file.row_count} | {name: {key_name: key} for name, key in bounds})


def _build_retention_properties(retention_hours: int) -> dict[str, str]:
    """The log must record a removed file for longer than the file is kept."""
    interval = f"interval {max(2 * retention_hours, ORPHAN_AGE_SECONDS // _HOUR_SECONDS)} hours"
    return {"delta.deletedFileRetentionDuration": interval, "delta.logRetentionDuration": interval}
