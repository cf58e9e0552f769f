"""Transforms and maps the records of table files and SQL queries, which need no parsing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.expressions import list_input_fields
from scd_stream.config.joins import is_field_column_name
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.history.equivalence import decode_mask, encode_mask
from scd_stream.model.observation import SNAPSHOT_ROW, InvalidInput, Observation, Values
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import DecodeError, build_too_large_error
from scd_stream.sources.base import ChangeEvent, replace_placeholders
from scd_stream.sources.cells import UNCHANGED, Cells, RowLayout
from scd_stream.sources.column_mappers import get_missing_rule
from scd_stream.sources.event_mappers import FlatEventMapper
from scd_stream.sources.joined_rows import wrap_event_mapper
from scd_stream.sources.masking import bind_hash_key
from scd_stream.sources.nested_fields import list_parent_fields
from scd_stream.sources.registry import get_source_format
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.sources.snapshot_filter import DeletedRow
from scd_stream.sources.timestamp_extractor import TimestampExtractor, build_missing_time_error, list_ordering_fields
from scd_stream.sources.transforms import RowConditions, list_transform_fields
from scd_stream.values.converters import ConversionError
from scd_stream.values.json import encode_record_json
from scd_stream.values.temporal import is_zero_date

_pack = msgspec.msgpack.Encoder().encode


class ColumnRequirement(NamedTuple):
    """If `required`, a table must have one of `fields`. Without any, the columns in `unchanged_mask` are kept."""

    fields: list[str]
    required: bool
    remedy: str
    unchanged_mask: int = 0


def add_parent_fields(fields: list[str]) -> list[str]:
    """Return `fields`, and the columns of a table in which they may be nested."""
    return [*fields, *(parent for field in fields for parent in list_parent_fields(field))]


def build_record_mapper(schema: DimensionSchema) -> RowMapper:
    """Build the mapper of a table's rows, whose values have no format-specific encoding."""
    extra_fields = [*list_ordering_fields(schema.source), *list_transform_fields(schema.source)]
    return RowMapper(schema, RowLayout(schema, extra_fields), LogicalTypeDecoders())


class RecordReader:
    """Reads records by source field name. `is_typed` says that they come from a query, Parquet or Avro."""

    def __init__(
        self, config: Config, schema: DimensionSchema, *, as_of: int | None = None, is_typed: bool = False
    ) -> None:
        schema, source = bind_hash_key(config, schema), schema.source
        self._schema, self._as_of = schema, as_of
        self._row_mapper = build_record_mapper(schema)
        self._layout = layout = self._row_mapper.layout
        self._timestamp_extractor = TimestampExtractor(source, self._row_mapper, as_of)
        event_mapper = FlatEventMapper(schema, self._row_mapper, self._timestamp_extractor)
        conditions = RowConditions(schema, self._row_mapper)
        self._map_event = wrap_event_mapper(schema, self._row_mapper, conditions, event_mapper.map_event)
        self._transform_event = conditions.build_transform("flat_row")
        self._classify_snapshot_row = conditions.build_classifier(can_truncate=False)
        # A table of events that were exported from a topic still has the placeholders of its envelope format.
        self._event_format = get_source_format(source.format) if FORMAT_TRAITS[source.format].has_envelope else None
        self._ambiguous = compute_ambiguous_mask(schema, is_typed)
        self._date_cells = layout.list_column_cells("date", "timestamp")

    @property
    def fields(self) -> dict[str, Column]:
        """Every source field that is read, with the options of the first column that reads it."""
        source = self._schema.source
        time_columns = {source.time: Column(type="timestamp", unit=source.time_unit)}
        parents = {parent: Column() for field in self._layout.fields for parent in list_parent_fields(field)}
        return parents | {
            field: self._layout.find_column(field) or time_columns.get(field, Column()) for field in self._layout.fields
        }

    @property
    def key_fields(self) -> list[str]:
        return add_parent_fields(self._layout.key_fields)

    @property
    def requirements(self) -> list[ColumnRequirement]:
        """A column that a migration added is not required of rows dated up to then."""
        requirements, inputs = [], self._schema.fields
        for index, policy in self._row_mapper.policies.items():
            settings = ["`from`" if policy.column.expr is None else "`expr`", *["`on_missing`"] * (not policy.is_key)]
            remedy = f"Add it, or set {' or '.join(settings)} of columns.{policy.name}."
            if self._schema.columns[index].is_join_key or is_field_column_name(policy.name):
                remedy = "Add it, or fix the `on` of the join that names it."
            rules: list[tuple[list[str], str]] = [(policy.fields, policy.column.on_missing)]
            if policy.column.expr is not None:
                rules = [([field], get_missing_rule(policy, inputs[field])) for field in policy.fields]
            for fields, on_missing in rules:
                is_required = policy.is_required(self._as_of) and (policy.is_key or on_missing == "invalid")
                unchanged_mask = 0 if on_missing == "null" else 1 << index
                requirements.append(ColumnRequirement(add_parent_fields(fields), is_required, remedy, unchanged_mask))
        for field in list_input_fields(self._schema.source.filter) if self._schema.source.filter else ():
            is_required = inputs[field].on_missing != "null"
            requirements.append(
                ColumnRequirement(add_parent_fields([field]), is_required, "source.filter reads it. Add it.")
            )
        return requirements

    def read_event(self, record: Mapping[str, Any], origin: str, line: int) -> Observation | InvalidInput | None:
        """Return None for a skipped row. Raises UsageError if neither `source.time` nor `as_of` can date it."""
        if self._as_of is None and not self._timestamp_extractor.field:
            raise build_missing_time_error()
        row = replace_placeholders(self._event_format, record, UNCHANGED) if self._event_format else record
        event = ChangeEvent("upsert", self._layout.extract_cells(row))
        try:
            if self._transform_event and not self._transform_event(event):
                return None
            if isinstance(observation := self._map_event(event, origin, line), tuple):
                return None  # A row has no `before` image, so the tuple is empty.
            _require_storable(observation.values)
            _pack(observation.position)  # Raises UnicodeError for a lone surrogate.
        except (DecodeError, UnicodeError) as error:
            return self._build_invalid_input(error, record, origin, line)
        return observation

    def read_snapshot_row(
        self, record: Mapping[str, Any], origin: str, line: int
    ) -> Observation | InvalidInput | DeletedRow:
        cells = self._layout.extract_cells(record)
        try:
            if self._classify_snapshot_row and self._classify_snapshot_row(cells):
                return DeletedRow(line)
        except (DecodeError, UnicodeError) as error:
            return self._build_invalid_input(self._find_key_error(cells) or error, record, origin, line)
        row = self._read_cells(cells, record, origin, line)
        is_unmatchable = self._schema.joined_table and isinstance(row, InvalidInput) and row.reason == "null_key"
        return DeletedRow(line) if is_unmatchable else row

    def read_imported_row(self, record: Mapping[str, Any], origin: str, line: int) -> Observation | InvalidInput:
        """Read a row of published values, to which no transform applies."""
        return self._read_cells(self._layout.extract_cells(record), record, origin, line)

    def _read_cells(
        self, cells: Cells, record: Mapping[str, Any], origin: str, line: int
    ) -> Observation | InvalidInput:
        """If the business key is unreadable, the `InvalidInput` reports that error before any other."""
        row_mapper, time = self._row_mapper, self._as_of
        if time is None:
            raise ValueError("A snapshot's reader needs `as_of`.")
        try:
            values, unchanged_mask = row_mapper.map_row(cells, time)
            _require_storable(values)
            business_key = row_mapper.encode_business_key(values)
        except (DecodeError, UnicodeError) as error:
            return self._build_invalid_input(self._find_key_error(cells) or error, record, origin, line)
        source_time = self._timestamp_extractor.extract_snapshot_row_time(cells)
        version = self._schema.version
        row = Observation(
            business_key, SNAPSHOT_ROW, time, values, None, origin, line, version, unchanged_mask, source_time
        )
        row.ambiguous = self._ambiguous
        for column_index, cell_index in self._date_cells:
            if values[column_index] is None and type(cells[cell_index]) is str and is_zero_date(cells[cell_index]):
                row.ambiguous = encode_mask(decode_mask(row.ambiguous) | 1 << column_index)
        return row

    def _find_key_error(self, cells: Cells) -> Exception | None:
        try:
            self._row_mapper.extract_business_key(cells)
        except (DecodeError, UnicodeError) as error:
            return error
        return None

    def _build_invalid_input(self, error: Exception, record: Mapping[str, Any], origin: str, line: int) -> InvalidInput:
        decode_error = to_decode_error(error)
        decode_error.business_key = self._row_mapper.try_extract_business_key(self._layout.extract_cells(record))
        return decode_error.to_invalid_input(origin, line, try_encode_record(record))


def compute_ambiguous_mask(schema: DimensionSchema, is_typed: bool) -> bytes:
    """Return `Observation.ambiguous` for a snapshot's rows. A zero date is null in a typed table."""
    types = ["string", "float"]
    if is_typed and FORMAT_TRAITS[schema.source.format].has_binlog_values:
        types += ["date", "timestamp"]
    indexes = schema.column_indexes.values()
    return encode_mask(sum(1 << index for index in indexes if schema.columns[index].column.type in types))


def to_decode_error(error: Exception) -> DecodeError:
    if isinstance(error, DecodeError):
        return error
    if isinstance(error, ConversionError):
        return DecodeError("wrong_type", str(error))
    return DecodeError("unreadable", "the row holds text that is not Unicode. Check the source's encoding.")


def try_encode_record(record: Mapping[str, Any]) -> bytes | None:
    """Return `record` as JSON, or None if JSON cannot represent it."""
    try:
        return encode_record_json(record)
    except ConversionError, UnicodeError:
        return None


def _require_storable(values: Values) -> None:
    if (size := len(_pack(values))) > MAX_MESSAGE_BYTES:
        raise build_too_large_error(size)
