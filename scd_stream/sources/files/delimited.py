"""CSV and TSV, through the standard library's parser.

pyarrow's parser is no faster once cells are Python values, counts rows instead of lines, and cannot resume after a
stray quote or an oversized line.
"""

import csv
import io
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any

from scd_stream.common.limits import MAX_MESSAGE_BYTES, TRUNCATED_PAYLOAD_BYTES
from scd_stream.config.files import Files
from scd_stream.errors import UsageError
from scd_stream.sources.files.delimited_scanner import DelimitedScanner, find_data_end
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.header import RequiredColumn, clean_name, locate_keys
from scd_stream.sources.files.header_detection import Header, find_header
from scd_stream.sources.files.lines import BLOCK_SIZE, OversizedLine, read_text_blocks, split_lines
from scd_stream.sources.files.non_data_rows import is_client_output, is_rule
from scd_stream.sources.files.row_texts import build_line_projector, split_columns
from scd_stream.sources.files.tabular_file import (
    BATCH_ROWS,
    OBJECT_OVERHEAD_BYTES,
    ChunkFilter,
    ColumnBatch,
    MalformedRow,
    RawChunk,
    TabularFile,
    UnparsedRows,
)

_UNCLOSED_QUOTE_MESSAGE = "a quoted cell is not closed properly. Close it, and double each quote inside the cell."
_ENCODING_REMEDY = (
    "Save the file as UTF-8, or set files.encoding, such as 'cp1252' for the Western European code page of Windows."
)


def read_delimited(
    stream: FileStream, files: Files, required: Sequence[RequiredColumn], default_separator: str
) -> TabularFile:
    csv.field_size_limit(max(csv.field_size_limit(), 8 * (MAX_MESSAGE_BYTES + BLOCK_SIZE)))
    stream.convert_to_utf8(files.encoding, _ENCODING_REMEDY)

    def open_blocks(start: int, end: int) -> Iterator[str | OversizedLine]:
        return read_text_blocks(io.TextIOWrapper(stream.open_range(start, end), "utf-8", newline=""))

    first_block = next(open_blocks(0, stream.size), "")
    assert not isinstance(first_block, OversizedLine)
    raw_lines = split_lines(first_block)
    lines = [line.replace("\ufeff", "") for line in raw_lines]
    header = find_header(lines, files.separator or dict.fromkeys(default_separator + ",;\t|"), required)
    if header is None:
        raise UsageError(f"{stream.name} is empty, or has no header. Start it with a line of column names.")
    names, separator = list(map(clean_name, header.names)), header.separator
    next_line = "".join(lines[header.end_line : header.end_line + 1])
    has_rule = is_rule(next_line.split(separator))
    is_aligned = has_rule and names != header.names  # A client has padded the cells to the widths of the columns.
    header = header._replace(end_line=header.end_line + has_rule)
    start = len("".join(raw_lines[: header.end_line]).encode())
    end = find_data_end(stream, start, separator, locate_keys(names, required))

    def create_parser(null_values: dict[str, Any]) -> _RowParser:
        return _RowParser(header, files, open_blocks(start, end), null_values, is_aligned)

    null_values: dict[str, Any] = dict.fromkeys(["", *files.null])
    scanner = DelimitedScanner(
        stream, start, end, separator, null_values, lambda values: create_parser(values).iter_parts()
    )
    parser = create_parser(null_values)
    return TabularFile(
        stream.name,
        names,
        parser.iter_parts(),
        separator,
        stream.get_read_fraction,
        parser.read_chunk,
        header.padded,
        scanner,
        "aligned" if is_aligned else "",
    )


class _RowParser:
    def __init__(
        self,
        header: Header,
        files: Files,
        blocks: Iterator[str | OversizedLine],
        null_values: dict[str, Any],
        is_aligned: bool,
    ) -> None:
        self._header, self._files, self._blocks = header, files, blocks
        self._null_values, self._is_aligned = null_values, is_aligned
        self._next_line_number = header.end_line + 1
        """The number of the first line that has not been read."""
        self._pending_lines: list[str] = []
        """The lines of an incomplete row, which may end in the next block."""

    def iter_parts(self) -> Iterator[ColumnBatch | MalformedRow]:
        return (part for chunk in iter(partial(self.read_chunk, 1), None) for part in chunk.parts)

    def read_chunk(self, block_count: int) -> RawChunk | None:
        blocks = list(islice(self._blocks, block_count))
        if not (blocks or self._pending_lines):
            return None
        return RawChunk(
            self._parse_blocks(blocks) if blocks else self._flush_pending_lines(), partial(self._apply_filter, blocks)
        )

    def _parse_blocks(self, blocks: list[str | OversizedLine]) -> Iterator[ColumnBatch | MalformedRow]:
        for block in blocks:
            if isinstance(block, OversizedLine):
                yield from self._flush_pending_lines()
                message = (
                    f"the line has {block.size:,} characters, over the limit of {MAX_MESSAGE_BYTES:,}. Shorten it."
                )
                cells = self._parse_leniently(block.prefix.decode(errors="replace"))[:-1] if block.is_terminated else []
                yield MalformedRow(self._next_line_number, "too_large", message, block.prefix, cells, block.size)
                self._next_line_number += 1
            else:
                lines = self._pending_lines + split_lines(block)
                first_line = self._next_line_number - len(self._pending_lines)
                self._next_line_number = first_line + len(lines)
                self._pending_lines = yield from self._parse_lines(
                    lines, range(first_line, self._next_line_number), has_more=True
                )

    def _flush_pending_lines(self) -> Iterator[ColumnBatch | MalformedRow]:
        lines, self._pending_lines = self._pending_lines, []
        yield from self._parse_lines(
            lines, range(self._next_line_number - len(lines), self._next_line_number), has_more=False
        )

    def _apply_filter[T](
        self, blocks: list[str | OversizedLine], used_indexes: tuple[int, ...], chunk_filter: ChunkFilter[T]
    ) -> T | None:
        texts: list[bytes] = []
        for block in blocks:
            if self._pending_lines or isinstance(block, OversizedLine):
                return None
            texts += block.encode().splitlines()
        if not texts:
            return None
        line_numbers = range(self._next_line_number, self._next_line_number + len(texts))
        rows = UnparsedRows(
            line_numbers,
            build_line_projector(len(self._header.names), self._header.separator, used_indexes)(texts),
            partial(self._parse_selected_lines, line_numbers, texts),
            partial(self._parse_columns, texts),
            sum(map(len, blocks)) + len(texts) * OBJECT_OVERHEAD_BYTES,
        )
        if (filtered := chunk_filter(rows)) is not None:
            self._next_line_number = line_numbers.stop
        return filtered

    def _parse_columns(self, texts: list[bytes], indexes: Sequence[int]) -> list[Sequence[Any]] | None:
        columns = split_columns(texts, indexes, self._header.separator, self._create_reader, self._header.padded)
        return columns and self._replace_nulls(columns, columns)

    def _parse_selected_lines(
        self, line_numbers: range, texts: list[bytes], indexes: Sequence[int]
    ) -> list[ColumnBatch | MalformedRow] | None:
        parts: list[ColumnBatch | MalformedRow] = []
        for start in range(0, len(indexes), BATCH_ROWS):
            selected = indexes[start : start + BATCH_ROWS]
            lines = [texts[index].decode() + "\n" for index in selected]
            if not self._are_complete_rows(lines):
                return None
            parts += self._parse_lines(lines, [line_numbers[index] for index in selected], has_more=False)
        return parts

    def _are_complete_rows(self, lines: list[str]) -> bool:
        try:
            return '"' not in "".join(lines) or sum(1 for _ in self._create_reader(lines)) == len(lines)
        except csv.Error:
            return False

    def _try_split_unquoted(self, lines: list[str], line_numbers: Sequence[int]) -> ColumnBatch | None:
        """Split well-formed lines without quotes, twice as fast as `csv`. Return None for any other lines."""
        names, _, separator, padded = self._header
        joined_text = "".join(lines)
        joined_text = joined_text.replace("\r\n", "\n") if "\r" in joined_text else joined_text
        if padded or '"' in joined_text or "\r" in joined_text or "\ufeff" in joined_text:
            return None
        if set(map(str.count, lines, repeat(separator))) != {len(names) - 1}:
            return None
        cells = joined_text.removesuffix("\n").replace("\n", separator).split(separator)
        columns: list[Sequence[Any]] = [cells[index :: len(names)] for index in range(len(names))]
        if names[0] in columns[0] or not all(map(str.strip, columns[0])) or "\n--" in "\n" + joined_text:
            return None
        return ColumnBatch(line_numbers, self._replace_nulls(columns, columns))

    def _parse_lines(
        self, lines: list[str], line_numbers: Sequence[int], has_more: bool
    ) -> Generator[ColumnBatch | MalformedRow, None, list[str]]:
        """Yield batches and malformed rows. Return the lines of an incomplete last row, if `has_more`."""
        if batch := self._try_split_unquoted(lines, line_numbers):
            yield batch
            return []
        width, first_name = len(self._header.names), self._header.names[0]
        if "\ufeff" in "".join(lines):  # Each of several concatenated files may start with a byte-order mark.
            lines = [line.removeprefix("\ufeff") for line in lines]
        index = 0
        while index < len(lines):
            reader, base_index = self._create_reader(lines[index:]), index
            rows, texts, start_lines = [], [], []
            row_error = None
            try:
                for row in reader:
                    end, text = base_index + reader.line_num, lines[index]
                    is_regular = len(row) == width and end == index + 1
                    if not (is_regular and row[0] != first_name and row[0].strip() and row[0][:2] != "--"):
                        text = "".join(lines[index:end])
                        if not "".join(row).strip() or row == self._header.names or is_client_output(row):
                            index = end
                            continue
                        if row_error := self._check_row(row, lines[index:end]):
                            break
                    rows.append(row)
                    texts.append(text)
                    start_lines.append(line_numbers[index])
                    index = end
            except csv.Error:
                at_last_line = base_index + reader.line_num == len(lines)
                if not (has_more and at_last_line and sum(map(len, lines[index:])) <= MAX_MESSAGE_BYTES):
                    row_error = "unreadable", _UNCLOSED_QUOTE_MESSAGE, 1
            if rows:
                yield ColumnBatch(start_lines, self._transpose_rows(rows, texts))
            if row_error is None:
                break
            reason, message, line_count = row_error
            yield self._build_malformed_row(
                line_numbers[index], reason, message, "".join(lines[index : index + line_count])
            )
            index += line_count
        return lines[index:]

    def _check_row(self, row: list[str], lines: list[str]) -> tuple[str, str, int] | None:
        """Return the reason, the message and the number of lines to skip, or None if the row is well-formed.

        After a stray quote only one line is skipped, so that the next line is parsed as a row.
        """
        width, separator = len(self._header.names), self._header.separator
        if len(lines) > 1:
            if len(row) != width:
                return "unreadable", _UNCLOSED_QUOTE_MESSAGE, 1
            is_full_width = (line.count(separator) >= width - 1 for line in lines if line.strip())
            if width > 1 and all(is_full_width) and not self._files.trust_quotes:
                message = (
                    f"a quote opens and closes {len(lines) - 1} lines later, and each line looks like a row. "
                    "Remove the stray quote, or set files.trust_quotes if the cell is correct."
                )
                return "unreadable", message, 1
            if (size := sum(map(len, lines))) > MAX_MESSAGE_BYTES:
                message = f"the row has {size:,} characters, over the limit of {MAX_MESSAGE_BYTES:,}. Shorten it."
                return "too_large", message, len(lines)
        if len(row) != width:
            message = (
                f"the header has {width} cells and this row has {len(row)}. "
                f"Add the missing cells, or quote each cell that contains {separator!r}."
            )
            return "ragged_row", message, 1
        return None

    def _transpose_rows(self, rows: list[list[str]], texts: list[str]) -> list[Sequence[Any]]:
        columns = raw_columns = list(zip(*rows, strict=True))
        joined_text = "".join(texts)
        if any(f'"{null}"' in joined_text for null in self._null_values):
            # `csv` cannot distinguish a quoted null marker from an unquoted one. Tripled quotes survive parsing.
            raw_columns = list(zip(*self._create_reader([text.replace('"', '"""') for text in texts]), strict=True))
        return self._replace_nulls(columns, raw_columns)

    def _replace_nulls(
        self, columns: Sequence[Sequence[str]], raw_columns: Sequence[Sequence[str]]
    ) -> list[Sequence[Any]]:
        nulls = self._null_values
        if self._is_aligned:
            columns, raw_columns = (
                [list(map(str.strip, cells)) for cells in table] for table in (columns, raw_columns)
            )
        return [
            cells
            if (all(raw_cells) if len(nulls) == 1 else nulls.keys().isdisjoint(raw_cells))
            else list(map(nulls.get, raw_cells, cells, strict=True))
            for cells, raw_cells in zip(columns, raw_columns, strict=True)
        ]

    def _create_reader(self, lines: list[str]) -> Any:
        return csv.reader(lines, delimiter=self._header.separator, skipinitialspace=self._header.padded, strict=True)

    def _build_malformed_row(self, line: int, reason: str, message: str, text: str) -> MalformedRow:
        raw = text.rstrip("\r\n").encode()
        if reason == "too_large":  # Its lines may be other rows, between two stray quotes.
            return MalformedRow(line, reason, message, raw[:TRUNCATED_PAYLOAD_BYTES], size=len(raw))
        is_truncated = not text.endswith(("\n", "\r"))  # The file ends in mid-line, so further rows may be lost.
        return MalformedRow(
            line, reason, message, raw, () if is_truncated else self._parse_leniently(raw.decode(errors="replace"))
        )

    def _parse_leniently(self, text: str) -> list[str | None]:
        """Return the cells of a malformed row. Unbalanced quotes are ignored."""
        text = text.replace('"', "") if text.count('"') % 2 else text
        lines = split_lines(text)
        cells = next(csv.reader(lines, delimiter=self._header.separator, skipinitialspace=self._header.padded), [])
        return [cell or None for cell in cells]
