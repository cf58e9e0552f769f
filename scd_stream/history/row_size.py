"""Measures values, for the row size limit and for batches of bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import Any, Final

import msgspec

from scd_stream.config import DimensionSchema
from scd_stream.model.observation import Values

MAX_ROW_BYTES: Final = 6 << 20
"""For a row's values as JSON. With its short values and column names, the message stays under 8 MiB."""
MAX_SHORT_VALUE_BYTES: Final = 3 << 19
"""The maximum total size of one row's short values."""
MAX_BATCH_BYTES: Final = 8 << 20
_MAX_BYTES_PER_CHARACTER: Final = 6  # JSON writes a control character as \u0000.
_UNBOUNDED_TYPES: Final = ("string", "json", "bytes", "decimal")
_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder().encode


def measure_json(value: object) -> int:
    return len(_encode(value))


def get_max_short_length(schema: DimensionSchema) -> int:
    """Return the length in characters up to which a value is short, and is never measured."""
    column_count = sum(schema_column.column.type in _UNBOUNDED_TYPES for schema_column in schema.columns)
    return MAX_SHORT_VALUE_BYTES // _MAX_BYTES_PER_CHARACTER // max(column_count, 1)


def has_long_value(values: Values, max_short_length: int) -> bool:
    # No value has more characters than the row has bytes, and encoding the row is faster than measuring each value.
    return len(_pack(values)) > max_short_length and max(map(length_hint, values), default=0) > max_short_length


def describe_large_row(size: int) -> str:
    return (
        f"it makes a row whose values have {size:,} bytes as JSON, over the limit of {MAX_ROW_BYTES:,}. "
        "Shorten or drop a large column, and replay it."
    )


def batch_rows[T](rows: Iterable[T], max_count: int, get_values: Callable[[T], Iterable[Any]]) -> Iterator[list[T]]:
    """Yield batches that end at `max_count` rows, or once their text has MAX_BATCH_BYTES characters."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(map(length_hint, get_values(row)))
        if len(batch) >= max_count or size >= MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
