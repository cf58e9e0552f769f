"""Reads the topic `changes`, whose partitions are the shards."""

import time
from collections.abc import Callable

from confluent_kafka import Message, TopicPartition

from scd_stream.backends.change_reader import ChangeOffset, PositionLost
from scd_stream.backends.kafka import duplicate_messages
from scd_stream.backends.kafka.admin import (
    COORDINATOR_TIMEOUT_SECONDS,
    KafkaAdmin,
    format_partition,
)
from scd_stream.backends.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer
from scd_stream.config import Config
from scd_stream.errors import OutageError
from scd_stream.history.row_size import MAX_BATCH_BYTES

_END_OFFSET_CACHE_SECONDS = 1.0
_MESSAGES_PER_POLL = 250


class KafkaChangeReader:
    """Assigns itself every partition, and uses a consumer group only to store a subscriber's position."""

    def __init__(self, config: Config, reader_name: str) -> None:
        self._partitions = [(config.get_output_topic("changes"), shard) for shard in range(config.shards)]
        self._group = f"{config.name}.{reader_name}"
        self._admin = KafkaAdmin(config)
        self._consumer = PartitionConsumer(config)
        self._end_offsets = [0] * config.shards
        self._ends_fetched_at = 0.0
        self._batches: list[list[Message]] = []
        self._last_published_at: float | None = None

    def get_end_offsets(self) -> list[int]:
        offsets = self._admin.get_last_stable_offsets(self._partitions)
        self._end_offsets, self._ends_fetched_at = (
            [offsets[partition] for partition in self._partitions],
            time.monotonic(),
        )
        return self._end_offsets

    def fetch_topic_id(self) -> str:
        name = self._partitions[0][0]
        if not (topics := self._admin.describe_topics([name])):
            raise OutageError(f"The topic {name} does not exist. It may have been deleted.")
        return topics[name].id

    def seek(self, offsets: list[int]) -> None:
        starts = self._admin.get_start_offsets(self._partitions)
        for partition, offset, end in zip(self._partitions, offsets, self.get_end_offsets(), strict=True):
            if not starts[partition] <= offset <= end:
                raise PositionLost(
                    f"{format_partition(partition)} has offsets {starts[partition]} to {end}, not {offset}"
                )
        self._consumer.unassign(self._partitions)
        self._consumer.assign(dict(zip(self._partitions, offsets, strict=True)))

    def tell(self) -> list[int]:
        return [self._consumer.positions[partition] for partition in self._partitions]

    def read(self, limit: int, timeout: float) -> list[bytes]:
        values: list[bytes] = []
        size, self._batches = 0, []
        while len(values) < limit and size < MAX_BATCH_BYTES:
            count = min(limit - len(values), _MESSAGES_PER_POLL)
            polled_values = self._poll_values(count, 0 if values else timeout)
            if not polled_values:
                break
            values += polled_values
            size += sum(map(len, polled_values))
        return values

    def _poll_values(self, limit: int, timeout: float) -> list[bytes]:
        try:
            batches = [batch for _, batch, _ in self._consumer.poll_batches(limit, timeout) if batch]
        except OffsetOutOfRangeError as error:
            raise PositionLost(f"{format_partition(error.partition)} no longer has offset {error.offset}") from None
        self._batches += batches
        if batches:
            self._last_published_at = min(batch[-1].timestamp()[1] for batch in batches) / 1000
        return [message.value() or b"" for batch in batches for message in batch]

    def find_earlier_copies(
        self, message: bytes, sequence: int, get_sequence: Callable[[bytes], int]
    ) -> dict[int, set[int]]:
        duplicate = next(item for batch in self._batches for item in batch if item.value() is message)
        partition = self._partitions[duplicate.partition() or 0]
        return duplicate_messages.find_earlier_copies(
            self._admin, partition, duplicate.offset() or 0, sequence, get_sequence
        )

    def get_lag(self) -> tuple[int, float | None]:
        ends = (
            self.get_end_offsets()
            if time.monotonic() > self._ends_fetched_at + _END_OFFSET_CACHE_SECONDS
            else self._end_offsets
        )
        # The last offset of a partition is a transaction's marker.
        return sum(
            max(end - offset - 1, 0) for end, offset in zip(ends, self.tell(), strict=True)
        ), self._last_published_at

    def get_committed(self) -> ChangeOffset | None:
        committed = self._admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS).get_committed_offsets(
            self._group, self._partitions, stable=False
        )
        committed.sort(key=lambda entry: entry.partition)
        # The metadata is the `_seq`, the identity, the epoch and the topic id. Earlier releases stored the first two.
        metadata_list = [(entry.metadata or "").split(" ") for entry in committed]
        if not all(len(fields) > 1 and fields[0].isdigit() for fields in metadata_list):
            return None
        sequences, epochs = (
            [int(fields[0]) for fields in metadata_list],
            ["".join(fields[2:3]) for fields in metadata_list],
        )
        return ChangeOffset(
            metadata_list[0][1],
            sequences,
            [entry.offset for entry in committed],
            epochs if any(epochs) else [],
            "".join(metadata_list[0][3:]),
        )

    def commit(self, position: ChangeOffset) -> None:
        epochs = position.epochs or [""] * len(self._partitions)
        metadata_list = [
            f"{sequence} {position.identity} {epoch} {position.topic_id}"
            for sequence, epoch in zip(position.sequences, epochs, strict=True)
        ]
        entries = zip(self._partitions, position.offsets, metadata_list, strict=True)
        offsets = [TopicPartition(*partition, offset, metadata) for partition, offset, metadata in entries]
        self._admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS).commit_offsets(self._group, offsets)

    def close(self) -> None:
        self._consumer.close()
