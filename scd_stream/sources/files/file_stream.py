"""Opens a file or standard input, decompresses and decodes it, and detects its format."""

import codecs
import io
import json
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from scd_stream.common.file_formats import DECOMPRESSORS, FileFormat, get_format_by_extension
from scd_stream.errors import UsageError

InputFormat = FileFormat | Literal["xlsx"]
_FORMAT_BY_SIGNATURE: dict[bytes, InputFormat] = {b"PAR1": "parquet", b"Obj\x01": "avro", b"PK\x03\x04": "xlsx"}
_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")
_UNSUPPORTED_EXTENSIONS = (".xls", ".xlsb", ".ods", ".zip")
SCAN_BLOCK_SIZE = 1 << 18


class CorruptFileError(Exception):
    """The rest of the file cannot be read."""


READ_ERRORS = (CorruptFileError, OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, UnicodeError)


class _RangeReader(io.RawIOBase):
    """Reads a byte range of a file with its own offset, so that several passes can be open at once."""

    def __init__(self, file: io.BufferedReader, start: int, end: int, on_read: Callable[[int], None]) -> None:
        self._file, self._offset, self._end, self._on_read = file, start, end, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = os.preadv(self._file.fileno(), [memoryview(buffer)[: max(0, self._end - self._offset)]], self._offset)
        self._offset += size
        self._on_read(self._offset)
        return size


class FileStream:
    """The uncompressed bytes of a file, or of standard input for `-`."""

    def __init__(self, path: Path | str) -> None:
        self._path = Path(path)
        is_stdin, suffix = str(path) == "-", self._path.suffix.lower()
        self.name = "standard input" if is_stdin else os.fsencode(self._path.name).decode(errors="replace")
        if suffix in _UNSUPPORTED_EXTENSIONS:
            raise UsageError(f"{self.name}: {suffix} files are not supported. Save the table as CSV or .xlsx.")
        try:
            self._file = open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin)  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}. Pass the path of a file, or - for a pipe.") from None
        self.size = os.fstat(self._file.fileno()).st_size if self._file.seekable() else 0
        self._is_seekable = self._file.seekable() and self._file.tell() == 0 and suffix not in DECOMPRESSORS
        self.bytes: io.BufferedReader = DECOMPRESSORS.get(suffix, lambda file: file)(self._file)
        self._range_offset: int | None = None

    @cached_property
    def format(self) -> InputFormat:
        """The format that the extension names, or else the one that the first bytes indicate."""
        if self._path.suffix.lower() in _WORKBOOK_EXTENSIONS:
            return "xlsx"
        if file_format := get_format_by_extension(self._path):
            return file_format
        prefix = self.bytes.peek(256)[:256]
        if signature_format := _FORMAT_BY_SIGNATURE.get(prefix[:4]):
            return signature_format
        text = "".join(prefix.decode(json.detect_encoding(prefix), "ignore").split())
        return "jsonl" if not text or text.startswith(("{", "[{", "[]")) else "csv"

    def make_seekable(self) -> None:
        """Copy the bytes to a temporary file if they come from a pipe or a decompressor."""
        if not self._is_seekable:
            self._replace_content(shutil.copyfileobj)

    def convert_to_utf8(self, encoding: str, remedy: str) -> None:
        """Decode the whole file by its byte-order mark, or else as `encoding`. Raises UsageError if that fails."""
        self.make_seekable()
        marked_encoding = json.detect_encoding(self.open_range(0, 4).read())
        configured_encoding = codecs.lookup(encoding).name
        encoding = configured_encoding if marked_encoding == "utf-8" else marked_encoding
        if not encoding.startswith("utf") and self._is_non_ascii_utf8():
            raise UsageError(f"{self.name} is UTF-8, and files.encoding is {encoding!r}. Set it to 'utf-8'.")
        is_utf8 = encoding in ("utf-8", "utf-8-sig")
        try:
            if is_utf8:
                self._decode("utf-8", len)
            else:
                self._replace_content(lambda _, file: self._decode(encoding, lambda text: file.write(text.encode())))
        except _DecodingError as error:
            raise UsageError(f"{self.name}, line {error.args[0]}: the text is not {encoding}. {remedy}") from None

    def open_range(self, start: int = 0, end: int | None = None) -> io.BufferedReader:
        """Open an independent reader. The stream must be seekable."""
        end = self.size if end is None else end
        return io.BufferedReader(_RangeReader(self.bytes, start, end, partial(setattr, self, "_range_offset")))

    def iter_blocks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield blocks that end at a line feed, unless a line is longer than SCAN_BLOCK_SIZE."""
        reader = self.open_range(start, end)
        while block := reader.read(SCAN_BLOCK_SIZE):
            yield block + reader.readline(SCAN_BLOCK_SIZE)

    def get_read_fraction(self) -> float | None:
        if not self.size:
            return None
        if self._range_offset is not None:
            return self._range_offset / self.size
        return 1.0 if self._file.closed else min(1.0, self._file.tell() / self.size)

    def close(self) -> None:
        self.bytes.close()
        self._file.close()

    def _replace_content(self, copy: Callable[[Any, Any], object]) -> None:
        temporary_file: Any = tempfile.TemporaryFile()  # noqa: SIM115
        with self.bytes as source:
            try:
                copy(source, temporary_file)
            finally:
                self.bytes = temporary_file
        self.size, self._is_seekable = temporary_file.tell(), True
        temporary_file.seek(0)

    def _is_non_ascii_utf8(self) -> bool:
        """A legacy code page decodes nearly any bytes, so it would silently garble a UTF-8 file."""
        try:
            self._decode("utf-8", len)
        except _DecodingError:
            return False
        return not all(map(bytes.isascii, self.iter_blocks()))

    def _decode(self, encoding: str, consume: Callable[[str], object]) -> None:
        try:
            for text in codecs.iterdecode(self.iter_blocks(), encoding):
                consume(text)
        except UnicodeError:
            raise _DecodingError(_find_undecodable_line(self.iter_blocks(), encoding)) from None


class _DecodingError(Exception):
    """Its argument is the line number."""


def _find_undecodable_line(blocks: Iterable[bytes], encoding: str) -> int:
    line_number = 1
    try:
        lines = (line for block in blocks for line in block.splitlines(keepends=True))
        for text in codecs.iterdecode(lines, encoding):
            line_number += text.count("\n") or text.count("\r")
    except UnicodeError:
        pass
    return line_number
