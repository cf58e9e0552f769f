"""Reads a shard's metadata, schema versions and table events from its store."""

from msgspec import Struct

from scd_stream.common.serde import build_unpacker
from scd_stream.config import DimensionSchema
from scd_stream.model.counters import ShardCounters
from scd_stream.model.format_version import FORMAT_VERSION, require_readable
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.model.table_event import TableEvent
from scd_stream.state.shard_store import ShardStore


class _FormatHeader(Struct):
    format: int


_unpack_metadata, _unpack_version = build_unpacker(ShardMetadata), build_unpacker(_FormatHeader)


def read_metadata(store: ShardStore) -> ShardMetadata:
    stored = store.metadata.get(b"")
    if stored is None:
        return ShardMetadata(ShardCounters(next_key=0), FORMAT_VERSION)
    require_readable(_unpack_version(stored).format, "The dimension's state")
    metadata = _unpack_metadata(stored)
    metadata.format = FORMAT_VERSION  # The next commit may write what an earlier release would misread.
    return metadata


def read_schemas(store: ShardStore) -> list[DimensionSchema]:
    return [DimensionSchema.model_validate_json(value) for _, value in store.schemas.scan()]


def read_table_events(store: ShardStore) -> list[TableEvent]:
    unpack = build_unpacker(TableEvent)
    return [unpack(value) for _, value in store.table_events.scan()]
