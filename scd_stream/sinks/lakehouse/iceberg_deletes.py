"""Reads and writes Iceberg's position delete files."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet
from pyiceberg.manifest import DataFile, DataFileContent

from scd_stream.sinks.lakehouse.data_files import FIELD_ID
from scd_stream.sinks.lakehouse.iceberg_snapshots import build_file_record
from scd_stream.sinks.lakehouse.storage import Storage
from scd_stream.sinks.lakehouse.table import IntArray

_PATH_FIELD_ID, _POSITION_FIELD_ID = 2147483546, 2147483545
_SCHEMA = pa.schema(
    [
        pa.field("file_path", pa.dictionary(pa.int32(), pa.string()), False, {FIELD_ID: str(_PATH_FIELD_ID)}),
        pa.field("pos", pa.int64(), False, {FIELD_ID: str(_POSITION_FIELD_ID)}),
    ]
)


def read_delete_file(storage: Storage, path: str) -> dict[str, IntArray]:
    """Return the deleted positions by data file. Another engine's delete file can refer to several."""
    positions: defaultdict[str, list[IntArray]] = defaultdict(list)
    with storage.open_input(path) as stream:
        file = parquet.ParquetFile(stream, read_dictionary=["file_path"])
        for batch in file.iter_batches(columns=_SCHEMA.names, use_threads=False):
            for data_path in batch["file_path"].unique().to_pylist():
                matches = compute.equal(batch["file_path"].indices, batch["file_path"].dictionary.index(data_path))
                positions[data_path].append(batch["pos"].filter(matches).to_numpy())
    return {data_path: np.unique(np.concatenate(arrays)) for data_path, arrays in positions.items()}


def write_delete_file(storage: Storage, data_path: str, positions: IntArray) -> DataFile:
    """Write all deleted positions of one data file. Equal bounds tell readers that it applies to no other."""
    path = storage.generate_data_path("-deletes.parquet")
    data_paths = pa.DictionaryArray.from_arrays(np.zeros(len(positions), np.int32), [data_path])
    with storage.open_output(path) as stream:
        table = pa.table([data_paths, positions], schema=_SCHEMA)
        parquet.write_table(table, stream, compression="zstd", use_dictionary=["file_path"], store_schema=False)
        size = stream.tell()
    bounds = {_PATH_FIELD_ID: (data_path.encode(), data_path.encode())}
    return build_file_record(DataFileContent.POSITION_DELETES, path, size, len(positions), bounds)
