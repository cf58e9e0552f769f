"""Finds the old versions of rows that a table's files still hold, for `erase --verify`."""

import logging
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from scd_stream.outputs.arrow_columns import get_column_type
from scd_stream.sinks.lakehouse.data_files import read_data_file
from scd_stream.sinks.lakehouse.key_index import read_keys, to_key_array
from scd_stream.sinks.lakehouse.table import NO_POSITIONS, LakehouseTable

log = logging.getLogger(__name__)


def iter_superseded_rows(
    table: LakehouseTable, key_names: Sequence[str], surrogate_keys: Collection[int]
) -> Iterator[pa.Table]:
    """Yield the stored rows that are not live, if their key is in `surrogate_keys` or in no live row.

    `key_names` has the current and the former names of the surrogate key column. Rows have their file's columns.
    """
    assert table.schema
    storage, live_files = table.storage, {file.path: file for file in table.list_files(None)}
    table_types = dict(zip(table.schema.names, table.schema.types, strict=True))
    key_field = table.schema.field(next(name for name in key_names if name in table_types))
    live_keys = (
        np.delete(read_keys(storage, file.path, key_field), file.deleted_positions) for file in live_files.values()
    )
    other_keys = np.setdiff1d(np.concatenate([NO_POSITIONS, *live_keys]), to_key_array(surrogate_keys))
    for path in live_files.keys() | storage.list_files(storage.data_directory):
        if not path.endswith(".parquet") or path.startswith("_"):
            continue
        try:
            with storage.open_input(path) as stream:
                file_schema = parquet.read_schema(stream)
        except pa.ArrowInvalid:
            log.warning("%s is incomplete, so it was not checked. `apply` deletes it when it is a day old.", path)
            continue
        key_name = next((name for name in key_names if name in file_schema.names), None)
        if key_name is None:  # A delete file.
            continue
        keys = read_keys(storage, path, pa.field(key_name, pa.int64()))
        is_skipped = np.searchsorted(other_keys, keys, "right") > np.searchsorted(other_keys, keys)
        if path in live_files:
            is_skipped |= ~np.isin(np.arange(len(keys)), live_files[path].deleted_positions)
        if not is_skipped.all():
            types = {
                field.name: field.type if get_column_type(field.type) else table_types.get(field.name)
                for field in file_schema
            }
            schema = pa.schema({name: arrow_type for name, arrow_type in types.items() if arrow_type})
            yield from read_data_file(storage, path, schema, np.flatnonzero(is_skipped))
