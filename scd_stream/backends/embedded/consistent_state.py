"""Presents the last commit of an embedded dimension as a state in which no shard has pending work."""

from collections.abc import Iterator
from contextlib import contextmanager

from scd_stream.config import Config
from scd_stream.engine.catch_up import catch_up_shard
from scd_stream.engine.shard_metadata import read_metadata
from scd_stream.state.rocksdb_store import RocksDBStore, open_temporary_store
from scd_stream.state.shard_store import ShardStore

_COPY_BATCH_RECORDS = 10_000


@contextmanager
def open_idle_state(config: Config, database: RocksDBStore) -> Iterator[RocksDBStore]:
    """Yield `database`, or a temporary copy in which the work of a running or killed job is finished."""
    shard_ids = [shard for shard in range(config.shards) if read_metadata(ShardStore(database, shard)).has_work]
    if not shard_ids:
        yield database
        return
    with open_temporary_store() as copy:
        after = b""
        while entries := database.scan(b"", after, _COPY_BATCH_RECORDS):  # A read-only store has no checkpoints.
            copy.write(entries)
            after = entries[-1][0]
        for shard_id in shard_ids:
            catch_up_shard(config, copy, shard_id)
        yield copy
