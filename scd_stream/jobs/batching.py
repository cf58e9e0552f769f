"""Sends a job's input through the partitioner, in short transactions that each record the job's progress."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Protocol

from scd_stream.common.serde import pack
from scd_stream.engine.partitioner import InvalidRatioExceededError, Partitioner
from scd_stream.jobs.job import Job, JobSummary, ProgressCallback
from scd_stream.sources.decoder import Decoded
from scd_stream.sources.snapshot_filter import CacheHits, DeletedRow

MAX_BATCH_ITEMS = 4000
_MAX_BATCH_BYTES = 2 << 20
SIZE_SAMPLE_INTERVAL = 50


class JobInput(Iterable[Decoded | CacheHits | DeletedRow], Protocol):
    name: str

    def get_read_fraction(self) -> float | None: ...


def send_input(
    job: Job, partitioner: Partitioner, source: JobInput, progress: ProgressCallback, label: str | None = None
) -> None:
    """Skip the rows that the job has already sent. Raise InvalidRatioExceededError after sending the invalid rows."""
    label = label or source.name
    items, input_counts = iter(source), job.record.input_counts
    skipped_count = input_counts.setdefault(label, 0)
    deque(islice(items, skipped_count), maxlen=0)
    input_count_before, invalid_count_before = partitioner.input_count, partitioner.invalid_count
    for batch in _iter_batches(items):
        try:
            partitioner.route(batch)
        finally:
            input_counts[label] = skipped_count + partitioner.input_count - input_count_before
        progress(source.name, input_counts[label], source.get_read_fraction())
        job.save_if_due()
    if (
        not skipped_count
        and 0 < partitioner.input_count - input_count_before == partitioner.invalid_count - invalid_count_before
    ):
        raise InvalidRatioExceededError(
            f"Every row of {source.name} is invalid, so the config may not fit it. Fix the config or the input."
        )


def _iter_batches[T](items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Split `items` by count and estimated estimated_bytes. Never read ahead, which `SnapshotFilter` relies on."""

    def iter_chunks(first: T) -> Iterator[Iterable[T]]:
        estimated_bytes = 0
        for count, sample in enumerate(chain([first], items), 1):
            estimated_bytes += len(pack(sample)) * SIZE_SAMPLE_INTERVAL
            yield (sample,)
            if estimated_bytes > _MAX_BATCH_BYTES or count * SIZE_SAMPLE_INTERVAL > MAX_BATCH_ITEMS:
                return
            yield islice(items, SIZE_SAMPLE_INTERVAL - 1)

    return (chain.from_iterable(iter_chunks(first)) for first in items)


def finish_and_report(job: Job, partitioner: Partitioner, ratio_error: InvalidRatioExceededError | None) -> JobSummary:
    if job.is_running:
        job.record.stop_reason = str(ratio_error) if ratio_error else None
        job.finish("stopped" if ratio_error else "done")
    summary = job.publish_report()
    summary.first_invalid, summary.stop_reason = partitioner.first_invalid, str(ratio_error) if ratio_error else None
    return summary
