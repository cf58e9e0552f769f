"""Encodes a row message in Avro's binary encoding, with the fields of `schemas.build_avro_schema` in their order.

A record is the concatenation of its fields, so the fields that repeat between messages are encoded once. A generic
writer, which resolves each field's type for each message, takes several times as long.
"""

import struct
from binascii import a2b_base64
from collections.abc import Callable, Collection
from datetime import date, datetime
from functools import lru_cache
from operator import call
from typing import Any, Final

from msgspec.structs import astuple

from scd_stream.common.timestamps import EPOCH, to_micros
from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import iter_set_bits
from scd_stream.model.member_state import INFERRED_FLAG, AuditValues, RowChange
from scd_stream.model.published_columns import AUDIT_ROLES, VALIDITY_ROLES
from scd_stream.outputs.row_bounds import build_bounds_getter
from scd_stream.outputs.row_encoder import ChangeEncoder, RowEncoder

type _FieldEncoder = Callable[[Any], bytes]

# The branch indexes of the union ["null", T].
_NULL: Final = b"\0"
_NOT_NULL: Final = b"\2"
# A long is zigzag-encoded, then written in groups of 7 bits. These tables hold two groups each.
_CONTINUED_GROUPS: Final = [bytes((bits & 127 | 128, bits >> 7 | 128)) for bits in range(1 << 14)]
_FINAL_GROUPS: Final = [bytes((bits & 127 | 128, bits >> 7) if bits > 127 else (bits,)) for bits in range(1 << 14)]
_CACHE_SIZE: Final = 4096
_NO_AUDIT: Final = AuditValues()
_EPOCH_ORDINAL: Final = EPOCH.toordinal()
_pack_double = struct.Struct("<cd").pack


def _encode_long(value: int | None, prefix: bytes = _NOT_NULL) -> bytes:
    if value is None:
        return _NULL
    bits = value + value if value >= 0 else ~(value + value)
    while bits > 0x3FFF:
        prefix += _CONTINUED_GROUPS[bits & 0x3FFF]
        bits >>= 14
    return prefix + _FINAL_GROUPS[bits]


_LENGTH_PREFIXES: Final = [_encode_long(length) for length in range(1024)]


def _encode_string(value: str | None) -> bytes:
    if value is None:
        return _NULL
    data = value.encode()
    try:
        return _LENGTH_PREFIXES[len(data)] + data
    except IndexError:
        return _encode_long(len(data)) + data


def _encode_required_string(value: str) -> bytes:
    return _encode_string(value).removeprefix(_NOT_NULL)


def _encode_base64(value: str | None) -> bytes:
    return _NULL if value is None else _encode_long(len(data := a2b_base64(value))) + data


def _encode_double(value: float | str | None) -> bytes:
    return _NULL if value is None else _pack_double(_NOT_NULL, float(value))


@lru_cache(_CACHE_SIZE)
def _encode_date(value: str | None) -> bytes:
    return _NULL if value is None else _encode_long(date.fromisoformat(value).toordinal() - _EPOCH_ORDINAL)


@lru_cache(_CACHE_SIZE)
def _encode_timestamp(value: str | None) -> bytes:
    return _NULL if value is None else _encode_long(to_micros(datetime.fromisoformat(value)))


def _omit_field(_: object) -> bytes:
    return b""


_encode_boolean = {None: _NULL, False: _NOT_NULL + b"\0", True: _NOT_NULL + b"\1"}.__getitem__
_COLUMN_ENCODERS: Final[dict[str, _FieldEncoder]] = {
    **dict.fromkeys(("string", "decimal", "uuid", "json"), _encode_string),
    "int": _encode_long,
    "float": _encode_double,
    "bool": _encode_boolean,
    "date": _encode_date,
    "timestamp": _encode_timestamp,
    "bytes": _encode_base64,
}
_ROLE_ENCODERS: Final = _COLUMN_ENCODERS | {"timestamp": _encode_long}  # Bounds and audit times are in microseconds.


def build_avro_change_encoder(schema: DimensionSchema, columns: Collection[str] | None, header: bytes) -> ChangeEncoder:
    """`columns` projects rows as in `RowEncoder`. Each message starts with `header`."""
    table, types = schema.table, RowEncoder(schema, columns).types
    has_audit_columns, get_bounds = table.has_audit_columns, build_bounds_getter(schema.history)
    role_names = map(table.get_column_names().get, (*VALIDITY_ROLES, *(AUDIT_ROLES if has_audit_columns else ())))
    encoders = [
        _omit_field if column.dropped or column.name not in types else _COLUMN_ENCODERS[types[column.name]]
        for column in schema.columns
    ] + [_ROLE_ENCODERS[types[name]] if name in types else _omit_field for name in role_names]
    (current_value, closed_value), (inferred_value, not_inferred_value) = table.current_values, table.inferred_values

    @lru_cache(_CACHE_SIZE)
    def encode_description(output: str, reason: str, changed_mask: int, shard: int) -> bytes:
        """Encode `_output`, `_reason`, `_changed` and `_shard`. An array is a counted block, then an empty one."""
        names = [_encode_required_string(schema.columns[index].name) for index in iter_set_bits(changed_mask)]
        changed = (_encode_long(len(names), b"") + b"".join(names) if names else b"") + b"\0"
        return _encode_required_string(output) + _encode_required_string(reason) + changed + _encode_long(shard, b"")

    def encode_change(change: RowChange, shard: int, sequence: int | None, is_last: bool) -> bytes:
        row = change.row
        values = [
            *row.values,
            *get_bounds(row),
            current_value if row.end is None else closed_value,
            inferred_value if row.flags & INFERRED_FLAG else not_inferred_value,
        ]
        if has_audit_columns:
            values += astuple(row.audit or _NO_AUDIT)
        previous = change.previous_row
        return b"".join(
            [
                _encode_long(row.surrogate_key, header),
                *map(call, encoders, values, strict=True),
                encode_description(change.output, change.reason, change.changed_mask, shard),
                _encode_long(sequence),
                b"\1" if is_last else b"\0",
                _NULL * 2 if previous is None else b"".join(map(_encode_long, get_bounds(previous))),
                _encode_boolean(change.removed or None),
            ]
        )

    return encode_change
