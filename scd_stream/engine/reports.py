"""Sums the shards' counts into the records of `audit` and `statistics`."""

from scd_stream.common.timestamps import to_datetime
from scd_stream.config.outputs import ROW_OUTPUTS
from scd_stream.model.control_records import JobRecord
from scd_stream.model.counters import ProcessingCounters
from scd_stream.model.reports import AuditRecord, StatisticsRecord
from scd_stream.model.shard_records import ShardResponse


def sum_counters(responses: list[ShardResponse]) -> ProcessingCounters:
    counters = ProcessingCounters()
    for response in responses:
        counters.add(ProcessingCounters.from_counts(response.counts))
    return counters


def build_statistics_record(
    kind: str, job_id: str, start: int, end: int, responses: list[ShardResponse], shard: int | None = None
) -> StatisticsRecord:
    counters = sum_counters(responses)
    return StatisticsRecord(
        kind=kind,
        id=job_id,
        shard=shard,
        start=to_datetime(start),
        end=to_datetime(end),
        source_rows=counters.input_count,
        existing_rows=sum(response.row_count for response in responses),
        existing_members=sum(response.current_count for response in responses),
        outcomes=dict(counters.outcomes),
        outputs=dict(counters.outputs),
        invalid=dict(counters.invalid),
        drifted=counters.members["drifted"] if kind == "snapshot" else None,
        deleted_members=_count_deleted_members(kind, counters),
    )


def _count_deleted_members(kind: str, counters: ProcessingCounters) -> int:
    """`drifted` counts the members that a scan deleted, and in a snapshot also those whose row had a row outcome."""
    if kind == "snapshot":
        return counters.members["drifted"] - sum(counters.outcomes[output] for output in ROW_OUTPUTS)
    return counters.members["drifted"] + counters.outcomes["deleted"]


def build_audit_record(job: JobRecord, end: int, responses: list[ShardResponse]) -> AuditRecord:
    counters, as_of = sum_counters(responses), job.table_event.time if job.table_event else job.as_of
    return AuditRecord(
        kind=job.kind,
        id=job.id,
        config=job.schema_version,
        start=to_datetime(job.started_at),
        end=to_datetime(end),
        result=job.result,
        rows_in=job.input_counts,
        rows_out=dict(counters.outputs),
        as_of=None if as_of is None else to_datetime(as_of),
        stop_reason=job.stop_reason,
        withheld_deletes=counters.members["deletable"] if job.result == "held" else None,
        join=job.join,
    )
