"""Converts columns of canonical values to Arrow and back, for Parquet exports and lakehouse targets."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from scd_stream.common.timestamps import format_timestamp
from scd_stream.config import Column, DimensionSchema
from scd_stream.errors import ScdError
from scd_stream.model.published_columns import get_column_types, get_decimal_columns
from scd_stream.values.converters import build_converter, build_python_converter

_ARROW_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "bytes": pa.binary(),
}
"""The other column types are text, except for a decimal with a precision."""
_COLUMN_TYPES = {arrow_type: column_type for column_type, arrow_type in _ARROW_TYPES.items()} | {
    pa.string(): "string",
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32()), "int"),
}
_CONVERSION_ERRORS = (pa.ArrowInvalid, TypeError, ValueError, ArithmeticError)


class UnrepresentableValueError(ScdError):
    """An Arrow type cannot hold a value exactly. The message contains no row value."""

    def __init__(self, field: pa.Field, surrogate_key: int | None) -> None:
        if pa.types.is_decimal(field.type):
            type_name = f"decimal({field.type.precision},{field.type.scale})"
            remedy = 'Give the column a larger `precision` or `scale`, or type = "string", and run `migrate`'
        else:
            type_name, remedy = f"{field.type}{'' if field.nullable else ' not null'}", "Widen the table's column"
        value = "all values" if surrogate_key is None else f"its value in the row with surrogate key {surrogate_key}"
        super().__init__(f"The column {field.name!r} ({type_name}) cannot hold {value}. {remedy}.")


def build_arrow_schema(schema: DimensionSchema) -> pa.Schema:
    """Return the published columns. A decimal without `precision` is text, since Arrow's has a fixed scale."""
    types = {name: _ARROW_TYPES.get(column_type, pa.string()) for name, column_type in get_column_types(schema).items()}
    for name, column in get_decimal_columns(schema).items():
        if column.precision:
            types[name] = pa.decimal128(column.precision, column.scale or 0)
    return pa.schema(types)


def get_column_type(arrow_type: pa.DataType) -> str | None:
    """Return the column type whose values `arrow_type` holds, or None if there is none."""
    return "decimal" if pa.types.is_decimal(arrow_type) else _COLUMN_TYPES.get(arrow_type)


def to_arrow_table(rows: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Convert at least one row. The surrogate key is first. Raises UnrepresentableValueError rather than round."""
    columns = list(zip(*rows, strict=True))
    arrays = [to_arrow_array(values, field, columns[0]) for values, field in zip(columns, schema, strict=True)]
    return pa.table(arrays, schema=schema)


def to_arrow_array(values: Sequence[Any], field: pa.Field, surrogate_keys: Sequence[int | None]) -> pa.Array:
    """`values` may have a type that a migration has since promoted to that of `field`."""
    with suppress(*_CONVERSION_ERRORS):
        return _build_array(values, field)
    promote = build_converter(Column.model_validate({"type": get_column_type(field.type)}), "UTC")
    with suppress(*_CONVERSION_ERRORS):
        return _build_array([None if value is None else promote(value) for value in values], field)
    for value, surrogate_key in zip(values, surrogate_keys, strict=True):
        try:
            _build_array([None if value is None else promote(value)], field)
        except _CONVERSION_ERRORS:
            raise UnrepresentableValueError(field, surrogate_key) from None
    raise UnrepresentableValueError(field, None)


def to_canonical_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """The inverse of `to_arrow_array`, for a type that `get_column_type` knows."""
    column_type = get_column_type(array.type)
    if column_type in ("string", "int", "bool"):
        return list(array.to_pylist())
    convert = build_converter(Column.model_validate({"type": column_type}), "UTC")
    if column_type == "timestamp":
        array, convert = array.cast(pa.int64()), format_timestamp
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _build_array(values: Sequence[Any], field: pa.Field) -> pa.Array:
    column_type = get_column_type(field.type)
    if not field.nullable and None in values:
        raise ValueError
    if column_type in ("date", "timestamp"):
        return pa.array(values, pa.string()).cast(field.type)
    if column_type in ("float", "decimal", "bytes"):
        convert = build_python_converter(column_type)
        values = [None if value is None else convert(str(value)) for value in values]
    return pa.array(values, field.type)
