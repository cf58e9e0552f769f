"""Decodes a source message to observations, by running the four steps: deserialize, parse, transform and map."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.config import Config, DimensionSchema
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.history import row_size
from scd_stream.model.observation import DELETE, LOG_DELETE, TOMBSTONE, InvalidInput, Observation
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.deserializer import DeserializedPayload, MessageDeserializer, require_record
from scd_stream.serializers.message import (
    VALUE_SCHEMA_HEADER,
    DecodeError,
    InMemoryMessage,
    SourceMessage,
    get_kafka_timestamp,
    get_payload_with_schema_id,
)
from scd_stream.sources.base import EventParser, ParserContext
from scd_stream.sources.batch_mapper import BatchingParser, BatchMapper
from scd_stream.sources.cells import Record, RowLayout
from scd_stream.sources.event_mappers import FlatEventMapper, LogEventMapper
from scd_stream.sources.joined_rows import wrap_event_mapper
from scd_stream.sources.masking import bind_hash_key
from scd_stream.sources.message_keys import SCHEMA_CACHE_SIZE, KeyReader
from scd_stream.sources.registry import detect_format, get_source_format
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.sources.timestamp_extractor import TimestampExtractor, build_missing_time_error, list_ordering_fields
from scd_stream.sources.transforms import RowConditions, list_transform_fields

__all__ = ["Decoded", "EventDecoder", "InMemoryMessage", "SourceMessage"]

Decoded = Observation | InvalidInput | tuple[Observation | InvalidInput, ...] | None
"""The result for one message: a tuple if it has several observations, and None if it has none.

If only some rows of a message are invalid, the tuple has the others and ends with one `InvalidInput`.
"""
_WRONG_FORMAT_REASONS = ("unreadable", "missing_key", "missing_field", "bad_time", "bad_sequence", "wrong_type")
_find_expanding_function = re.compile(r"repeat|pad|replace", re.IGNORECASE).search
_CHUNK_SIZE = 48  # The objects of one chunk fit the CPU's cache.
_MAX_MISSED_CHUNKS = 4  # After these have had no run, further chunks would probably be parsed in vain.
_MIN_RUN_LENGTH = 8  # A shorter run is faster one message at a time.
_MAX_TOMBSTONE_OFFSET_GAP = 2  # A transaction's commit marker may lie between a delete and its tombstone.


class _Pipeline:
    """The parse, transform and map steps for the messages of one parser and one Connect schema."""

    def __init__(
        self,
        schema: DimensionSchema,
        parser_type: type[EventParser],
        connect_schema: ConnectSchema | None,
        keys: KeyReader,
        as_of: int | None,
        from_log: bool,
    ) -> None:
        source, shape = schema.source, parser_type.shape
        extra_fields = [*list_ordering_fields(source), *list_transform_fields(source), *parser_type.metadata_fields]
        self.layout = layout = RowLayout(schema, extra_fields, get_source_format(source.format).is_placeholder)
        rows = RowMapper(schema, layout, get_source_format(source.format).build_decoders(connect_schema, source))
        self.timestamps = timestamps = TimestampExtractor(source, rows, as_of)
        conditions = RowConditions(schema, rows)
        needs_before = bool(schema.joined_table and not schema.joined_table.has_unique_key)
        parser = parser_type(ParserContext(source, layout, keys.read_key, from_log, conditions.is_delete, needs_before))
        row_struct = None if needs_before else rows.build_row_struct()
        self.parse, self.parse_fast = parser.parse, parser.build_fast_parser(row_struct) if row_struct else None
        self.transform = conditions.build_transform(shape)
        mapper = (
            LogEventMapper(schema, rows, timestamps, keys)
            if shape == "log_entry"
            else FlatEventMapper(schema, rows, timestamps, keys, is_change=shape == "flat_change")
        )
        self.map_event = wrap_event_mapper(schema, rows, conditions, mapper.map_event)
        self.batch_mapper = None
        is_plain = not (self.transform or timestamps.field or schema.joined_table)
        if row_struct and isinstance(parser, BatchingParser) and is_plain:
            self.batch_mapper = BatchMapper(parser.build_batch_parser(row_struct), rows, timestamps, schema.version)


class EventDecoder:
    """Decodes the messages of one source. The messages of each origin must be passed in order.

    `from_log` says that they come from a topic. `as_of` dates a file's lines that have no time of their own.
    `keep_raw` attaches the original bytes to each observation, so that a shard can dead-letter it.
    """

    def __init__(
        self,
        config: Config,
        schema: DimensionSchema,
        *,
        keep_raw: bool = False,
        as_of: int | None = None,
        from_log: bool,
    ) -> None:
        schema = bind_hash_key(config, schema)
        self._schema, self._keep_raw = schema, keep_raw
        self._format = get_source_format(schema.source.format)
        self._has_envelope = FORMAT_TRAITS[schema.source.format].has_envelope
        self._is_undated = not (from_log or self._has_envelope or schema.source.time) and as_of is None
        self._max_short_length = row_size.get_max_short_length(schema)
        # These functions make long values from a short message.
        can_expand = any(_find_expanding_function(column.source_column.expr or "") for column in schema.columns)
        self._inspects_all = keep_raw or can_expand
        self._deserializer = MessageDeserializer(config)
        self._wrapper_cache = self._deserializer.wrapper_cache
        self._has_registry = bool(config.registry)
        self._keys = keys = KeyReader(schema, self._format, self._deserializer)
        self._get_pipeline = lru_cache(2 * SCHEMA_CACHE_SIZE)(
            lambda parser_type, connect_schema: _Pipeline(schema, parser_type, connect_schema, keys, as_of, from_log)
        )
        # The fast path expects the shape of the last message that was parsed in full.
        self._parser_type = self._format.parser_type
        self._schemaless_pipeline = self._get_pipeline(self._parser_type, None)
        self._last_deletes: dict[str, tuple[bytes | None, int]] = {}
        """The Kafka key and the offset of each origin's last delete event."""

    def decode_all(self, messages: Sequence[SourceMessage], origin: str) -> list[Decoded]:
        return list(self.iter_decoded(messages, origin))

    def iter_decoded(self, messages: Sequence[SourceMessage], origin: str) -> Iterator[Decoded]:
        """Decode each message as `decode` does, but deserialize Avro in batches, and map runs of JSON upserts."""
        start = miss_count = 0
        if messages and not self._inspects_all and (not self._has_registry or (messages[0].value() or b"")[:1] == b"{"):
            while start < len(messages) and miss_count < _MAX_MISSED_CHUNKS:
                decoded, has_run = self._decode_chunk(messages[start : start + _CHUNK_SIZE], origin)
                start, miss_count = start + _CHUNK_SIZE, 0 if has_run else miss_count + 1
                yield from decoded
        remaining = messages[start:]
        for message, payload in zip(remaining, self._deserializer.deserialize_batch(remaining), strict=True):
            yield self.decode(message, origin, payload)

    def _decode_chunk(self, messages: Sequence[SourceMessage], origin: str) -> tuple[list[Decoded], bool]:
        """Return the result for each of `messages`, and whether any run was mapped as a batch."""
        raws = [message.value() or b"" for message in messages]
        pipeline, prefix, suffix = self._select_pipeline(raws[-1] or raws[0])
        if prefix:
            start, stop = len(prefix), -len(suffix)
            raws = [raw[start:stop] if raw.startswith(prefix) and raw.endswith(suffix) else b"" for raw in raws]
        mapper = pipeline.batch_mapper
        if not mapper or len(raws) < _MIN_RUN_LENGTH or max(map(len, raws)) > self._max_short_length:
            return [self.decode(message, origin) for message in messages], False
        decoded: list[Decoded] = []
        has_run, start = False, 0
        for is_upsert, group in groupby(mapper.parser.parse_documents(raws), bool):
            documents = list(group)
            run, start = messages[start : start + len(documents)], start + len(documents)
            observations = None
            if is_upsert and len(run) >= _MIN_RUN_LENGTH:
                observations = mapper.map_documents(documents, origin, [message.offset() or 0 for message in run])
            decoded += observations or [self.decode(message, origin) for message in run]
            has_run |= bool(observations)
        return decoded, has_run

    def _select_pipeline(self, raw: bytes) -> tuple[_Pipeline, bytes, bytes]:
        """Return the pipeline for `raw`, and the bytes that its Connect wrapper has before and after the payload."""
        for prefix, suffix, connect_schema in self._wrapper_cache:
            if raw.startswith(prefix) and raw.endswith(suffix):
                return self._get_pipeline(self._parser_type, connect_schema), prefix, suffix
        return self._schemaless_pipeline, b"", b""

    def decode(self, message: SourceMessage, origin: str, payload: DeserializedPayload | None = None) -> Decoded:
        """Decode one message. `payload` is its value, if that has been deserialized already.

        Bad input is returned as an `InvalidInput`. Blocks while a schema is fetched from the registry.
        Raises OutageError if the registry is unavailable, UsageError for rows that need `as_of`, and GuardError
        for a second table without `source.tables`.
        """
        raw = message.value()
        try:
            decoded = self._decode_fast(raw, message, origin) or self._decode_general(message, origin, payload)
            if decoded and (self._inspects_all or (raw and len(raw) > self._max_short_length)):
                self._attach_raw(decoded if isinstance(decoded, tuple) else (decoded,), message)
        except DecodeError as error:
            return error.to_invalid_message(message, origin)
        return decoded

    def _decode_fast(
        self, raw: bytes | None, message: SourceMessage, origin: str
    ) -> Observation | tuple[Observation, ...] | None:
        """Deserialize and parse in one call. Return None unless `raw` is JSON of the expected shape and types."""
        if not raw or len(raw) > MAX_MESSAGE_BYTES or self._is_undated or (self._has_registry and raw[:1] != b"{"):
            return None
        pipeline = self._schemaless_pipeline
        if self._wrapper_cache:
            pipeline, prefix, suffix = self._select_pipeline(raw)
            raw = raw[len(prefix) : len(raw) - len(suffix)]
        if pipeline.parse_fast is None or (event := pipeline.parse_fast(raw, message, origin)) is None:
            return None
        if pipeline.transform and not pipeline.transform(event):
            return None
        return pipeline.map_event(event, origin, message.offset() or 0)

    def _decode_general(self, message: SourceMessage, origin: str, payload: DeserializedPayload | None) -> Decoded:
        connect_schema, document = payload or self._deserializer.deserialize(message, VALUE_SCHEMA_HEADER)
        if document is None:
            return self._decode_tombstone(message, origin)
        record = require_record(document)
        if (parser_type := self._format.select_parser(record)) is None:
            return None
        if parser_type is not self._parser_type:
            self._parser_type, self._schemaless_pipeline = parser_type, self._get_pipeline(parser_type, None)
        pipeline = self._get_pipeline(parser_type, connect_schema)
        if self._is_undated:
            self._reject_other_format(record)
            raise build_missing_time_error()
        try:
            return self._decode_record(pipeline, record, message, origin)
        except DecodeError as error:
            if error.reason in _WRONG_FORMAT_REASONS:
                self._reject_other_format(record)
            raise

    def _decode_record(self, pipeline: _Pipeline, record: Record, message: SourceMessage, origin: str) -> Decoded:
        observations: list[Observation] = []
        offset, first_error = message.offset() or 0, None
        for event in pipeline.parse(record, message, origin):
            if event.operation == "delete":
                self._last_deletes[origin] = message.key(), offset
            try:
                if not pipeline.transform or pipeline.transform(event):
                    mapped = pipeline.map_event(event, origin, offset)
                    observations += mapped if isinstance(mapped, tuple) else (mapped,)
            except DecodeError as error:
                first_error = first_error or error
        if first_error is None:
            return observations[0] if len(observations) == 1 else tuple(observations) or None
        if not observations:
            raise first_error
        return *observations, first_error.to_invalid_message(message, origin)

    def _reject_other_format(self, record: Record) -> None:
        actual, unwrapped = detect_format(record)
        if unwrapped.kind == "envelope" and actual is not self._format:
            message = f'the message is a {actual.title} change event. Set source.format = "{actual.name}".'
            raise DecodeError("unreadable", message)

    def _decode_tombstone(self, message: SourceMessage, origin: str) -> Observation | None:
        offset, timestamps = message.offset() or 0, self._schemaless_pipeline.timestamps
        deleted_key, delete_offset = self._last_deletes.get(origin, (b"", offset))
        offset_gap = offset - delete_offset if deleted_key == message.key() else 0
        if 0 < offset_gap <= _MAX_TOMBSTONE_OFFSET_GAP and (timestamps.field or not self._keys.read_key(message)):
            return None  # The history rules pair a tombstone with its delete only among log events.
        try:
            business_key = self._keys.extract_tombstone_key(message, self._parser_type)
        except DecodeError:
            if offset_gap > 0:
                return None
            raise
        millis = get_kafka_timestamp(message)
        if millis is None and timestamps.field:
            raise DecodeError("bad_time", "the null value has no Kafka timestamp. Send a row that marks the delete.")
        time = timestamps.resolve_time(None if millis is None else millis * 1000)
        if timestamps.field or millis is None:
            kind, position = DELETE, None
        elif self._format.tombstone_follows_delete:
            kind, position = TOMBSTONE, None
        else:
            kind, position = LOG_DELETE, timestamps.extract_position(None, offset)
        return Observation(business_key, kind, time, (), position, origin, offset, self._schema.version)

    def _attach_raw(self, observations: Sequence[Observation | InvalidInput], message: SourceMessage) -> None:
        """Attach the original bytes. A shard may reject any event with a long value for the size of its row."""
        for observation in observations:
            if isinstance(observation, InvalidInput):
                continue
            has_long_value = row_size.has_long_value(observation.values, self._max_short_length)
            # One field can feed many columns, and the event must fit a shard record.
            if has_long_value and (size := row_size.measure_json(observation.values)) > row_size.MAX_ROW_BYTES:
                raise DecodeError("too_large", row_size.describe_large_row(size))
            if has_long_value or self._keep_raw:
                observation.raw = get_payload_with_schema_id(message, VALUE_SCHEMA_HEADER)
