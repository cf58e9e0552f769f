"""Encodes a stored row with the column names and interval conventions of the dimension schema."""

from collections.abc import Callable, Collection
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any, Final

import msgspec
from msgspec import UNSET, Raw, Struct, defstruct

from scd_stream.common.timestamps import EPOCH, MICROSECOND, to_datetime
from scd_stream.config import DimensionSchema
from scd_stream.config.model import MESSAGE_FIELDS
from scd_stream.history.comparison import iter_set_bits
from scd_stream.model.member_state import INFERRED_FLAG, AuditValues, Row, RowChange
from scd_stream.model.published_columns import AUDIT_ROLES, VALIDITY_ROLES, get_column_types
from scd_stream.outputs.row_bounds import build_bounds_getter
from scd_stream.values.json import parse_json

ChangeEncoder = Callable[[RowChange, int, int | None, bool], bytes]
"""Encodes a row message from `(row_change, shard, sequence, is_last)`, the values of `_shard`, `_seq` and `_last`."""
BatchEncoder = Callable[[list[RowChange], int, range, list[bool]], list[bytes]]
"""A `ChangeEncoder` for one or more changes of one shard."""

_NO_AUDIT: Final = AuditValues()
_encode = msgspec.json.Encoder().encode
_encode_into = msgspec.json.Encoder().encode_into
_to_datetime = lru_cache(maxsize=64)(to_datetime)
"""One row's end is the next row's start, and the new rows of a snapshot all have the same start."""


class RowEncoder:
    """`columns` projects rows to those columns and the surrogate key. `json_as_text` keeps `json` values as text."""

    def __init__(
        self, schema: DimensionSchema, columns: Collection[str] | None = None, *, json_as_text: bool = False
    ) -> None:
        table, history, schema_columns = schema.table, schema.history, schema.columns
        self.types = {
            name: column_type
            for name, column_type in get_column_types(schema).items()
            if columns is None or name in columns or name == table.surrogate_key
        }
        self.names = list(self.types)
        # One struct field for each value of a row, published or not. msgspec omits fields that are UNSET.
        roles = (*VALIDITY_ROLES, *(AUDIT_ROLES if table.has_audit_columns else ()))
        field_names = [
            table.surrogate_key,
            *(None if column.dropped else column.name for column in schema_columns),
            *map(table.get_column_names().get, roles),
        ]
        self._struct = _define_message_struct([name if name in self.types else None for name in field_names])
        self._hidden_indexes = [index for index, name in enumerate(field_names) if name not in self.types]
        json_fields = [(index, name) for index, name in enumerate(field_names) if self.types.get(name or "") == "json"]
        self._json_fields = {} if json_as_text else dict(json_fields)
        self._get_bounds_micros = build_bounds_getter(history)
        self._current_value, self._closed_value = table.current_values
        self._inferred_value, self._not_inferred_value = table.inferred_values
        self._has_audit_columns = table.has_audit_columns
        self._get_changed_names = lru_cache(maxsize=4096)(
            lambda mask: [schema_columns[column_index].name for column_index in iter_set_bits(mask)]
        )

    def to_dict(self, row: Row) -> dict[str, Any]:
        """Return canonical values by column name. Fractional numbers inside a `json` value are Decimals."""
        fields = self._get_fields(row, embed_json=False)
        values: dict[str, Any] = msgspec.to_builtins(self._struct(*fields))
        for name in self._json_fields.values():
            if name and values[name] is not None:
                values[name] = parse_json(values[name])
        return values

    def to_json(self, row: Row) -> bytes:
        """Return one JSON object, without a trailing newline."""
        return _encode(self._struct(*self._get_fields(row)))

    def build_change_encoder(self) -> ChangeEncoder:
        struct, get_fields, get_changed_names = self._struct, self._get_fields, self._get_changed_names

        def encode_change(change: RowChange, shard: int, sequence: int | None, is_last: bool) -> bytes:
            fields = get_fields(change.row)
            fields += (
                change.output,
                change.reason,
                get_changed_names(change.changed_mask),
                shard,
                UNSET if sequence is None else sequence,
                is_last,
            )
            if change.previous_row is not None or change.removed:
                fields += (UNSET, UNSET) if change.previous_row is None else self._get_bounds(change.previous_row)
                fields.append(change.removed or UNSET)
            return _encode(struct(*fields))

        return encode_change

    def build_batch_encoder(self) -> BatchEncoder:
        encode_change = self.build_change_encoder()
        if self._has_audit_columns or self._json_fields or self._hidden_indexes:
            return build_serial_encoder(encode_change)
        struct, get_bounds, get_changed_names = self._struct, self._get_bounds_micros, self._get_changed_names
        current_value, closed_value = self._current_value, self._closed_value
        inferred_value, not_inferred_value = self._inferred_value, self._not_inferred_value

        def encode_changes(
            changes: list[RowChange], shard: int, sequences: range, last_flags: list[bool]
        ) -> list[bytes]:
            """`encode_change` without its intermediate calls, for rows whose values are published as they are."""
            bounds = [get_bounds(change.row) for change in changes]
            times = set(chain.from_iterable(bounds))
            datetimes = {time: None if time is None else EPOCH + MICROSECOND * time for time in times}
            values, buffer = [], bytearray()
            for change, (start, end), sequence, is_last in zip(changes, bounds, sequences, last_flags, strict=True):
                if change.previous_row is not None or change.removed:
                    values.append(encode_change(change, shard, sequence, is_last))
                    continue
                row = change.row
                message = struct(
                    row.surrogate_key,
                    *row.values,
                    datetimes[start],
                    datetimes[end],
                    current_value if row.end is None else closed_value,
                    inferred_value if row.flags & INFERRED_FLAG else not_inferred_value,
                    change.output,
                    change.reason,
                    get_changed_names(change.changed_mask),
                    shard,
                    sequence,
                    is_last,
                )
                _encode_into(message, buffer)  # `_encode` would grow a new buffer several times.
                values.append(bytes(buffer))
            return values

        return encode_changes

    def _get_bounds(self, row: Row) -> tuple[datetime, datetime | None]:
        start, end = self._get_bounds_micros(row)
        return _to_datetime(start), None if end is None else _to_datetime(end)

    def _get_fields(self, row: Row, embed_json: bool = True) -> list[Any]:
        start, end = self._get_bounds(row)
        is_current = self._current_value if row.end is None else self._closed_value
        is_inferred = self._inferred_value if row.flags & INFERRED_FLAG else self._not_inferred_value
        fields: list[Any] = [row.surrogate_key, *row.values, start, end, is_current, is_inferred]
        if self._has_audit_columns:
            audit = row.audit or _NO_AUDIT
            times = audit.added_at, audit.changed_at, audit.overwritten_at, audit.versioned_at
            fields += audit.version, *(None if time is None else to_datetime(time) for time in times), audit.reason
        if self._json_fields and embed_json:
            for index in self._json_fields:
                if fields[index] is not None:
                    fields[index] = Raw(fields[index])
        if self._hidden_indexes:
            for index in self._hidden_indexes:
                fields[index] = UNSET
        return fields


def build_serial_encoder(encode: ChangeEncoder) -> BatchEncoder:
    return lambda changes, shard, sequences, is_last: list(
        map(encode, changes, [shard] * len(changes), sequences, is_last, strict=True)
    )


def _define_message_struct(names: list[str | None]) -> type[Struct]:
    all_names = [name or f"(hidden field {index})" for index, name in enumerate(names)] + list(MESSAGE_FIELDS)
    fields: list[Any] = [
        (f"f{index}", Any) if index < len(names) else (f"f{index}", Any, UNSET) for index in range(len(all_names))
    ]
    return defstruct("Message", fields, rename={f"f{index}": name for index, name in enumerate(all_names)}, gc=False)
