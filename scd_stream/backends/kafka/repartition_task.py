"""Reads the source topics. Their offsets and the resulting shard records commit in one transaction."""

import time
from collections.abc import Callable, Generator, Iterable
from functools import partial

from confluent_kafka import Message

from scd_stream.backends.control_store import encode_source_offsets
from scd_stream.backends.kafka.admin import Partition, format_partition
from scd_stream.backends.kafka.consumer import PartitionBatch
from scd_stream.backends.kafka.consumer_loop import MAX_TRANSACTION_SECONDS, ConsumerLoop, WorkerContext
from scd_stream.backends.kafka.intake_pause import IntakePause
from scd_stream.backends.kafka.lost_offsets import fetch_input_states, require_no_loss
from scd_stream.backends.kafka.position_tracker import PositionTracker
from scd_stream.config import DimensionSchema
from scd_stream.engine.joins.messages import read_table_input
from scd_stream.engine.joins.routing import TableRoute
from scd_stream.history.validation import can_reject_events
from scd_stream.model import shard_records
from scd_stream.model.control_records import SourceOffset
from scd_stream.schema.versions import relax_until_cutover
from scd_stream.sources.decoder import EventDecoder

BatchRouter = Callable[[list[Message], str], None]
_MAX_POLL_RECORDS = 3000


class RepartitionTask(ConsumerLoop):
    """`mark_input_started` records that input has started. It returns False while an import is in progress."""

    name = "intake"
    _group_suffix = "intake"
    _producer_prefix = "intake"

    def __init__(self, context: WorkerContext, mark_input_started: Callable[[], bool]) -> None:
        group = f"{context.config.name}.{self._group_suffix}"
        super().__init__(context, self._get_input_topics(context), group=group, producer_prefix=self._producer_prefix)
        self._mark_input_started = mark_input_started
        self._tracker = PositionTracker(context.admin, context.control)
        self._pause = IntakePause(context.control)
        self._uncommitted_offsets: dict[Partition, int] = {}
        self._buffered_batches: list[PartitionBatch] = []
        self._schema: DimensionSchema | None = None
        self._cutover: int | None = None
        self._routes: dict[str, BatchRouter] = {}
        self._awaited_topics = self._get_awaited_topics()
        self._awaited_offsets: dict[Partition, int] | None = None

    def _get_input_topics(self, context: WorkerContext) -> list[str]:
        return context.config.source.topics

    def _get_awaited_topics(self) -> list[str]:
        """Return the topics whose backlog at start-up comes first. Members would otherwise need many corrections."""
        return self.config.joined_topics

    def initialize_partitions(self, partitions: set[Partition]) -> Generator[object]:
        admin, control = self.context.admin, self.context.control
        yield from admin.requests.get_committed_offsets(self.group, partitions, stable=True)
        states = yield from fetch_input_states(admin, control, {topic for topic, _ in partitions}, partitions)
        require_no_loss(states)
        states = [state for state in states if state.topic_id]
        self._tracker.add_partitions(states)
        self.consumer.assign({state.partition: state.next_offset for state in states})
        self.initialized_partitions |= {state.partition for state in states}

    def release_partitions(self, partitions: set[Partition]) -> None:
        self._tracker.remove_partitions(partitions)
        self._uncommitted_offsets = {
            key: offset for key, offset in self._uncommitted_offsets.items() if key not in partitions
        }
        self._buffered_batches = [batch for batch in self._buffered_batches if batch[0] not in partitions]

    def abort_and_reset(self) -> None:
        super().abort_and_reset()
        self._schema = None  # Resets `source.max_invalid`, so that it does not count the same events twice.

    def process_transaction(self, poll_timeout: float) -> None:
        deadline = None
        while batches := self._poll_ready_batches(poll_timeout if deadline is None else 0):
            deadline = deadline or time.monotonic() + MAX_TRANSACTION_SECONDS
            self._apply_latest_schema()
            for partition, messages, next_offset in batches:
                if messages:
                    self._routes[partition[0]](messages, format_partition(partition))
                self._uncommitted_offsets[partition] = next_offset
            if time.monotonic() > deadline:
                break
        self._commit_progress()

    def _commit_progress(self) -> None:
        positions = self._tracker.advance(self._uncommitted_offsets)
        if positions is None:
            self.abort_and_reset()  # Initialization distinguishes a loss from another worker having consumed past it.
        elif positions:
            self._commit(positions)

    def _commit(self, positions: dict[Partition, SourceOffset]) -> None:
        self.producer.write_control_records(self.context.control.partition[0], encode_source_offsets(positions))
        self.send_offsets({partition: position.offset for partition, position in positions.items()})
        self.producer.commit()
        self._uncommitted_offsets = {}

    def _poll_ready_batches(self, poll_timeout: float) -> list[PartitionBatch]:
        self._buffered_batches = self._buffered_batches or self._poll_batches(poll_timeout)
        self.context.control.poll()
        if any(messages for _, messages, _ in self._buffered_batches) and not self._can_forward():
            self.context.stopping.wait(min(poll_timeout, 0.01))
            return []
        batches, self._buffered_batches = self._buffered_batches, []
        return batches

    def _poll_batches(self, poll_timeout: float) -> list[PartitionBatch]:
        return self.consumer.poll_batches(_MAX_POLL_RECORDS, poll_timeout)

    def _can_forward(self) -> bool:
        if self._awaited_topics:
            if self._awaited_offsets is None:
                self._awaited_offsets = self.context.admin.get_topic_high_watermarks(self._awaited_topics)
            if not self.context.control.has_reached_offsets(self._awaited_offsets):
                return False
            self._awaited_topics = []
        has_started = self.context.control.has_input_started() or self._mark_input_started()
        return has_started and not self._pause.is_active()

    def _apply_latest_schema(self) -> None:
        latest, cutover = self.context.control.get_schemas()[-1], self.context.control.get_cutover()
        if self._schema is None or (latest.version, cutover) != (self._schema.version, self._cutover):
            self._routes = self._build_routes(relax_until_cutover(latest, cutover))
            self._schema, self._cutover = latest, cutover

    def _build_routes(self, schema: DimensionSchema) -> dict[str, BatchRouter]:
        """A topic may feed several tables. The source is last, so that its rows find the joined rows of their batch."""
        tables = [*((name, join.topics) for name, join in self.config.joins.items()), (None, self.config.source.topics)]
        routers = [(topics, self._build_table_router(schema, join)) for join, topics in tables]
        return {
            topic: partial(_route_to_all, [router for topics, router in routers if topic in topics])
            for topic in self._get_input_topics(self.context)
        }

    def _build_table_router(self, schema: DimensionSchema, join: str | None) -> BatchRouter:
        config = self.config
        decoder = EventDecoder(config, schema.get_table_schema(join), keep_raw=can_reject_events(config), from_log=True)
        partitioner = TableRoute(config, join, self._send).create_partitioner(shard_records.EventBatch(""))
        partitioner.packs_items = True

        def route_messages(messages: list[Message], origin: str) -> None:
            with read_table_input(config, join):
                partitioner.route(decoder.iter_decoded(messages, origin))

        return route_messages

    def _send(self, shard: int, record: shard_records.AnyShardRecord) -> None:
        messages: Iterable[tuple[None, bytes]] = ((None, message) for message in shard_records.encode_record(record))
        self.producer.produce(self.config.get_internal_topic("shards"), shard, messages)


class JoinRepartitionTask(RepartitionTask):
    """Reads the joined tables' topics in a group of its own, so that the source's intake can wait for it."""

    name = "joins"
    _group_suffix = "joins"
    _producer_prefix = "joins"

    def _get_input_topics(self, context: WorkerContext) -> list[str]:
        return context.config.joined_topics

    def _get_awaited_topics(self) -> list[str]:
        return []


def _route_to_all(routers: list[BatchRouter], messages: list[Message], origin: str) -> None:
    for route in routers:
        route(messages, origin)
