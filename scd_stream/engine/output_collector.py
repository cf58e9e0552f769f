"""Assigns `_seq` to a shard's messages, encodes them, and buffers them by topic."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import msgspec

from scd_stream.config import Config, DimensionSchema
from scd_stream.config.outputs import OUTPUTS, ROW_OUTPUTS
from scd_stream.engine.invalid_causes import describe_cause
from scd_stream.history.comparison import iter_set_bits
from scd_stream.model.counters import ProcessingCounters
from scd_stream.model.member_state import MemberState, Row, RowChange
from scd_stream.model.observation import InvalidInput
from scd_stream.model.reports import StatisticsRecord
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.outputs.messages import MessageEncoder

OutputBuffer = defaultdict[str, list[tuple[bytes | None, bytes]]]
"""By topic: each message's key and value."""
EncoderFactory = Callable[[DimensionSchema], MessageEncoder]
MAX_COMMIT_BYTES = 24 << 20
"""The limit for buffered state and messages. A commit needs a few times as much memory."""
_MAX_QUEUED_CHANGES = 128
_MAX_QUEUED_BYTES = 256 << 10
_copy_row: Callable[[Row], Row] = Row.__copy__  # type: ignore[attr-defined]
_format_int = msgspec.json.Encoder().encode  # Faster than `%d`.


def build_encoder_factory(config: Config) -> EncoderFactory:
    """Cache one encoder for each schema version, since building one may call the schema registry."""
    encoders: dict[int, MessageEncoder] = {}

    def get_encoder(schema: DimensionSchema) -> MessageEncoder:
        if schema.version not in encoders:
            encoders[schema.version] = MessageEncoder(config, schema)
        return encoders[schema.version]

    return get_encoder


class OutputCollector:
    def __init__(self, config: Config, shard_id: int, metadata: ShardMetadata) -> None:
        self._shard_id, self._metadata = shard_id, metadata
        self._topics = {output: config.get_output_topic(output) for output in OUTPUTS if config.outputs[output].enabled}
        self._changes_topic = config.get_output_topic("changes")
        self._buffer: OutputBuffer = defaultdict(list)
        self.size_bytes = 0
        """The total size of the buffered messages."""
        self.counters = ProcessingCounters()
        self.emits_unchanged = "unchanged" in self._topics
        self._version_counts: Counter[int] = Counter()
        """New versions, by the mask of their changed columns."""
        self._row_topics = {topic for output, topic in self._topics.items() if output in ROW_OUTPUTS}
        self._queued_changes: list[RowChange] = []
        self._last_indexes: list[int] = []
        """The index in `_queued_changes` of each observation's last change."""
        self._max_queue_length = 1
        """Adapts to the size of recent messages, since `size_bytes` excludes the queue."""

    def set_schema(self, schema: DimensionSchema, encoder: MessageEncoder) -> None:
        self._encode_queued_changes()
        self._schema, self._encoder = schema, encoder

    def emit_changes(self, changes: Sequence[RowChange]) -> str:
        """Queue the messages for one observation's changes. Return the output of the last one."""
        queue = self._queued_changes
        for change in changes:
            change.row = _copy_row(change.row)  # The next observation may modify the original.
            queue.append(change)
        self._last_indexes.append(len(queue) - 1)
        if len(queue) >= self._max_queue_length:
            self._encode_queued_changes()
        return change.output

    def _encode_queued_changes(self) -> None:
        """Assign `_seq` to the queued changes and buffer their messages. A batch costs less for each message."""
        changes, last_indexes = self._queued_changes, self._last_indexes
        if not changes:
            return
        self._queued_changes, self._last_indexes, is_last = [], [], [False] * len(changes)
        for index in last_indexes:
            is_last[index] = True
        sequences = range(self._metadata.sequence + 1, self._metadata.sequence + 1 + len(changes))
        self._metadata.sequence = sequences[-1]
        values = self._encoder.encode_all(changes, self._shard_id, sequences, is_last)
        size_bytes = sum(map(len, values))
        self.size_bytes += size_bytes
        self._max_queue_length = min(_MAX_QUEUED_BYTES * len(changes) // size_bytes, _MAX_QUEUED_CHANGES)

        outputs = [change.output for change in changes]
        self.counters.outputs.update(outputs)
        self._version_counts.update(
            [changes[index].changed_mask for index in last_indexes if outputs[index] == "new_scd2"]
        )

        keys = map(_format_int, [change.row.surrogate_key for change in changes])
        messages: list[tuple[bytes | None, bytes]] = list(zip(keys, values, strict=True))
        buffer, projected_encoders = self._buffer, self._encoder.projected_encoders
        buffer[self._changes_topic] += messages
        for index, output in enumerate(outputs) if projected_encoders else ():
            if encode := projected_encoders.get(output):
                value = encode(changes[index], self._shard_id, sequences[index], is_last[index])
                messages[index] = messages[index][0], value
        for topic, message in zip(map(self._topics.get, outputs), messages, strict=True):
            if topic:
                buffer[topic].append(message)

    def emit_unchanged(self, member_state: MemberState) -> None:
        rows = member_state.fold_state.rows
        if rows and rows[-1].end is None:
            encode = self._encoder.projected_encoders.get("unchanged", self._encoder.encode)
            value = encode(RowChange("unchanged", rows[-1], "unchanged"), self._shard_id, None, True)
            self._emit_message("unchanged", value, b"%d" % rows[-1].surrogate_key)

    def emit_invalid(self, invalid: InvalidInput, input_kind: str) -> None:
        self.counters.invalid[invalid.reason] += 1
        self.counters.causes[describe_cause(invalid)] += 1
        self._emit_message("invalid", self._encoder.encode_invalid(invalid, input_kind))

    def emit_statistics(self, record: StatisticsRecord) -> None:
        """Buffer `record` without counting it, so that it does not start the next interval."""
        if topic := self._topics.get("statistics"):
            self.buffer_message(topic, None, self._encoder.encode_report("statistics", record))

    def _emit_message(self, output: str, value: bytes, key: bytes | None = None) -> None:
        self.counters.outputs[output] += 1
        if output in self._topics:
            self.buffer_message(self._topics[output], key, value)

    def buffer_message(self, topic: str, key: bytes | None, value: bytes) -> None:
        if topic in self._row_topics:  # Outputs that share a topic stay in order.
            self._encode_queued_changes()
        self._buffer[topic].append((key, value))
        self.size_bytes += len(value)

    def take_counters(self) -> ProcessingCounters:
        self._encode_queued_changes()
        counters, self.counters = self.counters, ProcessingCounters()
        for changed_mask, count in self._version_counts.items():
            for column_index in iter_set_bits(changed_mask):
                counters.versioned[self._schema.columns[column_index].name] += count
        self._version_counts.clear()
        return counters

    def take_buffer(self) -> OutputBuffer:
        self._encode_queued_changes()
        buffer, self._buffer, self.size_bytes = self._buffer, defaultdict(list), 0
        return buffer
