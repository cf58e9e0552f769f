"""Commits data files and position deletes to an Iceberg table of format version 2.

The writer state is a table property, which compaction and snapshot expiry preserve. Each commit also adds a
snapshot and asserts its parent, which makes the update of the property a compare-and-set.
"""

# PyIceberg's models accept their field names, but mypy sees only the hyphenated aliases.
# mypy: disable-error-code="call-arg"

import posixpath
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import fs
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntry
from pyiceberg.table import update
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.types import LongType
from sqlalchemy.exc import OperationalError

from scd_stream.config.target import ORPHAN_AGE_SECONDS, Target, reveal_secrets
from scd_stream.sinks.base import SinkMode
from scd_stream.sinks.lakehouse import iceberg_schema, iceberg_snapshots
from scd_stream.sinks.lakehouse.errors import build_unsupported_error
from scd_stream.sinks.lakehouse.iceberg_deletes import read_delete_file, write_delete_file
from scd_stream.sinks.lakehouse.sink import LakehouseSink
from scd_stream.sinks.lakehouse.storage import Storage
from scd_stream.sinks.lakehouse.table import (
    NO_POSITIONS,
    CommitConflictError,
    DataFile,
    FileLimits,
    IntArray,
    TableEdit,
    WriterState,
)

_STATE_PROPERTY = "scd-stream.state"
_SEQUENCE_PROPERTY = "scd-stream.sequence-number"
"""That of the snapshot that committed the state. A current snapshot with a lower one means a rollback."""
_DELETE_METADATA_PROPERTY = "write.metadata.delete-after-commit.enabled"


class IcebergTable:
    """See `LakehouseTable` for the contract of each public method."""

    transient_errors: ClassVar[tuple[type[Exception], ...]] = (
        exceptions.AuthorizationExpiredError,
        exceptions.CommitStateUnknownException,
        exceptions.ServerError,
        exceptions.ServiceUnavailableError,
        exceptions.TooManyRequestsError,
        OperationalError,
    )
    file_limits = FileLimits(max_rows=1_000_000, max_bytes=128 << 20)

    def __init__(self, target: Target, mode: SinkMode) -> None:
        self.name, self._mode, self._properties = target.table, mode, reveal_secrets(target.catalog)
        self._catalog: Catalog | None = None
        self._delete_files: dict[str, dict[str, IntArray]] = {}
        """A cache of each live delete file's positions, by data file."""
        self.schema: pa.Schema | None = None
        self.state = WriterState()

    def close(self) -> None:
        if self._catalog:
            self._catalog.close()

    def refresh(self) -> None:
        self.schema, self.state = None, WriterState()
        scheme, _, database_file = self._properties.get("uri", "").partition(":///")
        if self._mode != "write" and scheme.startswith("sqlite") and not Path(database_file).exists():
            return  # Opening the catalog would create its file.
        try:
            self._table = table = self._get_catalog().load_table(self.name)
        except exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError:
            return
        if table.format_version != 2:
            raise build_unsupported_error(self.name, f"format version {table.format_version}")
        if not all(spec.is_unpartitioned() for spec in table.specs().values()):
            raise build_unsupported_error(self.name, "a partition spec")
        self.schema, self.storage = iceberg_schema.to_arrow_schema(table.schema()), self._open_storage()
        self._entries: list[ManifestEntry] | None = None
        snapshot = table.current_snapshot()
        if snapshot and (snapshot.sequence_number or 0) >= int(table.properties.get(_SEQUENCE_PROPERTY, 0)):
            self.state = msgspec.json.decode(table.properties.get(_STATE_PROPERTY, "{}"), type=WriterState)

    def create(self, schema: pa.Schema) -> None:
        catalog, namespace = self._get_catalog(), Catalog.namespace_from(self.name)
        try:
            if not catalog.namespace_exists(namespace):
                catalog.create_namespace(namespace)
        except Exception:  # A SQL catalog reports a concurrent creation as a constraint violation.
            if not catalog.namespace_exists(namespace):
                raise
        with suppress(exceptions.TableAlreadyExistsError):
            catalog.create_table(self.name, schema, properties={"format-version": "2"})

    def assign_field_ids(self, schema: pa.Schema) -> pa.Schema:
        return iceberg_schema.assign_field_ids(schema, self._table.metadata.last_column_id)

    def list_files(self, key_name: str | None) -> list[DataFile]:
        key_id = self._table.schema().find_field(key_name).field_id if key_name else -1
        entries = self._get_entries()
        deleted_positions: defaultdict[str, list[IntArray]] = defaultdict(list)
        for positions_by_path in self._delete_files.values():
            for path, positions in positions_by_path.items():
                deleted_positions[path].append(positions)
        files = []
        for file in (entry.data_file for entry in entries if entry.data_file.content == DataFileContent.DATA):
            minimum, maximum = ((bounds or {}).get(key_id) for bounds in (file.lower_bounds, file.upper_bounds))
            key_range = (_decode_key(minimum), _decode_key(maximum)) if minimum and maximum else None
            positions = reduce(np.union1d, deleted_positions[file.file_path] or [NO_POSITIONS])
            files.append(DataFile(file.file_path, file.file_size_in_bytes, file.record_count, key_range, positions))
        return files

    def commit(self, edit: TableEdit, key_name: str) -> None:
        table, entries = self._table, self._get_entries()
        schema = iceberg_schema.build_next_schema(edit.schema, table.metadata) if edit.schema else table.schema()
        key_field = schema.find_field(key_name)
        key_size = 8 if key_field.field_type == LongType() else 4
        added_files = []
        for file in edit.added_files:
            bounds = {}
            if file.key_range:  # No other column has bounds, so that manifests hold no value that could be erased.
                minimum, maximum = (key.to_bytes(key_size, "little", signed=True) for key in file.key_range)
                bounds[key_field.field_id] = minimum, maximum
            added_files.append(
                iceberg_snapshots.build_file_record(DataFileContent.DATA, file.path, file.size, file.row_count, bounds)
            )
        removed_paths = {file.path for file in edit.removed_files}
        unchanged_paths = {entry.data_file.file_path for entry in entries} - removed_paths - set(edit.deleted_positions)
        removed_paths |= {path for path, targets in self._delete_files.items() if unchanged_paths.isdisjoint(targets)}
        for data_path, positions in edit.deleted_positions.items():
            added_files.append(write_delete_file(self.storage, data_path, positions))
            self._delete_files[added_files[-1].file_path] = {data_path: positions}
        snapshot = iceberg_snapshots.write_snapshot(table, self.storage, schema, entries, added_files, removed_paths)
        properties = {
            _STATE_PROPERTY: msgspec.json.encode(edit.state).decode(),
            _SEQUENCE_PROPERTY: str(snapshot.sequence_number),
            _DELETE_METADATA_PROPERTY: table.properties.get(_DELETE_METADATA_PROPERTY, "true"),
        }
        updates: list[update.TableUpdate] = []
        if edit.schema:
            if schema not in table.metadata.schemas:
                updates.append(update.AddSchemaUpdate(schema=schema))
            updates.append(update.SetCurrentSchemaUpdate(schema_id=schema.schema_id))
        branch = table.refs().get(MAIN_BRANCH)
        branch_settings = (
            branch.model_dump(by_alias=False, exclude={"snapshot_id", "snapshot_ref_type"}) if branch else {}
        )
        updates += [
            update.AddSnapshotUpdate(snapshot=snapshot),
            update.SetSnapshotRefUpdate(
                ref_name=MAIN_BRANCH, type=SnapshotRefType.BRANCH, snapshot_id=snapshot.snapshot_id, **branch_settings
            ),
            update.SetPropertiesUpdate(updates=properties),
        ]
        self._commit_once(updates)

    def expire_versions(self, retention_seconds: float) -> None:
        table, storage, now = self._table, self.storage, time.time()
        if table.properties.get("gc.enabled", "true").lower() == "false":
            return
        snapshots = sorted(table.snapshots(), key=lambda snapshot: (snapshot.timestamp_ms, snapshot.sequence_number))
        expired_ids = {
            snapshot.snapshot_id
            for snapshot, successor in pairwise(snapshots)
            if successor.timestamp_ms / 1000 <= now - retention_seconds
        } - {reference.snapshot_id for reference in table.refs().values()}
        retained_paths = self._list_paths(snapshot for snapshot in snapshots if snapshot.snapshot_id not in expired_ids)
        paths = self._list_paths(snapshot for snapshot in snapshots if snapshot.snapshot_id in expired_ids)
        if expired_ids:
            self._commit_once([update.RemoveSnapshotsUpdate(snapshot_ids=sorted(expired_ids))])
        for directory in (storage.data_directory, iceberg_snapshots.get_metadata_directory(table)):
            paths.update(
                path
                for path, modification_time in storage.list_files(directory).items()
                if storage.is_own_file(path) and modification_time < now - ORPHAN_AGE_SECONDS
            )
        # Names are unique. A listing may spell a live file's directory differently, as in `s3a://` for `s3://`.
        retained_names = set(map(posixpath.basename, retained_paths))
        for path in paths:
            if posixpath.basename(path) not in retained_names:
                storage.delete_file(path)

    def _commit_once(self, updates: list[update.TableUpdate]) -> None:
        """A PyIceberg transaction would retry on top of the other writer's commit, and so write a batch twice."""
        table, metadata = self._table, self._table.metadata
        parent = table.current_snapshot()
        requirements = (
            update.AssertTableUUID(uuid=metadata.table_uuid),
            update.AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=parent.snapshot_id if parent else None),
            update.AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
        )
        try:
            new_metadata = table.catalog.commit_table(table, requirements, tuple(updates)).metadata
        except exceptions.CommitFailedException:
            raise CommitConflictError from None
        except ValueError, exceptions.BadRequestError:
            # The requirements do not cover a commit to another branch, or a concurrent expiry.
            if table.catalog.load_table(self.name).metadata_location != table.metadata_location:
                raise CommitConflictError from None
            raise
        if new_metadata.properties.get(_DELETE_METADATA_PROPERTY, "").lower() == "true":
            retained_files = {entry.metadata_file for entry in new_metadata.metadata_log}
            for entry in metadata.metadata_log:
                if entry.metadata_file not in retained_files:
                    self.storage.delete_file(entry.metadata_file)

    def _get_catalog(self) -> Catalog:
        if not self._catalog:
            properties = dict(self._properties)
            self._catalog = load_catalog(properties.pop("name", None), **properties)
            iceberg_snapshots.set_request_timeout(self._catalog)
        return self._catalog

    def _open_storage(self) -> Storage:
        file_io = PyArrowFileIO(self._table.io.properties)  # These include the credentials that the catalog vends.

        def resolve(location: str) -> tuple[fs.FileSystem, str]:
            scheme, netloc, path = file_io.parse_location(location, file_io.properties)
            return file_io.fs_by_scheme(scheme, netloc), path

        return Storage(resolve, f"{self._table.location_provider().data_path}/", str(self._table.metadata.table_uuid))

    def _get_entries(self) -> list[ManifestEntry]:
        """Return the live files of the current snapshot, and load its delete files."""
        if self._entries is None:
            snapshot, file_io = self._table.current_snapshot(), self._table.io
            manifests = snapshot.manifests(file_io) if snapshot else []
            entries = [entry for manifest in manifests for entry in manifest.fetch_manifest_entry(file_io)]
            delete_files = {}
            for file in (entry.data_file for entry in entries):
                if file.content == DataFileContent.EQUALITY_DELETES:
                    raise build_unsupported_error(self.name, "equality deletes")
                if file.file_format != FileFormat.PARQUET:
                    raise build_unsupported_error(self.name, f"{file.file_format.name} files")
                if file.content == DataFileContent.POSITION_DELETES:
                    path = file.file_path
                    delete_files[path] = self._delete_files.get(path) or read_delete_file(self.storage, path)
            self._entries, self._delete_files = entries, delete_files
        return self._entries

    def _list_paths(self, snapshots: Iterable[Snapshot]) -> set[str]:
        """Return every file that `snapshots` need."""
        paths, file_io = set(), self._table.io
        for snapshot in snapshots:
            paths.add(snapshot.manifest_list)
            for manifest in snapshot.manifests(file_io):
                if manifest.manifest_path not in paths:
                    paths.add(manifest.manifest_path)
                    paths.update(entry.data_file.file_path for entry in manifest.fetch_manifest_entry(file_io))
        return paths


@contextmanager
def open_iceberg_sink(target: Target, mode: SinkMode) -> Iterator[LakehouseSink]:
    with closing(IcebergTable(target, mode)) as table:
        yield LakehouseSink(table, target)


def _decode_key(bound: bytes) -> int:
    return int.from_bytes(bound, "little", signed=True)
