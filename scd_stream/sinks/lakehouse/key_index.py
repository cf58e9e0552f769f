"""Finds the positions of surrogate keys in data files, without reading a file's keys again for each commit."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scd_stream.sinks.lakehouse.data_files import read_data_file
from scd_stream.sinks.lakehouse.storage import Storage
from scd_stream.sinks.lakehouse.table import NO_POSITIONS, DataFile, IntArray
from scd_stream.values.scalars import MIN_INT

_NULL_KEY = MIN_INT
_MAX_CACHED_KEYS = 20_000_000
"""240 MB. The keys of any further files are read for each commit that overlaps their key range."""


def to_key_array(keys: Iterable[int | None]) -> IntArray:
    return np.fromiter((_NULL_KEY if key is None else key for key in keys), np.int64)


class KeyIndex:
    def __init__(self) -> None:
        self._cache: dict[str, tuple[IntArray, NDArray[np.uint32]]] = {}
        """By path: the file's keys in ascending order, and their positions. A data file never changes."""

    def find_positions(
        self, storage: Storage, files: Sequence[DataFile], key_field: pa.Field, keys: IntArray
    ) -> dict[str, IntArray]:
        """Return the positions of the sorted `keys` by path. They include rows that are already deleted."""
        self._cache = {file.path: self._cache[file.path] for file in files if file.path in self._cache}
        cached_key_count = sum(len(file_keys) for file_keys, _ in self._cache.values())
        positions_by_path = {}
        for file in files:
            candidates = keys
            if file.key_range and _NULL_KEY not in keys[:1]:
                minimum, maximum = file.key_range
                candidates = keys[np.searchsorted(keys, minimum) : np.searchsorted(keys, maximum, "right")]
            if not len(candidates):
                continue
            file_keys, positions = self._cache.get(file.path) or _sort_keys(read_keys(storage, file.path, key_field))
            if file.path not in self._cache and cached_key_count + len(file_keys) <= _MAX_CACHED_KEYS:
                self._cache[file.path] = file_keys, positions
                cached_key_count += len(file_keys)
            # A key can occur several times in a file that another engine wrote, so expand each range of matches.
            starts = np.searchsorted(file_keys, candidates)
            counts = np.searchsorted(file_keys, candidates, "right") - starts
            if match_count := counts.sum():
                indexes = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(match_count)
                positions_by_path[file.path] = positions[indexes].astype(np.int64)
        return positions_by_path


def read_keys(storage: Storage, path: str, key_field: pa.Field) -> IntArray:
    """Return the key at each position of a data file."""
    tables = read_data_file(storage, path, pa.schema([key_field]))
    return np.concatenate([NO_POSITIONS, *(table[0].cast(pa.int64()).fill_null(_NULL_KEY) for table in tables)])


def _sort_keys(keys: IntArray) -> tuple[IntArray, NDArray[np.uint32]]:
    positions = np.argsort(keys, kind="stable")
    return keys[positions], positions.astype(np.uint32)
