"""Publishes each fact topic with surrogate keys, in the order of its partitions.

Shards commit independently, so facts that they published would lose their order. Instead this task keeps a batch of
facts, asks the shards for their keys, and publishes the batch in the transaction that commits its source offsets.
A lookup is idempotent, so after a crash the batch is read and requested again.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from zlib import crc32

import msgspec
from confluent_kafka import Message

from scd_stream.backends.kafka.admin import Partition, format_partition
from scd_stream.backends.kafka.consumer import PartitionBatch, PartitionConsumer
from scd_stream.backends.kafka.consumer_loop import WorkerContext
from scd_stream.backends.kafka.repartition_task import BatchRouter, RepartitionTask
from scd_stream.common.serde import build_unpacker
from scd_stream.config import DimensionSchema
from scd_stream.engine.partitioner import Partitioner, build_fact_batch_template
from scd_stream.errors import OutageError
from scd_stream.model.control_records import SourceOffset
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.model.shard_records import AnyShardRecord, FactBatch, FactKeys
from scd_stream.sources.fact_rows import build_fact_decoder
from scd_stream.sources.facts import add_surrogate_key
from scd_stream.sources.masking import build_redactor

_REQUEST_PREFIX = "fact-request/"
"""By partition, the control record of the offset up to which the shards have counted unpublished facts."""
_MAX_BATCHES_PER_REQUEST = 10
_MAX_POLL_RESPONSES = 1000
_RESPONSE_TIMEOUT_SECONDS = 600
"""Long, because a shard answers only after its backlog. It bounds the wait for a response that Kafka has lost."""
_unpack_keys = build_unpacker(FactKeys)


class _PendingFact(NamedTuple):
    origin: str
    topic: str
    column: str
    message_key: bytes | None
    raw: bytes | None
    """None for a tombstone."""


@dataclass
class _LookupRequest:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    deadline: float = field(default_factory=lambda: time.monotonic() + _RESPONSE_TIMEOUT_SECONDS)
    next_offsets: dict[Partition, int] = field(default_factory=dict)
    facts: list[_PendingFact] = field(default_factory=list)
    surrogate_keys: FactKeys = field(default_factory=dict)


class FactTask(RepartitionTask):
    """`partition_counts` has the number of partitions of each keyed topic."""

    name = "facts"
    _group_suffix = "facts"
    _producer_prefix = "facts"

    def __init__(
        self, context: WorkerContext, mark_input_started: Callable[[], bool], partition_counts: dict[str, int]
    ) -> None:
        self._response_consumer = PartitionConsumer(context.config)
        super().__init__(context, mark_input_started)
        self._partition_counts = partition_counts
        self._response_partition = self.config.get_internal_topic("lookups"), 0
        self._source_ends: dict[Partition, int] = {}
        self._request = _LookupRequest()
        self._counted_offsets: dict[str, SourceOffset] = {}
        """By origin, the end of the input that the shards have counted, while it is past the source offset."""

    def _get_input_topics(self, context: WorkerContext) -> list[str]:
        return context.config.fact_topics

    def run(self) -> None:
        with closing(self._response_consumer):
            super().run()

    def initialize_partitions(self, partitions: set[Partition]) -> Generator[object]:
        if not self._response_consumer.positions:
            end_offsets = yield from self.context.admin.requests.get_high_watermarks([self._response_partition])
            self._response_consumer.assign(end_offsets)
        yield from super().initialize_partitions(partitions)
        for partition in partitions & self.initialized_partitions:
            origin = format_partition(partition)
            if value := self.context.control.get(_REQUEST_PREFIX + origin):
                counted = msgspec.json.decode(value, type=SourceOffset)
                if counted.topic_id == self._tracker.get_position(partition).topic_id:
                    self._counted_offsets[origin] = counted

    def release_partitions(self, partitions: set[Partition]) -> None:
        super().release_partitions(partitions)
        for partition in partitions:
            self._request.next_offsets.pop(partition, None)
            self._counted_offsets.pop(format_partition(partition), None)

    def abort_and_reset(self) -> None:
        super().abort_and_reset()
        self._cancel_initialization()
        self._response_consumer.unassign([self._response_partition])

    def process_transaction(self, poll_timeout: float) -> None:
        if not self._request.next_offsets and (batches := self._poll_ready_batches(poll_timeout)):
            self._send_request(batches)
        request = self._request
        self._poll_responses(poll_timeout if request.next_offsets and request.facts else 0)
        if len(request.surrogate_keys) == len(request.facts):
            self._publish_facts()
        elif request.next_offsets and time.monotonic() > request.deadline:
            raise OutageError(f"A shard has not returned the keys of facts for {_RESPONSE_TIMEOUT_SECONDS} s")
        self._commit_progress()

    def _send_request(self, batches: list[PartitionBatch]) -> None:
        self._request = request = _LookupRequest()
        self._apply_latest_schema()
        for partition, messages, next_offset in batches:
            self._routes[partition[0]](messages, format_partition(partition))
            request.next_offsets[partition] = next_offset
        if not request.facts:
            return  # Any other shard records commit with the source offsets.
        positions = {partition: self._tracker.get_position(partition) for partition in request.next_offsets}
        for partition, position in positions.items():
            origin = format_partition(partition)
            counted_offset = max(request.next_offsets[partition], self._get_counted_offset(origin))
            self._counted_offsets[origin] = counted = SourceOffset(counted_offset, position.topic_id)
            self._write_request_record(origin, msgspec.json.encode(counted))
        # The offsets are unchanged. Sending them lets the group reject a fenced worker.
        self.send_offsets({partition: position.offset for partition, position in positions.items()})
        self.producer.commit()

    def _poll_responses(self, timeout: float) -> None:
        """The topic also has the responses to other workers, so it is read even without a request."""
        if self._response_consumer.positions:
            for _, messages, _ in self._response_consumer.poll_batches(_MAX_POLL_RESPONSES, timeout):
                for message in messages:
                    if message.key() == self._request.id.encode():
                        self._request.surrogate_keys |= _unpack_keys(message.value() or b"")

    def _publish_facts(self) -> None:
        request, self._request = self._request, _LookupRequest()
        origins = set(map(format_partition, request.next_offsets))
        messages: defaultdict[Partition, list[tuple[bytes | None, bytes | None]]] = defaultdict(list)
        for index, (origin, topic, column, message_key, raw) in enumerate(request.facts):
            if origin in origins:
                number = crc32(origin.encode() if message_key is None else message_key) % self._partition_counts[topic]
                value = raw and add_surrogate_key(raw, column, request.surrogate_keys[index])
                messages[topic, number].append((message_key, value))
        for (topic, number), partition_messages in messages.items():
            self.producer.produce(topic, number, partition_messages)
        self._uncommitted_offsets |= request.next_offsets

    def _commit(self, positions: dict[Partition, SourceOffset]) -> None:
        for partition, position in positions.items():
            origin = format_partition(partition)
            if origin in self._counted_offsets and self._get_counted_offset(origin) <= position.offset:
                del self._counted_offsets[origin]
                self._write_request_record(origin, None)
        super()._commit(positions)

    def _get_counted_offset(self, origin: str) -> int:
        return self._counted_offsets[origin].offset if origin in self._counted_offsets else 0

    def _write_request_record(self, origin: str, value: bytes | None) -> None:
        self.producer.write_control_records(self.context.control.partition[0], {_REQUEST_PREFIX + origin: value})

    def _poll_batches(self, poll_timeout: float) -> list[PartitionBatch]:
        batches = super()._poll_batches(poll_timeout)
        # One wait for the dimension serves all the facts that are available now.
        while 0 < len(batches) < _MAX_BATCHES_PER_REQUEST and (further_batches := super()._poll_batches(0)):
            batches += further_batches
        if batches:
            self._source_ends = self.context.admin.get_topic_high_watermarks(self.config.event_topics)
        return batches

    def _can_forward(self) -> bool:
        """Facts wait until intake has reached the source's end offsets from the time at which they were read."""
        return super()._can_forward() and self.context.control.has_reached_offsets(self._source_ends)

    def _build_routes(self, schema: DimensionSchema) -> dict[str, BatchRouter]:
        """A topic has several routes if its facts refer to the dimension in several roles."""
        routes: defaultdict[str, list[BatchRouter]] = defaultdict(list)
        for name, fact in self.config.facts.items():
            if fact.topic:
                routes[fact.topic].append(self._build_fact_route(schema, name))

        def route_topic(topic: str, messages: list[Message], origin: str) -> None:
            for route in routes[topic]:
                route(messages, origin)

        return {topic: partial(route_topic, topic) for topic in routes}

    def _build_fact_route(self, schema: DimensionSchema, name: str) -> BatchRouter:
        config, template = self.config, build_fact_batch_template(self.config, name)
        decode, redact = build_fact_decoder(config, schema, name), build_redactor(config)
        partitioner = Partitioner(config, template, self._send_lookup)
        topic = config.get_keyed_topic(name)

        def route_facts(messages: list[Message], origin: str) -> None:
            facts, counted_offset = self._request.facts, self._get_counted_offset(origin)
            items: list[Observation | InvalidInput | None] = []
            for message in messages:
                decoded, is_counted = decode(message, origin), (message.offset() or 0) < counted_offset
                decoded = redact(decoded) if redact else decoded
                for item in decoded if isinstance(decoded, tuple) else (decoded,):
                    if isinstance(item, Observation):
                        item.position, item.is_uncounted = len(facts), is_counted
                        facts.append(_PendingFact(origin, topic, template.column, item.message_key, item.raw))
                        item.raw = item.detail = None
                    elif is_counted:
                        continue
                    items.append(item)
            partitioner.route(items)

        return route_facts

    def _send_lookup(self, shard: int, record: AnyShardRecord) -> None:
        assert isinstance(record, FactBatch)
        record.topic, record.request_id = self._response_partition[0], self._request.id
        self._send(shard, record)
