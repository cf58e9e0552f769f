"""The resumable scan over a shard's members that a snapshot, a truncate or a migration starts."""

from itertools import islice

from scd_stream.common.serde import pack
from scd_stream.engine.handlers.snapshot_rows import apply_table_event
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.snapshot_presence import get_presence
from scd_stream.history.table_events import get_table_event_key
from scd_stream.model.observation import MIN_TIME, SNAPSHOT_ROW
from scd_stream.model.shard_metadata import MemberScan

_MEMBERS_PER_STEP = 20_000


def resume_started_work(context: ShardContext) -> bool:
    """Run one step of a large change or of a scan. Return False if there is neither."""
    change, scan = context.metadata.pending_change, context.metadata.scan
    if change:
        context.updater.resume_change(change)
        context.finish_step(change.job_id)
    elif scan:
        _advance_scan(context, scan)
    return bool(change or scan)


def _advance_scan(context: ShardContext, scan: MemberScan) -> None:
    """Run one step of `scan`. After the last step, respond to the job or record the table event as finished."""
    is_done = _scan_next_members(context, scan)
    context.finish_step(scan.job_id)
    if not is_done:
        return
    context.metadata.scan = None
    if scan.purpose == "count":
        context.jobs.send_response(scan.job_id, "sealed")
    elif scan.table_event:
        context.table_event_index.add_finished(scan.table_event)
        context.store.table_events.put(pack(get_table_event_key(scan.table_event)), pack(scan.table_event))


def _scan_next_members(context: ShardContext, scan: MemberScan) -> bool:
    """Visit the next members, except those that the snapshot has seen. Return True if none are left."""
    updater, output, table_event = context.updater, context.output, scan.table_event
    processor, counts = updater.processor, output.counters.members
    is_snapshot = table_event is not None and table_event.kind == SNAPSHOT_ROW
    seen = context.snapshots.get_seen_members(scan.job_id) if is_snapshot else None
    deferral = context.snapshots.get_deferral(scan.job_id)
    remaining = range(scan.next_ordinal, context.metadata.totals.member_count)
    ordinals = list(islice(seen.iter_missing(remaining) if seen else remaining, _MEMBERS_PER_STEP))
    for ordinal, (key, member_state) in zip(ordinals, updater.members.iter_by_ordinal(ordinals), strict=True):
        scan.next_ordinal = ordinal + 1
        if table_event is None:
            if scan.purpose == "refold":
                processor.apply_joined_change(key, member_state, MIN_TIME)
            else:
                processor.rebuild_history(processor.open_history(key, member_state))
            updater.members.mark_dirty(key, member_state)
        elif scan.purpose == "count":
            if deferral and ordinal in deferral:
                continue
            is_present, is_deletable = get_presence(processor, key, member_state, table_event, is_listed=False)
            counts["present"] += is_present
            counts["deletable"] += is_deletable
        else:
            apply_table_event(updater, member_state, table_event.build_absence(key), table_event)
        if processor.rewriter.pending:
            updater.suspend_change(input_count=None, is_drift=table_event is not None)
            return False
        if updater.emit_changes():
            counts["drifted"] += table_event is not None
        if output.size_bytes > MAX_COMMIT_BYTES // 2 or context.is_past_deadline():
            return False
    return len(ordinals) < _MEMBERS_PER_STEP
