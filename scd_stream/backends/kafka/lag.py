"""Measures how far the workers are behind, without joining their groups."""

import time

from confluent_kafka import Message

from scd_stream.backends.control_store import ControlStore
from scd_stream.backends.kafka.admin import KafkaAdmin, Partition
from scd_stream.backends.kafka.admin_requests import expand_partitions
from scd_stream.backends.kafka.consumer import OffsetOutOfRangeError
from scd_stream.backends.kafka.lost_offsets import InputState
from scd_stream.backends.kafka.offset_ranges import collect_messages
from scd_stream.backends.topic_client import PartitionLag


def measure_lags(admin: KafkaAdmin, control: ControlStore, identity: str) -> list[PartitionLag]:
    """Return the lag of every input partition, and then of every shard."""
    shards_topic = admin.config.get_internal_topic("shards")
    topics = admin.describe_topics([*admin.config.input_topics, shards_topic])
    partitions = sorted(expand_partitions(topics), key=lambda partition: (partition[0] == shards_topic, partition))
    shard_partitions = [partition for partition in partitions if partition[0] == shards_topic]
    shard_offsets = admin.get_committed_shard_offsets(identity, shard_partitions) if shard_partitions else {}
    source_offsets = control.get_source_offsets()
    start_offsets, end_offsets = admin.get_start_offsets(partitions), admin.get_last_stable_offsets(partitions)
    lags, unread_ranges = {}, {}
    for partition in partitions:
        start, end = start_offsets[partition], end_offsets[partition]
        state = InputState(partition, source_offsets.get(partition), topics[partition[0]].id, start, end)
        offset = max(state.next_offset, shard_offsets.get(partition, 0))
        lags[partition] = PartitionLag(*partition, max(end - offset, 0))
        if offset < end:
            unread_ranges[partition] = range(offset, end)
    for partition, messages in _read_first_batches(admin, unread_ranges).items():
        if messages and (timestamp_ms := messages[0].timestamp()[1]) > 0:
            lags[partition].seconds = round(max(time.time() - timestamp_ms / 1000, 0), 3)
    return list(lags.values())


def _read_first_batches(admin: KafkaAdmin, ranges: dict[Partition, range]) -> dict[Partition, list[Message]]:
    """Omit a partition whose range a worker has consumed and deleted since it was measured."""
    try:
        return collect_messages(admin, ranges, first_batch_only=True)
    except OffsetOutOfRangeError as error:
        return _read_first_batches(admin, {key: offsets for key, offsets in ranges.items() if key != error.partition})
