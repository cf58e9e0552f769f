"""Plans the columns of a lakehouse table, and converts its rows when a migration renames or retypes one."""

from dataclasses import dataclass

import pyarrow as pa

from scd_stream.config import DimensionSchema
from scd_stream.config.columns import MAX_PRECISION
from scd_stream.errors import UsageError
from scd_stream.model.published_columns import get_decimal_columns
from scd_stream.outputs.arrow_columns import build_arrow_schema, get_column_type, to_arrow_array, to_canonical_values
from scd_stream.sinks.target_layout import get_former_names

_DEFAULT_SCALE = 12
_MAX_DEFAULT_SCALE = 30
"""A larger scale would leave fewer than 8 integer digits."""


@dataclass(frozen=True)
class SchemaPlan:
    schema: pa.Schema
    source_names: dict[str, str]
    """For each column that keeps its values, its name in the existing table."""


def build_table_schema(schema: DimensionSchema) -> pa.Schema:
    """Return the columns of a new table. A decimal without `precision` gets the same type as in DuckDB."""
    arrow_schema = build_arrow_schema(schema)
    for name, column in get_decimal_columns(schema).items():
        scale = max(column.scale or 0, _DEFAULT_SCALE)
        if not column.precision and scale <= _MAX_DEFAULT_SCALE:
            field = pa.field(name, pa.decimal128(MAX_PRECISION, scale))
            arrow_schema = arrow_schema.set(arrow_schema.get_field_index(name), field)
    return arrow_schema


def plan_schema(table_name: str, existing: pa.Schema, schemas: list[DimensionSchema]) -> SchemaPlan:
    """Return the columns that the table needs for `schemas[-1]`. Raises UsageError if it cannot be a target."""
    schema = schemas[-1]
    versions = [(version, build_table_schema(version)) for version in schemas]
    fields = {field.name: field for field in existing}
    if unknown_names := fields.keys() - {name for _, columns in versions for name in columns.names}:
        raise UsageError(
            f"target: {table_name} has the column {min(unknown_names)!r}, which the dimension lacks. `apply` replaces "
            "whole rows, so it would lose those values. Add the column to the config, or drop it from the table."
        )
    former_names, decimal_columns = get_former_names(schemas), get_decimal_columns(schema)
    source_names = {name: name for name in fields}
    for expected in versions[-1][1]:
        name = expected.name
        old_name = next((alias for alias in (name, *former_names.get(name, ())) if alias in fields), None)
        if old_name is None:
            if name == schema.table.surrogate_key:
                raise UsageError(
                    f"target: {table_name} has no column {name!r}. Set table.surrogate_key to its key column."
                )
            fields[name] = expected
            continue
        actual = fields[old_name]
        field, keeps_values = actual.with_name(name), True
        if actual.type != expected.type:
            other_versions = [
                version
                for version, columns in versions
                if old_name in columns.names and columns.field(old_name).type != expected.type
            ]
            if other_versions:
                # A flag's values are mapped, and a dropped column's name can be reused. The resync fills those in.
                index = schema.column_indexes.get(name)
                field, keeps_values = (
                    expected,
                    index is not None and other_versions[-1].column_indexes.get(name) == index,
                )
            elif get_column_type(actual.type) != get_column_type(expected.type):
                raise UsageError(
                    f"target: the column {name!r} of {table_name} has the type {actual.type}, and the dimension needs "
                    f"{expected.type}. Change the column's `type` in the config, or use another table."
                )
            elif name in decimal_columns and decimal_columns[name].precision:
                field = expected
        fields[old_name] = field
        del source_names[old_name]
        if keeps_values:
            source_names[name] = old_name
    return SchemaPlan(pa.schema(fields.values()), source_names)


def convert_rows(table: pa.Table, plan: SchemaPlan, key_name: str) -> pa.Table:
    """Convert rows of the existing table to `plan.schema`. Raises UnrepresentableValueError rather than round."""
    columns = []
    for field in plan.schema:
        source_name = plan.source_names.get(field.name)
        column = table[source_name] if source_name else pa.nulls(table.num_rows, field.type)
        if column.type != field.type:
            keys = table[plan.source_names[key_name]].to_pylist()
            column = to_arrow_array(to_canonical_values(column), field, keys)
        columns.append(column)
    return pa.table(columns, schema=plan.schema)
