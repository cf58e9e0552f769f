"""Reads assigned partitions in batches, and translates the client's errors."""

from collections.abc import Iterable
from itertools import groupby

from confluent_kafka import KafkaError, Message, TopicPartition

from scd_stream.backends.kafka import clients
from scd_stream.backends.kafka.admin import Partition, format_partition
from scd_stream.config import Config
from scd_stream.errors import OutageError, ScdError

PartitionBatch = tuple[Partition, list[Message], int]
"""Messages of one partition, in order, and the offset after them. That may lie beyond markers and aborted records."""
_UNDECODABLE_BATCH_CODES = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)


class OffsetOutOfRangeError(ScdError):
    def __init__(self, partition: Partition, offset: int) -> None:
        super().__init__(
            f"{format_partition(partition)} no longer has offset {offset}, the next one to read. "
            "The topic was deleted or truncated. See 'Lost offsets' in docs/troubleshooting.md."
        )
        self.partition, self.offset = partition, offset


class PartitionConsumer:
    def __init__(self, config: Config, defaults: dict[str, int] | None = None) -> None:
        self._consumer = clients.create_reader(config, defaults)
        self.positions: dict[Partition, int] = {}

    def assign(self, offsets: dict[Partition, int]) -> None:
        if offsets:
            self._consumer.incremental_assign([TopicPartition(*key, offset) for key, offset in offsets.items()])
            self.positions |= offsets

    def unassign(self, partitions: Iterable[Partition]) -> None:
        if assigned := [partition for partition in partitions if partition in self.positions]:
            self._consumer.incremental_unassign([TopicPartition(*partition) for partition in assigned])
            for partition in assigned:
                del self.positions[partition]

    def poll_batches(self, max_records: int, timeout: float = 0) -> list[PartitionBatch]:
        """Block up to `timeout` seconds for the first message only. Return the partitions that advanced."""
        messages = self._consumer.consume(max_records, 0)
        if not messages and timeout and (first := self._consumer.poll(timeout)) is not None:
            messages = [first, *self._consumer.consume(max_records, 0)]
        batches: dict[Partition, list[Message]] = {}
        next_offsets: dict[Partition, int] = {}
        if any(map(Message.error, messages)):
            for message in messages:
                if message.error() is not None:
                    self._handle_error(message, next_offsets)
            messages = [message for message in messages if message.error() is None]
        for topic, topic_messages in groupby(messages, Message.topic):
            for number, partition_messages in groupby(topic_messages, Message.partition):
                batches.setdefault((topic or "", number or 0), []).extend(partition_messages)
        for partition, batch in batches.items():
            next_offsets[partition] = max(next_offsets.get(partition, 0), batch[-1].offset() + 1)  # type: ignore[operator]
        advanced = {
            key: end for key, end in next_offsets.items() if key in self.positions and end > self.positions[key]
        }
        self.positions |= advanced
        return [(partition, batches.get(partition, []), end) for partition, end in advanced.items()]

    def get_consumed_offset(self, partition: Partition) -> int:
        """Return the offset past any transaction marker. `positions` passes a marker only at the next fetch."""
        return max(self.positions[partition], self._consumer.position([TopicPartition(*partition)])[0].offset)

    def _handle_error(self, message: Message, next_offsets: dict[Partition, int]) -> None:
        error, partition = message.error(), (message.topic() or "", message.partition() or 0)
        assert error is not None
        if error.code() == KafkaError._PARTITION_EOF:
            next_offsets[partition] = message.offset() or 0
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            raise OffsetOutOfRangeError(partition, self.positions.get(partition, -1))
        elif error.code() in _UNDECODABLE_BATCH_CODES and (message.offset() or 0) >= 0 and partition[0]:
            raise ScdError(
                f"Cannot read the batch at offset {message.offset()} of {format_partition(partition)}: {error.str()}. "
                'It is corrupt, or expands beyond the limit for Zstandard, a third of "receive.message.max.bytes" '
                "(33 MB by default). Nothing was skipped. Raise that setting in [kafka] and start again, "
                "and lower the batch size of the topic's producer."
            )
        else:
            clients.raise_if_unauthorized(error)
            # The client may have skipped what it could not read, so the caller must start again.
            raise OutageError(f"Reading {format_partition(partition)} failed: {error.str()}. Check the brokers.")

    def close(self) -> None:
        self._consumer.close()
