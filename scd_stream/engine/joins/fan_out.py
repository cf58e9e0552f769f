"""Applies a joined table's record to that table, and then its changes to the members that have referred to them.

Unfinished work is a `JoinStep` at the front of the pending queue, so no other record sees a stale member.
"""

from collections.abc import Callable
from itertools import batched

from scd_stream.engine.handlers.member_scan import resume_started_work
from scd_stream.engine.joins.table_context import TableContext, open_table
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.joins.processor import JoinedHistoryProcessor
from scd_stream.history.joins.timeline import is_read
from scd_stream.model.observation import MAX_TIME, MIN_TIME, InvalidInput
from scd_stream.model.shard_records import (
    AnyShardRecord,
    EventBatch,
    JoinRecord,
    JoinStep,
    SnapshotRowBatch,
    decode_record,
)

MAX_BROADCAST_KEYS = 10_000_000
MEMBERS_PER_STEP = 4000
_LOAD_BATCH_SIZE = 500
Dispatcher = Callable[[ShardContext, AnyShardRecord], None]


def process_join_record(context: ShardContext, record: JoinRecord | JoinStep, dispatch: Dispatcher) -> None:
    """`dispatch` is the shard's own dispatcher, which runs here on the table's context."""
    table = open_table(context, record.join)
    step = record if isinstance(record, JoinStep) else JoinStep(record.job_id, record.join)
    if isinstance(record, JoinRecord):
        _apply_record(table, decode_record(record.payload), dispatch)
    elif table.metadata.pending_change or not step.changed_keys:
        for key, time in step.changed_keys:
            table.output.add_changed_key(key, time)
        if not resume_started_work(table):
            _apply_record(table, table.pending_queue.pop_front(), dispatch)
    step.changed_keys = _take_changed_keys(table) or step.changed_keys
    table.save_metadata()
    if step.changed_keys and not table.metadata.pending_change:
        _visit_members(context, table, step)
        context.finish_step(step.job_id)
    if step.changed_keys or table.metadata.has_work:
        context.pending_queue.push_front(step)


def _apply_record(table: TableContext, record: AnyShardRecord, dispatch: Dispatcher) -> None:
    event_times: dict[bytes, int] = {}
    for event in record.items if isinstance(record, EventBatch) else ():
        event_times[event.business_key] = min(event.time, event_times.get(event.business_key, MAX_TIME))
    if isinstance(record, EventBatch | SnapshotRowBatch) and not table.is_child:
        _reject_excess_keys(table, record)
    dispatch(table, record)
    # A read that is a key's first observation holds from MIN_TIME on, which no row of the table shows.
    changed_keys = table.output.changed_keys
    has_members = table.dimension.metadata.totals.member_count > 0
    for key, state in table.updater.members.load([*event_times, *changed_keys] if has_members else []).items():
        history = table.updater.processor.open_history(key, state)
        first_row = next((row for row in history.iter_rows() if row.start != row.end), None)
        time = min(event_times.get(key, MAX_TIME), changed_keys.get(key, MAX_TIME))
        if (first_row is None or time <= first_row.start) and any(map(is_read, history.iter_observations())):
            changed_keys[key] = MIN_TIME
    for key in event_times:
        table.dimension.joined_tables.readers[table.number].timelines.pop(key, None)


def _reject_excess_keys(table: TableContext, batch: EventBatch | SnapshotRowBatch) -> None:
    free_count = MAX_BROADCAST_KEYS - table.metadata.totals.member_count
    if len(batch.items) <= free_count:
        return
    keys = dict.fromkeys(item.business_key for item in batch.items)
    stored_keys = table.updater.members.load(keys, collapsed=True)
    excess_keys = set([key for key in keys if key not in stored_keys][free_count:])
    message = f"joins.{table.name} has {MAX_BROADCAST_KEYS:,} keys, the limit of a broadcast table. Join a smaller one."
    rejected = (item for item in batch.items if item.business_key in excess_keys)
    batch.invalid += [InvalidInput("too_many_keys", message, None, item.origin, item.offset) for item in rejected]
    batch.items = [item for item in batch.items if item.business_key not in excess_keys]


def _take_changed_keys(table: TableContext) -> list[tuple[bytes, int]]:
    changed_keys, table.output.changed_keys = table.output.changed_keys, {}
    timelines = table.dimension.joined_tables.readers[table.number].timelines
    for key in changed_keys:
        timelines.pop(key, None)
    return list(changed_keys.items()) if table.dimension.metadata.totals.member_count else []


def _visit_members(context: ShardContext, table: TableContext, step: JoinStep) -> None:
    """Apply the changes to the next members, and remove the finished keys from `step`."""
    scan, visits = context.joined_tables.open_reference_scan(table.number), list[tuple[int, bytes]]()
    listed_count = 0
    for key, _ in step.changed_keys:
        members = scan.list_members(key, b"" if listed_count else step.last_member, MEMBERS_PER_STEP - len(visits))
        visits += [(listed_count, business_key) for business_key in members]
        if len(visits) == MEMBERS_PER_STEP:
            break
        listed_count += 1
    last_visit = _apply_changes(context, step, visits)
    if last_visit is None and listed_count < len(step.changed_keys):
        last_visit = visits[-1]
    finished_count, step.last_member = last_visit or (listed_count, b"")
    step.changed_keys = step.changed_keys[finished_count:]


def _apply_changes(context: ShardContext, step: JoinStep, visits: list[tuple[int, bytes]]) -> tuple[int, bytes] | None:
    """A visit is an index in `step.changed_keys` and a business key. Return the last one if the step ends early."""
    updater = context.updater
    processor, members = updater.processor, updater.members
    assert isinstance(processor, JoinedHistoryProcessor)
    for batch in batched(visits, _LOAD_BATCH_SIZE, strict=False):
        members.save()
        member_states = members.load((business_key for _, business_key in batch), collapsed=True)
        for key_index, business_key in batch:
            member_state = member_states.get(business_key)
            if member_state and processor.apply_joined_change(
                business_key, member_state, step.changed_keys[key_index][1]
            ):
                members.mark_dirty(business_key, member_state)
            if processor.rewriter.pending:
                updater.suspend_change(input_count=None, is_drift=False)
                return key_index, business_key
            updater.emit_changes()
            if context.output.size_bytes > MAX_COMMIT_BYTES // 2 or context.is_past_deadline():
                return key_index, business_key
    return None
