"""Applies the rows of a snapshot. `member_scan.py` handles the members that have no row in it."""

from functools import partial
from heapq import merge
from operator import attrgetter

from msgspec.structs import replace

from scd_stream.engine.member_updater import MemberUpdater
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.row_size import has_long_value
from scd_stream.history.snapshot_presence import get_presence, is_cacheable, repeats_first_row
from scd_stream.history.validation import is_special
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import SNAPSHOT_SKIPPED, Observation
from scd_stream.model.shard_records import SnapshotRowBatch
from scd_stream.model.table_event import TableEvent
from scd_stream.state.bitmap import Bitmap


def apply_snapshot_rows(context: ShardContext, batch: SnapshotRowBatch) -> int:
    """Return the number of `batch.items` processed."""
    if batch.table_event and batch.table_event.time > context.metadata.cutover:
        return reconcile_rows(context, batch, batch.table_event)
    context.output.counters.outcomes["already_applied"] += len(batch.items)
    return len(batch.items)


def reconcile_rows(context: ShardContext, batch: SnapshotRowBatch, table_event: TableEvent) -> int:
    updater, output = context.updater, context.output
    members, plans, has_checks = updater.members, updater.plans, updater.validator.has_checks
    seen = context.snapshots.open_snapshot(batch.job_id, table_event)
    deferral = context.snapshots.open_deferral(batch.job_id) if batch.defers_changes else None
    rows = _merge_invalid_rows(batch, table_event)
    member_states = members.load([row.business_key for row in rows], collapsed=True)
    first_rows: list[tuple[MemberState, Observation, bytes]] = []
    processed_count = 0
    for row in rows:
        is_item = row.kind != SNAPSHOT_SKIPPED
        if is_item and (output.size_bytes > MAX_COMMIT_BYTES or (processed_count and context.is_past_deadline())):
            break
        member_state = member_states.get(row.business_key) or members.get_or_create(row.business_key)
        if row.schema_version != plans.latest_version:
            plans.upgrade_observation(row)
        if member_state.ordinal in seen:
            if is_item:
                output.counters.outcomes[_check_repeated_row(updater, member_state, row, table_event)] += 1
        elif not (deferral and deferral.defer_row(updater.processor, member_state, row)):
            violation = updater.validate(member_state, row) if has_checks and is_item else None
            if violation and violation.action == "halt":
                context.halt(row, violation.column)
                break
            row_hash, row.detail = row.detail, None
            if not _apply_first_row(context, member_state, row, table_event, seen, is_item and not violation):
                processed_count += is_item
                break
            if row_hash:
                first_rows.append((member_state, row, row_hash))
        processed_count += is_item
    if deferral:
        context.snapshot_cache.invalidate(deferral.save_rows())  # A later row with the same key is deferred too.
    if first_rows and table_event.schema_version == plans.latest_version:
        _cache_rows(context, batch.job_id, table_event, first_rows)
    return processed_count


def apply_table_event(
    updater: MemberUpdater, member_state: MemberState, observation: Observation, table_event: TableEvent
) -> None:
    """Apply what `table_event` observes of one member, unless the member is special or beyond `repair_window`."""
    if updater.validator.has_checks and (
        is_special(member_state) or updater.validator.is_beyond_repair(member_state, table_event.time)
    ):
        return
    if updater.processor.apply_table_event(member_state, observation, table_event):
        updater.members.mark_dirty(observation.business_key, member_state)


def _merge_invalid_rows(batch: SnapshotRowBatch, table_event: TableEvent) -> list[Observation]:
    """Insert a SNAPSHOT_SKIPPED observation for each invalid row that has a key, since its member is present."""
    skipped = [
        replace(table_event.build_observation(invalid.business_key, SNAPSHOT_SKIPPED), offset=invalid.offset)
        for invalid in batch.invalid
        if invalid.business_key
    ]
    get_offset = attrgetter("offset")
    return list(merge(batch.items, sorted(skipped, key=get_offset), key=get_offset)) if skipped else batch.items


def _apply_first_row(
    context: ShardContext,
    member_state: MemberState,
    row: Observation,
    table_event: TableEvent,
    seen: Bitmap,
    is_valid: bool,
) -> bool:
    """Apply and count the first row of a business key. Return False if it started a large change."""
    updater, output = context.updater, context.output
    processor, counters, is_item = updater.processor, output.counters, row.kind != SNAPSHOT_SKIPPED
    if is_valid and has_long_value(row.values, updater.row_limit.max_short_length):
        apply_to_copy = partial(HistoryProcessor.apply_table_event, table_event=table_event)
        is_valid = updater.validate_size(member_state, row, apply_to_copy)
    row.raw = None
    is_present, _ = get_presence(processor, row.business_key, member_state, table_event, is_listed=True)
    counters.members["present"] += is_present
    observation = row if is_valid else table_event.build_observation(row.business_key, SNAPSHOT_SKIPPED)
    apply_table_event(updater, member_state, observation, table_event)
    seen.add(member_state.ordinal)
    if is_item and not is_valid:
        counters.outcomes["invalid"] += 1
    if processor.rewriter.pending:
        updater.suspend_change(input_count=1 if is_valid else None, is_drift=is_item)
        return False
    if outcome := updater.emit_changes():
        counters.members["drifted"] += is_item
    elif output.emits_unchanged and is_valid:
        output.emit_unchanged(member_state)
    if is_valid:
        counters.outcomes[outcome or "unchanged"] += 1
    return True


def _check_repeated_row(
    updater: MemberUpdater, member_state: MemberState, row: Observation, table_event: TableEvent
) -> str:
    if repeats_first_row(updater.processor, member_state, row, table_event):
        return "duplicate"
    message = "An earlier row of this snapshot has the same business key and other values. The first row counts."
    updater.emit_invalid(row, "repeated_key", message)
    return "invalid"


def _cache_rows(
    context: ShardContext, job_id: str, table_event: TableEvent, rows: list[tuple[MemberState, Observation, bytes]]
) -> None:
    validator = context.updater.validator
    context.updater.members.save()  # It invalidates the entries of the modified members.
    entries = [
        (member_state.ordinal, row.business_key, row_hash)
        for member_state, row, row_hash in rows
        if is_cacheable(validator, member_state, row, table_event)
    ]
    context.snapshot_cache.store(job_id, table_event.time, table_event.schema_version, entries)
