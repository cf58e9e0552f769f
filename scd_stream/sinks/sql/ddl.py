"""Creates the target table, or alters an existing one to have the dimension's columns."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config, DimensionSchema
from scd_stream.config.base import suggest_name
from scd_stream.errors import UsageError
from scd_stream.model.published_columns import get_column_types, get_decimal_columns
from scd_stream.sinks.sql.dialects import TARGET_DIALECTS, TargetDialect, get_target_dialect
from scd_stream.sinks.sql.file_lock import lock_database_file
from scd_stream.sinks.target_layout import get_former_names
from scd_stream.sql.connection import SqlConnection, SqlDataError
from scd_stream.sql.dialects import TableName, get_engine_name

_DDL_RETRY_POLICY = RetryPolicy(initial_delay_seconds=0, max_delay_seconds=0, max_attempts=5)


class ExistingColumn(NamedTuple):
    sql_name: str
    sql_type: str


def build_ddl(config: Config, schema: DimensionSchema, engine: str) -> str:
    """Return the statement with which `apply` creates the table."""
    dialect = TARGET_DIALECTS.get(get_engine_name(engine))
    if not dialect:
        raise UsageError(f"{engine!r} is not a SQL dialect. {suggest_name(engine, list(TARGET_DIALECTS))}")
    table = TableName.parse(config.target.table) if config.target else TableName("", config.name)
    return dialect.build_create_table(table, choose_sql_types(dialect, schema)) + ";"


def choose_sql_types(dialect: TargetDialect, schema: DimensionSchema) -> dict[str, str]:
    """Return the SQL type with which each published column is created."""
    sql_types = {name: dialect.types[column_type] for name, column_type in get_column_types(schema).items()}
    return sql_types | {
        name: dialect.choose_decimal_type(column.precision, column.scale or 0)
        for name, column in get_decimal_columns(schema).items()
    }


def run_concurrent_ddl(connection: SqlConnection, execute_statements: Callable[[], None]) -> None:
    """Retry, since a statement fails if a concurrent `apply` has just executed the same one."""
    with lock_database_file(connection):
        _DDL_RETRY_POLICY.call(
            execute_statements, is_retriable=lambda error: isinstance(error, UsageError | SqlDataError)
        )


def resolve_table(connection: SqlConnection, text: str) -> tuple[TableName, bool]:
    """Return the table's name, as far as it exists in the catalog's letter case, and whether it exists."""
    table, exists = connection.find_table(text)
    if exists:
        return table, True
    schemas = [schema for (schema,) in connection.execute(connection.dialect.schemas_query)]
    matches = [schema for schema in schemas if schema.lower() == table.schema.lower()]
    if not matches:
        raise UsageError(
            f"target: the schema {table.schema!r} does not exist, or is not visible to this user. "
            f"Create it, or correct the table name {text!r}."
        )
    return table if table.schema in matches else TableName(matches[0], table.name), False


def read_existing_columns(
    connection: SqlConnection, table: TableName, schema: DimensionSchema
) -> dict[str, ExistingColumn]:
    return match_columns(connection, table, get_column_types(schema))


def match_columns(connection: SqlConnection, table: TableName, names: Iterable[str]) -> dict[str, ExistingColumn]:
    """Return the column of `table` for each of `names` that it has, in any letter case."""
    columns = {name: ExistingColumn(name, sql_type) for name, sql_type in connection.read_column_types(table).items()}
    by_lowercase_name = {name.lower(): column for name, column in columns.items()}
    matches = {name: columns.get(name) or by_lowercase_name.get(name.lower()) for name in names}
    return {name: column for name, column in matches.items() if column}


def plan_alterations(connection: SqlConnection, table: TableName, schemas: list[DimensionSchema]) -> list[str]:
    """Return the statements that update an existing `table`. Raises UsageError if it cannot be a target."""
    require_transactions(connection, table)
    return list(_iter_alterations(connection, table, schemas))


def require_transactions(connection: SqlConnection, table: TableName) -> None:
    query = get_target_dialect(connection.dialect).build_nontransactional_engine_query(table)
    if query and (engines := connection.execute(query)):
        raise UsageError(f"target: {table} uses {engines[0][0]}, which has no transactions. Alter it to InnoDB.")


def _iter_alterations(connection: SqlConnection, table: TableName, schemas: list[DimensionSchema]) -> Iterator[str]:
    dialect, schema = get_target_dialect(connection.dialect), schemas[-1]
    key_name = schema.table.surrogate_key
    columns = read_existing_columns(connection, table, schema)
    former_columns: dict[str, ExistingColumn] = {}
    for earlier_schema in schemas[:-1]:
        former_columns |= read_existing_columns(connection, table, earlier_schema)
    former_names = get_former_names(schemas)
    for name, sql_type in choose_sql_types(dialect, schema).items():
        if name in columns:
            continue
        if old_name := next((alias for alias in former_names.get(name, []) if alias in former_columns), None):
            yield dialect.build_rename_column(table, former_columns[old_name].sql_name, name)
        elif name == key_name:
            raise UsageError(
                f"target: {table} has no column {key_name!r}. Set table.surrogate_key to the name of its key column."
            )
        else:
            yield dialect.build_add_column(table, name, sql_type)
    # Without an index on the surrogate key, each batch would scan the whole table.
    key, query = columns.get(key_name), dialect.build_indexed_columns_query(table)
    if key and query and (key.sql_name,) not in connection.execute(query):
        yield dialect.build_create_index(table, f"scd_stream_key_{zlib.crc32(table.name.encode()):08x}", key.sql_name)
