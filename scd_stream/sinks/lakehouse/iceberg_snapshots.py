"""Writes Iceberg snapshots with position deletes. PyIceberg's table API can only rewrite whole data files.

This is the only module that depends on PyIceberg's internals, which is why its minor version is pinned.
"""

# PyIceberg's models accept their field names, but mypy sees only the hyphenated aliases.
# mypy: disable-error-code="call-arg"

from collections.abc import Sequence
from functools import partial

from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Snapshot, SnapshotSummaryCollector, Summary, update_snapshot_summaries
from pyiceberg.typedef import Record

from scd_stream.sinks.lakehouse.storage import Storage

_REQUEST_TIMEOUT_SECONDS = 60


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return super()._meta | {"content": "deletes"}


def set_request_timeout(catalog: Catalog) -> None:
    """PyIceberg has no such setting, and by default waits for a REST catalog's response indefinitely."""
    if isinstance(catalog, RestCatalog):
        session = catalog._session
        session.request = partial(session.request, timeout=_REQUEST_TIMEOUT_SECONDS)  # type: ignore[method-assign]


def build_file_record(
    content: DataFileContent, path: str, size: int, row_count: int, bounds: dict[int, tuple[bytes, bytes]]
) -> DataFile:
    """`bounds` has the serialized minimum and maximum of a column, by field id."""
    return DataFile.from_args(
        content=content,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=row_count,
        file_size_in_bytes=size,
        lower_bounds={field_id: minimum for field_id, (minimum, _) in bounds.items()},
        upper_bounds={field_id: maximum for field_id, (_, maximum) in bounds.items()},
    )


def write_snapshot(
    table: Table,
    storage: Storage,
    schema: Schema,
    entries: Sequence[ManifestEntry],
    added_files: Sequence[DataFile],
    removed_paths: set[str],
) -> Snapshot:
    """Write the manifests of an uncommitted child of the current snapshot, whose live files are `entries`.

    It has one manifest of data files and one of delete files, so manifests never need compaction.
    """
    parent, snapshot_id = table.current_snapshot(), table.metadata.new_snapshot_id()
    sequence_number, directory = table.metadata.next_sequence_number(), get_metadata_directory(table)
    collector, file_id = SnapshotSummaryCollector(), storage.generate_file_id()
    manifests: list[ManifestFile] = []
    for writer_class, is_data in ((ManifestWriterV2, True), (_DeleteManifestWriter, False)):
        new_files = [file for file in added_files if (file.content == DataFileContent.DATA) == is_data]
        old_entries = [entry for entry in entries if (entry.data_file.content == DataFileContent.DATA) == is_data]
        if not new_files and not old_entries:
            continue
        output = table.io.new_output(f"{directory}{file_id}-m{len(manifests)}.avro")
        with writer_class(table.spec(), schema, output, snapshot_id, "deflate") as writer:
            for file in new_files:
                writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
                collector.add_file(file, schema, UNPARTITIONED_PARTITION_SPEC)
            for entry in old_entries:
                if entry.data_file.file_path in removed_paths:
                    writer.delete(entry)
                    collector.remove_file(entry.data_file, schema, UNPARTITIONED_PARTITION_SPEC)
                else:
                    writer.existing(entry)
        manifests.append(writer.to_manifest_file())
    manifest_list = f"{directory}snap-{snapshot_id}-0-{file_id}.avro"
    parent_id = parent.snapshot_id if parent else None
    output = table.io.new_output(manifest_list)
    with write_manifest_list(2, output, snapshot_id, parent_id, sequence_number, "deflate") as list_writer:
        list_writer.add_manifests(manifests)
    only_appends = not removed_paths and all(file.content == DataFileContent.DATA for file in added_files)
    summary = Summary(Operation.APPEND if only_appends else Operation.OVERWRITE, **collector.build())
    return Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence_number,
        manifest_list=manifest_list,
        summary=update_snapshot_summaries(summary, parent.summary if parent else None),
        schema_id=schema.schema_id,
    )


def get_metadata_directory(table: Table) -> str:
    return f"{table.location_provider().metadata_path}/"
