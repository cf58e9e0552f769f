"""The columns of a row in the outputs, in exports and in target tables."""

from typing import Final

from scd_stream.config import Column, DimensionSchema

VALIDITY_ROLES: Final = ("valid_from", "valid_to", "is_current", "is_inferred")
AUDIT_ROLES: Final = ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")
_FLAG_TYPES: Final = {bool: "bool", int: "int", str: "string"}


def get_column_types(schema: DimensionSchema) -> dict[str, str]:
    """Return the type of each published column by name, in output order. The surrogate key is first."""
    table = schema.table
    role_types = {
        "is_current": _FLAG_TYPES[type(table.current_values[0])],
        "is_inferred": _FLAG_TYPES[type(table.inferred_values[0])],
        "version": "int",
        "reason": "string",
    }
    names = table.get_column_names()
    return {
        table.surrogate_key: "int",
        **{
            schema_column.name: schema_column.column.type
            for schema_column in schema.columns
            if not schema_column.dropped
        },
        **{names[role]: role_types.get(role, "timestamp") for role in (*VALIDITY_ROLES, *AUDIT_ROLES) if role in names},
    }


def get_decimal_columns(schema: DimensionSchema) -> dict[str, Column]:
    """Return the settings of each published `decimal` column, by name."""
    columns = {name: schema.columns[index].column for name, index in schema.column_indexes.items()}
    return {name: column for name, column in columns.items() if column.type == "decimal"}
