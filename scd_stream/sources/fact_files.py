"""Reads a file of facts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.serializers.message import SourceMessage
from scd_stream.sources.facts import FactDecoder, RequiredField
from scd_stream.sources.files.cell_errors import redact_cell_errors
from scd_stream.sources.files.field_reader import FieldReader
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.header import RequiredColumn, locate_fields
from scd_stream.sources.files.json_lines import read_lines
from scd_stream.sources.files.open_file import RecordStream, read_table, translate_read_errors
from scd_stream.sources.record_reader import add_parent_fields


class FactFileDecoder[T](Protocol):
    @property
    def columns(self) -> dict[str, Column]:
        """The options under which each field is read."""

    @property
    def required_fields(self) -> list[RequiredField]: ...

    def decode(self, message: SourceMessage, origin: str) -> T | InvalidInput | tuple[T | InvalidInput, ...] | None: ...

    def read(self, record: Mapping[str, Any], origin: str, line: int, default_time: int) -> T | InvalidInput: ...


def read_facts(
    config: Config, schema: DimensionSchema, name: str, path: Path | str, default_time: int
) -> RecordStream[Observation | InvalidInput]:
    """Read the facts of `[facts.<name>]`. Each observation's `raw` is the whole fact as a JSON object."""
    return read_fact_file(config, FactDecoder(config, schema, name, as_of=default_time), path, default_time)


@redact_cell_errors
def read_fact_file[T](
    config: Config, decoder: FactFileDecoder[T], path: Path | str, default_time: int
) -> RecordStream[T | InvalidInput]:
    """Validates the start of the file before it returns, and raises UsageError if it is unusable."""
    columns = decoder.columns
    with translate_read_errors(FileStream(path)) as stream:
        if stream.format == "jsonl":
            decoded = (decoder.decode(line, stream.name) for line in read_lines(stream, config.files, columns))
            facts = (fact for item in decoded for fact in (item if isinstance(item, tuple) else (item,)))
            return RecordStream(stream.name, filter(None, facts), stream.get_read_fraction, stream.close)
        required_columns = [
            RequiredColumn(add_parent_fields(fields), f"Add it, or fix {setting}.", is_key=is_key)
            for fields, setting, is_key in decoder.required_fields
        ]
        table = read_table(stream, config.files, required_columns, None)
        matched_indexes = locate_fields(table.name, table.header, columns).values()
        columns |= {
            field: Column() for index, field in enumerate(table.header) if field and index not in matched_indexes
        }
        fields = FieldReader(table, config.files, columns, required_columns)
        rows = fields.read_rows(lambda record, line: decoder.read(record, stream.name, line, default_time))
        return RecordStream(stream.name, rows, table.get_read_fraction, stream.close)
