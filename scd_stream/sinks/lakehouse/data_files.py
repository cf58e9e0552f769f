"""Reads and writes Parquet data files, in memory that does not depend on their size."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from scd_stream.sinks.lakehouse.storage import Storage
from scd_stream.sinks.lakehouse.table import NO_POSITIONS, DataFile, FileLimits, IntArray

FIELD_ID = b"PARQUET:field_id"
_ROW_GROUP_BYTES = 32 << 20
_READ_BATCH_BYTES = 4 << 20
_MAX_READ_BATCH_ROWS = 16_384


def read_data_file(
    storage: Storage, path: str, schema: pa.Schema, deleted_positions: IntArray = NO_POSITIONS
) -> Iterator[pa.Table]:
    """Yield the rows that are not deleted, in order, as `schema`. A column that the file lacks is null."""
    with storage.open_input(path) as stream:
        # Spark writes INT96 timestamps, and the default of nanoseconds overflows at the year 9999.
        file = parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        names = _match_columns(file.schema_arrow, schema)
        start = 0
        for index in range(file.num_row_groups):
            row_group = file.metadata.row_group(index)
            batch_rows = _READ_BATCH_BYTES * row_group.num_rows // max(row_group.total_byte_size, 1)
            batch_rows = min(max(batch_rows, 1), _MAX_READ_BATCH_ROWS)
            for batch in file.iter_batches(batch_rows, [index], list(filter(None, names)), use_threads=False):
                end = start + batch.num_rows
                columns = [
                    batch[name].cast(field.type) if name else pa.nulls(batch.num_rows, field.type)
                    for name, field in zip(names, schema, strict=True)
                ]
                table = pa.table(columns, schema=schema)
                first, last = np.searchsorted(deleted_positions, (start, end))
                if last > first:
                    is_live = np.ones(batch.num_rows, bool)
                    is_live[deleted_positions[first:last] - start] = False
                    table = table.filter(is_live)
                start = end
                if table.num_rows:
                    yield table


def _match_columns(file_schema: pa.Schema, schema: pa.Schema) -> list[str | None]:
    """Return the file's name for each column of `schema`: by field id if both have ids, and else by name."""
    names_by_id = {field.metadata[FIELD_ID]: field.name for field in file_schema if FIELD_ID in (field.metadata or ())}
    file_names = set(file_schema.names)
    return [
        names_by_id.get(field.metadata[FIELD_ID])
        if names_by_id and FIELD_ID in (field.metadata or ())
        else field.name
        if field.name in file_names
        else None
        for field in schema
    ]


class DataFileWriter:
    """Splits the rows of any number of `write` calls into files. Each row group is sorted by surrogate key."""

    def __init__(self, storage: Storage, schema: pa.Schema, key_name: str, limits: FileLimits) -> None:
        self._storage, self._schema, self._key_name, self._limits = storage, schema, key_name, limits
        self._buffer: list[pa.Table] = []
        self._buffered_rows = self._buffered_bytes = self._file_rows = 0
        self._open_file = ExitStack()
        self._paths: list[str] = []
        self._files: list[DataFile] = []

    def write(self, table: pa.Table) -> None:
        while table.num_rows:
            capacity = self._limits.max_rows - self._file_rows - self._buffered_rows
            part, table = table.slice(0, capacity), table.slice(capacity)
            self._buffer.append(part)
            self._buffered_rows += part.num_rows
            self._buffered_bytes += part.nbytes
            if part.num_rows == capacity or self._buffered_bytes >= _ROW_GROUP_BYTES:
                self._write_row_group()

    def finish(self) -> list[DataFile]:
        if self._buffer:
            self._write_row_group()
        if self._file_rows:
            self._close_file()
        return self._files

    def delete_files(self) -> None:
        """Call it only if no commit can have included them."""
        self._open_file.close()
        for path in self._paths:
            self._storage.delete_file(path)

    def _write_row_group(self) -> None:
        table = pa.concat_tables(self._buffer)
        self._buffer, self._buffered_rows, self._buffered_bytes = [], 0, 0
        table = table.sort_by(self._key_name)
        if not self._file_rows:
            self._paths.append(self._storage.generate_data_path(".parquet"))
            self._stream = self._open_file.enter_context(self._storage.open_output(self._paths[-1]))
            # Iceberg requires a decimal of up to 18 digits to be stored as an integer, and Delta allows it.
            self._writer = self._open_file.enter_context(
                parquet.ParquetWriter(
                    self._stream, self._schema, compression="zstd", store_decimal_as_integer=True, store_schema=False
                )
            )
            self._key_bounds: list[int] = []
        self._writer.write_table(table)
        self._file_rows += table.num_rows
        self._key_bounds += [key for key in compute.min_max(table[self._key_name]).as_py().values() if key is not None]
        if self._file_rows >= self._limits.max_rows or self._stream.tell() >= self._limits.max_bytes:
            self._close_file()

    def _close_file(self) -> None:
        self._writer.close()
        key_range = (min(self._key_bounds), max(self._key_bounds)) if self._key_bounds else None
        self._files.append(DataFile(self._paths[-1], self._stream.tell(), self._file_rows, key_range))
        self._open_file.close()
        self._file_rows = 0
