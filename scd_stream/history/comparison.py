"""Equality of values and of business keys."""

import zlib
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import msgspec

from scd_stream.config import Column, DimensionSchema
from scd_stream.model.observation import Values

Normalizer = Callable[[Any], Any]
_pack = msgspec.msgpack.Encoder().encode


def build_normalizer(column: Column) -> Normalizer | None:
    """Return a function that maps a value to its compared form, or None if values compare as they are."""
    if column.type != "string" or not (column.ignore_case or column.trim or column.empty_is_null):
        return None

    def normalize(value: str | None) -> str | None:
        if value is None:
            return None
        if column.trim:
            value = value.strip()
        if column.ignore_case:
            value = value.casefold()
        return None if column.empty_is_null and not value else value

    return normalize


def build_key_encoder(schema: DimensionSchema, value_indexes: list[int] | None = None) -> Callable[[Values], bytes]:
    """Return a function that encodes a row's business key as MessagePack, which delimits the key's columns.

    With `value_indexes`, it encodes the key that those columns of another table's row refer to.
    """
    key_indexes = [schema.column_indexes[name] for name in schema.business_key]
    normalizers = [build_normalizer(schema.columns[column_index].column) for column_index in key_indexes]
    key_indexes = value_indexes or key_indexes
    if not any(normalizers):
        get_key_values = itemgetter(*key_indexes)
        return lambda values: _pack(get_key_values(values))

    def encode(values: Values) -> bytes:
        key_values = [
            normalize(values[column_index]) if normalize else values[column_index]
            for column_index, normalize in zip(key_indexes, normalizers, strict=True)
        ]
        return _pack(key_values if len(key_values) > 1 else key_values[0])

    return encode


def get_shard(business_key: bytes, shards: int) -> int:
    return zlib.crc32(business_key) % shards


def get_changed_mask(one: Values, other: Values) -> int:
    """Return a bit for each column whose values differ."""
    return sum(1 << column_index for column_index, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)


def iter_set_bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
