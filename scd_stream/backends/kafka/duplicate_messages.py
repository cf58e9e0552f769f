"""Finds the earlier copy of a message that `changes` holds twice, as when Kafka exposes an aborted transaction."""

from collections.abc import Callable
from contextlib import closing

from scd_stream.backends.kafka.admin import (
    COORDINATOR_TIMEOUT_SECONDS,
    KafkaAdmin,
    Partition,
)
from scd_stream.backends.kafka.consumer import PartitionConsumer

_INITIAL_RANGE_SIZE = 16


def find_earlier_copies(
    admin: KafkaAdmin, partition: Partition, offset: int, sequence: int, get_sequence: Callable[[bytes], int]
) -> dict[int, set[int]]:
    """Return by `_seq` the hashes of the messages that lie before `offset` and have `sequence` or a higher one."""
    first_offset = admin.get_start_offsets([partition])[partition]
    hashes: dict[int, set[int]] = {}

    def read_range(consumer: PartitionConsumer, offsets: range) -> bool:
        """Return whether `offsets` hold a `_seq` below `sequence`."""
        has_lower, timed_admin = False, admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS)
        consumer.assign({partition: offsets.start})
        while consumer.positions[partition] < offsets.stop:
            for _, messages, _ in consumer.poll_batches(5000, 0.05):
                for data in [message.value() or b"" for message in messages if (message.offset() or 0) < offsets.stop]:
                    if (message_sequence := get_sequence(data)) < sequence:
                        has_lower = True
                    else:
                        hashes.setdefault(message_sequence, set()).add(hash(data))
            timed_admin.check_limits()
        consumer.unassign([partition])
        return has_lower

    with closing(PartitionConsumer(admin.config)) as consumer:
        range_size = _INITIAL_RANGE_SIZE
        while offset > first_offset:
            offsets = range(max(offset - range_size, first_offset), offset)
            if read_range(consumer, offsets):
                break
            offset, range_size = offsets.start, range_size * 4
    return hashes
