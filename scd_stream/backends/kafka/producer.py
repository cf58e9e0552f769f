"""A transactional producer that is used until its first error or timeout, and never after.

librdkafka keeps one epoch for all its transactions, so a delayed request of one could join or end the next.
"""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, NoReturn

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from scd_stream.backends.kafka import clients
from scd_stream.backends.kafka.commit_log import Session
from scd_stream.common import heartbeat
from scd_stream.config import Config
from scd_stream.errors import OutageError, ScdError

_REQUEST_TIMEOUT_SECONDS = 5
_MIN_TOTAL_TIMEOUT_SECONDS = 30


class TransactionAbortedError(OutageError):
    """The transaction was aborted, or its outcome is unknown."""


class TransactionalProducer:
    def __init__(
        self,
        config: Config,
        name: str,
        stopping: threading.Event,
        get_committed_value: Callable[[str], bytes | None] = lambda key: None,
    ) -> None:
        """Fence the previous producer of `name`, and complete or abort its open transaction. Blocks.

        `get_committed_value` returns a control record's value, which is stored with the value that replaces it.
        """
        self._producer = clients.create_producer(config, name)
        self._stopping, self._get_committed_value = stopping, get_committed_value
        self._shards_topic, self._control_topic = map(config.get_internal_topic, ("shards", "control"))
        timeout_ms = (config.kafka or {}).get("transaction.timeout.ms", 0)
        self._total_timeout = max(float(timeout_ms) / 1000, _MIN_TOTAL_TIMEOUT_SECONDS)
        self._session = Session()
        self._control_records: dict[str, bytes | None] = {}
        self.is_open = self.needs_reinitialization = False
        self._call(self._producer.init_transactions)
        self.needs_reinitialization = False  # A repeated initialization cannot affect a transaction.

    def produce(self, topic: str, partition: int, messages: Iterable[tuple[bytes | None, bytes | None]]) -> None:
        produce = self._producer.produce
        try:
            self._begin()
            if topic == self._control_topic:
                self._control_records.update(((key or b"").decode(), value) for key, value in messages)
            elif topic == self._shards_topic:
                for key, value in messages:
                    self._enqueue(topic, value, key, partition, headers=self._session.tag_record(partition))
            else:
                for key, value in messages:
                    try:
                        produce(topic, value, key, partition)
                    except BufferError:
                        self._enqueue(topic, value, key, partition)
        except KafkaException as error:
            self._fail(error.args[0], topic)

    def _enqueue(self, *message: Any, **options: Any) -> None:
        """Produce one message, blocking while the producer's queue is full."""
        deadline = time.monotonic() + self._total_timeout
        while time.monotonic() < deadline:
            with suppress(BufferError):
                return self._producer.produce(*message, **options)
            self._producer.flush(0.02)
            if self._stopping.is_set():
                deadline = min(deadline, time.monotonic() + _REQUEST_TIMEOUT_SECONDS)
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "the brokers accept no messages", retriable=True))

    def write_control_records(self, topic: str, records: dict[str, bytes | None]) -> None:
        self.produce(topic, 0, ((key.encode(), value) for key, value in records.items()))

    def send_offsets(self, offsets: list[TopicPartition], group: object) -> None:
        """Add `offsets` to the transaction. The group rejects them from a fenced member, which aborts it."""
        self._call(lambda _: self._begin())
        self._call(lambda timeout: self._send_offsets_with_timeout(offsets, group, timeout))

    def _send_offsets_with_timeout(self, offsets: list[TopicPartition], group: object, timeout: float) -> None:
        """Once the group's coordinator has been down, the call can block forever (librdkafka #5456, #5511)."""
        outcome = clients.run_in_background(lambda: self._producer.send_offsets_to_transaction(offsets, group, timeout))
        if not wait([outcome], timeout + 1).done:
            self.is_open, self.needs_reinitialization = False, True  # Its successor aborts the transaction.
            raise TransactionAbortedError("A transaction was aborted: the group's coordinator does not answer")
        outcome.result()

    def commit(self) -> None:
        """Block until the outcome is known. After a timeout it can succeed and set `needs_reinitialization`."""
        if self.is_open:
            self._produce_control_records()
            self._call(self._producer.commit_transaction)
            self.is_open = False
            self._producer.poll(0)

    def _produce_control_records(self) -> None:
        """Produce them last, so that a transaction that its group has rejected never reaches the control topic."""
        records, self._control_records = self._control_records, {}
        try:
            for key, value, headers in self._session.frame_control_records(records, self._get_committed_value):
                self._enqueue(self._control_topic, value, key, 0, headers=headers)
        except KafkaException as error:
            self._fail(error.args[0], self._control_topic)

    def abort(self) -> None:
        if self.is_open:
            self.is_open, self.needs_reinitialization = False, True
            with suppress(KafkaException):
                self._producer.abort_transaction(_REQUEST_TIMEOUT_SECONDS)

    def close(self) -> None:
        self.abort()
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)

    def _begin(self) -> None:
        if not self.is_open:
            assert not self.needs_reinitialization, "a failed producer must be replaced"
            self._producer.begin_transaction()
            self.is_open = True
            if self._session.is_expired:
                self._session = Session()

    def _call(self, request: Callable[[float], object]) -> None:
        deadline = time.monotonic() + self._total_timeout
        while True:
            heartbeat.record_heartbeat()
            try:
                request(_REQUEST_TIMEOUT_SECONDS)
            except KafkaException as failure:
                error: KafkaError = failure.args[0]
                self.needs_reinitialization = True
                if not error.retriable() or self._stopping.is_set() or time.monotonic() > deadline:
                    self._fail(error)
            else:
                return

    def _fail(self, error: KafkaError, topic: str = "an output or internal topic") -> NoReturn:
        self.needs_reinitialization = True
        self.is_open &= not error.retriable()  # An abort would only wait for the same brokers.
        self.abort()
        clients.raise_if_unauthorized(error)
        if error.code() in (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE):
            raise ScdError(
                f"A message is too large for {topic}. Nothing is lost: raise the topic's max.message.bytes, "
                'and "message.max.bytes" in [kafka], and start again.'
            ) from None
        raise TransactionAbortedError(f"A transaction was aborted: {error.str()}") from None
