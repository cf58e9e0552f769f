"""Logs the partitions that a hanging transaction blocks. Their `read_committed` reader would wait in silence."""

import logging
import time
from collections.abc import Iterable

from scd_stream.backends.kafka.admin import KafkaAdmin, Partition
from scd_stream.backends.timeouts import get_broker_timeout
from scd_stream.backends.topic_client import format_partition

log = logging.getLogger(__name__)


class BlockedPartitionMonitor:
    def __init__(self, admin: KafkaAdmin) -> None:
        self._admin = admin
        self._checked_at = time.monotonic()
        self._open_offsets: dict[Partition, int] = {}
        """The first offset of each transaction that was open at the last check."""

    def check_if_due(self, partitions: Iterable[Partition]) -> None:
        """Warn of a transaction that is open at two successive checks, which are over its timeout apart."""
        interval = get_broker_timeout(self._admin.config)
        if time.monotonic() - self._checked_at < interval:
            return
        # In this order, a transaction that starts between the two requests does not look open.
        end_offsets = self._admin.get_high_watermarks(partitions)
        stable_offsets = self._admin.get_last_stable_offsets(end_offsets)
        open_offsets = {key: offset for key, offset in stable_offsets.items() if offset < end_offsets[key]}
        for partition, offset in sorted(open_offsets.items() & self._open_offsets.items()):
            log.warning(
                "%s is blocked at offset %d by a transaction that has been open for over %g s. "
                "See 'Hanging transactions' in docs/troubleshooting.md.",
                format_partition(partition),
                offset,
                interval,
            )
        self._open_offsets, self._checked_at = open_offsets, time.monotonic()
