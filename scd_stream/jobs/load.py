"""`load` and `replay` of files."""

import hashlib
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.config import Config
from scd_stream.engine.joins.messages import reads_table_input
from scd_stream.engine.partitioner import InvalidRatioExceededError
from scd_stream.errors import UsageError
from scd_stream.history.validation import can_reject_events
from scd_stream.jobs import batching
from scd_stream.jobs.job import (
    Job,
    JobSummary,
    ProgressCallback,
    compute_fingerprint,
    ignore_progress,
    open_job_transaction,
)
from scd_stream.model.control_records import JobKind
from scd_stream.model.counters import ProcessingCounters
from scd_stream.model.shard_records import EventBatch
from scd_stream.sources.decoder import Decoded
from scd_stream.sources.masking import compute_hmac
from scd_stream.sources.readers import RecordStream, read_events


@reads_table_input
def load_files(
    backend: Backend,
    paths: list[Path],
    *,
    as_of: int | None = None,
    join: str | None = None,
    replaying: bool = False,
    enforce_max_invalid: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> JobSummary:
    config, schema = backend.config, backend.read_event_schema().get_table_schema(join)

    def open_events(path: Path) -> RecordStream[Decoded]:
        return read_events(config, schema, path, as_of=as_of, keep_raw=can_reject_events(config))

    # Validate every file before applying any, so that an error changes nothing. A pipe can be opened only once.
    pipes = {path: open_events(path) for path in paths if not path.is_file()}
    for path in paths:
        if path not in pipes:
            with open_events(path) as events:
                next(iter(events), None)
    digests = [] if pipes else [_hash_file(path, config) for path in paths]
    fingerprint = "" if pipes else compute_fingerprint(schema.version, as_of, digests, *filter(None, [join]))
    kind: JobKind = "replay" if replaying else "load"
    # A run that was killed at its very end has loaded everything, and must not publish its invalid rows again.
    if report := backend.control.find_unacknowledged_report(kind, fingerprint):
        summary = JobSummary(report.audit, report.statistics, ProcessingCounters())
        return _acknowledge_report(open_job_transaction(backend, report.audit.id), summary)
    job = Job.begin(backend, kind, fingerprint, join)
    job.record.as_of = as_of
    partitioner = job.route.create_partitioner(
        EventBatch(job.id, replaying=replaying), enforce_max_invalid=enforce_max_invalid
    )
    ratio_error, name_counts = None, Counter[str]()
    try:
        for path in paths if job.is_running else ():
            with pipes.get(path) or open_events(path) as events:
                name_counts[events.name] += 1
                label = events.name if name_counts[events.name] == 1 else f"{events.name} ({name_counts[events.name]})"
                batching.send_input(job, partitioner, events, progress, label)
    except InvalidRatioExceededError as error:
        ratio_error = error
    summary = batching.finish_and_report(job, partitioner, ratio_error)
    return summary if replaying or ratio_error else _acknowledge_report(job.transaction, summary)


def replay_invalid_file(
    backend: Backend, as_of: int | None, progress: ProgressCallback, join: str | None = None
) -> JobSummary:
    """Replay a copy of the `invalid` file, since the events that are still invalid are appended to it."""
    path = backend.config.get_output_file(backend.config.get_output_topic("invalid"))
    if not path.exists():
        raise UsageError(f"There is no {path}, so there is no invalid input to replay.")
    with tempfile.TemporaryDirectory(prefix="scd-stream-") as directory:
        copy = Path(shutil.copy(path, directory))
        return load_files(
            backend, [copy], as_of=as_of, join=join, replaying=True, enforce_max_invalid=False, progress=progress
        )


def _acknowledge_report(transaction: JobTransaction, summary: JobSummary) -> JobSummary:
    transaction.acknowledge_report(summary.audit.id)
    transaction.commit()
    return summary


def _hash_file(path: Path, config: Config) -> tuple[str, str]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    # The job's id is stored, and an unkeyed digest would confirm a guess of a masked value.
    return path.name, (compute_hmac(config.source.hash_key, digest) if config.source.hash_key else digest).hex()
