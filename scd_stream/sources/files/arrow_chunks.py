"""Reads Arrow record batches as chunks whose rows can be filtered before they become Python values."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from zlib import crc32

from scd_stream.common.file_formats import import_pyarrow
from scd_stream.sources.files.tabular_file import (
    BATCH_ROWS,
    ChunkFilter,
    ColumnBatch,
    MalformedRow,
    RawChunk,
    UnparsedRows,
)

_BLOCK_BYTES = 1 << 16


class ArrowChunkReader:
    """`convert` receives a record batch and its row numbers."""

    def __init__(
        self, header: list[str], batches: Iterator[Any], convert: Callable[[Any, Sequence[int]], ColumnBatch]
    ) -> None:
        self._header, self._batches, self._convert = header, batches, convert
        self.read_count = 0

    def read_chunk(self, block_count: int) -> RawChunk | None:
        batches, byte_count = [], 0
        while byte_count < block_count * _BLOCK_BYTES and (batch := next(self._batches, None)) is not None:
            batches.append(batch)
            byte_count += max(batch.nbytes, 16 * len(batch))
        if not batches:
            return None
        rows = import_pyarrow().concat_batches(batches)
        row_numbers = range(self.read_count + 1, self.read_count + len(rows) + 1)
        self.read_count += len(rows)
        return RawChunk(self._iter_parts(rows, row_numbers), partial(self._apply_filter, rows, row_numbers))

    def _iter_parts(self, rows: Any, row_numbers: Sequence[int]) -> Iterator[ColumnBatch | MalformedRow]:
        for start in range(0, len(rows), BATCH_ROWS):
            yield self._convert(rows.slice(start, BATCH_ROWS), row_numbers[start : start + BATCH_ROWS])

    def _apply_filter[T](self, rows: Any, row_numbers: range, _: object, chunk_filter: ChunkFilter[T]) -> T | None:
        """`rows` has only the used columns."""

        def select_rows(indexes: Sequence[int]) -> list[ColumnBatch | MalformedRow]:
            selected = rows.take(_build_array(indexes))
            return list(self._iter_parts(selected, list(map(row_numbers.__getitem__, indexes))))

        def convert_columns(indexes: Sequence[int]) -> list[Sequence[Any]]:
            columns = self._convert(rows.select([self._header[index] for index in indexes]), row_numbers).columns
            return [columns[index] for index in indexes]

        if (texts := _encode_rows(rows)) is None:
            return None
        return chunk_filter(UnparsedRows(row_numbers, texts, select_rows, convert_columns, rows.nbytes))


def _build_array(indexes: Sequence[int]) -> Any:
    pa = import_pyarrow()
    return pa.array(indexes, pa.int64())


def _encode_rows(rows: Any) -> list[bytes] | None:
    """Return for each row a checksum of the schema, the length of each cell or -1 for null, and the cells' bytes."""
    import numpy as np

    pa, compute = import_pyarrow(), import_pyarrow("pyarrow.compute")
    columns = list(map(_view_as_binary, rows.columns))
    if any(column is None for column in columns):
        return None
    lengths = np.empty((len(rows), len(columns) + 1), np.int32)
    lengths[:, -1] = crc32(str([(field.name, field.type) for field in rows.schema]).encode()) >> 1
    for index, column in enumerate(columns):
        lengths[:, index] = compute.binary_length(column).fill_null(-1).to_numpy()
    prefixes = pa.Array.from_buffers(pa.binary(lengths.strides[0]), len(rows), [None, pa.py_buffer(lengths)])
    texts = compute.binary_join_element_wise(prefixes.cast(pa.binary()), *columns, b"", null_handling="skip")
    encoded: list[bytes] = texts.to_numpy(zero_copy_only=False).tolist()
    return encoded


def _view_as_binary(column: Any) -> Any:
    """Return None for a nested or otherwise unusual type."""
    pa, arrow_type = import_pyarrow(), column.type
    if pa.types.is_dictionary(arrow_type):
        return _view_as_binary(column.dictionary_decode())
    if pa.types.is_boolean(arrow_type):
        return _view_as_binary(column.cast(pa.uint8()))
    if arrow_type in (pa.null(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return column.cast(pa.binary())
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _view_as_binary(column.storage)
    if (
        pa.types.is_primitive(arrow_type)
        or pa.types.is_decimal(arrow_type)
        or pa.types.is_fixed_size_binary(arrow_type)
    ):
        return column.view(pa.binary(arrow_type.byte_width)).cast(pa.binary())
    return None
