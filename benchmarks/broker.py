"""Produces the input, and reads an implementation's output and its append times."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import Consumer, ConsumerGroupState, IsolationLevel, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.table import ResultMismatchError


class PublishedRows(NamedTuple):
    rows: Iterator[dict[str, Any]]
    outputs: Counter[str]


class _Header(msgspec.Struct, rename={"output": "_output", "shard": "_shard", "seq": "_seq"}):
    surrogate_key: int
    output: str
    shard: int
    seq: int


class Broker:
    def __init__(self, settings: dict[str, Any]) -> None:
        # At a higher level the broker's shutdown would be logged after the ratio, which must be the last line.
        self._settings = settings = settings | {"log_level": 2}
        self.bootstrap = settings["bootstrap.servers"]
        self._admin = AdminClient(settings)
        batching = {"compression.type": "lz4", "linger.ms": 50, "batch.size": 262_144, "partitioner": "murmur2"}
        self._producer = Producer(settings | batching | {"transactional.id": "feed", "transaction.timeout.ms": 900_000})
        self._producer.init_transactions(60)

    def create_topics(self, topics: Sequence[str], partitions: int) -> None:
        for topic in topics:
            self._admin.create_topics([NewTopic(topic, partitions)])[topic].result()
        # The controller responds before the broker's metadata has the topics.
        while not self._admin.list_topics(timeout=30).topics.keys() >= set(topics):
            time.sleep(0.05)

    def delete_topics(self) -> None:
        topics = [topic for topic in self._admin.list_topics(timeout=30).topics if not topic.startswith("__")]
        for future in self._admin.delete_topics(topics).values():
            future.result()

    def produce_uncommitted(self, topic: str, records: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Write records in an open transaction, invisible to consumers until `commit`."""
        self._producer.begin_transaction()
        for count, (key, value) in enumerate(records):
            self._producer.produce(topic, value, key)
            if count % 20_000 == 0:
                self._producer.flush()
        self._producer.flush()

    def commit(self) -> None:
        self._producer.commit_transaction(60)

    def get_group_sizes(self, job_name: str) -> list[int]:
        """Return the member count of each active consumer group of a job, or 0 during a rebalance."""
        listed = self._admin.list_consumer_groups().result().valid
        names = [each.group_id for each in listed if each.group_id.partition(".")[0] == job_name]
        groups = [self._admin.describe_consumer_groups([name])[name].result() for name in names]
        return [
            len(group.members) if group.state == ConsumerGroupState.STABLE else 0
            for group in groups
            if group.state not in (ConsumerGroupState.EMPTY, ConsumerGroupState.DEAD)
        ]

    def sum_end_offsets(self, topic: str, committed: bool = True) -> int:
        """Return the sum of the end offsets, which includes transaction markers."""
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        return sum(each.offset for each in self._list_offsets(topic, OffsetSpec.latest(), level))

    def get_last_append_time(self, topic: str) -> float:
        """Return the append time of the last committed message, in Unix seconds."""
        return max(message.timestamp()[1] for message in self.read_messages(topic)) / 1000

    def count_messages(self, topic: str) -> int:
        return sum(1 for _ in self.read_messages(topic))

    def read_rows(self, topic: str, convert_to_json: Callable[[bytes], bytes] = bytes) -> PublishedRows:
        """Return each surrogate key's newest row, and check that `_seq` has no gap or duplicate."""
        decode = msgspec.json.Decoder(_Header).decode
        rows: dict[int, bytes] = {}
        last_seq: dict[int, int] = {}
        outputs: Counter[str] = Counter()
        for message in self.read_messages(topic):
            value = convert_to_json(message.value())
            header = decode(value)
            if last_seq.get(header.shard, header.seq - 1) != header.seq - 1:
                raise ResultMismatchError(
                    f"{topic}: in shard {header.shard}, _seq {header.seq} follows {last_seq[header.shard]}"
                )
            last_seq[header.shard] = header.seq
            rows[header.surrogate_key] = value
            outputs[header.output] += 1
        return PublishedRows(map(msgspec.json.decode, rows.values()), outputs)

    def _list_partitions(self, topic: str) -> list[int]:
        return list(self._admin.list_topics(topic, timeout=30).topics[topic].partitions)

    def _list_offsets(self, topic: str, spec: OffsetSpec, level: IsolationLevel) -> list[Any]:
        request = {TopicPartition(topic, partition): spec for partition in self._list_partitions(topic)}
        futures = self._admin.list_offsets(request, isolation_level=level) if request else {}
        return [future.result() for future in futures.values()]

    def read_messages(self, topic: str) -> Iterator[Any]:
        reading = {"enable.partition.eof": True, "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 10}
        consumer = Consumer(self._settings | reading | {"group.id": "check", "enable.auto.commit": False})
        unread = set(self._list_partitions(topic))
        consumer.assign([TopicPartition(topic, partition, 0) for partition in unread])
        try:
            while unread:
                for message in consumer.consume(10_000, 0.1):
                    if (error := message.error()) is None:
                        yield message
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unread.discard(message.partition() or 0)
                    else:
                        raise RuntimeError(f"{topic}: {error}")
        finally:
            consumer.close()
