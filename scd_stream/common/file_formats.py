"""The file formats and compressions that commands read and write, by file extension."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from compression import zstd
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from scd_stream.errors import UsageError

FileFormat = Literal["csv", "tsv", "jsonl", "parquet", "avro"]
_FORMAT_BY_EXTENSION: dict[str, FileFormat] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".avro": "avro",
}


def import_pyarrow(module: str = "pyarrow") -> Any:
    """Import `module` on first use, because pyarrow is optional and slow to load."""
    try:
        return import_module(module)
    except ImportError:
        raise UsageError("Parquet files need pyarrow. Install scd-stream[files].") from None


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}


def get_format_by_extension(path: Path) -> FileFormat | None:
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    return _FORMAT_BY_EXTENSION.get(uncompressed_path.suffix.lower())
