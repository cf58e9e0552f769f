"""Reads sample records from a file, a topic or a table, without a column configuration."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import SecretStr

from scd_stream.backends.factory import open_topic_client
from scd_stream.config import Config
from scd_stream.config.source_formats import FORMAT_TRAITS, FormatTraits
from scd_stream.errors import UsageError
from scd_stream.inference.envelope_metadata import EnvelopeMetadata, read_envelope_metadata
from scd_stream.inference.questions import Prompt, Question
from scd_stream.serializers.deserializer import MessageDeserializer, require_record
from scd_stream.serializers.message import KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER, DecodeError, SourceMessage
from scd_stream.sources.cells import Record
from scd_stream.sources.change_log import matches_table
from scd_stream.sources.database import read_table as read_sql_table
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.header import RequiredColumn
from scd_stream.sources.files.json_lines import read_lines
from scd_stream.sources.files.open_file import read_table, translate_read_errors
from scd_stream.sources.files.tabular_file import ColumnBatch
from scd_stream.sources.registry import detect_format
from scd_stream.sources.sampling import sample_rows
from scd_stream.sql.connection import connect
from scd_stream.values.converters import ConversionError


@dataclass
class Sample:
    name: str
    records: list[Record] = field(default_factory=list)
    separator: str | None = None
    """Set for CSV and TSV, where every value is text."""
    format_name: str = "rows"
    """The detected `source.format`."""
    has_schema: bool = False
    has_documents: bool = False
    is_json_file: bool = False
    is_topic: bool = False
    is_table: bool = False
    primary_key: list[str] = field(default_factory=list)
    """As the source database or an envelope declares it."""
    table_patterns: list[str] = field(default_factory=list)
    """The value of `source.tables`."""
    kafka_key_fields: list[str] = field(default_factory=list)
    sql_types: dict[str, str] = field(default_factory=dict)
    query: str | None = None
    """The query that reads the whole source table, if one is named and has every field."""
    first_error: str | None = None

    @property
    def field_names(self) -> list[str]:
        return [name for name in dict.fromkeys(name for record in self.records for name in record) if name]

    @property
    def traits(self) -> FormatTraits:
        return FORMAT_TRAITS[self.format_name]

    @property
    def has_encoded_values(self) -> bool:
        return self.traits.has_encoded_values and not (self.has_schema or self.has_documents)

    @property
    def omits_nulls(self) -> bool:
        """The format reads an absent field as null."""
        return self.has_documents or self.format_name == "dms"

    @property
    def has_local_dates(self) -> bool:
        """The reader accepts dates such as 31/01/2024."""
        return bool(self.separator) or (self.is_json_file and not self.traits.has_envelope)

    def get_values(self, name: str) -> list[Any]:
        return [value for record in self.records if (value := record.get(name)) is not None]


class TableSelection(NamedTuple):
    """Selects among the tables of a producer that sends several to one topic."""

    patterns: list[str]
    prompt: Prompt
    """Is asked if there are no `patterns` and several tables."""


class _SampledMessage(NamedTuple):
    message: SourceMessage
    rows: list[Record]
    metadata: EnvelopeMetadata


def sample_file(config: Config, path: Path, max_rows: int, key: list[str], tables: TableSelection) -> Sample:
    """Read up to `max_rows` records. The column names in `key`, if any, identify the header line."""
    with translate_read_errors(FileStream(path)) as stream, closing(stream):
        if stream.format == "jsonl":
            sample = _sample_messages(config, stream.name, islice(read_lines(stream), max_rows), tables)
            sample.is_json_file = True
            return sample
        table = read_table(stream, config.files, [RequiredColumn([name]) for name in key], None)
        # A scanner distinguishes an unquoted NULL from a quoted one.
        parts = table.scanner.scan_batches() if table.scanner else table.parts
        rows = (row for part in parts if isinstance(part, ColumnBatch) for row in zip(*part.columns, strict=True))
        records = [dict(zip(table.header, row, strict=True)) for row in islice(rows, max_rows)]
        return Sample(stream.name, records, table.separator)


def sample_topic(config: Config, topic: str, max_rows: int, tables: TableSelection) -> Sample:
    with open_topic_client(config) as topics:
        newest_messages = topics.read_newest_messages(topic, max_rows)
    sample = _sample_messages(config, topic, chain.from_iterable(newest_messages.values()), tables)
    sample.is_topic = True
    return sample


def sample_table(url: SecretStr, table: str, max_rows: int) -> Sample:
    with read_sql_table(url, table, "--table") as result:
        sample = Sample(table, [dict(zip(result.columns, row, strict=True)) for row in islice(result.rows, max_rows)])
    sample.is_table = True
    add_table_definition(sample, url, table)
    return sample


def add_table_definition(sample: Sample, url: SecretStr, table: str) -> None:
    """Add the column types and the primary key of `table`. Field names match in any letter case."""
    with connect(url, "--table") as connection:
        (name, exists), dialect = connection.find_table(table), connection.dialect
        if not exists:
            raise UsageError(f"--table: there is no table {name}. Check its name, and the user's privilege to read it.")
        sql_types = connection.read_column_types(name)
        primary_key = [column for (column,) in connection.execute(dialect.build_primary_key_query(name))]
    field_names = sample.field_names
    field_by_name = {name.lower(): name for name in field_names} | {name: name for name in field_names}
    field_by_column = {column: field_by_name.get(column) or field_by_name.get(column.lower()) for column in sql_types}
    if field_names and not any(field_by_column.values()):
        raise UsageError(f"--table: {name} has none of the fields of {sample.name}. Name the table that it comes from.")
    if sql_types.keys() >= set(field_names):
        sample.query = f"SELECT * FROM {dialect.quote_table(name)}"
    sample.primary_key = [field_by_column[column] or column for column in primary_key] or sample.primary_key
    for column, sql_type in sql_types.items():
        # SQLite stores dates in TEXT columns.
        if (field_name := field_by_column[column]) and (dialect.engine, sql_type) != ("sqlite", "text"):
            sample.sql_types[field_name] = sql_type


def _sample_messages(config: Config, name: str, messages: Iterable[SourceMessage], tables: TableSelection) -> Sample:
    sample, deserializer = Sample(name), MessageDeserializer(config)
    sampled_messages = []
    for message in messages:
        try:
            schema, document = deserializer.deserialize(message, VALUE_SCHEMA_HEADER)
            if document is None:
                continue
            format_name, rows = sample_rows(record := require_record(document), schema)
            if format_name and FORMAT_TRAITS[format_name].has_envelope:
                sample.format_name = format_name
            if rows:
                sample.has_schema |= schema is not None
                envelope = record if detect_format(record)[1].kind == "envelope" else {}
                sampled_messages.append(_SampledMessage(message, rows, read_envelope_metadata(envelope)))
        except (DecodeError, ConversionError) as error:
            sample.first_error = sample.first_error or getattr(error, "message", str(error))
    for message, rows, metadata in _select_tables(sample, sampled_messages, tables):
        sample.records += rows
        sample.kafka_key_fields = sample.kafka_key_fields or _read_key_fields(deserializer, message)
        sample.primary_key = metadata.primary_key or sample.primary_key
        sample.sql_types |= metadata.sql_types
        sample.has_documents |= metadata.is_document
    return sample


def _select_tables(sample: Sample, messages: list[_SampledMessage], selection: TableSelection) -> list[_SampledMessage]:
    """Set `sample.table_patterns`, and return the messages that match them."""
    fields_by_table: defaultdict[str, set[str]] = defaultdict(set)
    for message in messages:
        fields_by_table[message.metadata.table].update(*message.rows)
    table_list, patterns = f"{', '.join(fields_by_table):.500}", selection.patterns
    if not sample.traits.mixes_tables:
        if patterns:
            raise UsageError(f"--source-table does not apply to the format {sample.format_name!r}. Leave it out.")
        # The shards of one table have different names and the same fields.
        if len({frozenset(fields) for table, fields in fields_by_table.items() if table}) > 1:
            raise UsageError(
                f"{sample.name} has changes of tables with different columns: {table_list}. "
                "Send each table to its own topic or file."
            )
    elif not patterns and len(fields_by_table) > 1:
        problem = f"{sample.name} has changes of several tables."
        patterns = selection.prompt([Question(problem, "--source-table", list(fields_by_table))])
    selected_tables = {table for table in fields_by_table if not patterns or matches_table(table, patterns)}
    if fields_by_table and not selected_tables:
        raise UsageError(f"--source-table: no table matches {', '.join(patterns)}. Choose from: {table_list}.")
    sample.table_patterns = patterns
    return [message for message in messages if message.metadata.table in selected_tables]


def _read_key_fields(deserializer: MessageDeserializer, message: SourceMessage) -> list[str]:
    try:
        key = deserializer.deserialize(message, KEY_SCHEMA_HEADER)[1]
    except DecodeError:
        return []
    # Maxwell's key has the table's name, and each primary key column as `pk.<name>`.
    names = list(key) if type(key) is dict else []
    return [name.removeprefix("pk.") for name in names if name.startswith("pk.")] or names
