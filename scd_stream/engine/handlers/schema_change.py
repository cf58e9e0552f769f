"""Registers a schema version, and starts the rebuild of all rows if the version requires it."""

from scd_stream.config import DimensionSchema
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.comparison import build_key_encoder, get_shard
from scd_stream.history.direct_inserts import upsert_special_member
from scd_stream.model.shard_metadata import MemberScan
from scd_stream.model.shard_records import RegisterSchema
from scd_stream.schema.diff import changes_rows


def register_schema(context: ShardContext, record: RegisterSchema) -> None:
    schema, previous = DimensionSchema.model_validate_json(record.schema), context.schema
    if previous and schema.version <= previous.version:
        return
    if previous is None:
        context.metadata.totals.next_key = schema.keys.start + context.shard_id
    context.store.schemas.put(schema.version.to_bytes(4), record.schema.encode())
    context.add_schema(schema)
    context.updater.processor.key_allocator.advance_next_key(schema.keys.start)
    _upsert_special_members(context, schema)
    if previous and changes_rows(previous, schema):
        context.metadata.scan = MemberScan("rebuild", record.job_id)
    elif previous and _list_joined_columns(previous) != _list_joined_columns(schema):
        context.metadata.scan = MemberScan("refold", record.job_id)
    for name, join in schema.joins.items():
        from scd_stream.engine.joins.table_context import open_table

        table = open_table(context, name)
        register_schema(table, RegisterSchema(record.job_id, join.table.to_json()))
        table.metadata.scan = None  # Its members are upgraded when they are read, and it has no rows to publish again.
        table.save_metadata()


def _list_joined_columns(schema: DimensionSchema) -> list[list[int]]:
    return [list(join.value_indexes) for join in schema.joins.values()]


def _upsert_special_members(context: ShardContext, schema: DimensionSchema) -> None:
    updater, encode_key = context.updater, build_key_encoder(schema)
    for surrogate_key, column_values in schema.special.items():
        values = tuple(column_values)
        if get_shard(business_key := encode_key(values), schema.shards) == context.shard_id:
            updater.members.load_for_update([business_key])
            upsert_special_member(updater.processor, updater.members.get_or_create(business_key), surrogate_key, values)
            updater.emit_changes()
