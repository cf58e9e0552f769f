"""The keys of an `erase` command, and what erasing them would change."""

import csv
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from scd_stream.backends.base import Backend
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.comparison import get_shard
from scd_stream.history.eraser import EraserFactory
from scd_stream.history.plan import ColumnPlans
from scd_stream.inspection.key_parser import parse_business_key, parse_key_arguments
from scd_stream.jobs.erase import MAX_KEY_COUNT, ErasureRequest

_BATCH_SIZE = 500


class ErasurePreview(NamedTuple):
    member_count: int
    row_count: int
    erased_count: int
    """The keys that have an erasure already."""


def read_business_keys(config: Config, schema: DimensionSchema, arguments: list[str], path: Path | None) -> list[bytes]:
    """Return the distinct encoded keys. `arguments` has one value for each key column, for each member in turn."""
    columns = schema.business_key
    keys = {
        parse_business_key(config, schema, parse_key_arguments(columns, list(group))).encoded: None
        for group in batched(arguments, len(columns), strict=False)
    }
    for line_number, texts in _read_key_file(path, columns) if path else ():
        try:
            keys[parse_business_key(config, schema, texts).encoded] = None
        except UsageError as error:
            raise UsageError(f"{path}:{line_number}: {error}") from None
        if len(keys) > MAX_KEY_COUNT:
            raise UsageError(f"{path} has more than {MAX_KEY_COUNT:,} keys. Split it, and erase each part.")
    if not keys:
        raise UsageError(
            "No key was given. Pass the business key as KEY, or a file with one key on each line as --file."
        )
    return list(keys)


def _read_key_file(path: Path, columns: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The file is CSV. A first line with the key columns' names is a header, which may reorder them."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader, names = csv.reader(file, strict=True), columns
            for cells in filter(None, reader):
                if len(cells) != len(columns):
                    raise UsageError(
                        f"{path}:{reader.line_num}: it has {len(cells)} values, but the business key is "
                        f"({', '.join(columns)}). Separate a key's values with commas, and quote one that has a comma."
                    )
                if reader.line_num == 1 and sorted(cells) == sorted(columns):
                    names = cells
                else:
                    yield reader.line_num, dict(zip(names, cells, strict=True))
    except OSError as error:
        raise UsageError(f"--file: cannot read {path}: {error.strerror}.") from None
    except (csv.Error, UnicodeError) as error:
        raise UsageError(f"--file: {path} is not CSV in UTF-8: {error}. Write one key on each line.") from None


def list_erased_columns(schemas: list[DimensionSchema], request: ErasureRequest) -> list[str]:
    indexes = EraserFactory(ColumnPlans(schemas)).list_erased_indexes(request.column_indexes)
    columns = (schemas[-1].columns[index] for index in indexes)
    return list(dict.fromkeys(schema_column.name for schema_column in columns if not schema_column.is_join_key))


def preview_erasure(backend: Backend, request: ErasureRequest) -> ErasurePreview:
    member_count = row_count = erased_count = 0
    shard_ids = {get_shard(key, backend.config.shards) for key in request.business_keys}
    with backend.open_state_reader(shard_ids) as state_reader:
        for keys in batched(request.business_keys, _BATCH_SIZE, strict=False):
            members = state_reader.get_members(keys).values()
            member_count += len(members)
            row_count += sum(1 for member in members for _ in member.iter_rows())
            erased_count += len(state_reader.find_erasers(keys))
    return ErasurePreview(member_count, row_count, erased_count)
