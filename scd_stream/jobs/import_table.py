"""`import`: loads an existing dimension table and keeps its surrogate keys."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.backends.control_store import build_job_id_prefix
from scd_stream.common.clock import get_current_micros
from scd_stream.common.spill_file import SpillFile
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.comparison import get_shard
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.import_validator import ImportReport, ImportValidator
from scd_stream.jobs.job import (
    Job,
    JobSummary,
    ProgressCallback,
    compute_fingerprint,
    create_job_record,
    find_running_import,
    ignore_progress,
)
from scd_stream.model.observation import InvalidInput
from scd_stream.model.shard_records import FinishJob, ImportedRow, ImportedRowBatch
from scd_stream.sources.import_reader import ImportRow, read_import_file, read_import_records
from scd_stream.sources.readers import RecordStream

ImportSpillFile = SpillFile[tuple[ImportedRow | None, InvalidInput | None]]
TableRows = tuple[str, list[str], Iterable[Sequence[Any]]]
"""A table's name, its column names and its rows."""


@dataclass(frozen=True)
class ImportSource:
    """A file, or else a table."""

    path: Path | None = None
    url: SecretStr | None = None
    table: str = ""
    null_rows_inferred: bool = False
    read_target: Callable[[DimensionSchema], AbstractContextManager[TableRows]] | None = None
    """Reads a target table that is not in a SQL database."""

    @contextmanager
    def read(self, config: Config, schema: DimensionSchema) -> Iterator[RecordStream[ImportRow | InvalidInput]]:
        infer_null_rows = self.null_rows_inferred
        if self.path:
            with read_import_file(
                config, schema, self.path, now=get_current_micros(), null_rows_inferred=infer_null_rows
            ) as rows:
                yield rows
        elif self.read_target or (self.url and self.table):
            with self.read_target(schema) if self.read_target else self._read_database() as (name, columns, records):
                yield read_import_records(
                    config, schema, name, columns, records, now=get_current_micros(), null_rows_inferred=infer_null_rows
                )
        else:
            raise UsageError("Give a file, or --table and --url. Without them, [target] names the table.")

    @contextmanager
    def _read_database(self) -> Iterator[TableRows]:
        from scd_stream.sources.database import read_table  # Deferred: file imports need no SQL modules.

        assert self.url
        with read_table(self.url, self.table) as table:
            yield self.table, table.columns, table.rows


@dataclass
class ImportResult:
    report: ImportReport
    cutover: int
    summary: JobSummary | None = None
    """None in a dry run, or if no worker is running."""


def import_dimension(
    backend: Backend,
    source: ImportSource,
    on_error: Callable[[str], None],
    *,
    as_of: int | None = None,
    skip_invalid: bool = False,
    check_only: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ImportResult:
    """`on_error` receives each validation error as it is found."""
    schema = backend.get_schemas()[-1]
    if as_of is not None and as_of > get_current_micros():
        raise UsageError("--as-of lies in the future, and events up to then would be skipped. Give the cut-over time.")
    _require_unused(backend)
    with tempfile.TemporaryDirectory(prefix="scd-stream-") as directory, Path(directory, "spool").open("w+b") as file:
        spill_file: ImportSpillFile = SpillFile(file, tuple[ImportedRow | None, InvalidInput | None])
        with source.read(backend.config, schema) as rows:
            report = ImportValidator(schema, spill_file, on_error).run(
                rows, Path(directory, "sort"), get_current_micros(), progress
            )
        if report.problems and not skip_invalid:
            raise UsageError(
                f"Problems found: {report.problems:,}. Nothing was imported. "
                "Fix the rows, or pass --skip-invalid to send those members to `invalid`."
            )
        result = ImportResult(report, report.latest_date if as_of is None else as_of)
        if check_only:
            return result
        job = _begin_job(backend, compute_fingerprint(schema.version, report.digest, spill_file.count), rows.name)
        _send_rows(job, spill_file, progress)
    job.buffer_finish("done", FinishJob(job.id, report.highest_key + 1, result.cutover))
    job.transaction.put_cutover(result.cutover)  # First, since workers start reading on the next record.
    job.transaction.mark_input_started()
    job.transaction.commit()
    if backend.has_workers():
        result.summary = job.publish_report()
    return result


def _require_unused(backend: Backend) -> None:
    if backend.control.has_input_started():
        raise UsageError(
            f"The dimension {backend.config.name} has had input already, and an import needs an empty one. "
            "If that was this import, it is complete. Otherwise give the dimension a new name."
        )


def _begin_job(backend: Backend, fingerprint: str, origin: str) -> Job:
    def register_job(transaction: JobTransaction) -> str:
        _require_unused(backend)
        job_record = find_running_import(backend) or create_job_record(backend, "import", fingerprint)
        if not job_record.id.startswith(build_job_id_prefix("import", fingerprint)):
            raise UsageError(
                "An import of other rows was interrupted. Run it again with the same rows and config, "
                "or give the dimension a new name."
            )
        if not job_record.input_counts:
            job_record.input_counts[origin] = 0
            Job(backend, transaction, job_record).buffer_record()
        return job_record.id

    job = Job.take_over(backend, run_fenced_transaction(backend, register_job))
    if job is None or not job.is_running:
        raise UsageError("Another process has just finished this import.")
    return job


def _send_rows(job: Job, spill_file: ImportSpillFile, progress: ProgressCallback) -> None:
    backend, (origin, sent_count) = job.backend, next(iter(job.record.input_counts.items()))
    row_count = 0
    for batch in spill_file.iter_batches():
        row_count += len(batch)
        if row_count <= sent_count:
            continue
        records: defaultdict[int, ImportedRowBatch] = defaultdict(
            lambda: ImportedRowBatch(job.id, origin=origin, schema_version=job.record.schema_version)
        )
        for row, invalid in batch:
            if row:
                records[get_shard(row.business_key, backend.config.shards)].items.append(row)
            elif invalid:
                # The shard of an erased member keeps its values out of `invalid`.
                records[get_shard(invalid.business_key or b"", backend.config.shards)].invalid.append(invalid)
        for shard, record in records.items():
            job.transaction.send(shard, record)
        job.record.input_counts[origin] = row_count
        job.save_if_due()
        progress("importing", row_count, row_count / spill_file.count)
