"""Erases members, or undoes their erasure, in steps of bounded size."""

from msgspec.structs import replace

from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.eraser import Eraser
from scd_stream.history.member_erasure import MemberEraser
from scd_stream.history.validation import is_special
from scd_stream.model.erasure import Erasure
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import MIN_TIME
from scd_stream.model.shard_records import EraseMembers, ShareErasedKeys

_REBUILT = -1
"""The value of `EraseMembers.next_page` once the rebuild of the first member has started."""


def erase_members(context: ShardContext, record: EraseMembers) -> None:
    """Put the unfinished part of `record` at the front of the pending queue."""
    record = replace(record)
    for index, key in enumerate(record.business_keys):
        is_finished = True
        if index and _is_step_full(context):
            is_finished = False
        elif record.is_undo:
            _undo_erasure(context, record, key)
        else:
            is_finished = _erase_member(context, record, key)
        if not is_finished:
            context.pending_queue.push_front(replace(record, business_keys=record.business_keys[index:]))
            return
        record.next_page, record.joined_changes = 0, ()


def store_erased_keys(context: ShardContext, record: ShareErasedKeys) -> None:
    context.updater.erasures.put_shared_keys(record.business_keys, is_erased=record.is_erased)


def _is_step_full(context: ShardContext) -> bool:
    """Each shard gets a share of a commit, since in embedded mode all shards take a step before the commit."""
    size_bytes = context.output.size_bytes + context.store.write_buffer.size_bytes
    return size_bytes > MAX_COMMIT_BYTES // context.config.shards or context.is_past_deadline()


def _erase_member(context: ShardContext, record: EraseMembers, key: bytes) -> bool:
    """Return False if the member is unfinished. `record` then has its progress."""
    updater, erasures, outcomes = context.updater, context.updater.erasures, context.output.counters.outcomes
    earlier = erasures.get_eraser(key)
    if earlier and record.next_page == _REBUILT:
        # Written again, so that in the changelog it follows every record that holds the old values.
        erasures.put_erasure(key, earlier.erasure)
        outcomes["corrected"] += 1
        return True
    eraser = erasures.factory.build_eraser(_build_erasure(context, record, earlier))
    member_state = updater.members.load_for_update([key]).get(key)
    if earlier and earlier.mask == eraser.mask:
        outcomes["unchanged"] += 1
    elif member_state is None:
        _store_erasure(context, key, eraser.erasure)
        outcomes["unknown"] += 1
    elif is_special(member_state):
        outcomes["ignored"] += 1
    elif _erase_history(context, record, key, member_state, eraser):
        outcomes["corrected"] += 1
    else:
        return False
    return True


def _erase_history(
    context: ShardContext, record: EraseMembers, key: bytes, member_state: MemberState, eraser: Eraser
) -> bool:
    updater, processor = context.updater, context.updater.processor
    member = processor.open_history(key, member_state)
    table_events = processor.table_event_index.get_events_for_member(member_state.ordinal)
    member_eraser = MemberEraser(member, eraser, table_events)
    for _ in member_eraser.erase_pages(record.next_page):
        record.next_page += 1
        if _is_step_full(context):
            record.joined_changes += tuple(member_eraser.joined_changes)
            return False
    member_eraser.erase_tail()
    # The erasure is stored only now, because the folds above must look the old joined values up.
    all_changes = (*eraser.erasure.joined_changes, *record.joined_changes, *member_eraser.joined_changes)
    joined_changes = tuple(changes for _, changes in sorted({each.time: each for each in all_changes}.items()))
    _store_erasure(context, key, replace(eraser.erasure, joined_changes=joined_changes))
    context.snapshot_cache.delete_entry(member_state.ordinal)
    processor.rebuild_history(member, erased_mask=eraser.published_mask)
    if processor.rewriter.pending:
        updater.suspend_change(input_count=None, is_drift=False)
        record.next_page, record.joined_changes = _REBUILT, ()
        return False
    updater.emit_changes()
    return True


def _store_erasure(context: ShardContext, key: bytes, erasure: Erasure) -> None:
    context.updater.erasures.put_erasure(key, erasure)
    if context.updater.plans.joiner:
        from scd_stream.engine.joins.erasure import erase_child_rows

        erase_child_rows(context, key)


def _build_erasure(context: ShardContext, record: EraseMembers, earlier: Eraser | None) -> Erasure:
    erasure = Erasure(record.column_indexes, context.updater.plans.latest.inferred_values, record.time, record.job_id)
    if earlier is None:
        return erasure
    old, new = earlier.erasure.column_indexes, record.column_indexes
    return replace(
        erasure,
        column_indexes=None if old is None or new is None else tuple(sorted({*old, *new})),
        joined_changes=earlier.erasure.joined_changes,
        end_times=earlier.erasure.end_times,
    )


def _undo_erasure(context: ShardContext, record: EraseMembers, key: bytes) -> None:
    """The record stays, even with no columns, since the joined values of the member's history are still erased."""
    erasures = context.updater.erasures
    eraser, factory = erasures.find_erasers([key]).get(key), erasures.factory
    context.output.counters.outcomes["undone" if eraser else "unchanged"] += 1
    if eraser is None:
        return
    erased_indexes = set(factory.list_erased_indexes(eraser.erasure.column_indexes))
    undone_indexes = erased_indexes.intersection(factory.list_erased_indexes(record.column_indexes))
    member_state = context.updater.members.load([key]).get(key)
    joined = member_state.fold_state.joined if member_state else None
    newest_time = max(member_state.last_time if member_state else MIN_TIME, joined.time if joined else MIN_TIME)
    end_times = eraser.erasure.end_times | {n: newest_time for n in undone_indexes if factory.joined_mask >> n & 1}
    remaining_indexes = tuple(sorted(erased_indexes - undone_indexes))
    erasures.put_erasure(key, replace(eraser.erasure, column_indexes=remaining_indexes, end_times=end_times))
