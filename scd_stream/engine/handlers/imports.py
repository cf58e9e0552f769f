"""Stores the rows of an existing dimension table under their original surrogate keys."""

from scd_stream.common.serde import build_unpacker
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.direct_inserts import import_row
from scd_stream.model.member_state import Row
from scd_stream.model.shard_records import ImportedRowBatch

_unpack_row = build_unpacker(Row)


def import_rows(context: ShardContext, batch: ImportedRowBatch) -> int:
    """Return the number of rows processed, which is all of them."""
    updater = context.updater
    processor, members = updater.processor, updater.members
    members.load_for_update(item.business_key for item in batch.items)
    for item in batch.items:
        history = processor.open_history(item.business_key, members.get_or_create(item.business_key))
        import_row(processor, history, _unpack_row(item.row), batch.origin, item.line, batch.schema_version)
        context.output.counters.outcomes[updater.emit_changes() or "duplicate"] += 1
    return len(batch.items)
