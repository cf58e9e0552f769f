"""Reads topics for `replay`, `check`, `init` and the console, without joining a consumer group."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from scd_stream.backends.kafka import diagnostics, offset_ranges
from scd_stream.backends.kafka.admin import COORDINATOR_TIMEOUT_SECONDS, KafkaAdmin
from scd_stream.backends.kafka.consumer import PartitionConsumer
from scd_stream.backends.kafka.control_store import SyncedControlStore
from scd_stream.backends.kafka.lag import measure_lags
from scd_stream.backends.kafka.retention import apply_retention, describe_retention
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.backends.topic_client import (
    Diagnostic,
    OffsetBound,
    Partition,
    PartitionLag,
    TopicRetention,
    TopicTail,
    format_partition,
    parse_partition,
)
from scd_stream.errors import ScdError
from scd_stream.serializers.message import SourceMessage

_SAMPLE_TIMEOUT_SECONDS = 60


class KafkaTopicClient:
    """Implements `TopicClient`."""

    def __init__(self, admin: KafkaAdmin, control: SyncedControlStore) -> None:
        self._admin, self._control = admin, control

    def find_existing_topics(self, names: Iterable[str]) -> set[str]:
        return set(self._admin.describe_topics(names))

    def fetch_topic_ids(self, names: Iterable[str]) -> dict[str, str]:
        return {name: topic.id for name, topic in self._admin.describe_topics(names).items()}

    def read_newest_messages(self, topic: str, count: int) -> dict[str, Sequence[SourceMessage]]:
        admin = self._admin
        partitions = offset_ranges.list_source_partitions(admin, [topic])
        starts, ends = admin.get_start_offsets(partitions), admin.get_last_stable_offsets(partitions)
        non_empty = [key for key in partitions if starts[key] < ends[key]]
        count_per_partition = max(count // max(len(non_empty), 1), 2)  # The last offset may be a transaction marker.
        ranges = {key: range(max(starts[key], ends[key] - count_per_partition), ends[key]) for key in non_empty}
        messages = offset_ranges.collect_messages(admin.with_timeout(_SAMPLE_TIMEOUT_SECONDS), ranges)
        return {format_partition(key): messages[key] for key in non_empty}

    def resolve_ranges(self, topics: list[str], first: OffsetBound, last: OffsetBound) -> dict[str, tuple[int, int]]:
        partitions = offset_ranges.list_source_partitions(self._admin, topics)
        starts = offset_ranges.resolve_start_offsets(self._admin, partitions, first)
        ends = offset_ranges.resolve_end_offsets(self._admin, partitions, last)
        return {format_partition(key): (start, ends[key]) for key, start in starts.items()}

    def read_ranges(
        self, ranges: dict[str, tuple[int, int]], batch_size: int
    ) -> Iterator[list[tuple[str, Sequence[SourceMessage], int]]]:
        ends = {name: end for name, (_, end) in ranges.items()}
        with closing(PartitionConsumer(self._admin.config)) as consumer:
            consumer.assign({parse_partition(name): start for name, (start, end) in ranges.items() if start < end})
            timer = start_broker_timer(self._admin.config, f"reading {', '.join(ranges)}")
            while consumer.positions:
                timer.check(dict(consumer.positions))
                batches: list[tuple[str, Sequence[SourceMessage], int]] = []
                for partition, messages, next_offset in consumer.poll_batches(batch_size, 0.5):
                    name = format_partition(partition)
                    if next_offset >= ends[name]:
                        messages = [message for message in messages if (message.offset() or 0) < ends[name]]
                        consumer.unassign([partition])
                    batches.append((name, messages, min(next_offset, ends[name])))
                yield batches

    @contextmanager
    def open_tail(self, backlogs: dict[str, int]) -> Iterator[TopicTail]:
        with closing(PartitionConsumer(self._admin.config)) as consumer:
            yield _KafkaTopicTail(self._admin, consumer, backlogs)

    def measure_lags(self) -> list[PartitionLag]:
        dimension = self._control.get_dimension()
        admin = self._admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS)
        return measure_lags(admin, self._control.cache, dimension.identity if dimension else "")

    def describe_retention(self) -> list[TopicRetention]:
        return describe_retention(self._admin)

    def apply_retention(self, retention: TopicRetention) -> list[str]:
        return list(apply_retention(self._admin, retention))

    def run_diagnostics(self) -> Iterator[Diagnostic]:
        return diagnostics.run_diagnostics(self._admin, self._control)


class _KafkaTopicTail:
    def __init__(self, admin: KafkaAdmin, consumer: PartitionConsumer, backlogs: dict[str, int]) -> None:
        self._admin, self._consumer, self._backlogs = admin, consumer, backlogs
        self._next_offsets: dict[Partition, int] = {}

    def read_new_messages(self, timeout: float) -> Iterator[bytes]:
        admin, consumer = self._admin, self._consumer
        ends = admin.get_last_stable_offsets(admin.list_partitions(self._backlogs))
        if unassigned := ends.keys() - consumer.positions.keys():
            starts = admin.get_start_offsets(unassigned)
            consumer.assign({key: self._get_first_offset(key, start, ends[key]) for key, start in starts.items()})
        deadline = time.monotonic() + timeout
        try:
            while time.monotonic() < deadline and any(consumer.positions[key] < end for key, end in ends.items()):
                for partition, messages, _ in consumer.poll_batches(1000, 0.1):
                    for message in messages:
                        yield message.value() or b""
                        self._next_offsets[partition] = (message.offset() or 0) + 1
        except ScdError, GeneratorExit:
            consumer.unassign(list(consumer.positions))  # The next call resumes from `_next_offsets`.
            raise

    def _get_first_offset(self, partition: Partition, start: int, end: int) -> int:
        return min(max(start, self._next_offsets.get(partition, end - self._backlogs[partition[0]])), end)
