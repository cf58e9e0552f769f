"""`snapshot`: sends a full copy of the source to the shards, and commits its deletes in two phases."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from scd_stream.backends.base import Backend
from scd_stream.common.clock import get_current_micros
from scd_stream.common.timestamps import format_timestamp
from scd_stream.config.base import DAY
from scd_stream.engine.joins.messages import read_table_input, reads_table_input
from scd_stream.engine.partitioner import InvalidRatioExceededError, Partitioner
from scd_stream.errors import UsageError
from scd_stream.jobs import batching
from scd_stream.jobs.job import Job, JobSummary, ProgressCallback, ignore_progress
from scd_stream.model.observation import SNAPSHOT_ROW
from scd_stream.model.shard_records import PrepareSnapshot, SnapshotRowBatch
from scd_stream.model.table_event import TableEvent
from scd_stream.sources.readers import RecordStream, read_snapshot, read_snapshot_table
from scd_stream.sources.snapshot_filter import FilteredInput, SnapshotFilter

QUERY_ORIGIN = "snapshot.query"


@reads_table_input
def snapshot_file(
    backend: Backend,
    path: Path,
    as_of: int,
    *,
    force: bool = False,
    join: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> JobSummary:
    if as_of > get_current_micros() + DAY:
        raise UsageError(
            f"--as-of: {format_timestamp(as_of)} is more than a day ahead. Give the time when the copy was taken."
        )
    config, schema = backend.config, backend.get_schemas()[-1].get_table_schema(join)
    get_job = _defer_job(backend, join)
    with read_snapshot(config, schema, path, as_of, None if join else _open_filter(backend, as_of, get_job)) as rows:
        backend.wait_for_source_end()
        prepared = _send_and_prepare(get_job(), rows, as_of, force, progress)
    return _commit_and_report(*prepared)


@reads_table_input
def snapshot_query(
    backend: Backend, *, force: bool = False, join: str | None = None, progress: ProgressCallback = ignore_progress
) -> JobSummary:
    """Reconcile the table `join`, or else every table that has a query, from one consistent read.

    Each table is a job of its own. Return the summary of the first that exceeded a threshold, or else of the last.
    """
    from scd_stream.sources.database import open_read_transaction  # File snapshots need no SQL modules.

    config = backend.config
    queries = [(name, query) for name, query in config.get_snapshot_queries().items() if join in (None, name)]
    if not (config.snapshot.url and queries):
        raise UsageError(f"Give a file with --as-of, or set snapshot.url and {get_query_setting(join)}.")
    backend.wait_for_source_end()
    schema, summaries = backend.get_schemas()[-1], []
    with open_read_transaction(config.snapshot.url) as run_query:
        for name, query in queries:
            result, get_job = run_query(query), _defer_job(backend, name)
            table = result.open_table(get_query_setting(name))
            snapshot_filter = None if name else _open_filter(backend, result.time, get_job)
            with read_table_input(config, name):
                rows = read_snapshot_table(config, schema.get_table_schema(name), table, result.time, snapshot_filter)
                job, partitioner, ratio_error = _send_and_prepare(get_job(), rows, result.time, force, progress)
            if ratio_error or name == queries[-1][0]:
                break
            summaries.append(_commit_and_report(job, partitioner, None))
    # The last job waits after the source's transaction has closed, since the shards may be slow.
    summaries.append(_commit_and_report(job, partitioner, ratio_error))
    return next((summary for summary in summaries if summary.stop_reason), summaries[-1])


def get_query_setting(join: str | None) -> str:
    return QUERY_ORIGIN if join is None else f"joins.{join}.query"


def _defer_job(backend: Backend, join: str | None) -> Callable[[], Job]:
    """The job begins at the first call, so that an unusable input leaves no record."""
    return cache(partial(Job.begin, backend, "snapshot", join=join))


def _open_filter(backend: Backend, time: int, get_job: Callable[[], Job]) -> SnapshotFilter | None:
    if backend.local_shards:
        return backend.local_shards.open_snapshot_filter(time)
    from scd_stream.jobs.cache_lookup import RemoteCacheFilter  # NumPy is slow to import.

    # Without a worker the rows can wait in the repartition topic, but a lookup would keep the source open.
    return RemoteCacheFilter(get_job) if backend.has_workers() else None


def _send_and_prepare(
    job: Job, rows: RecordStream[FilteredInput], time: int, force: bool, progress: ProgressCallback
) -> tuple[Job, Partitioner, InvalidRatioExceededError | None]:
    backend, config = job.backend, job.backend.config
    table_event = TableEvent(
        SNAPSHOT_ROW, time, job.record.schema_version, rows.name, unchanged_mask=rows.unchanged_mask
    )
    job.record.table_event, job.record.max_deleted = table_event, None if force else config.snapshot.max_deleted
    defers_changes = not force and config.snapshot.max_changed < 1 and _is_fed_by_events(backend)
    job.record.max_changed = config.snapshot.max_changed if defers_changes else None
    route = job.route
    partitioner = route.create_partitioner(
        SnapshotRowBatch(job.id, table_event=table_event, defers_changes=defers_changes)
    )
    try:
        batching.send_input(job, partitioner, rows, progress)
    except InvalidRatioExceededError as ratio_error:
        return job, partitioner, ratio_error
    for shard, row_count in enumerate(partitioner.sent_counts):
        route.send(shard, PrepareSnapshot(job.id, table_event, row_count))
    job.record.unreadable_key_count = 0 if force else partitioner.unreadable_key_count
    progress("looking for deleted members", partitioner.input_count, None)
    job.prepare()
    return job, partitioner, None


def _is_fed_by_events(backend: Backend) -> bool:
    control = backend.control
    if backend.source_topics:
        return True
    job_kinds = {*control.get_last_reports(), *(record.kind for record in control.list_jobs())}
    return not job_kinds.isdisjoint(("load", "replay"))


def _commit_and_report(job: Job, partitioner: Partitioner, ratio_error: InvalidRatioExceededError | None) -> JobSummary:
    stop_reason = None if ratio_error else job.commit_prepared()
    summary = batching.finish_and_report(job, partitioner, ratio_error)
    if stop_reason:
        summary.stop_reason, summary.example = stop_reason
    if summary.stop_reason and job.record.join:
        summary.stop_reason = f"joins.{job.record.join}: {summary.stop_reason}"
    return summary
