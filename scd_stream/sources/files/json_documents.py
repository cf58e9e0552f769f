"""Splits a JSON array, or a sequence of indented objects, into its values in bounded memory."""

import io
import json
import re
from collections.abc import Iterator

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.errors import UsageError
from scd_stream.serializers.message import InMemoryMessage
from scd_stream.sources.files.file_stream import SCAN_BLOCK_SIZE, FileStream

is_json_document = re.compile(rb"(?:\xef\xbb\xbf)*\s*(?:\[\s*[{\]]|\{[ \t]*\r?\n\s*\")").match
_MAX_VALUE_CHARACTERS = 8 * MAX_MESSAGE_BYTES
_find_token = re.compile(r"[^\s\ufeff]").search
_decode_value = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode  # Only the value's extent is used.


def iter_values(stream: FileStream) -> Iterator[InMemoryMessage]:
    """Yield each element on one line, with its first line number. Raises UsageError for invalid syntax."""
    reader = _ValueReader(stream)
    while token := reader.peek_token():
        if token != "[":
            yield reader.read_value()
            continue
        reader.skip_token("[")
        while reader.peek_token() != "]":
            yield reader.read_value()
            if reader.peek_token() != "]":
                reader.skip_token(",")
        reader.skip_token("]")


class _ValueReader:
    def __init__(self, stream: FileStream) -> None:
        self._name, self._file = stream.name, io.TextIOWrapper(stream.open_range(), "utf-8")
        self._buffer, self._index, self._line_number = "", 0, 1

    def peek_token(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (match := _find_token(self._buffer, self._index)):
            self._advance(len(self._buffer))
            if not self._fill_buffer():
                return ""
        self._advance(match.start())
        return match[0]

    def skip_token(self, token: str) -> None:
        if self.peek_token() != token:
            raise self._build_error(f"expected {token!r} or the end of the array")
        self._index += 1

    def read_value(self) -> InMemoryMessage:
        while True:
            try:
                end = _decode_value(self._buffer, self._index)[1]
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._index > _MAX_VALUE_CHARACTERS:
                    raise self._build_error(f"no value ends within {_MAX_VALUE_CHARACTERS:,} characters") from None
                if not self._fill_buffer():
                    raise self._build_error(error.msg) from None
            except RecursionError:
                raise self._build_error("the value is nested too deeply") from None
            else:
                if end < len(self._buffer) or not self._fill_buffer():  # A number may continue in the next block.
                    break
        message = InMemoryMessage(self._buffer[self._index : end].replace("\n", " ").encode(), self._line_number)
        self._advance(end)
        return message

    def _advance(self, index: int) -> None:
        self._line_number += self._buffer.count("\n", self._index, index)
        self._index = index

    def _fill_buffer(self) -> bool:
        """Read at least as much as is buffered, so that a long value is parsed only a few times."""
        if block := self._file.read(max(SCAN_BLOCK_SIZE, len(self._buffer) - self._index)):
            self._buffer, self._index = self._buffer[self._index :] + block, 0
        return bool(block)

    def _build_error(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._name}, line {self._line_number}: invalid JSON: {problem}. Fix it, or replace the file."
        )
