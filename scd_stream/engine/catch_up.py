"""Advances a private copy of a shard until it has no pending work. Its messages are discarded."""

from collections.abc import Iterable

from scd_stream.config import Config
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES, build_encoder_factory
from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.errors import GuardError
from scd_stream.model.shard_records import AnyShardRecord
from scd_stream.state.rocksdb_store import RocksDBStore


def catch_up_shard(
    config: Config, database: RocksDBStore, shard_id: int, records: Iterable[AnyShardRecord] = ()
) -> None:
    """Process `records` after the pending work. The rules are deterministic, so the shard's owner gets the same keys.

    Raises GuardError if the shard halts.
    """
    shard = ShardProcessor(shard_id, database, config, build_encoder_factory(config.with_json_outputs()))

    def commit() -> None:
        database.write(shard.prepare_commit().writes)
        shard.post_commit()

    def process_pending() -> None:
        while shard.is_busy:
            shard.process_pending()
            commit()
        if shard.halt_reason:
            raise GuardError(f"{shard.halt_reason} A backup cannot include the events that wait behind a halt.")

    process_pending()
    for record in records:
        shard.process(record)
        if shard.uncommitted_bytes > MAX_COMMIT_BYTES:
            commit()
        process_pending()
    commit()
