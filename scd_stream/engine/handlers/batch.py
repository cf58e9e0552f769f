"""The part of batch processing that is the same for events, snapshot rows, facts and imported rows."""

from collections.abc import Callable

from msgspec.structs import replace

from scd_stream.engine.shard_context import ShardContext
from scd_stream.model.shard_records import EventBatch, FactBatch, ImportedRowBatch, SnapshotRowBatch


def process_batch[B: (EventBatch, SnapshotRowBatch, FactBatch, ImportedRowBatch)](
    process_items: Callable[[ShardContext, B], int], context: ShardContext, batch: B
) -> None:
    """Apply `batch`, and put its unprocessed part at the front of the pending queue.

    `process_items` returns the number of leading items that it processed. It stops early if the commit is full or
    due, if an item starts a large change, or if an item halts the shard. The invalid inputs follow the last item.
    """
    context.erase_input(batch)
    processed_count = process_items(context, batch)
    if processed_count < len(batch.items) or context.metadata.pending_change:
        context.pending_queue.push_front(replace(batch, items=batch.items[processed_count:]))
        return
    for invalid in batch.invalid:
        context.output.emit_invalid(invalid, batch.input_kind)
    context.output.counters.outcomes["invalid"] += len(batch.invalid)
    context.output.counters.outcomes["ignored"] += batch.ignored_count
