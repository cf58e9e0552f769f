"""The control topic, materialized in memory."""

import threading

import msgspec
from confluent_kafka import Message

from scd_stream.backends.control_store import ControlStore, ControlWriter
from scd_stream.backends.kafka.admin import KafkaAdmin, Partition, PendingRequest
from scd_stream.backends.kafka.commit_log import SKIPPED_COMMITS, CommitLog, CommitRecord
from scd_stream.backends.kafka.consumer import PartitionConsumer
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.config import DimensionSchema
from scd_stream.errors import OutageError
from scd_stream.model.control_records import SCHEMA_PREFIX

_MAX_POLL_RECORDS = 5000


class KafkaControlStore(ControlStore):
    """A thread-safe cache of each key's latest value. Reads never block, and are as recent as the last `poll`.

    Call `sync` before the first `poll`.
    """

    def __init__(self, admin: KafkaAdmin) -> None:
        self._admin = admin
        self.partition = admin.config.get_internal_topic("control"), 0
        self._consumer = PartitionConsumer(admin.config)
        self._lock = threading.RLock()
        self._records: dict[str, bytes] = {}
        self._commit_log = CommitLog()
        self._schemas: list[DimensionSchema] | None = None

    def poll(self, timeout: float = 0) -> None:
        """Apply the records that have arrived, waiting up to `timeout` seconds for the first."""
        with self._lock:
            while messages := self._poll_messages(timeout):
                timeout = 0
                for message in messages:
                    for key, value in self._commit_log.accept(message, self._records):
                        self._apply_record(key, value)

    def _apply_record(self, key: str, value: bytes | None) -> None:
        if value is None:
            self._records.pop(key, None)
        else:
            self._records[key] = value
        if key.startswith(SCHEMA_PREFIX):
            self._schemas = None

    def _poll_messages(self, timeout: float) -> list[Message]:
        try:
            batches = self._consumer.poll_batches(_MAX_POLL_RECORDS, timeout)
        except OutageError:
            offset = self._consumer.positions[self.partition]
            self._consumer.unassign([self.partition])
            self._consumer.assign({self.partition: offset})
            raise
        return [message for _, messages, _ in batches for message in messages]

    def sync(self) -> PendingRequest[None]:
        """Apply every record that was committed before this call."""
        requests = self._admin.requests
        if not self._consumer.positions:
            # A new client takes half a second to find the start offset by itself.
            start_offsets = yield from requests.get_start_offsets([self.partition])
            with self._lock:
                self._consumer.assign({} if self._consumer.positions else start_offsets)
        end_offset = (yield from requests.get_high_watermarks([self.partition]))[self.partition]
        timer = start_broker_timer(self._admin.config, f"reading {self.partition[0]}")
        while end_offset and (offset := self._get_consumed_offset()) < end_offset:
            timer.check(offset)
            self.poll(0.01)
            yield

    def _get_consumed_offset(self) -> int:
        with self._lock:
            return self._consumer.get_consumed_offset(self.partition)

    def read_records(self, prefix: str) -> dict[str, bytes]:
        with self._lock:
            return {key: value for key, value in self._records.items() if key.startswith(prefix)}

    def get(self, key: str) -> bytes | None:
        with self._lock:
            return self._records.get(key)

    def get_schemas(self) -> list[DimensionSchema]:
        with self._lock:
            if self._schemas is None:
                self._schemas = super().get_schemas()
            return self._schemas

    def get_commit(self, session_id: str) -> CommitRecord | None:
        with self._lock:
            return self._commit_log.commits.get(session_id)

    def copy_commits(self) -> dict[str, CommitRecord]:
        with self._lock:
            return dict(self._commit_log.commits)

    def get_skipped_commits(self) -> dict[str, CommitRecord]:
        return self._read_value(SKIPPED_COMMITS, dict[str, CommitRecord]) or {}

    def skip_commits(self, writer: ControlWriter) -> None:
        """Record that the shard records of the transactions committed so far may be missing."""
        writer.write_control_record(SKIPPED_COMMITS, msgspec.json.encode(self.copy_commits()))

    def has_reached_offsets(self, end_offsets: dict[Partition, int]) -> bool:
        """Return whether the committed source offset of each partition is at least its end offset."""
        return all(
            not end or ((position := self.get_source_offset(partition)) is not None and position.offset >= end)
            for partition, end in end_offsets.items()
        )

    def close(self) -> None:
        with self._lock:
            self._consumer.close()


class SyncedControlStore(ControlStore):
    """Synchronizes a `KafkaControlStore` before each read. Reads nothing while the control topic does not exist."""

    def __init__(self, admin: KafkaAdmin, shared_cache: KafkaControlStore | None = None) -> None:
        """The caller remains responsible for closing `shared_cache`."""
        self._admin, self._cache, self._owns_cache = admin, shared_cache, shared_cache is None

    @property
    def cache(self) -> KafkaControlStore:
        self._cache = self._cache or KafkaControlStore(self._admin)
        return self._cache

    def read_records(self, prefix: str) -> dict[str, bytes]:
        if self._cache is None and not self._admin.describe_topics([self._admin.config.get_internal_topic("control")]):
            return {}
        self._admin.wait(self.cache.sync())
        return self.cache.read_records(prefix)

    def close(self) -> None:
        if self._cache and self._owns_cache:
            self._cache.close()
