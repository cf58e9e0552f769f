"""Reads the input files of commands as observations.

Each function validates the start of the file before it returns, and raises UsageError if it is unusable.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.row_size import get_max_short_length, has_long_value
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.serializers.invalid_record import parse_invalid
from scd_stream.serializers.message import InMemoryMessage
from scd_stream.sources.cells import Record
from scd_stream.sources.decoder import Decoded, EventDecoder
from scd_stream.sources.files.cell_errors import redact_cell_errors
from scd_stream.sources.files.columnar_mapper import ColumnarRowMapper
from scd_stream.sources.files.field_reader import FieldReader
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.header import RequiredColumn, find_missing_columns
from scd_stream.sources.files.json_lines import read_lines, read_records
from scd_stream.sources.files.locale_parsing import UnparsedCell
from scd_stream.sources.files.open_file import RecordStream, read_table, translate_read_errors
from scd_stream.sources.files.row_hashing import filter_table
from scd_stream.sources.files.tabular_file import TabularFile, build_tabular_file
from scd_stream.sources.masking import bind_hash_key
from scd_stream.sources.record_reader import RecordReader, add_parent_fields, try_encode_record
from scd_stream.sources.snapshot_filter import FilteredInput, SnapshotFilter
from scd_stream.values.converters import ConversionError, build_converter

__all__ = [
    "RecordStream",
    "read_events",
    "read_snapshot",
    "read_snapshot_records",
    "read_snapshot_table",
    "read_special_members",
]

_SAMPLED_LINES = 20


@redact_cell_errors
def read_events(
    config: Config, schema: DimensionSchema, path: Path | str, *, as_of: int | None, keep_raw: bool
) -> RecordStream[Decoded]:
    source = schema.source
    with translate_read_errors(FileStream(path)) as stream:
        if stream.format == "jsonl":
            return RecordStream(
                stream.name,
                _read_json_events(config, schema, stream, as_of, keep_raw),
                stream.get_read_fraction,
                stream.close,
            )
        reader = RecordReader(config, schema, as_of=as_of)
        required_columns = _list_required_columns(reader)
        if as_of is None and not source.time:
            raise _build_missing_time_error(stream.name, None)
        if as_of is None and source.time:
            required_columns.append(
                RequiredColumn(
                    add_parent_fields([source.time]), "Pass --as-of TIME to date all its rows, or fix source.time."
                )
            )
        for field in source.sequence_fields:
            required_columns.append(RequiredColumn(add_parent_fields([field]), "Add it, or fix source.sequence."))
        table = read_table(stream, config.files, required_columns, reader.fields)
        if not source.delete_when and not find_missing_columns([RequiredColumn(["__deleted", "__op"])], table.header):
            raise UsageError(
                f"{stream.name} has Debezium's delete marker, which is not detected in table files. "
                'Set source.delete_when, as in { __deleted = true } or { __op = "d" }.'
            )

        max_short_length = get_max_short_length(schema)

        def read(record: Record, line: int) -> Observation | InvalidInput | None:
            event = reader.read_event(record, stream.name, line)
            if isinstance(event, Observation) and (keep_raw or has_long_value(event.values, max_short_length)):
                event.raw = try_encode_record(record) or b""
            return event

        fields = FieldReader(
            table,
            config.files,
            _map_fields_to_columns(schema, reader),
            required_columns,
            export_column=schema.table.surrogate_key,
        )
        return RecordStream(stream.name, fields.read_rows(read), table.get_read_fraction, stream.close)


def _read_json_events(
    config: Config, schema: DimensionSchema, stream: FileStream, as_of: int | None, keep_raw: bool
) -> Iterator[Decoded]:
    decode = EventDecoder(config, schema, keep_raw=keep_raw, as_of=as_of, from_log=False).decode
    decode_from_log = EventDecoder(config, schema, keep_raw=keep_raw, as_of=as_of, from_log=True).decode

    def read(line: InMemoryMessage) -> Decoded:
        raw = line.value() or b""
        if b'"_output"' in raw and (
            dead_letter := parse_invalid(raw, join=schema.joined_table.name if schema.joined_table else None)
        ):
            return decode_from_log(*dead_letter)  # A record from a topic keeps its Kafka timestamp.
        if raw.startswith(b'{"_output":"invalid"'):
            return None  # An invalid fact, snapshot row or imported row cannot be replayed.
        return decode(line, stream.name)

    columns = _map_fields_to_columns(schema, RecordReader(config, schema))
    events = map(read, read_lines(stream, config.files, columns))
    first_events = list(islice(events, _SAMPLED_LINES))
    if (field := schema.source.time) and first_events and all(_lacks_time(event, field) for event in first_events):
        raise _build_missing_time_error(stream.name, field)
    return chain(first_events, events)


def _lacks_time(event: Decoded, field: str) -> bool:
    return (
        isinstance(event, InvalidInput)
        and event.reason == "bad_time"
        and field.rpartition(".")[2].encode() not in (event.raw or b"")
    )


def _build_missing_time_error(name: str, field: str | None) -> UsageError:
    problem, remedy = (f"no field {field!r}", "fix") if field else ("no event time", "set")
    return UsageError(f"{name}: its rows have {problem}. Pass --as-of TIME, or {remedy} source.time in the config.")


@redact_cell_errors
def read_snapshot(
    config: Config, schema: DimensionSchema, path: Path | str, as_of: int, snapshot_filter: SnapshotFilter | None = None
) -> RecordStream[FilteredInput]:
    """Read snapshot rows, which are flat records whatever `source.format` is."""
    reader = RecordReader(config, schema, as_of=as_of)
    with translate_read_errors(FileStream(path)) as stream:
        if stream.format == "jsonl":
            rows = read_records(
                stream,
                config,
                lambda record, line: reader.read_snapshot_row(record, stream.name, line),
                _map_fields_to_columns(schema, reader),
            )
            return RecordStream(
                stream.name,
                rows,
                stream.get_read_fraction,
                stream.close,
            )
        table = read_table(stream, config.files, _list_required_columns(reader), reader.fields)
        return read_snapshot_table(config, schema, table, as_of, snapshot_filter, stream.close)


def read_snapshot_records(
    config: Config, schema: DimensionSchema, name: str, columns: list[str], rows: Iterable[Sequence[Any]], as_of: int
) -> RecordStream[FilteredInput]:
    """Read snapshot rows from the result of a query."""
    return read_snapshot_table(config, schema, build_tabular_file(name, columns, rows), as_of)


def read_snapshot_table(
    config: Config,
    schema: DimensionSchema,
    table: TabularFile,
    as_of: int,
    snapshot_filter: SnapshotFilter | None = None,
    close: Callable[[], None] = lambda: None,
) -> RecordStream[FilteredInput]:
    reader = RecordReader(config, schema, as_of=as_of, is_typed=table.separator is None)
    columns, required_columns = _map_fields_to_columns(schema, reader), _list_required_columns(reader)
    fields = FieldReader(table, config.files, columns, required_columns, reader.key_fields, schema.table.surrogate_key)
    absent = [
        requirement
        for requirement in reader.requirements
        if fields.column_indexes.keys().isdisjoint(requirement.fields)
    ]
    unchanged_mask = sum({requirement.unchanged_mask for requirement in absent})
    columnar_mapper = ColumnarRowMapper(
        bind_hash_key(config, schema), fields.column_indexes, fields.is_textual, table.name, as_of, unchanged_mask
    )
    read = partial(
        fields.read_rows, lambda record, line: reader.read_snapshot_row(record, table.name, line), columnar_mapper.read
    )
    rows = filter_table(snapshot_filter, config, schema, fields, columnar_mapper, read) if snapshot_filter else read()
    return RecordStream(table.name, rows, table.get_read_fraction, close, unchanged_mask)


def _list_required_columns(reader: RecordReader) -> list[RequiredColumn]:
    return [
        RequiredColumn(requirement.fields, requirement.remedy, is_key=set(requirement.fields) <= set(reader.key_fields))
        for requirement in reader.requirements
        if requirement.required
    ]


def _map_fields_to_columns(schema: DimensionSchema, reader: RecordReader) -> dict[str, Column]:
    """Return the column that determines each field's normalization. A typed column wins over a string column."""
    typed_columns = [
        schema_column
        for schema_column in schema.columns
        if schema_column.is_read and schema_column.column.expr is None and schema_column.source_column.type != "string"
    ]
    return reader.fields | {
        field: schema_column.source_column
        for schema_column in typed_columns
        for field in schema_column.column.fields or [schema_column.name]
    }


def read_special_members(config: Config, path: Path | str) -> list[tuple[int, dict[str, Any]]]:
    """Return the surrogate key and the unconverted values of each special member in the file."""
    key_name = config.table.surrogate_key
    columns = {key_name: Column(type="int"), **config.columns}
    required_columns = [
        RequiredColumn([key_name], "A file of special members needs it. Add it, or fix table.surrogate_key.")
    ]
    to_key = build_converter(columns[key_name], "UTC")

    def read(record: Record, line: int) -> tuple[int, Record] | InvalidInput:
        for name, cell in record.items():
            if isinstance(cell, UnparsedCell):
                return InvalidInput("wrong_type", cell.message, name, offset=line)
        try:
            return to_key(record.get(key_name)), {name: record[name] for name in config.columns if name in record}
        except ConversionError:
            return InvalidInput("wrong_type", f"{key_name} is not an integer. Set the member's key.", offset=line)

    with translate_read_errors(FileStream(path)) as stream:
        if stream.format == "jsonl":
            rows = list(read_records(stream, config, read, columns))
        else:
            table = read_table(stream, config.files, required_columns, columns)
            rows = list(FieldReader(table, config.files, columns, required_columns).read_rows(read))
        stream.close()
    for row in rows:
        if isinstance(row, InvalidInput):
            raise UsageError(f"{stream.name}, line {row.offset}: {row.message}")
    return [row for row in rows if not isinstance(row, InvalidInput)]
