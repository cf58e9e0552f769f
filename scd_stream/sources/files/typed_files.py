"""Reads Parquet and Avro files, whose values are typed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from functools import partial
from typing import Any

from scd_stream.common.file_formats import import_pyarrow
from scd_stream.common.float32 import shorten_float32
from scd_stream.sources.files.arrow_chunks import ArrowChunkReader
from scd_stream.sources.files.file_stream import CorruptFileError, FileStream
from scd_stream.sources.files.header import normalize_name
from scd_stream.sources.files.tabular_file import BATCH_ROWS, ColumnBatch, TabularFile, build_tabular_file


@contextmanager
def _translate_library_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # On corrupt input these libraries raise nearly any built-in exception.
        raise CorruptFileError(f"{type(error).__name__}: {error!s:.200}") from None


def read_avro(stream: FileStream) -> TabularFile:
    from scd_stream.serializers.avro_container import open_container  # fastavro is slow to import.

    with _translate_library_errors():
        reader = open_container(stream.bytes)
        schema: Any = reader.writer_schema
        header = [field["name"] for field in schema["fields"]]
        float32_names = [field["name"] for field in schema["fields"] if _is_float32(field["type"])]

    def iter_rows() -> Iterator[tuple[Any, ...]]:
        records: Iterator[Any] = reader
        with _translate_library_errors():
            for record in records:
                for name in float32_names:
                    record[name] = record[name] and shorten_float32(record[name])
                yield tuple(record.values())

    table = build_tabular_file(stream.name, header, iter_rows())
    table.get_read_fraction = stream.get_read_fraction
    return table


def _is_float32(avro_type: Any) -> bool:
    branches = avro_type if isinstance(avro_type, list) else [avro_type]
    types = [branch["type"] if isinstance(branch, dict) else branch for branch in branches if branch != "null"]
    return types == ["float"]


def read_parquet(stream: FileStream, fields: Collection[str] | None) -> TabularFile:
    """Decode only the columns that match `fields`, or all if it is None. The others read as null."""
    parquet = import_pyarrow("pyarrow.parquet")
    stream.make_seekable()  # Parquet keeps its index at the end.
    with _translate_library_errors():
        # Buffered reads keep a large row group out of memory.
        file = parquet.ParquetFile(
            stream.bytes, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        header: list[str] = file.schema_arrow.names
    requested_names = set(map(normalize_name, header if fields is None else fields))
    names = [name for name in header if normalize_name(name) in requested_names]

    def iter_batches() -> Iterator[Any]:
        with _translate_library_errors():
            yield from file.iter_batches(BATCH_ROWS, columns=names, use_threads=False)

    def convert_batch(batch: Any, row_numbers: Sequence[int]) -> ColumnBatch:
        with _translate_library_errors():
            cells = dict(zip(batch.schema.names, map(_to_python_values, batch.columns), strict=True))
        nulls = [None] * len(batch)
        return ColumnBatch(row_numbers, [cells.get(name, nulls) for name in header])

    reader, row_count = ArrowChunkReader(header, iter_batches(), convert_batch), file.metadata.num_rows
    return TabularFile(
        stream.name,
        header,
        (part for chunk in iter(partial(reader.read_chunk, 1), None) for part in chunk.parts),
        get_read_fraction=lambda: reader.read_count / row_count if row_count else 1.0,
        read_chunk=reader.read_chunk,
    )


def _to_python_values(column: Any) -> list[Any]:
    """Convert times and float32 via text, which is faster and keeps 0.1 from becoming 0.10000000149."""
    pa, arrow_type = import_pyarrow(), column.type
    if pa.types.is_timestamp(arrow_type):
        suffix = "Z" if arrow_type.tz else ""
        return _parse_via_text(
            column.cast(pa.timestamp(arrow_type.unit)), lambda text: datetime.fromisoformat(text + suffix)
        )
    if pa.types.is_date(arrow_type):
        return _parse_via_text(column, date.fromisoformat)
    if pa.types.is_float32(arrow_type):
        return _parse_via_text(column, float)
    cells: list[Any] = column.to_pylist(maps_as_pydicts="strict") if "map<" in str(arrow_type) else column.to_pylist()
    return cells


def _parse_via_text(column: Any, parse: Callable[[str], Any]) -> list[Any]:
    def parse_cell(text: str | None) -> Any:
        try:
            return text and parse(text)
        except ValueError:
            return text  # The year is outside Python's range. As text, it invalidates only its own row.

    return list(map(parse_cell, column.cast("string").to_pylist()))
