"""Predicts whether the table that `apply` creates can store a dimension's rows, without changing the database."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from scd_stream.config import DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.model.published_columns import get_column_types, get_decimal_columns
from scd_stream.sinks.sql.ddl import choose_sql_types
from scd_stream.sinks.sql.dialects import TargetDialect, get_target_dialect
from scd_stream.sinks.sql.table_mapping import ColumnMapping, TableMapping
from scd_stream.sql.connection import SqlConnection, SqlDataError

_TYPES_WITH_LIMITS = ("string", "float", "decimal", "json")


def require_row_fits(dialect: TargetDialect, schema: DimensionSchema) -> None:
    """Raise UsageError if the widest possible row exceeds the engine's row size limit."""
    if dialect.max_row_bytes is None:
        return
    sql_types = choose_sql_types(dialect, schema).values()
    row_bytes = sum(dialect.inline_bytes.get(sql_type.partition("(")[0], 8) for sql_type in sql_types)
    row_bytes += len(sql_types) // 8 + 1  # The null bitmap.
    if row_bytes > dialect.max_row_bytes:
        raise UsageError(
            f"target: a row of these {len(sql_types):,} columns can take {row_bytes:,} bytes, and this database allows "
            f"{dialect.max_row_bytes:,}. Use fewer columns, or create the table yourself with narrower types."
        )


def require_values_fit(
    connection: SqlConnection, mapping: TableMapping, samples: Mapping[str, Collection[Any]]
) -> None:
    """Round-trip `samples` through a temporary table. Columns whose SQL type the user chose are skipped."""
    dialect, schema = get_target_dialect(connection.dialect), mapping.layout.schema
    column_types, default_types = get_column_types(schema), choose_sql_types(dialect, schema)
    columns_by_type: defaultdict[str, list[ColumnMapping]] = defaultdict(list)
    for column in mapping.columns:
        has_limits = column_types[column.name] in _TYPES_WITH_LIMITS
        if samples.get(column.name) and has_limits and column.sql_type == default_types[column.name]:
            columns_by_type[column.sql_type].append(column)
    problems = []
    for sql_type, columns in columns_by_type.items():
        connection.close()  # Drops the previous staging table.
        connection.execute(dialect.build_create_value_staging(sql_type))
        for column in columns:
            normalize = column.to_comparable
            values = [normalize(value) if normalize else value for value in samples[column.name]]
            if not _can_store(connection, column, values):
                problems.append(
                    f"The column {column.name!r} ({sql_type}) cannot hold all sampled values. {suggest_remedy(values)}."
                )
    if problems:
        if not mapping.columns[0].sql_name:
            problems.append("To choose a type, create the table yourself. `scd-stream schema` prints its statement.")
        raise UsageError("target: " + "\n".join(problems))


def list_precision_warnings(dialect: TargetDialect, schema: DimensionSchema) -> list[str]:
    """Warn of each `decimal` column without `precision` or `scale` that would be created with a fixed precision."""
    sql_types = choose_sql_types(dialect, schema)
    return [
        f"{name} will be {sql_types[name]}, and a value with more digits stops `apply`. "
        "If the source has any, set `precision` and `scale`, or create the table with a wider type or text."
        for name, column in get_decimal_columns(schema).items()
        if column.precision is None and column.scale is None and sql_types[name].startswith("decimal(")
    ]


def suggest_remedy(values: Collection[Any]) -> str:
    if any("\0" in text or r"\u0000" in text for text in map(str, values)):
        return 'A value has the character NUL: set target.replace_nul, for example to "\\uFFFD"'
    return "Give the column a wider SQL type, or text"


def _can_store(connection: SqlConnection, column: ColumnMapping, values: list[Any]) -> bool:
    dialect = get_target_dialect(connection.dialect)
    rows = [(column.to_driver_value(value) if column.to_driver_value else value,) for value in values]
    try:
        with connection.transaction(dialect.begin_write):
            connection.execute(dialect.clear_staging_table)
            connection.bulk_insert(f"{dialect.staging_table} (c0)", rows)
            driver_values = [value for (value,) in connection.stream(f"SELECT c0 FROM {dialect.staging_table}")[1]]
    except SqlDataError:
        return False
    return set(map(column.from_driver_value, driver_values)) == set(values)
