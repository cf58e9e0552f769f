"""Handlers of the records without items: a truncate, the two phases of a snapshot's commit, and the end of a job."""

from scd_stream.engine.handlers.batch import process_batch
from scd_stream.engine.handlers.snapshot_rows import apply_snapshot_rows
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.table_events import find_table_event
from scd_stream.model.shard_metadata import MemberScan
from scd_stream.model.shard_records import CommitSnapshot, FinishJob, PrepareSnapshot, SnapshotRowBatch, Truncate


def start_truncate(context: ShardContext, record: Truncate) -> None:
    table_event = record.table_event
    is_identifiable = record.replaying or table_event.position is not None
    if table_event.time <= context.metadata.cutover and not record.replaying:
        outcome = "already_applied"
    elif is_identifiable and find_table_event(context.table_event_index.finished, table_event) is not None:
        outcome = "duplicate"
    else:
        outcome = "truncate"
        context.metadata.scan = MemberScan("mark", record.job_id, table_event)
    context.output.counters.outcomes[outcome] += context.shard_id == 0  # Every shard receives the record.


def prepare_snapshot(context: ShardContext, record: PrepareSnapshot) -> None:
    """Phase 1: count the members that the snapshot would delete. The response follows the scan."""
    job_id, table_event = record.job_id, record.table_event
    context.snapshots.open_snapshot(job_id, table_event)
    row_count = context.jobs.get_input_count(job_id) + context.snapshots.count_deferred_rows(job_id)
    is_complete = row_count == record.expected_row_count
    if is_complete and table_event.time > context.metadata.cutover:
        context.metadata.scan = MemberScan("count", job_id, table_event)
    else:
        context.jobs.send_response(job_id, "sealed", is_complete=is_complete)


def commit_snapshot(context: ShardContext, record: CommitSnapshot) -> None:
    """Phase 2: apply the deferred rows one chunk at a time, then start the scan over the absent members."""
    job_id, table_event, snapshots = record.job_id, record.table_event, context.snapshots
    if snapshots.count_deferred_rows(job_id):
        context.pending_queue.push_front(record)
        rows = snapshots.open_deferral(job_id).take_rows()
        batch = SnapshotRowBatch(job_id, rows, table_event=context.metadata.snapshots[job_id])
        process_batch(apply_snapshot_rows, context, batch)
        return
    earlier = find_table_event(context.table_event_index.finished, table_event)
    # A run whose deletes are withheld does not replace an earlier run of the same time that applied its deletes.
    is_superseded = table_event.deletes_withheld and earlier is not None and not earlier.deletes_withheld
    if job_id in snapshots and table_event.time > context.metadata.cutover and not is_superseded:
        context.metadata.scan = MemberScan("mark", job_id, table_event)


def finish_job(context: ShardContext, record: FinishJob) -> None:
    if record.job_id in context.snapshots and not context.snapshot_cache.save_step():
        context.pending_queue.push_front(record)
        return
    context.updater.processor.key_allocator.advance_next_key(record.lowest_key)
    context.metadata.cutover = max(context.metadata.cutover, record.cutover)
    if record.job_id in context.snapshots:
        context.output.counters.outcomes["held"] += context.snapshots.close_snapshot(record.job_id)
        context.finish_step(record.job_id)
    context.jobs.send_response(record.job_id, "ended")
