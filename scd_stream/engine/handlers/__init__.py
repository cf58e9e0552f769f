"""One handler for each type of shard record. A handler changes the shard only through its `ShardContext`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from scd_stream.engine.handlers import cached_rows, control, erase, events, facts, imports, schema_change
from scd_stream.engine.handlers.batch import process_batch
from scd_stream.engine.shard_context import ShardContext
from scd_stream.model import shard_records


def _process_join_record(context: ShardContext, record: shard_records.JoinRecord | shard_records.JoinStep) -> None:
    from scd_stream.engine.joins.fan_out import process_join_record

    process_join_record(context, record, dispatch_record)


def _erase_references(context: ShardContext, record: shard_records.EraseReferences) -> None:
    from scd_stream.engine.joins.erasure import erase_references

    erase_references(context, record)


_SELF_COUNTING_RECORDS = shard_records.FinishJob, shard_records.JoinRecord, shard_records.JoinStep
"""Their handlers may have reported and discarded the job's counts."""
_HANDLERS: Mapping[type[shard_records.ShardRecord], Callable[[ShardContext, Any], None]] = {
    shard_records.EventBatch: partial(process_batch, events.apply_events),
    shard_records.SnapshotRowBatch: cached_rows.process_snapshot_batch,
    shard_records.FactBatch: partial(process_batch, facts.resolve_facts),
    shard_records.ImportedRowBatch: partial(process_batch, imports.import_rows),
    shard_records.UnchangedRows: cached_rows.count_unchanged_rows,
    shard_records.CacheLookup: cached_rows.look_up_hashes,
    shard_records.RegisterSchema: schema_change.register_schema,
    shard_records.Truncate: control.start_truncate,
    shard_records.PrepareSnapshot: control.prepare_snapshot,
    shard_records.CommitSnapshot: control.commit_snapshot,
    shard_records.EraseMembers: erase.erase_members,
    shard_records.ShareErasedKeys: erase.store_erased_keys,
    shard_records.EraseReferences: _erase_references,
    shard_records.FinishJob: control.finish_job,
    shard_records.JoinRecord: _process_join_record,
    shard_records.JoinStep: _process_join_record,
}


def dispatch_record(context: ShardContext, record: shard_records.AnyShardRecord) -> None:
    _HANDLERS[type(record)](context, record)
    if not isinstance(record, _SELF_COUNTING_RECORDS):
        context.finish_step(record.job_id)
