"""Rewrites the dates in a JSON file's fields to ISO 8601, by the rules for the cells of a CSV file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import msgspec

from scd_stream.config import Column
from scd_stream.config.files import Files
from scd_stream.serializers.message import InMemoryMessage
from scd_stream.sources.files.column_conventions import ColumnEvidence, is_date_column
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.locale_parsing import build_cell_normalizer
from scd_stream.sources.nested_fields import list_parent_fields
from scd_stream.values.json import JSON_ERRORS

_parse_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_parse_text = msgspec.json.Decoder(str).decode
_NON_ISO_TEXT = rb'\s*:\s*"(?![0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9:.+Z-]++)?+")'


def normalize_dates(
    stream: FileStream, open_lines: Callable[[], Iterator[InMemoryMessage]], files: Files, columns: Mapping[str, Column]
) -> Iterator[InMemoryMessage]:
    """Raises UsageError at once if the order of day and month in a field is ambiguous or contradictory."""
    date_columns = {field: column for field, column in columns.items() if is_date_column(column)}
    member_names = {*date_columns, *(field.rpartition(".")[2] for field in date_columns)}
    names = {json.dumps(name, ensure_ascii=is_ascii).encode() for name in member_names for is_ascii in (False, True)}
    searches = [re.compile(re.escape(name) + _NON_ISO_TEXT).search for name in names]
    if not searches or not any(search(block) for block in stream.iter_blocks() for search in searches):
        return open_lines()

    def read_dates(line: InMemoryMessage) -> dict[str, str]:
        dates = {}
        for field in date_columns:
            with suppress(KeyError, *JSON_ERRORS):  # The decoder reports the error.
                dates[field] = _read_text(line.value() or b"", field)
        return dates

    evidence = {field: ColumnEvidence(stream.name, field, column, files) for field, column in date_columns.items()}
    for line in open_lines():
        for field, text in read_dates(line).items():
            evidence[field].add_cells([line.offset()], [text])
    normalizers = {
        field: build_cell_normalizer(column, evidence[field].infer_settings(None))
        for field, column in date_columns.items()
    }

    def rewrite_line(line: InMemoryMessage) -> InMemoryMessage:
        document = original = line.value() or b""
        for field, text in read_dates(line).items():
            if (normalize := normalizers[field]) and isinstance(value := normalize([text])[0], str) and value != text:
                document = _replace_text(document, field, value)
        return line if document is original else InMemoryMessage(document, line.offset())

    return map(rewrite_line, open_lines())


def _split_path(record: Mapping[str, msgspec.Raw], path: str) -> tuple[str, str]:
    """Return the member of `record` that holds `path`, and the rest of `path`."""
    name = next((name for name in (path, *list_parent_fields(path)) if name in record), path)
    return name, path[len(name) + 1 :]


def _read_text(document: bytes | msgspec.Raw, path: str) -> str:
    name, child_path = _split_path(record := _parse_fields(document), path)
    return _read_text(record[name], child_path) if child_path else _parse_text(record[name])


def _replace_text(document: bytes | msgspec.Raw, path: str, text: str) -> bytes:
    name, child_path = _split_path(record := _parse_fields(document), path)
    value = msgspec.Raw(_replace_text(record[name], child_path, text)) if child_path else text
    return msgspec.json.encode(record | {name: value})
