"""Reads a fact topic for `apply`."""

from scd_stream.backends.fact_reader import FactMessages, TopicRange
from scd_stream.backends.kafka.admin import KafkaAdmin, Partition
from scd_stream.backends.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer
from scd_stream.config import Config
from scd_stream.errors import OutageError
from scd_stream.history.row_size import MAX_BATCH_BYTES

_MESSAGES_PER_POLL = 250
_MAX_BATCH_MESSAGES = 20_000


class KafkaFactReader:
    """Implements `FactReader`."""

    def __init__(self, config: Config, topic: str) -> None:
        self._topic, self._admin, self._consumer = topic, KafkaAdmin(config), PartitionConsumer(config)

    def fetch_range(self) -> TopicRange:
        if not (info := self._admin.describe_topics([self._topic]).get(self._topic)):
            raise OutageError(f"The fact topic {self._topic} does not exist.")
        partitions = [(self._topic, index) for index in range(info.partitions)]
        starts, ends = self._admin.get_start_offsets(partitions), self._admin.get_high_watermarks(partitions)
        return TopicRange(
            info.id, {key[1]: starts[key] for key in partitions}, {key[1]: ends[key] for key in partitions}
        )

    def fetch_end_offsets(self, topic: str) -> dict[Partition, int]:
        return self._admin.get_topic_high_watermarks([topic])

    def seek(self, offsets: dict[int, int]) -> None:
        self._consumer.unassign(list(self._consumer.positions))
        self._consumer.assign({(self._topic, index): offset for index, offset in offsets.items()})

    def read(self, timeout: float) -> FactMessages:
        batches: FactMessages = []
        count = size_bytes = 0
        try:
            while count < _MAX_BATCH_MESSAGES and size_bytes < MAX_BATCH_BYTES:
                if not (polled := self._consumer.poll_batches(_MESSAGES_PER_POLL, 0 if batches else timeout)):
                    break
                for (_, index), messages, next_offset in polled:
                    batches.append((index, messages, next_offset))
                    count, size_bytes = count + len(messages), size_bytes + sum(map(len, messages))
        except OffsetOutOfRangeError as error:  # The caller's next start tells whether facts were lost.
            raise OutageError(f"{self._topic}/{error.partition[1]} no longer has offset {error.offset}.") from None
        return batches

    def close(self) -> None:
        self._consumer.close()
