"""Decodes the business key and time of a fact, and adds its surrogate key."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.expressions import list_input_fields
from scd_stream.config.facts import Fact
from scd_stream.model.observation import FACT, InvalidInput, Observation
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.deserializer import MessageDeserializer, require_record
from scd_stream.serializers.message import (
    VALUE_SCHEMA_HEADER,
    DecodeError,
    SourceMessage,
    build_too_large_error,
    get_kafka_timestamp,
)
from scd_stream.sources.base import SourceFormat, UnwrappedRecord, replace_placeholders
from scd_stream.sources.cells import UNCHANGED, Record, RowLayout, get_source_fields
from scd_stream.sources.decoder import Decoded
from scd_stream.sources.masking import bind_hash_key
from scd_stream.sources.message_keys import SCHEMA_CACHE_SIZE
from scd_stream.sources.nested_fields import list_parent_fields
from scd_stream.sources.record_reader import to_decode_error, try_encode_record
from scd_stream.sources.registry import DEFAULT_FORMAT, detect_format, get_source_format
from scd_stream.sources.row_mapper import TEXT_OR_NULL, RowMapper
from scd_stream.sources.timestamp_extractor import TimestampExtractor, list_ordering_fields
from scd_stream.values.converters import ConversionError, Converter
from scd_stream.values.json import NOT_FINITE, encode_record_json

_parse_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode
_DELETED = {"__deleted": "true"}
"""Debezium's mark of a flattened delete."""
_BACKSLASH = ord("\\")


class _FactMapper(NamedTuple):
    rows: RowMapper
    timestamps: TimestampExtractor
    decode_row: Converter | None


class RequiredField(NamedTuple):
    """A table file must have one of `alternatives`, which `setting` names."""

    alternatives: list[str]
    setting: str
    is_key: bool = False


class FactDecoder:
    """`as_of` dates a file's lines where the fact has no `time` setting."""

    def __init__(self, config: Config, schema: DimensionSchema, name: str, *, as_of: int | None = None) -> None:
        fact = config.facts[name]
        self._name, self._as_of = name, as_of
        self._schema = _build_fact_schema(config, bind_hash_key(config, schema), fact)
        source = self._schema.source
        self._masked_fields = {
            index: get_source_fields(self._schema, column)
            for index, column in enumerate(self._schema.columns)
            if column.column.mask and not column.dropped
        }
        self._deserializer = MessageDeserializer(config)
        self._layout = RowLayout(self._schema, list_ordering_fields(source))
        self._get_mapper = lru_cache(SCHEMA_CACHE_SIZE)(self._build_mapper)
        self._format_names: dict[str, str] = {}

    @property
    def columns(self) -> dict[str, Column]:
        """The options under which the fields of the fact's business key and time are read."""
        source, find_column = self._schema.source, self._layout.find_column
        columns = {field: find_column(field) or Column() for field in self._layout.key_fields}
        if source.time:
            columns[source.time] = find_column(source.time) or Column(type="timestamp", unit=source.time_unit)
        return columns

    @property
    def required_fields(self) -> list[RequiredField]:
        fields = [RequiredField([field], f"facts.{self._name}.key", is_key=True) for field in self._layout.key_fields]
        time_field = self._schema.source.time
        return [*fields, RequiredField([time_field], f"facts.{self._name}.time")] if time_field else fields

    def get_format_name(self, origin: str) -> str:
        """Return the format of the last decoded message of `origin` that had a value."""
        return self._format_names.get(origin, self._schema.source.format)

    def decode(self, message: SourceMessage, origin: str) -> Decoded:
        """Decode a plain row, or the rows in an envelope of any format. Return None if there is none.

        In a topic, a delete or a tombstone gives a fact without `values` and `raw`. A delete without a Kafka key
        gives its old rows instead, marked with `__deleted`. A file's deletes are skipped.
        """
        try:
            schema, document = self._deserializer.deserialize(message, VALUE_SCHEMA_HEADER)
            if document is None:
                return self._build_tombstone(message, origin)
            record = require_record(document)
            source_format, unwrapped = self._unwrap_record(record)
            self._format_names[origin] = source_format.name
            deleted_rows = unwrapped.deleted_rows if self._as_of is None else ()
            if deleted_rows and (tombstone := self._build_tombstone(message, origin)):
                return tombstone
            if unwrapped.kind == "flat":
                return self._decode_row(record, schema, None, message, origin)
            rows = [*map(require_record, unwrapped.rows), *(require_record(row) | _DELETED for row in deleted_rows)]
            facts = tuple([self._decode_row(row, schema, source_format, message, origin) for row in rows])
        except (DecodeError, ConversionError) as error:
            return to_decode_error(error).to_invalid_message(message, origin)
        return facts[0] if len(facts) == 1 else facts or None

    def _unwrap_record(self, record: Record) -> tuple[SourceFormat, UnwrappedRecord]:
        source_format, unwrapped = detect_format(record)
        # Debezium's envelope has ordinary names, so a record that has the fact's own fields is a plain row.
        is_debezium_envelope = unwrapped.kind == "envelope" and source_format.name == "debezium"
        if is_debezium_envelope and not record.keys().isdisjoint(self._layout.fields):
            return get_source_format(DEFAULT_FORMAT), UnwrappedRecord("flat", [record])
        return source_format, unwrapped

    def _build_tombstone(self, message: SourceMessage, origin: str) -> Observation | None:
        if message.key() is None:
            return None
        return Observation(b"", FACT, 0, origin=origin, offset=message.offset() or 0, detail=message.key())

    def _decode_row(
        self,
        record: Record,
        schema: ConnectSchema | None,
        envelope_format: SourceFormat | None,
        message: SourceMessage,
        origin: str,
    ) -> Observation:
        row = replace_placeholders(envelope_format, record, UNCHANGED) if envelope_format else record
        mapper = self._get_mapper(schema, envelope_format.name if envelope_format else DEFAULT_FORMAT)
        raw = message.value()
        if raw is None or schema or envelope_format or b'"payload"' in raw or NOT_FINITE.search(raw):
            raw = encode_record_json(mapper.decode_row(record) if mapper.decode_row else record)
        millis = get_kafka_timestamp(message)
        default_time = self._as_of if millis is None else millis * 1000
        fact = self._map_fact(mapper, row, raw, origin, message.offset() or 0, default_time)
        fact.detail = message.key()
        return fact

    def read(self, record: Mapping[str, Any], origin: str, line: int, default_time: int) -> Observation | InvalidInput:
        """Read a table's row. `default_time` dates it if the fact has no `time` setting."""
        try:
            raw = _encode(record) if TEXT_OR_NULL.issuperset(map(type, record.values())) else encode_record_json(record)
            return self._map_fact(self._get_mapper(None, DEFAULT_FORMAT), record, raw, origin, line, default_time)
        except (DecodeError, ConversionError, UnicodeError) as error:
            return to_decode_error(error).to_invalid_input(origin, line, try_encode_record(record))

    def _build_mapper(self, schema: ConnectSchema | None, format_name: str) -> _FactMapper:
        source = self._schema.source
        decoders = get_source_format(format_name).build_decoders(schema, source)
        rows = RowMapper(self._schema, self._layout, decoders)
        timestamps = TimestampExtractor(source, rows, None, f"facts.{self._name}.time")
        return _FactMapper(rows, timestamps, decoders.build_row_decoder())

    def _map_fact(
        self,
        mapper: _FactMapper,
        row: Mapping[str, Any],
        raw: bytes,
        origin: str,
        offset: int,
        default_time: int | None,
    ) -> Observation:
        if len(raw) > MAX_MESSAGE_BYTES:
            raise build_too_large_error(len(raw))
        cells, timestamps = self._layout.extract_cells(row), mapper.timestamps
        if timestamps.field:
            time = timestamps.resolve_time(timestamps.extract_event_time(cells))
        elif default_time is None:
            message = f"the fact has no timestamp. Set facts.{self._name}.time to the field that dates it."
            raise DecodeError("bad_time", message)
        else:
            time = timestamps.validate_time(default_time)
        try:
            values = mapper.rows.map_key(cells)
            business_key = mapper.rows.encode_business_key(values)
        except DecodeError as error:
            if error.reason != "null_key":
                error.message = error.message.replace("`from`", f"facts.{self._name}.key")
                raise
            business_key, values = b"", (None,) * len(self._schema.columns)
        for column_index, fields in self._masked_fields.items():
            raw = _replace_fields(raw, fields, values[column_index])
        return Observation(business_key, FACT, time, values, None, origin, offset, self._schema.version, raw=raw)


def _build_fact_schema(config: Config, schema: DimensionSchema, fact: Fact) -> DimensionSchema:
    """Return a schema that maps only the business key: by the dimension's columns, from the fact's fields."""
    columns = []
    inputs: dict[str, Column] = {}
    for schema_column in schema.columns:
        name, column = schema_column.name, schema_column.source_column
        if schema_column.dropped or name not in schema.business_key:
            columns.append(schema_column.model_copy(update={"dropped": True, "is_join_key": False}))
            continue
        names = config.list_fact_inputs(fact, name)
        if column.expr is not None and set(names) == set(list_input_fields(column.expr)):
            inputs |= {field: schema.fields[field].model_copy(update={"fields": [fact.key[field]]}) for field in names}
        else:
            column = column.model_copy(update={"fields": [fact.key[name]], "expr": None})
        columns.append(schema_column.model_copy(update={"column": column, "unmasked": None}))
    source = schema.source.model_copy(update={"time": fact.time, "sequence": None})
    for column in fact.get_columns(source.time_unit).values():  # The time is read as the table's column reads it.
        if column.fields == [fact.time] and column.type in ("timestamp", "date"):
            inputs.setdefault(column.fields[0], column)
            source = source.model_copy(update={"time_unit": column.unit})
    return schema.model_copy(update={"columns": columns, "source": source, "fields": inputs})


def _replace_fields(raw: bytes, paths: list[str], value: str | None) -> bytes:
    """Set the fields at `paths` of the JSON object `raw` to `value`. A parent that is not an object is replaced."""
    fields: dict[str, Any] = _parse_fields(raw)
    for path in paths:
        if field := next((field for field in (path, *list_parent_fields(path)) if field in fields), None):
            is_parent = field != path and isinstance(fields[field], msgspec.Raw) and bytes(fields[field])[:1] == b"{"
            child_path = path[len(field) + 1 :]
            fields[field] = (
                msgspec.Raw(_replace_fields(bytes(fields[field]), [child_path], value)) if is_parent else value
            )
    return _encode(fields)


def add_surrogate_key(raw: bytes, column: str, key: int | None) -> bytes:
    """Set the field `column` of the JSON object `raw` to `key`. All other values keep their bytes."""
    name = _encode(column)
    if raw.find(name) >= 0 or _BACKSLASH in raw:  # The name may also be written with escapes.
        return _encode(_parse_fields(raw) | {column: key})
    fields = raw.rstrip()[:-1].rstrip()
    return b"%b%b%b:%b}" % (fields, b"" if fields.endswith(b"{") else b",", name, _encode(key))
