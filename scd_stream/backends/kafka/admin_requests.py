"""Admin requests as generators that yield while they wait, so that partition initialization can keep polling.

All other code uses the blocking methods of `KafkaAdmin`.
"""

import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, OffsetSpec, ResourceType

from scd_stream.backends.kafka import clients
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.backends.topic_client import Partition
from scd_stream.config import Config
from scd_stream.errors import OutageError

type PendingRequest[T] = Generator[None, None, T]
_REQUEST_TIMEOUT_SECONDS = 15
_MAX_REQUEST_TIMEOUT_SECONDS = 3600
_RETRY_DELAY_SECONDS = 0.05
_METADATA_PROPAGATION_SECONDS = 3
"""Time allowed for a new topic to become known to every broker."""
_NO_LEADER_ERROR_CODES = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._NOENT,
)
_NO_COORDINATOR_ERROR_CODES = (
    KafkaError.UNSTABLE_OFFSET_COMMIT,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError._WAIT_COORD,
)


class TopicInfo(NamedTuple):
    id: str
    partitions: int


class AdminRequests:
    """Each request raises OutageError if the brokers do not answer it in time."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._last_error: KafkaError | None = None
        self._coordinator_consumers: dict[str, Consumer] = {}
        self.client = clients.create_admin_client(config, error_cb=self._record_error)

    def _record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error

    def await_future[T](self, future: Future[T], *ignored_codes: int) -> PendingRequest[T | None]:
        """Return the future's result, or None if it failed with one of `ignored_codes`."""
        while not wait([future], 0.01).done:
            self.client.poll(0)
            if self._last_error and self._last_error.code() == KafkaError._AUTHENTICATION:
                authentication_error, self._last_error = self._last_error, None
                clients.raise_if_unauthorized(authentication_error)
            yield
        self.client.poll(0)
        try:
            return future.result()
        except KafkaException as exception:
            error: KafkaError = exception.args[0]
            if error.code() in ignored_codes:
                return None
            clients.raise_if_unauthorized(error)
            cause = self._last_error if error.code() == KafkaError._TIMED_OUT and self._last_error else error
            raise OutageError(f"Kafka did not answer: {cause.str()}. Check the brokers and [kafka].") from None

    def describe_topics(self, names: Iterable[str]) -> PendingRequest[dict[str, TopicInfo]]:
        """Omit the topics that do not exist."""
        topics: dict[str, TopicInfo] = {}
        if names := list(names):
            futures = self.client.describe_topics(TopicCollection(names), request_timeout=_REQUEST_TIMEOUT_SECONDS)
            for name, future in futures.items():
                if topic := (yield from self.await_future(future, KafkaError.UNKNOWN_TOPIC_OR_PART)):
                    topics[name] = TopicInfo(str(topic.topic_id), len(topic.partitions))
        return topics

    def get_topic_settings(
        self, names: Iterable[str], *ignored_codes: int
    ) -> PendingRequest[dict[str, dict[str, str]]]:
        """Omit the topics whose request failed with one of `ignored_codes`."""
        settings: dict[str, dict[str, str]] = {}
        if resources := [ConfigResource(ResourceType.TOPIC, name) for name in names]:
            futures = self.client.describe_configs(resources, request_timeout=_REQUEST_TIMEOUT_SECONDS)
            for resource, future in futures.items():
                if (entries := (yield from self.await_future(future, *ignored_codes))) is not None:
                    settings[resource.name] = {key: entry.value for key, entry in entries.items()}
        return settings

    def list_partitions(self, topics: Iterable[str]) -> PendingRequest[list[Partition]]:
        return expand_partitions((yield from self.describe_topics(topics)))

    def get_high_watermarks(self, partitions: Iterable[Partition]) -> PendingRequest[dict[Partition, int]]:
        """Return the end offsets, including open transactions."""
        return self._list_offsets(partitions, OffsetSpec.latest())

    def get_last_stable_offsets(self, partitions: Iterable[Partition]) -> PendingRequest[dict[Partition, int]]:
        """Return the first offset of the first open transaction, or else the end offset."""
        return self._list_offsets(partitions, OffsetSpec.latest(), IsolationLevel.READ_COMMITTED)

    def get_topic_high_watermarks(self, topics: Iterable[str]) -> PendingRequest[dict[Partition, int]]:
        return (yield from self.get_high_watermarks((yield from self.list_partitions(topics))))

    def get_start_offsets(self, partitions: Iterable[Partition]) -> PendingRequest[dict[Partition, int]]:
        return self._list_offsets(partitions, OffsetSpec.earliest())

    def get_offsets_for_time(self, partitions: list[Partition], micros: int) -> PendingRequest[dict[Partition, int]]:
        """Return the first offset whose timestamp is at least `micros`, or else the end offset."""
        end_offsets = yield from self.get_high_watermarks(partitions)
        offsets = yield from self._list_offsets(partitions, OffsetSpec.for_timestamp(max(-(-micros // 1000), 0)))
        return {partition: offset if offset >= 0 else end_offsets[partition] for partition, offset in offsets.items()}

    def _list_offsets(
        self, partitions: Iterable[Partition], spec: Any, level: IsolationLevel = IsolationLevel.READ_UNCOMMITTED
    ) -> PendingRequest[dict[Partition, int]]:
        offsets: dict[Partition, int] = {}
        partitions, started_at = list(partitions), time.monotonic()
        while missing := {TopicPartition(*partition): spec for partition in partitions if partition not in offsets}:
            futures = self.client.list_offsets(missing, isolation_level=level, request_timeout=_REQUEST_TIMEOUT_SECONDS)
            # A partition has no leader briefly after its creation and during an election.
            ignored_codes = _NO_LEADER_ERROR_CODES if time.monotonic() < started_at + _REQUEST_TIMEOUT_SECONDS else ()
            for key, future in futures.items():
                info = yield from self.await_future(future, *ignored_codes)
                # During an election, the client can return OFFSET_INVALID instead of an error.
                if info and info.offset != OFFSET_INVALID:
                    offsets[key.topic, key.partition] = info.offset
                elif not ignored_codes:
                    raise OutageError(f"{key.topic}/{key.partition} has no leader. Check the brokers.")
            if len(offsets) < len(partitions):
                if time.monotonic() > started_at + _METADATA_PROPAGATION_SECONDS:
                    names = {topic for topic, _ in partitions}
                    if deleted := names - (yield from self.describe_topics(names)).keys():
                        raise OutageError(f"The topic {min(deleted)} does not exist. It may have been deleted.")
                yield from _sleep(_RETRY_DELAY_SECONDS)
        return offsets

    def get_committed_offsets(
        self, group: str, partitions: Iterable[Partition], *, stable: bool
    ) -> PendingRequest[list[TopicPartition]]:
        """With `stable`, wait until no open transaction holds offsets of these partitions."""
        keys = [TopicPartition(*partition) for partition in partitions]
        return self._request_from_coordinator(
            group, lambda consumer: consumer.committed(keys, _REQUEST_TIMEOUT_SECONDS), stable=stable
        )

    def get_committed_shard_offsets(
        self, identity: str, partitions: Iterable[Partition], *, stable: bool = False
    ) -> PendingRequest[dict[Partition, int]]:
        """Return the shard group's offsets, without those of a deleted dimension that had the same name."""
        committed = yield from self.get_committed_offsets(f"{self._config.name}.shards", partitions, stable=stable)
        return {(entry.topic, entry.partition): entry.offset for entry in committed if entry.metadata == identity}

    def commit_offsets(self, group: str, offsets: list[TopicPartition]) -> PendingRequest[list[TopicPartition]]:
        """Commit offsets for a `group` that has no members."""
        return self._request_from_coordinator(
            group, lambda consumer: consumer.commit(offsets=offsets, asynchronous=False)
        )

    def _request_from_coordinator(
        self, group: str, request: Callable[[Consumer], list[TopicPartition]], *, stable: bool = False
    ) -> PendingRequest[list[TopicPartition]]:
        """Repeat `request` until it succeeds for every partition.

        A consumer sends it. The admin client hangs on a coordinator that was once down, and aborts the process after
        such a request has timed out (librdkafka #5511, #4605).
        """
        isolation = {"isolation.level": "read_committed" if stable else "read_uncommitted"}

        def send_request() -> list[TopicPartition]:
            consumer = None if stable else self._coordinator_consumers.pop(group, None)
            if consumer is None:
                consumer = clients.create_consumer(self._config, group, **isolation)
            try:
                return request(consumer)
            finally:
                consumer.poll(0)
                if stable:  # Only partition initialization needs this client, which would otherwise hold idle sockets.
                    consumer.close()
                else:
                    self._coordinator_consumers[group] = consumer

        timer = start_broker_timer(self._config, f"the request to the coordinator of the group {group}")
        while True:
            timer.check()
            entries = yield from self.await_future(
                clients.run_in_background(send_request), *_NO_COORDINATOR_ERROR_CODES
            )
            if entries is not None and not any(entry.error for entry in entries):
                return entries
            for entry in entries or ():
                if entry.error:
                    clients.raise_if_unauthorized(entry.error)
            yield from _sleep(_RETRY_DELAY_SECONDS)

    def has_members(self, group: str) -> PendingRequest[bool]:
        return (yield from self.list_groups()).get(group, False)

    def list_groups(self) -> PendingRequest[dict[str, bool]]:
        """Return whether each group has members. It asks no coordinator, so it is safe in a long-running process."""
        future = self.client.list_consumer_groups(request_timeout=_REQUEST_TIMEOUT_SECONDS)
        result = yield from self.await_future(future)
        listings = result.valid if result else []
        return {listing.group_id: listing.state.name not in ("EMPTY", "DEAD") for listing in listings}

    def get_assignments(self, groups: list[str]) -> PendingRequest[dict[Partition, str]]:
        """Return the client id of each partition's owner. Use only in a short-lived command, under a timeout.

        Only the admin client has this request, so its own timeout is set beyond the lifetime of the command.
        """
        owners: dict[Partition, str] = {}
        futures = self.client.describe_consumer_groups(groups, request_timeout=_MAX_REQUEST_TIMEOUT_SECONDS)
        for future in futures.values():
            group = yield from self.await_future(future, KafkaError.GROUP_ID_NOT_FOUND)
            for member in group.members if group else ():
                owners |= {(key.topic, key.partition): member.client_id for key in member.assignment.topic_partitions}
        return owners


def expand_partitions(topics: dict[str, TopicInfo]) -> list[Partition]:
    return [(name, index) for name, topic in topics.items() for index in range(topic.partitions)]


def _sleep(seconds: float) -> PendingRequest[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.005)
        yield
