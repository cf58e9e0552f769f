"""Reads JSON Lines and JSON arrays, which are UTF-8 unless they have a byte-order mark."""

import codecs
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from scd_stream.common.limits import MAX_MESSAGE_BYTES, TRUNCATED_PAYLOAD_BYTES
from scd_stream.config import Column, Config
from scd_stream.config.files import Files
from scd_stream.model.observation import InvalidInput
from scd_stream.serializers.deserializer import MessageDeserializer, require_record
from scd_stream.serializers.message import VALUE_SCHEMA_HEADER, DecodeError, InMemoryMessage
from scd_stream.sources.cells import Record
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.json_dates import normalize_dates
from scd_stream.sources.files.json_documents import is_json_document, iter_values
from scd_stream.sources.files.lines import BLOCK_SIZE

# A record of the `invalid` output embeds a whole message, in which an escaped byte takes up to six bytes.
_MAX_LINE_BYTES = 8 * MAX_MESSAGE_BYTES


def read_lines(
    stream: FileStream, files: Files | None = None, columns: Mapping[str, Column] | None = None
) -> Iterator[InMemoryMessage]:
    """Return the non-blank lines, or the elements of an array, with the date fields of `columns` in ISO 8601.

    Raises UsageError at once for a wrong encoding, an array with invalid syntax, or an ambiguous date.
    """
    stream.convert_to_utf8("utf-8", "Save the file as UTF-8.")
    open_lines = partial(_iter_lines, stream)
    if is_json_document(stream.open_range().read(BLOCK_SIZE)):
        open_lines = partial(iter_values, stream)
        for _ in open_lines():  # Unlike lines, the elements after a syntax error cannot be recovered.
            pass
    return normalize_dates(stream, open_lines, files or Files(), columns or {})


def read_records[Item](
    stream: FileStream,
    config: Config,
    read_record: Callable[[Record, int], Item | InvalidInput],
    columns: Mapping[str, Column],
) -> Iterator[Item | InvalidInput]:
    """Parse each line as a JSON object, and pass it to `read_record` with its line number."""
    deserializer = MessageDeserializer(config.model_copy(update={"registry": None}))

    def read_line(line: InMemoryMessage) -> Item | InvalidInput:
        try:
            record = require_record(deserializer.deserialize(line, VALUE_SCHEMA_HEADER)[1])
        except DecodeError as error:
            return error.to_invalid_message(line, stream.name)
        item = read_record(record, line.offset())
        if isinstance(item, InvalidInput):
            item.raw = line.value()
        return item

    return map(read_line, read_lines(stream, config.files, columns))


def _iter_lines(stream: FileStream) -> Iterator[InMemoryMessage]:
    readline, line_number = stream.open_range().readline, 0
    while line := readline(_MAX_LINE_BYTES):
        line_number += 1
        if len(line) == _MAX_LINE_BYTES:
            prefix, size = line[:TRUNCATED_PAYLOAD_BYTES], len(line)
            while line and not line.endswith(b"\n"):
                size += len(line := readline(BLOCK_SIZE))
            yield InMemoryMessage(prefix, line_number, size=size)
        elif line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield InMemoryMessage(line, line_number)
