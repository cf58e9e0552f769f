"""Writes a fact topic to its table exactly once, each batch in one transaction with its offsets.

A fact may need an inferred member. A dimension's workers commit a fact's offset only after its member's row is in
`changes`. So a batch waits until every dimension's workers are past it, and then until each dimension's table has
reached the end of `changes` as of that time.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from threading import Event

from scd_stream.backends.base import Backend
from scd_stream.backends.fact_reader import FactMessages, FactReader, TopicRange
from scd_stream.backends.factory import open_fact_reader
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.backends.topic_client import Partition, format_partition
from scd_stream.common.retry import StoppingError
from scd_stream.config import DimensionSchema
from scd_stream.errors import OutageError, ScdError
from scd_stream.jobs.session import open_dimension
from scd_stream.model.identity import is_predecessor
from scd_stream.model.observation import InvalidInput
from scd_stream.sinks.fact_base import FactCheckpoint, FactSink, FactTable
from scd_stream.sinks.registry import open_fact_sink
from scd_stream.sinks.runner import SinkMetrics
from scd_stream.sources.fact_rows import FactChange, FactTableDecoder, build_row_schema
from scd_stream.sources.facts import FactDecoder

log = logging.getLogger(__name__)
_POLL_TIMEOUT_SECONDS = 0.5
_WAIT_INTERVAL_SECONDS = 0.1
_TOPIC_CHECK_INTERVAL_SECONDS = 5
_WAIT_WARNING_SECONDS = 60


def build_table_decoder(table: FactTable, schemas: list[DimensionSchema], as_of: int | None = None) -> FactTableDecoder:
    """`schemas` has the latest version of each reference's dimension."""
    config = table.references[0].config
    key_decoders = [
        FactDecoder(reference.config, schema, reference.name, as_of=as_of)
        for reference, schema in zip(table.references, schemas, strict=True)
    ]
    return FactTableDecoder(config, build_row_schema(config.source, table.primary_key, table.columns), key_decoders)


class FactTableRunner:
    """`backends` has the dimension of each of `table.references`."""

    def __init__(
        self,
        table: FactTable,
        backends: list[Backend],
        reader: FactReader,
        sink: FactSink,
        stop_event: Event,
        metrics: SinkMetrics,
    ) -> None:
        assert table.topic
        self._table, self._topic, self._backends, self._reader, self._sink = table, table.topic, backends, reader, sink
        self._stop_event, self._metrics = stop_event, metrics
        self._identity = backends[0].identity
        self._schemas = [backend.get_schemas() for backend in backends]
        self._decoder = build_table_decoder(table, [schemas[-1] for schemas in self._schemas])
        sink.ensure_schema(self._schemas)
        self._range, self._range_fetched_at = reader.fetch_range(), time.monotonic()

    def find_keyed_offsets(self) -> dict[int, int]:
        """Return the offsets up to which the members of all facts have rows in each dimension's `changes`."""
        offsets = self._read_worker_offsets()
        self._wait_for_chained_dimensions()
        return offsets

    def run(self, end_offsets: dict[int, int] | None = None) -> None:
        """With `end_offsets` from `find_keyed_offsets`, the caller has drained the dimensions since. Return there."""
        while not self._stop_event.is_set() and not self._apply_from_checkpoint(end_offsets):
            self._sink.ensure_schema(self._schemas)  # Another writer moved the checkpoint, and may have added a column.

    def _apply_from_checkpoint(self, end_offsets: dict[int, int] | None) -> bool:
        """Return False if the checkpoint must be read again."""
        checkpoint = self._sink.read_checkpoint()
        offsets = self._find_start_offsets(checkpoint)
        self._reader.seek(offsets)
        timer = start_broker_timer(self._table.references[0].config, f"reading {self._topic}")
        while not self._stop_event.is_set():
            if end_offsets is not None:
                if all(offsets[index] >= end for index, end in end_offsets.items()):
                    break
                timer.check(offsets)
            batches = self._reader.read(_POLL_TIMEOUT_SECONDS)
            if end_offsets is not None:
                batches = _trim_batches(batches, offsets, end_offsets)
            self._refresh_range()
            if batches:
                offsets = offsets | {index: next_offset for index, _, next_offset in batches}
                new_checkpoint = FactCheckpoint(self._range.topic_id, offsets, self._table.key_columns, self._identity)
                changes = self._decode_batches(batches)
                if changes and end_offsets is None:
                    self._wait_for_dimensions({index: offsets[index] for index, _, _ in batches})
                if not self._sink.write_changes(changes, (checkpoint, new_checkpoint)):
                    return False
                checkpoint = new_checkpoint
                self._metrics.messages += len(changes)
            else:
                self._sink.on_idle()
            self._update_lag(offsets)
        return True

    def _find_start_offsets(self, checkpoint: FactCheckpoint | None) -> dict[int, int]:
        self._range = topic_id, starts, ends = self._range if checkpoint is None else self._fetch_range()
        if checkpoint is None:
            return starts
        if checkpoint.topic_id != topic_id and is_predecessor(checkpoint.identity, self._identity):
            log.warning(
                "%s has no position in this cluster's %s. Reading it from its start.", self._sink.name, self._topic
            )
            return starts
        is_lost = checkpoint.topic_id != topic_id or any(
            not starts.get(index, 0) <= offset <= ends.get(index, -1) for index, offset in checkpoint.offsets.items()
        )
        if is_lost:
            raise ScdError(
                f"{self._topic} no longer has the next facts for {self._sink.name}, so facts may be lost. To continue "
                "at its oldest message, delete the table's row from scd_stream_positions, and start again. "
                "`apply --facts` then adds the missing facts from a file."
            )
        if not set(self._table.key_columns) <= set(checkpoint.key_columns):
            log.info("%s has a new key column. Reading %s from its start.", self._sink.name, self._topic)
            return starts
        return starts | checkpoint.offsets

    def _decode_batches(self, batches: FactMessages) -> list[FactChange]:
        changes: list[FactChange] = []
        invalid_inputs = []
        for index, messages, _ in batches:
            origin = format_partition((self._topic, index))
            for message in messages:
                decoded = self._decoder.decode(message, origin)
                if isinstance(decoded, InvalidInput):
                    invalid_inputs.append(decoded)
                else:
                    changes += decoded
        if invalid_inputs:
            first = invalid_inputs[0]
            log.warning(
                "%s: skipping %d invalid facts, the first (%s) at %s:%d. The workers publish them on `invalid`.",
                *(self._sink.name, len(invalid_inputs), first.reason, first.origin, first.offset),
            )
        return changes

    def _wait_for_dimensions(self, offsets: dict[int, int]) -> None:
        def are_workers_past() -> bool:
            worker_offsets = self._read_worker_offsets()
            return all(worker_offsets[index] >= offset for index, offset in offsets.items())

        self._wait_until(are_workers_past, "the workers of its dimensions")
        self._wait_for_chained_dimensions()
        topics = [backend.config.get_output_topic("changes") for backend in self._backends]
        change_ends = list(map(self._reader.fetch_end_offsets, topics))
        identities = [backend.identity for backend in self._backends]

        def are_tables_past() -> bool:
            checkpoints = zip(self._sink.read_dimension_checkpoints(), identities, change_ends, strict=True)
            return all(
                checkpoint is not None
                and checkpoint.position.identity == identity
                and all(checkpoint.position.offsets[shard] >= end for (_, shard), end in ends.items())
                for checkpoint, identity, ends in checkpoints
            )

        self._wait_until(are_tables_past, "the tables of its dimensions")

    def _read_worker_offsets(self) -> dict[int, int]:
        """Return the lowest committed offsets of the dimensions that read the fact topic itself."""
        offsets = dict.fromkeys(self._range.start_offsets, 2**63)
        for reference, backend in zip(self._table.references, self._backends, strict=True):
            if reference.fact.topic == self._topic:
                positions = backend.control.get_source_offsets()
                for index, offset in offsets.items():
                    position = positions.get((self._topic, index))
                    is_valid = position and position.topic_id == self._range.topic_id
                    offsets[index] = min(offset, position.offset if position and is_valid else 0)
        return offsets

    def _wait_for_chained_dimensions(self) -> None:
        for reference, backend in zip(self._table.references, self._backends, strict=True):
            if (topic := reference.fact.topic) and topic != self._topic:
                has_reached_end = partial(_has_reached_offsets, backend, self._reader.fetch_end_offsets(topic))
                self._wait_until(has_reached_end, f"the workers of {reference.config.name}")

    def _wait_until(self, condition: Callable[[], bool], subject: str) -> None:
        deadline = time.monotonic() + _WAIT_WARNING_SECONDS
        while not condition():
            self._sink.on_idle()
            if self._stop_event.wait(_WAIT_INTERVAL_SECONDS):
                raise StoppingError
            if time.monotonic() > deadline:  # The retry reads the offsets again, in case a topic was recreated.
                raise OutageError(f"{self._sink.name} has waited {_WAIT_WARNING_SECONDS} s for {subject}.")

    def _fetch_range(self) -> TopicRange:
        topic_range, self._range_fetched_at = self._reader.fetch_range(), time.monotonic()
        if topic_range.topic_id != self._range.topic_id or len(topic_range.end_offsets) != len(self._range.end_offsets):
            raise OutageError(f"The fact topic {self._topic} was recreated, or has new partitions.")
        return topic_range

    def _refresh_range(self) -> None:
        if time.monotonic() - self._range_fetched_at > _TOPIC_CHECK_INTERVAL_SECONDS:
            self._range = self._fetch_range()

    def _update_lag(self, offsets: dict[int, int]) -> None:
        metrics = self._metrics
        metrics.lag_messages = sum(max(end - offsets[index], 0) for index, end in self._range.end_offsets.items())
        if not metrics.lag_messages or metrics.current_at is None:
            metrics.current_at = time.time()


def _has_reached_offsets(backend: Backend, end_offsets: dict[Partition, int]) -> bool:
    positions = backend.control.get_source_offsets()
    return all(not end or (key in positions and positions[key].offset >= end) for key, end in end_offsets.items())


def _trim_batches(batches: FactMessages, offsets: dict[int, int], end_offsets: dict[int, int]) -> FactMessages:
    return [
        (index, [message for message in messages if (message.offset() or 0) < end], min(next_offset, end))
        for index, messages, next_offset in batches
        if offsets[index] < (end := end_offsets.get(index, 0))
    ]


@contextmanager
def open_fact_runner(table: FactTable, stop_event: Event, metrics: SinkMetrics) -> Iterator[FactTableRunner]:
    """Each dimension's own runner checks its config against the stored schema."""
    assert table.topic
    with ExitStack() as stack:
        backends = [
            stack.enter_context(open_dimension(reference.config, migrating=True, stopping=stop_event))
            for reference in table.references
        ]
        reader = stack.enter_context(closing(open_fact_reader(table.references[0].config, table.topic)))
        yield FactTableRunner(table, backends, reader, stack.enter_context(open_fact_sink(table)), stop_event, metrics)
