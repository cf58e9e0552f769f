"""Converts values that were stored under an older schema version to the latest columns and types."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from scd_stream.config import DimensionSchema
from scd_stream.model.observation import Values


def _format_number(value: Any) -> Any:
    if isinstance(value, str):
        return value
    text = format(Decimal(repr(value)), "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _format_as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else _format_number(value)


def _date_to_timestamp(value: Any) -> Any:
    return f"{value}T00:00:00Z" if re.fullmatch(r"\d{4}-\d\d-\d\d", value) else value


# The lossless type changes. Each function leaves a value of the new type unchanged.
TYPE_PROMOTIONS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("int", "decimal"): _format_number,
    ("float", "decimal"): _format_number,
    ("date", "timestamp"): _date_to_timestamp,
    **{
        (old, "string"): _format_as_text
        for old in ("int", "float", "decimal", "bool", "date", "timestamp", "uuid", "json")
    },
}


def build_value_upgrader(schemas: list[DimensionSchema]) -> Callable[[Values], Values]:
    columns = schemas[-1].columns
    conversions = {
        column_index: TYPE_PROMOTIONS[old.column.type, new.column.type]
        for schema in schemas
        for column_index, (old, new) in enumerate(zip(schema.columns, columns, strict=False))
        if old.column.type != new.column.type
    }

    def upgrade_values(values: Values) -> Values:
        upgraded = [*values, *[None] * (len(columns) - len(values))]
        for column_index, convert in conversions.items():
            if upgraded[column_index] is not None:
                upgraded[column_index] = convert(upgraded[column_index])
        return tuple(upgraded)

    return upgrade_values
