"""Resolves offsets and times from the command line to partition offsets, and reads offset ranges."""

import re
from contextlib import closing

from confluent_kafka import Message

from scd_stream.backends.kafka.admin import KafkaAdmin, Partition, format_partition
from scd_stream.backends.kafka.consumer import PartitionConsumer
from scd_stream.backends.topic_client import OffsetBound
from scd_stream.common.timestamps import format_timestamp
from scd_stream.errors import UsageError


def list_source_partitions(admin: KafkaAdmin, topics: list[str]) -> list[Partition]:
    partitions = admin.list_partitions(topics)
    if missing := set(topics) - {topic for topic, _ in partitions}:
        raise UsageError(f"The topic {min(missing)} does not exist. Check source.topics.")
    if not partitions:
        raise UsageError("source.topics: there is no topic to read. Add one.")
    return partitions


def resolve_start_offsets(admin: KafkaAdmin, partitions: list[Partition], first: OffsetBound) -> dict[Partition, int]:
    """Refuse a start that retention has removed. If `first` names only some partitions, return only those."""
    earliest, ends = admin.get_start_offsets(partitions), admin.get_high_watermarks(partitions)
    if first.time is not None:
        offsets = admin.get_offsets_for_time(partitions, first.time)
        out_of_range = [
            partition
            for partition, offset in offsets.items()
            if 0 < earliest[partition] == offset < ends[partition]
            and _read_timestamp_at(admin, partition, offset) > first.time
        ]
    else:
        offsets = _parse_offsets(first, partitions) if first else earliest
        out_of_range = [key for key, offset in offsets.items() if not earliest[key] <= offset <= ends[key]]
    if out_of_range:
        ranges = "; ".join(_describe_retained_range(admin, key, earliest[key], ends[key]) for key in out_of_range)
        raise UsageError(f"The start is outside the offsets that Kafka retains. {ranges}. Start within that range.")
    return offsets


def resolve_end_offsets(admin: KafkaAdmin, partitions: list[Partition], last: OffsetBound) -> dict[Partition, int]:
    """Return the offsets just after `last`, limited to the current end offsets."""
    if last.time is not None:
        return admin.get_offsets_for_time(partitions, last.time + 1)
    last_offsets = _parse_offsets(last, partitions)
    return {key: min(end, last_offsets.get(key, end) + 1) for key, end in admin.get_high_watermarks(partitions).items()}


def collect_messages(
    admin: KafkaAdmin, ranges: dict[Partition, range], *, first_batch_only: bool = False
) -> dict[Partition, list[Message]]:
    """Read each range into memory, within the timeout of `admin`. The last batch may extend beyond its range."""
    collected: dict[Partition, list[Message]] = {partition: [] for partition in ranges}
    if ranges:
        with closing(PartitionConsumer(admin.config)) as consumer:
            consumer.assign({partition: offsets.start for partition, offsets in ranges.items()})
            while consumer.positions:
                admin.check_limits()
                for partition, messages, next_offset in consumer.poll_batches(100 if first_batch_only else 5000, 0.05):
                    collected[partition] += messages
                    if next_offset >= ranges[partition].stop or (first_batch_only and messages):
                        consumer.unassign([partition])
    return collected


def _parse_offsets(bound: OffsetBound, partitions: list[Partition]) -> dict[Partition, int]:
    offsets: dict[Partition, int] = {}
    terms = (term.strip() for argument in bound.offsets for term in argument.split(","))
    for term in sorted(terms, key=lambda text: "=" in text):  # A term for one partition overrides a term for all.
        match = re.fullmatch(r"(?:(?:(.+)/)?(\d+)=)?(\d{1,18})", term)
        if not match:
            raise UsageError(f"{term!r} is not an offset. Write 100, PARTITION=100 or TOPIC/PARTITION=100.")
        topic, index, offset = match.groups()
        selected = [key for key in partitions if topic in (None, key[0]) and index in (None, str(key[1]))]
        if not selected:
            names = ", ".join(map(format_partition, partitions))
            raise UsageError(f"{term!r} names no partition. The partitions are {names}.")
        offsets |= dict.fromkeys(selected, int(offset))
    return offsets


def _describe_retained_range(admin: KafkaAdmin, partition: Partition, start: int, end: int) -> str:
    if start == end:
        return f"{format_partition(partition)} is empty, and its next offset is {end}"
    return (
        f"{format_partition(partition)} has offsets {start} to {end - 1}, from "
        f"{format_timestamp(_read_timestamp_at(admin, partition, start))}"
    )


def _read_timestamp_at(admin: KafkaAdmin, partition: Partition, offset: int) -> int:
    """Return the timestamp in microseconds of the first committed message at or after `offset`, or 0."""
    with closing(PartitionConsumer(admin.config)) as consumer:
        consumer.assign({partition: offset})
        batches = consumer.poll_batches(1, 10)
        return next((messages[0].timestamp()[1] * 1000 for _, messages, _ in batches if messages), 0)
