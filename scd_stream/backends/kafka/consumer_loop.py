"""The loop that all tasks share: join the group, initialize partitions, run transactions, and reset after a failure."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass

from confluent_kafka import TopicPartition

from scd_stream.backends.kafka.admin import KafkaAdmin, Partition
from scd_stream.backends.kafka.confirmation import CONFIRMATION_DELAY_SECONDS, UnconfirmedError
from scd_stream.backends.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer
from scd_stream.backends.kafka.control_store import KafkaControlStore
from scd_stream.backends.kafka.group_membership import GroupMembership
from scd_stream.backends.kafka.producer import TransactionalProducer
from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config
from scd_stream.errors import OutageError
from scd_stream.model.control_records import DimensionMetadata

log = logging.getLogger(__name__)
POLL_TIMEOUT_SECONDS = 0.1
MAX_TRANSACTION_SECONDS = 0.5
"""A task commits sooner whenever it has nothing more to read."""
_RETRY_POLICY = RetryPolicy(initial_delay_seconds=0.1, max_delay_seconds=5)


@dataclass(frozen=True)
class WorkerContext:
    """One dimension in one worker."""

    config: Config
    dimension: DimensionMetadata
    admin: KafkaAdmin
    control: KafkaControlStore
    worker_id: str
    """Stable across restarts, so that a restarted worker aborts its predecessor's open transaction at once."""
    stopping: threading.Event


class ConsumerLoop(ABC):
    """A partition is assigned, then initialized, then processed. A failure releases all, and they start again."""

    name: str
    """The task's name in logs, probes and the thread's name."""

    def __init__(self, context: WorkerContext, topics: list[str], *, group: str, producer_prefix: str) -> None:
        """`group` and the transactional id `<dimension>.<producer_prefix>.<worker_id>` are public names."""
        self.context, self.config, self.group = context, context.config, group
        self._producer_name = f"{producer_prefix}.{context.worker_id}"
        self.initialized_partitions: set[Partition] = set()
        self.last_iteration_at = time.monotonic()
        # Created first, since a failure here must not leave a group member unclosed.
        self.consumer = PartitionConsumer(self.config)
        self.membership = GroupMembership(self.config, self.group, topics, context.worker_id)
        self._producer: TransactionalProducer | None = None
        self._initialization: Generator[object] | None = None
        self._initializing_partitions: set[Partition] = set()

    @property
    def is_ready(self) -> bool:
        return self.membership.has_joined and self.membership.assignment <= self.initialized_partitions

    @property
    def producer(self) -> TransactionalProducer:
        if self._producer is None or (self._producer.needs_reinitialization and not self._producer.is_open):
            if self._producer:
                self._producer.close()
            name, context = self._producer_name, self.context
            self._producer = TransactionalProducer(self.config, name, context.stopping, context.control.get)
        return self._producer

    def run(self) -> None:
        """Block until `context.stopping` is set. An `OutageError` is retried, and any other error is raised."""
        delays, last_out_of_range = _RETRY_POLICY.iter_delays(), None
        try:
            while not self.context.stopping.is_set():
                self.last_iteration_at = time.monotonic()
                try:
                    self._run_once()
                    delays = _RETRY_POLICY.iter_delays() if self.is_ready else delays
                except OffsetOutOfRangeError as error:
                    # Another worker may have consumed past this offset. Initialization distinguishes that from a loss.
                    if last_out_of_range == (error.partition, error.offset):
                        raise
                    last_out_of_range = error.partition, error.offset
                    self.abort_and_reset()
                except UnconfirmedError as error:
                    log.info("%s, %s: checking again whether %s.", self.config.name, self.name, error)
                    self.abort_and_reset()
                    self.context.stopping.wait(CONFIRMATION_DELAY_SECONDS)
                except OutageError as error:
                    cause = str(error).rstrip(".")
                    log.warning("%s, %s: %s. Starting from the last commit.", self.config.name, self.name, cause)
                    self.abort_and_reset()
                    self.context.stopping.wait(next(delays))
            self.close_clean()
        finally:
            if self._producer:
                self._producer.close()
            self._cancel_initialization()
            self.consumer.close()
            self.membership.close()

    def _run_once(self) -> None:
        assert not self.producer.is_open
        if revoked := self.membership.poll():
            self._close_partitions(revoked)
        self._initialize_assigned_partitions()
        self.process_transaction(0 if self._initialization else POLL_TIMEOUT_SECONDS)

    def _initialize_assigned_partitions(self) -> None:
        uninitialized = self.membership.assignment - self.initialized_partitions
        if not uninitialized <= self._initializing_partitions:
            self._cancel_initialization()
            self._initialization, self._initializing_partitions = (
                self.initialize_partitions(uninitialized),
                uninitialized,
            )
        deadline = time.monotonic() + POLL_TIMEOUT_SECONDS
        while self._initialization and time.monotonic() < deadline:
            if next(self._initialization, self) is self:
                self._cancel_initialization()

    def _cancel_initialization(self) -> None:
        if self._initialization:
            self._initialization.close()
        self._initialization, self._initializing_partitions = None, set()

    def _close_partitions(self, partitions: set[Partition]) -> None:
        self._cancel_initialization()
        self.consumer.unassign(partitions)
        self.initialized_partitions -= partitions
        self.release_partitions(partitions)

    def abort_and_reset(self) -> None:
        if self._producer:
            self._producer.abort()
        self._close_partitions(set(self.initialized_partitions))

    def send_offsets(self, offsets: dict[Partition, int]) -> None:
        # The metadata distinguishes these offsets from those of an earlier dimension of the same name.
        identity = self.context.dimension.identity
        topic_partitions = [TopicPartition(*partition, offset, identity) for partition, offset in offsets.items()]
        self.producer.send_offsets(topic_partitions, self.membership.get_group_metadata())

    @abstractmethod
    def initialize_partitions(self, partitions: set[Partition]) -> Generator[object]:
        """Restore the positions, and add the partitions to `initialized_partitions`. Yield instead of blocking."""

    @abstractmethod
    def release_partitions(self, partitions: set[Partition]) -> None:
        """Drop the in-memory state of `partitions`, some of which may not be initialized."""

    @abstractmethod
    def process_transaction(self, poll_timeout: float) -> None:
        """Run one transaction if there is work. Block up to `poll_timeout` seconds for the first input.

        Raises:
            OutageError: The transaction may have been aborted. The loop resets and retries.
        """

    def close_clean(self) -> None:  # noqa: B027
        """Called once before a clean stop."""
