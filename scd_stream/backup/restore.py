"""`restore`: creates a dimension from an archive.

Each commit stores the count of finished chunks in a `RestoreRecord`. The last commit replaces that record with the
dimension's metadata, so no other command sees a partial dimension.
"""

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from scd_stream.backends import factory
from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.backends.control_store import ControlRecords
from scd_stream.backup.archive import Archive, Manifest, open_archive
from scd_stream.backup.next_key import choose_next_key
from scd_stream.backup.resharder import Resharder, ShardWrites
from scd_stream.backup.restored_control import write_control_records, write_source_offsets
from scd_stream.common.clock import get_current_micros
from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.jobs.job import ProgressCallback, ignore_progress
from scd_stream.model.control_records import DimensionMetadata, RestoreRecord
from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.model.identity import build_restored_identity
from scd_stream.schema.diff import diff_schemas
from scd_stream.schema.versions import build_schema
from scd_stream.state.rocksdb_store import open_temporary_store

log = logging.getLogger(__name__)
_RETRY_POLICY = RetryPolicy(0.1, 2, timeout_seconds=120, max_attempts=4)
"""The first transactions can time out while the brokers are still creating the partitions."""
_COMMIT_BYTES = 8 << 20
_WRITE_OVERHEAD_BYTES = 100


@dataclass(frozen=True)
class RestoreResult:
    manifest: Manifest
    next_key: int
    notices: list[str]


def restore_backup(
    config: Config, path: Path, *, next_key: int | None = None, progress: ProgressCallback = ignore_progress
) -> RestoreResult:
    """Start or resume the restore. The archive, the config and the target are validated before the first write."""
    return _RETRY_POLICY.call(
        lambda: _run_restore(config, path, next_key, progress),
        on_retry=lambda error, _: log.warning("%s Trying again.", error),
    )


def _run_restore(config: Config, path: Path, next_key: int | None, progress: ProgressCallback) -> RestoreResult:
    progress("verifying the archive", 0, None)
    with open_archive(path) as archive:
        manifest, now = archive.manifest, get_current_micros()
        source = ControlRecords(manifest.control_records)
        schemas = [schema.model_copy(update={"shards": config.shards}) for schema in source.get_schemas()]
        notices = _check_config(config, schemas[-1], now)
        first_key, key_notice = choose_next_key(config, manifest, schemas, now, next_key)
        with closing(factory.open_backend(config)) as backend, open_temporary_store() as empty_database:
            transaction, record = _begin_restore(backend, archive, source, now)
            resharder, writer = Resharder(empty_database, config.shards), _StateWriter(transaction, record)
            row_count = 0
            for index, chunk in enumerate(archive.iter_chunks()):
                writer.write_chunk(index, resharder.route_chunk(chunk))
                row_count += sum([totals[0] for totals in chunk.member_totals])
                progress("restore", row_count, archive.fraction_read)
            for shard_id, writes in resharder.finish_shards(manifest, schemas, first_key):
                transaction.write_state(shard_id, writes)
            write_control_records(backend, transaction, source, schemas, manifest.cutover)
            notices += write_source_offsets(backend, transaction, source)
            transaction.put_dimension(record.dimension)
            transaction.put_restore(None)
            transaction.commit()
    return RestoreResult(manifest, first_key, [key_notice, *notices] if key_notice else notices)


def _check_config(config: Config, recorded: DimensionSchema, now: int) -> list[str]:
    """Raise UsageError for an edit that no migration can make. Return a notice if one is needed."""
    changes = diff_schemas(recorded, build_schema(config, recorded, now))
    if refused := [str(change) for change in changes if change.compatibility == "refused"]:
        raise UsageError("\n".join([*refused, "The config does not fit the backup. Set it back."]))
    settings = ", ".join(dict.fromkeys(change.setting for change in changes if change.compatibility == "migration"))
    return [f"The config differs from the backup's in {settings}. Run `scd-stream migrate` next."] if settings else []


def _begin_restore(
    backend: Backend, archive: Archive, source: ControlRecords, now: int
) -> tuple[JobTransaction, RestoreRecord]:
    """Fence an earlier process, and return the committed record of this restore."""
    config = backend.config
    if backend.local_shards and backend.get_dimension():
        backend.local_shards.discard_if_empty()
    record = _find_restore(backend, archive)
    if record is None:
        original = source.get_dimension()
        assert original
        identity = build_restored_identity(original.identity, now)
        ancestors = original.ancestors | {original.identity: archive.manifest.sequences}
        dimension = DimensionMetadata(FORMAT_VERSION, identity, backend.ensure_outputs(identity), ancestors)
        record = RestoreRecord(archive.checksum, config.shards, dimension)
    transaction = backend.open_transaction("control")
    record = _find_restore(backend, archive) or record  # Another process may have committed before it was fenced.
    transaction.put_restore(record)
    transaction.commit()
    return transaction, record


def _find_restore(backend: Backend, archive: Archive) -> RestoreRecord | None:
    """Return the unfinished restore of this archive. Raises UsageError if the dimension holds anything else."""
    name, record = backend.config.name, backend.control.get_restore()
    if backend.get_dimension():
        raise UsageError(
            f"The dimension {name} exists already. Restore under another `name`, or remove it with `scd-stream drop`."
        )
    if record and (record.checksum, record.shards) != (archive.checksum, backend.config.shards):
        raise UsageError(
            f"An unfinished restore of {name} used another archive or shard count (SHA-256 {record.checksum[:12]}, "
            f"shards = {record.shards}). Run that command again, or remove its data with `scd-stream drop`."
        )
    return record


class _StateWriter:
    """Commits writes in bounded transactions, and skips the chunks that an earlier process has committed."""

    def __init__(self, transaction: JobTransaction, record: RestoreRecord) -> None:
        self._transaction, self._record = transaction, record
        self._size_bytes = 0

    def write_chunk(self, index: int, shard_writes: Iterable[ShardWrites]) -> None:
        for shard_id, writes in shard_writes:
            if index < self._record.chunk_count:
                continue
            if self._size_bytes > _COMMIT_BYTES:
                self._record.chunk_count, self._size_bytes = index, 0
                self._transaction.put_restore(self._record)
                self._transaction.commit()
            self._transaction.write_state(shard_id, writes)
            self._size_bytes += sum([len(value or b"") for _, value in writes]) + len(writes) * _WRITE_OVERHEAD_BYTES
