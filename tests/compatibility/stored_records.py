"""Every struct that is stored or sent between processes, and a sample of each with no field at its default."""

from datetime import UTC, datetime
from itertools import count

import msgspec
from msgspec import inspect

from scd_stream.backends import change_reader
from scd_stream.backends.kafka.changelog_reader import ChangelogCheckpoint
from scd_stream.model import (
    control_records,
    erasure,
    member_state,
    observation,
    pages,
    shard_metadata,
    shard_records,
    snapshot_cache,
    table_event,
)
from scd_stream.sinks.base import SinkCheckpoint

# The keys name samples in the golden files, so they do not follow a rename of their class.
MSGPACK_TYPES = {
    "shard input: events": shard_records.EventBatch,
    "shard input: snapshot rows": shard_records.SnapshotRowBatch,
    "shard input: unchanged rows": shard_records.UnchangedRows,
    "shard input: cache lookup": shard_records.CacheLookup,
    "shard input: facts": shard_records.FactBatch,
    "shard input: imported rows": shard_records.ImportedRowBatch,
    "shard input: truncate": shard_records.Truncate,
    "shard input: register schema": shard_records.RegisterSchema,
    "shard input: prepare snapshot": shard_records.PrepareSnapshot,
    "shard input: commit snapshot": shard_records.CommitSnapshot,
    "shard input: finish job": shard_records.FinishJob,
    "shard input: erase members": shard_records.EraseMembers,
    "shard input: share erased keys": shard_records.ShareErasedKeys,
    "shard input: erase references": shard_records.EraseReferences,
    "shard input: joined table": shard_records.JoinRecord,
    "shard input: join step": shard_records.JoinStep,
    "state: erasure": erasure.Erasure,
    "state: observation": observation.Observation,
    "state: member": member_state.MemberState,
    "state: log page": pages.LogPage,
    "state: row page": pages.RowPage,
    "state: page index": pages.PageIndex,
    "state: table event": table_event.TableEvent,
    "state: shard metadata": shard_metadata.ShardMetadata,
    "local: changelog checkpoint": ChangelogCheckpoint,
    "state: snapshot cache header": snapshot_cache.SnapshotCacheHeader,
}
JSON_TYPES = {
    "control: dimension": control_records.DimensionMetadata,
    "control: source offset": control_records.SourceOffset,
    "control: job": control_records.JobRecord,
    "control: last job": control_records.JobReport,
    "control: shard response": shard_records.ShardResponse,
    "subscriber: position": change_reader.ChangeOffset,
    "target: position": SinkCheckpoint,
}
STORED_TYPES = {name: (kind, msgspec.msgpack) for name, kind in MSGPACK_TYPES.items()}
STORED_TYPES |= {name: (kind, msgspec.json) for name, kind in JSON_TYPES.items()}


def encode_samples():
    return {
        name: codec.encode(build_sample(inspect.type_info(kind), count(2))).hex()
        for name, (kind, codec) in STORED_TYPES.items()
    }


def build_sample(type_info, numbers):
    """Each scalar takes the next of `numbers`, so a field that is lost or moved changes the result."""
    number = next(numbers)
    match type_info:
        case inspect.StructType() | inspect.NamedTupleType():
            # `True` is the default of some Boolean fields.
            return type_info.cls(
                **{
                    field.name: False if field.default is True else build_sample(field.type, numbers)
                    for field in type_info.fields
                }
            )
        case inspect.UnionType(types=[first_type, *_]) | inspect.Metadata(type=first_type):
            return build_sample(first_type, numbers)
        case inspect.ListType() | inspect.VarTupleType():
            return [build_sample(type_info.item_type, numbers)]
        case inspect.TupleType():
            return [build_sample(item_type, numbers) for item_type in type_info.item_types]
        case inspect.DictType():
            return {build_sample(type_info.key_type, numbers): build_sample(type_info.value_type, numbers)}
        case inspect.LiteralType():
            return type_info.values[-1]
    return {
        inspect.IntType: number,
        inspect.AnyType: number,
        inspect.FloatType: number + 0.5,
        inspect.BoolType: True,
        inspect.StrType: f"text {number}",
        inspect.BytesType: b"bytes %d" % number,
        inspect.DateTimeType: datetime.fromtimestamp(number, UTC),
    }[type(type_info)]
