"""Chooses the data files that a commit rewrites, so that small files and deleted rows stay bounded."""

import math
from collections import defaultdict
from collections.abc import Sequence

from scd_stream.sinks.lakehouse.table import DataFile, FileLimits

_MAX_DELETED_FRACTION = 0.25
_FILES_PER_TIER = 8


def choose_files_to_rewrite(files: Sequence[DataFile], limits: FileLimits, purge: bool) -> list[DataFile]:
    """Return them in key order. With `purge`, they include every file that has a deleted row.

    Small files merge only with files of similar size, so each row is rewritten a logarithmic number of times.
    """
    chosen: list[DataFile] = []
    tiers: defaultdict[int, list[DataFile]] = defaultdict(list)
    for file in files:
        if len(file.deleted_positions) > (0 if purge else file.row_count * _MAX_DELETED_FRACTION):
            chosen.append(file)
        elif file.row_count < limits.max_rows / 2 and file.size < limits.max_bytes / 2:
            tiers[int(math.log(file.row_count or 1, _FILES_PER_TIER))].append(file)
    chosen += (file for tier in tiers.values() if len(tier) >= _FILES_PER_TIER for file in tier)
    return sorted(chosen, key=lambda file: file.key_range or (0, 0))
