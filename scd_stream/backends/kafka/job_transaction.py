"""A job's writes, buffered in memory and produced in one Kafka transaction for each commit."""

import threading
from collections import defaultdict

from scd_stream.backends.base import JobTransaction
from scd_stream.backends.kafka.admin import Partition
from scd_stream.backends.kafka.control_store import SyncedControlStore
from scd_stream.backends.kafka.producer import TransactionAbortedError, TransactionalProducer
from scd_stream.common.retry import StoppingError
from scd_stream.config import Config
from scd_stream.errors import OutageError
from scd_stream.model.control_records import JOB_PREFIX
from scd_stream.model.shard_records import AnyShardRecord, encode_record

_MAX_TRANSACTION_BYTES = 4 << 20
"""Kept small, because a job's open transaction delays the stream's records in the same partitions."""


class KafkaJobTransaction(JobTransaction):
    def __init__(
        self, config: Config, writer_name: str, control: SyncedControlStore, stop_event: threading.Event
    ) -> None:
        self.config, self._writer_name, self._control, self._stop_event = config, writer_name, control, stop_event
        self._control_partition = config.get_internal_topic("control"), 0
        self._committed_jobs: dict[str, bytes | None] = {}
        """The job records as this writer last committed them."""
        self._messages: defaultdict[Partition, list[tuple[bytes | None, bytes | None]]] = defaultdict(list)
        self._producer: TransactionalProducer | None = self._create_producer()

    def _create_producer(self) -> TransactionalProducer:
        try:
            return TransactionalProducer(self.config, self._writer_name, self._stop_event, self._get_committed_value)
        except TransactionAbortedError as error:
            raise OutageError(f"{error}. Check the brokers.") from None

    def _get_committed_value(self, key: str) -> bytes | None:
        return self._committed_jobs.get(key, self._control.cache.get(key))

    def send(self, shard: int, record: AnyShardRecord) -> None:
        partition = self.config.get_internal_topic("shards"), shard
        self._messages[partition] += [(None, value) for value in encode_record(record)]

    def publish(self, topic: str, value: bytes) -> None:
        self._messages[topic, 0].append((None, value))

    def write_control_record(self, key: str, value: bytes | None) -> None:
        self._messages[self._control_partition].append((key.encode(), value))

    def write_state(self, shard: int, writes: list[tuple[bytes, bytes | None]]) -> None:
        """They need no frame, since a repeated transaction has the same values and no worker has started."""
        self._messages[self.config.get_internal_topic("state"), shard] += writes

    def is_full(self) -> bool:
        byte_count = sum(len(value or b"") for messages in self._messages.values() for _, value in messages)
        return byte_count > _MAX_TRANSACTION_BYTES

    def commit(self) -> None:
        if self._stop_event.is_set():
            raise StoppingError
        assert self._producer, "the transaction is closed"
        producer = self._replace_producer() if self._producer.needs_reinitialization else self._producer
        try:
            for partition, messages in self._messages.items():
                producer.produce(*partition, messages)
            producer.commit()
        except TransactionAbortedError as error:
            causes = "Another process may have taken this job over, or the brokers are unreachable."
            raise OutageError(f"{error}. {causes} Run it again.") from None
        for key, value in self._messages[self._control_partition]:
            if key and key.startswith(JOB_PREFIX.encode()):
                self._committed_jobs[key.decode()] = value
        self._messages.clear()

    def _replace_producer(self) -> TransactionalProducer:
        """Continue after a commit that timed out and then succeeded.

        The new producer fences any process that took the job over meanwhile, so check that the job is unchanged.
        """
        self.close()
        self._producer = self._create_producer()
        stored_jobs = self._control.read_records(JOB_PREFIX)
        if any(stored_jobs.get(key) != value for key, value in self._committed_jobs.items()):
            raise OutageError("Another process has taken this job over. Run it again.")
        return self._producer

    def close(self) -> None:
        """Abort the open transaction, and release the producer's sockets and threads."""
        producer, self._producer = self._producer, None
        if producer:
            producer.close()
