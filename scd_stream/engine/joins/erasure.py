"""Erases a member's child rows and references. A broadcast table's rows belong to no member, so they stay."""

from msgspec.structs import replace

from scd_stream.common.serde import pack
from scd_stream.engine.joins.table_context import open_table
from scd_stream.engine.joins.tables import REFERENCE_PREFIX, get_join_number, get_referring_key
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.eraser import Eraser
from scd_stream.history.member_erasure import MemberEraser
from scd_stream.model.shard_records import EraseReferences, JoinRecord, decode_record

REFERENCES_PER_STEP = 20_000


def erase_join_record(context: ShardContext, record: JoinRecord) -> None:
    """Erase a child table's record before it is queued."""
    join = context.updater.plans.latest.schema.joins.get(record.join)
    if join and join.is_child:
        table_record = decode_record(record.payload)
        open_table(context, record.join).erase_input(table_record)
        record.payload = record.payload[:1] + pack(table_record)  # The first byte is the format version.


def erase_child_rows(context: ShardContext, business_key: bytes) -> None:
    """Apply the member's stored erasure. The caller rebuilds the member, so no change fans out."""
    for name, join in context.updater.plans.latest.schema.joins.items():
        if not join.is_child:
            continue
        table = open_table(context, name)
        updater, eraser = table.updater, table.find_erasers([business_key])[business_key]
        if not eraser.mask or not (state := updater.members.load_for_update([business_key]).get(business_key)):
            continue
        processor = updater.processor
        history = processor.open_history(business_key, state)
        member_eraser = MemberEraser(history, eraser, processor.table_event_index.get_events_for_member(state.ordinal))
        for _ in member_eraser.erase_pages(0):
            pass
        member_eraser.erase_tail()
        processor.rebuild_history(history, eraser.published_mask)
        rewrite = processor.rewriter.take_pending()
        while rewrite and not processor.rewriter.resume(processor.open_history(business_key, state), rewrite):
            processor.changes.clear()
        processor.changes.clear()
        table.snapshot_cache.delete_entry(state.ordinal)
        updater.members.save()
        table.save_metadata()
        context.joined_tables.readers[table.number].timelines.pop(business_key, None)


def erase_references(context: ShardContext, record: EraseReferences) -> None:
    """Delete the index entries that reveal erased foreign keys, and queue the rest of the scan.

    No fold of the member finds them all, because an entry outlives the input that a repair has superseded.
    """
    index = context.store.open_prefix(REFERENCE_PREFIX)
    references = [reference for reference, _ in index.scan(record.last_reference, REFERENCES_PER_STEP)]
    if references:
        context.pending_queue.push_front(replace(record, last_reference=references[-1]))
    if not record.last_reference:
        references += index.list_uncommitted_keys()
    business_keys = list(map(get_referring_key, references))
    erasers = context.updater.erasures.find_erasers(business_keys)
    join_numbers = {key: _list_joins_with_erased_keys(context, key, eraser) for key, eraser in erasers.items()}
    for reference, key in zip(references, business_keys, strict=True):
        if key in join_numbers and get_join_number(reference) in join_numbers[key]:
            index.put(reference, None)


def _list_joins_with_erased_keys(context: ShardContext, business_key: bytes, eraser: Eraser) -> list[int]:
    """Return their numbers. Each join follows its parent in `schema.joins`."""
    joins = context.updater.plans.latest.schema.joins
    erased_numbers: dict[str, int] = {}
    for number, (name, join) in enumerate(joins.items()):
        if join.parent is None:
            parent_mask = eraser.mask
        elif joins[join.parent].is_child:
            parent_mask = open_table(context, join.parent).find_erasers([business_key])[business_key].mask
        else:
            parent_mask = 0
        if join.parent in erased_numbers or any(parent_mask >> index & 1 for index in join.key_indexes):
            erased_numbers[name] = number
    return list(erased_numbers.values())
