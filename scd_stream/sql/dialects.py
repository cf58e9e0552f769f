"""Quoting, catalog queries and snapshot reads for each SQL engine. This module imports no driver.

Statements have no bound parameters. Identifiers and text are quoted into them, so a driver ignores `%` and `:`.
"""

from typing import ClassVar, NamedTuple, Self

LOCK_TIMEOUT_SECONDS = 300
"""How long a read waits for a table lock. By default Postgres waits indefinitely, and MySQL for a year."""


class TableName(NamedTuple):
    schema: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `name` or `schema.name`."""
        schema, _, name = text.rpartition(".")
        return cls(schema, name)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


class Dialect:
    """Standard SQL. A subclass overrides what its engine does differently."""

    engine: ClassVar[str]
    """The name of the dialect, of its driver module and of its package extra."""
    current_schema_query = "SELECT current_schema()"
    schemas_query = "SELECT schema_name FROM information_schema.schemata"
    clock_query: str | None = None
    """Selects the server time in UTC. None for an embedded database."""
    begin_read: ClassVar[tuple[str, ...]] = ("BEGIN",)
    """Starts a transaction in which all queries read one snapshot."""

    def quote(self, identifier: str) -> str:
        return '"' + identifier.replace('"', '""') + '"'

    def quote_literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def quote_table(self, table: TableName) -> str:
        return ".".join(self.quote(part) for part in table if part)

    def build_tables_query(self, table: TableName) -> str:
        """Select the schema and name of each table that matches `table` case-insensitively."""
        return (
            "SELECT table_schema, table_name FROM information_schema.tables "
            f"WHERE lower(table_schema) = lower({self.quote_literal(table.schema)}) "
            f"AND lower(table_name) = lower({self.quote_literal(table.name)})"
        )

    def build_columns_query(self, table: TableName) -> str:
        """Select the name and SQL type of each column."""
        return f"SELECT column_name, data_type FROM information_schema.columns WHERE {self._match_table(table)}"

    def build_primary_key_query(self, table: TableName) -> str:
        """Select the name of each primary key column, in key order."""
        return (
            "SELECT column_name FROM information_schema.key_column_usage "
            f"WHERE {self._match_table(table)} AND constraint_name IN (SELECT constraint_name "
            f"FROM information_schema.table_constraints WHERE {self._match_table(table)} "
            "AND constraint_type = 'PRIMARY KEY') ORDER BY ordinal_position"
        )

    def _match_table(self, table: TableName) -> str:
        return f"table_schema = {self.quote_literal(table.schema)} AND table_name = {self.quote_literal(table.name)}"


class Postgres(Dialect):
    engine = "postgres"
    schemas_query = "SELECT nspname FROM pg_namespace"
    clock_query = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_xact_replay_timestamp() ELSE clock_timestamp() END"
    begin_read = (
        f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
    )

    def build_columns_query(self, table: TableName) -> str:
        return (
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            f"WHERE attrelid = {self._build_table_id(table)} AND attnum > 0 AND NOT attisdropped"
        )

    def build_primary_key_query(self, table: TableName) -> str:
        # information_schema hides constraints from a user who may only SELECT.
        return (
            "SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY(conkey) "
            f"WHERE conrelid = {self._build_table_id(table)} AND contype = 'p' ORDER BY array_position(conkey, attnum)"
        )

    def _build_table_id(self, table: TableName) -> str:
        return f"{self.quote_literal(self.quote_table(table))}::regclass"


class MySQL(Dialect):
    engine = "mysql"
    current_schema_query = "SELECT database()"
    clock_query = "SELECT utc_timestamp(6)"
    begin_read = (
        f"SET lock_wait_timeout = {LOCK_TIMEOUT_SECONDS}",
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
    )

    def quote(self, identifier: str) -> str:
        return "`" + identifier.replace("`", "``") + "`"

    def quote_literal(self, text: str) -> str:
        return super().quote_literal(text.replace("\\", "\\\\"))

    def build_columns_query(self, table: TableName) -> str:
        return (
            "SELECT column_name, replace(column_type, 'bigint(20)', 'bigint') FROM information_schema.columns "
            f"WHERE {self._match_table(table)}"
        )


class SQLite(Dialect):
    engine = "sqlite"
    current_schema_query = schemas_query = "SELECT 'main'"
    begin_read = ("BEGIN", "SELECT count(*) FROM sqlite_master")  # The first read establishes the snapshot.

    def build_tables_query(self, table: TableName) -> str:
        return (
            f"SELECT {self.quote_literal(table.schema)}, name FROM {self.quote(table.schema)}.sqlite_master "
            f"WHERE type IN ('table', 'view') AND lower(name) = lower({self.quote_literal(table.name)})"
        )

    def build_columns_query(self, table: TableName) -> str:
        return f"SELECT name, type FROM pragma_table_xinfo({self.quote_literal(table.name)})"

    def build_primary_key_query(self, table: TableName) -> str:
        return f"SELECT name FROM pragma_table_xinfo({self.quote_literal(table.name)}) WHERE pk > 0 ORDER BY pk"


class DuckDB(Dialect):
    engine = "duckdb"


class SQLServer(Dialect):
    engine = "mssql"
    current_schema_query = "SELECT schema_name()"
    schemas_query = "SELECT name FROM sys.schemas"
    clock_query = "SELECT sysutcdatetime()"
    begin_read = ("SET TRANSACTION ISOLATION LEVEL SNAPSHOT; BEGIN TRANSACTION",)

    def quote(self, identifier: str) -> str:
        return "[" + identifier.replace("]", "]]") + "]"

    def quote_literal(self, text: str) -> str:
        return "N" + super().quote_literal(text)

    def build_tables_query(self, table: TableName) -> str:
        return (
            "SELECT schema_name(schema_id), name FROM sys.objects WHERE type IN ('U', 'V') "
            f"AND lower(schema_name(schema_id)) = lower({self.quote_literal(table.schema)}) "
            f"AND lower(name) = lower({self.quote_literal(table.name)})"
        )

    def build_columns_query(self, table: TableName) -> str:
        query = self.quote_literal(f"SELECT * FROM {self.quote_table(table)}")
        return f"SELECT name, system_type_name FROM sys.dm_exec_describe_first_result_set({query}, NULL, 0)"


DIALECTS = {dialect.engine: dialect for dialect in (Postgres(), MySQL(), SQLite(), DuckDB(), SQLServer())}
_ENGINE_ALIASES = {"postgresql": "postgres", "mariadb": "mysql", "sqlserver": "mssql"}


def get_engine_name(scheme: str) -> str:
    """Map a URL scheme, such as `postgresql+psycopg`, to `Dialect.engine`."""
    name = scheme.partition("+")[0].lower()
    return _ENGINE_ALIASES.get(name, name)
