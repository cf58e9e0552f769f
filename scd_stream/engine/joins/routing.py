"""Sends a table's records to the shards. A child table's go to its members' shards, and another join's to all."""

from scd_stream.config import Config
from scd_stream.config.joins import build_table_config, is_child_table
from scd_stream.engine.joins.messages import name_join_settings
from scd_stream.engine.partitioner import Partitioner, RecordSender
from scd_stream.model.observation import InvalidInput
from scd_stream.model.shard_records import AnyShardRecord, EventBatch, JoinRecord, SnapshotRowBatch, encode_record


def wrap_record(join: str | None, record: AnyShardRecord) -> list[AnyShardRecord]:
    """Address `record` to a joined table. It is encoded, so each shard decodes a copy that it may mutate."""
    return [record] if join is None else [JoinRecord(record.job_id, join, payload) for payload in encode_record(record)]


class _TablePartitioner(Partitioner):
    join: str | None = None

    def _buffer_invalid(self, invalid: InvalidInput, input_number: int) -> None:
        invalid.message = name_join_settings(invalid.message, self.join)
        super()._buffer_invalid(invalid, input_number)


class TableRoute:
    """The route of the joined table `join`, or of the source. A broadcast table is partitioned as one shard."""

    def __init__(self, config: Config, join: str | None, send: RecordSender) -> None:
        self._join, self._send = join, send
        self._table_config = config if join is None else build_table_config(config, join)
        self._broadcast_shards = None if join is None or is_child_table(config, join) else range(config.shards)

    def send(self, shard: int, record: AnyShardRecord) -> None:
        for wrapped in wrap_record(self._join, record):
            for target in self._broadcast_shards or (shard,):
                self._send(target, wrapped)

    def create_partitioner(
        self, batch_template: EventBatch | SnapshotRowBatch, *, enforce_max_invalid: bool = True
    ) -> Partitioner:
        partitioner = _TablePartitioner(
            self._table_config, batch_template, self.send, enforce_max_invalid=enforce_max_invalid
        )
        partitioner.join = self._join
        return partitioner
