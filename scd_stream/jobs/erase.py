"""`erase`: sends the whole request to the shards in one commit, after which any process can complete the job."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.config import DimensionSchema
from scd_stream.config.base import suggest_name
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.engine.state_reader import group_by_shard
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_key_encoder
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.jobs.job import Job, JobSummary, create_job_record
from scd_stream.model.shard_records import EraseMembers, EraseReferences, ShareErasedKeys

MAX_KEY_COUNT = 1_000_000
_KEYS_PER_RECORD = 500
"""With keys of `MAX_KEY_BYTES`, a record still fits a Kafka message."""


@dataclass(frozen=True)
class ErasureRequest:
    business_keys: Sequence[bytes]
    column_indexes: tuple[int, ...] | None = None
    """None means all but the business key."""
    is_undo: bool = False


def build_request(
    schema: DimensionSchema, business_keys: Sequence[bytes], columns: Sequence[str] | None, *, is_undo: bool = False
) -> ErasureRequest:
    """Raise UsageError for a special member, or for a column that is unknown or in the business key."""
    encode_key, keys = build_key_encoder(schema), dict.fromkeys(business_keys)
    for surrogate_key, values in schema.special.items():
        if encode_key(tuple(values)) in keys:
            raise UsageError(f"KEY: it belongs to the special member {surrogate_key}. Edit its values in [[special]].")
    if columns is None:
        return ErasureRequest(list(keys), None, is_undo)
    # A dropped column is still in the stored history.
    indexes = {schema_column.name: index for index, schema_column in enumerate(schema.columns)}
    for name in columns:
        if name in schema.business_key:
            raise UsageError(f"--columns: {name} is in the business key, which cannot be erased. Omit it.")
        if name not in indexes:
            raise UsageError(f"--columns: {name!r} is not in [columns]. {suggest_name(name, list(indexes))}")
    return ErasureRequest(list(keys), tuple(sorted({indexes[name] for name in columns})), is_undo)


def run_erasure(backend: Backend, request: ErasureRequest) -> JobSummary | None:
    """Block until the shards have applied `request` and the stores are purged.

    Return None if no worker is running. The first one to start then completes the job.
    """
    keys_by_shard = group_by_shard(request.business_keys, backend.config.shards)
    schema = backend.get_schemas()[-1]
    tables = (schema, *(join.table for join in schema.joins.values() if join.is_child))
    has_broadcast_table = not all(join.is_child for join in schema.joins.values())
    shares_keys = any(FORMAT_TRAITS[table.source.format].mixes_members for table in tables)

    def send_request(transaction: JobTransaction) -> str:
        record = create_job_record(backend, "undo_erase" if request.is_undo else "erase")
        record.input_counts["keys"] = len(request.business_keys)
        if shares_keys and not (request.is_undo and request.column_indexes):
            for keys in batched(request.business_keys, _KEYS_PER_RECORD, strict=False):
                transaction.broadcast(ShareErasedKeys(record.id, keys, not request.is_undo))
        for shard, shard_keys in keys_by_shard.items():
            for keys in batched(shard_keys, _KEYS_PER_RECORD, strict=False):
                transaction.send(
                    shard, EraseMembers(record.id, keys, request.column_indexes, record.started_at, request.is_undo)
                )
            if has_broadcast_table and not request.is_undo:
                transaction.send(shard, EraseReferences(record.id))
        if not request.is_undo:
            transaction.put_last_erasure(record.id)
        Job(backend, transaction, record).buffer_finish("done")
        return record.id

    job_id = run_fenced_transaction(backend, send_request)
    job = Job.take_over(backend, job_id) if backend.has_workers() else None
    summary = job.publish_report() if job else None
    if not request.is_undo:
        backend.purge_erased_values()
    return summary
