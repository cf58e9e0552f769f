"""Turns changed surrogate keys and new data files into one commit, which also compacts the table."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from msgspec import structs

from scd_stream.sinks.lakehouse.compaction import choose_files_to_rewrite
from scd_stream.sinks.lakehouse.data_files import DataFileWriter, read_data_file
from scd_stream.sinks.lakehouse.key_index import KeyIndex
from scd_stream.sinks.lakehouse.table import (
    NO_POSITIONS,
    CommitConflictError,
    DataFile,
    IntArray,
    LakehouseTable,
    TableEdit,
    WriterState,
)
from scd_stream.sinks.lakehouse.table_schema import SchemaPlan, convert_rows


class Committer:
    """Each method commits once on the table's loaded version, and raises CommitConflictError if that is stale."""

    def __init__(self, table: LakehouseTable, key_name: str, purge_interval_seconds: float) -> None:
        self._table, self._key_name, self._key_index = table, key_name, KeyIndex()
        self._purge_interval_seconds = purge_interval_seconds

    def create_writer(self, schema: pa.Schema) -> DataFileWriter:
        return DataFileWriter(self._table.storage, schema, self._key_name, self._table.file_limits)

    def is_purge_due(self, deleted_since: float | None) -> bool:
        return deleted_since is not None and time.time() - deleted_since >= self._purge_interval_seconds

    def commit_rows(
        self, state: WriterState, keys: IntArray = NO_POSITIONS, added_files: Sequence[DataFile] = ()
    ) -> None:
        """Delete the rows that have one of the sorted `keys`, add `added_files`, and store `state`."""
        table = self._table
        assert table.schema
        files = table.list_files(self._key_name)
        matches = self._key_index.find_positions(table.storage, files, table.schema.field(self._key_name), keys)
        deleted_positions = {}
        for index, file in enumerate(files):
            if file.path in matches:
                positions = np.union1d(file.deleted_positions, matches[file.path])
                if len(positions) > len(file.deleted_positions):
                    files[index], deleted_positions[file.path] = replace(file, deleted_positions=positions), positions
        deleted_since = state.deleted_since or time.time()
        removed_files = choose_files_to_rewrite(files, table.file_limits, self.is_purge_due(deleted_since))
        for file in removed_files:
            deleted_positions.pop(file.path, None)
        has_deleted_rows = any(len(file.deleted_positions) for file in set(files) - set(removed_files))
        state = structs.replace(state, deleted_since=deleted_since if has_deleted_rows else None)
        self._rewrite_and_commit(TableEdit(state, added_files, removed_files, deleted_positions), lambda rows: rows)

    def commit_schema(self, plan: SchemaPlan) -> None:
        """Adding a column changes only metadata. Any other change rewrites every file in the same commit."""
        table = self._table
        assert table.schema
        plan = replace(plan, schema=table.assign_field_ids(plan.schema))
        only_appends = list(plan.schema)[: len(table.schema)] == list(table.schema)
        edit = TableEdit(table.state, removed_files=[] if only_appends else table.list_files(None), schema=plan.schema)
        self._rewrite_and_commit(edit, lambda rows: convert_rows(rows, plan, self._key_name))

    def _rewrite_and_commit(self, edit: TableEdit, convert: Callable[[pa.Table], pa.Table]) -> None:
        """Copy the live rows of `edit.removed_files` to new files, and commit those with `edit`."""
        table = self._table
        writer = self.create_writer(edit.schema or table.schema)
        try:
            for file in edit.removed_files:
                if file.live_row_count:
                    for rows in read_data_file(table.storage, file.path, table.schema, file.deleted_positions):
                        writer.write(convert(rows))
            rewritten_files = writer.finish()
        except Exception:
            writer.delete_files()
            raise
        edit = replace(edit, added_files=[*edit.added_files, *rewritten_files])
        try:
            table.commit(edit, self._key_name)
        except CommitConflictError:
            # A client that retries a request after a lost response can conflict with its own commit.
            table.refresh()
            if not table.schema or {file.path for file in edit.added_files}.isdisjoint(
                file.path for file in table.list_files(None)
            ):
                writer.delete_files()
                raise
