"""Column types, DDL, and the staging and merge statements of a target table, for each SQL engine."""

from collections.abc import Callable
from copy import copy
from typing import ClassVar, Self

from scd_stream.config.columns import MAX_PRECISION
from scd_stream.sql.dialects import Dialect, DuckDB, MySQL, Postgres, SQLite, SQLServer, TableName

MAX_DECIMAL_SCALE = 30
"""MySQL's limit. With a precision of 38, a larger scale would leave fewer than 8 integer digits."""


def _strip_zone(timestamp: str) -> str:
    return timestamp[:-1]


def _strip_zone_and_zeros(timestamp: str) -> str:
    """SQL Server's `datetime` rejects more than three fractional digits, even zeros."""
    return _strip_zone(timestamp).rstrip("0") if "." in timestamp else _strip_zone(timestamp)


def _pad_fraction(timestamp: str) -> str:
    """Timestamps of equal length sort correctly as text."""
    return timestamp if "." in timestamp else f"{timestamp[:-1]}.000000Z"


class TargetDialect(Dialect):
    """In every `columns` argument, the table's key is first. A statement calls the table `t`, and staging `s`.

    The staging table has the target's types in the columns c0, c1 and so on, followed by `is_current`.
    """

    types: ClassVar[dict[str, str]]
    """The SQL type of a new column for each column type, as the catalog reports it."""
    lossy_types: ClassVar[tuple[str, ...]] = ("decimal",)
    """The column types whose values even that SQL type can round."""
    max_row_bytes: ClassVar[int | None] = None
    """The space for one row's values in a page."""
    inline_bytes: ClassVar[dict[str, int]] = {}
    """The maximum in-row size of each SQL type that can exceed 8 bytes."""
    max_declared_scale = MAX_PRECISION
    indexable_types: ClassVar[dict[str, str]] = {}
    """Replaces each of `types` that an index cannot hold."""
    identifier_type = "varchar(300)"
    limit_one_clause = "LIMIT 1"
    table_options = ""
    staging_table = "scd_stream_stage"
    clear_staging_table = f"DELETE FROM {staging_table}"
    begin_write: ClassVar[tuple[str, ...]] = ("BEGIN",)
    format_timestamp: Callable[[str], str] | None = None
    """Converts a canonical timestamp to the text that is written."""

    def with_staging_suffix(self, suffix: str) -> Self:
        """Return a copy whose statements use another staging table."""
        dialect = copy(self)
        dialect.staging_table += suffix
        dialect.clear_staging_table += suffix
        return dialect

    def get_indexable_type(self, column_type: str) -> str:
        return self.indexable_types.get(column_type, self.types[column_type])

    def choose_decimal_type(self, precision: int | None, scale: int) -> str:
        """Return the SQL type of a new `decimal` column. Without `precision`, the default is widened to `scale`."""
        sql_type = self.types["decimal"]
        if precision and sql_type != "text":
            type_name = sql_type.partition("(")[0]
            return f"{type_name}({precision},{scale})" if scale <= self.max_declared_scale else self.types["string"]
        prefix, _, default_scale = sql_type.removesuffix(")").partition(",")
        if not default_scale or scale <= int(default_scale):
            return sql_type
        return f"{prefix},{scale})" if scale <= MAX_DECIMAL_SCALE else self.types["string"]

    def build_indexed_columns_query(self, table: TableName) -> str | None:
        """Select the first column of each non-partial index. None if joins need no index."""
        return None

    def build_nontransactional_engine_query(self, table: TableName) -> str | None:
        """Select the table's storage engine if it cannot roll back. None if every table can."""
        return None

    def build_create_table(self, table: TableName, sql_types: dict[str, str], key_count: int = 1) -> str:
        """Make the first `key_count` columns the primary key."""
        lines = [f"    {self.quote(name)} {sql_type}" for name, sql_type in sql_types.items()]
        if key_count == 1:
            lines[0] += " NOT NULL PRIMARY KEY"
        else:
            lines[:key_count] = [f"{line} NOT NULL" for line in lines[:key_count]]
            lines.append(f"    PRIMARY KEY ({', '.join(map(self.quote, list(sql_types)[:key_count]))})")
        return f"CREATE TABLE {self.quote_table(table)} (\n" + ",\n".join(lines) + f"\n){self.table_options}"

    def build_create_index(self, table: TableName, index_name: str, *columns: str) -> str:
        column_list = ", ".join(map(self.quote, columns))
        return f"CREATE INDEX {self.quote(index_name)} ON {self.quote_table(table)} ({column_list})"

    def build_add_column(self, table: TableName, column: str, sql_type: str) -> str:
        return f"ALTER TABLE {self.quote_table(table)} ADD {self.quote(column)} {sql_type}"

    def build_rename_column(self, table: TableName, old_name: str, new_name: str) -> str:
        return f"ALTER TABLE {self.quote_table(table)} RENAME COLUMN {self.quote(old_name)} TO {self.quote(new_name)}"

    def build_create_staging(self, table: TableName, columns: list[str]) -> str:
        return f"CREATE TEMPORARY TABLE {self.staging_table} AS {self._build_staging_query(table, columns)}"

    def build_create_value_staging(self, sql_type: str) -> str:
        """Create a staging table with one column of `sql_type`, which needs no target table."""
        return f"CREATE TEMPORARY TABLE {self.staging_table} (c0 {sql_type})"

    def build_key_match(self, key_columns: list[str]) -> str:
        return " AND ".join(f"t.{self.quote(name)} = s.c{index}" for index, name in enumerate(key_columns))

    def build_update(self, table: TableName, columns: list[str], is_current: int) -> str:
        assignments = {name: f"s.c{index}" for index, name in enumerate(columns) if index}
        match = self.build_key_match(columns[:1])
        return self.build_joined_update(table, assignments, match, f"s.is_current = {is_current}")

    def build_joined_update(
        self, table: TableName, assignments: dict[str, str], match: str, condition: str = "1 = 1"
    ) -> str:
        """Update the rows that `match` a staged row. `assignments` has the SQL of each column's value."""
        return (
            f"UPDATE {self.quote_table(table)} AS t SET {self._build_assignments(assignments)} "
            f"FROM {self.staging_table} AS s WHERE {match} AND {condition}"
        )

    def build_table_update(self, table: TableName, assignments: dict[str, str], condition: str) -> str:
        return f"UPDATE {self.quote_table(table)} AS t SET {self._build_assignments(assignments)} WHERE {condition}"

    def build_delete(self, table: TableName, key_columns: list[str]) -> str:
        """Delete the rows whose key is staged."""
        match = self.build_key_match(key_columns)
        return f"DELETE FROM {self.quote_table(table)} AS t USING {self.staging_table} AS s WHERE {match}"

    def build_insert(self, table: TableName, columns: list[str], key_count: int = 1, clause: str = "") -> str:
        """Insert the staged rows whose key the table lacks."""
        match = self.build_key_match(columns[:key_count])
        return (
            f"INSERT INTO {self.quote_table(table)} ({', '.join(map(self.quote, columns))}) {clause}"
            f"SELECT {', '.join(f's.c{index}' for index in range(len(columns)))} FROM {self.staging_table} AS s "
            f"WHERE NOT EXISTS (SELECT 1 FROM {self.quote_table(table)} AS t WHERE {match})"
        )

    def _build_assignments(self, assignments: dict[str, str], prefix: str = "") -> str:
        return ", ".join(f"{prefix}{self.quote(name)} = {value}" for name, value in assignments.items())

    def _build_staging_query(self, table: TableName, columns: list[str], into_clause: str = "") -> str:
        # The outer join removes NOT NULL and IDENTITY from the copied columns.
        select_list = ", ".join(f"t.{self.quote(name)} AS c{index}" for index, name in enumerate(columns))
        return (
            f"SELECT {select_list}, 0 AS is_current {into_clause}FROM (SELECT 1 AS one) AS d "
            f"LEFT JOIN {self.quote_table(table)} AS t ON 1 = 0 WHERE 1 = 0"
        )


class PostgresTarget(TargetDialect, Postgres):
    types: ClassVar = {
        "string": "text", "int": "bigint", "float": "double precision", "decimal": "numeric", "bool": "boolean",
        "date": "date", "timestamp": "timestamp with time zone", "uuid": "uuid", "bytes": "bytea", "json": "jsonb",
    }  # fmt: skip
    lossy_types = ()
    max_row_bytes = 8160 - 32
    # TOAST moves only values of over 24 bytes out of the row.
    inline_bytes: ClassVar = dict.fromkeys(("text", "numeric", "bytea", "jsonb"), 24) | {"uuid": 16}
    staging_table = "pg_temp.scd_stream_stage"
    clear_staging_table = f"TRUNCATE {staging_table}"  # Autovacuum skips temporary tables.
    # The staging table has no statistics, so by default the planner would scan the whole target for a few rows.
    begin_write = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '10s'; SET LOCAL jit = off; "
        "SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_seqscan = off",
    )

    def build_indexed_columns_query(self, table: TableName) -> str:
        return (
            "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0] "
            f"WHERE indrelid = {self._build_table_id(table)} AND indisvalid AND indpred IS NULL"
        )

    def build_insert(
        self, table: TableName, columns: list[str], key_count: int = 1, clause: str = "OVERRIDING SYSTEM VALUE "
    ) -> str:
        return super().build_insert(table, columns, key_count, clause)


class MySQLTarget(TargetDialect, MySQL):
    # MySQL's `json` rounds numbers to doubles, and MariaDB's rejects 32 levels of nesting.
    types: ClassVar = {
        "string": "longtext", "int": "bigint", "float": "double", "decimal": "decimal(65,30)", "bool": "tinyint(1)",
        "date": "date", "timestamp": "datetime(6)", "uuid": "char(36)", "bytes": "longblob", "json": "longtext",
    }  # fmt: skip
    max_declared_scale = MAX_DECIMAL_SCALE
    max_row_bytes = 8126 - 32
    # InnoDB keeps a long value of up to 40 bytes in the row. A `char(36)` counts four bytes for each character.
    inline_bytes: ClassVar = {"longtext": 41, "longblob": 41, "decimal": 30, "char": 145}
    indexable_types: ClassVar = {"string": "varchar(255)", "bytes": "varbinary(255)"}
    table_options = " ENGINE = InnoDB DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
    format_timestamp = staticmethod(_strip_zone)
    # With sql_require_primary_key, the server rejects a temporary table without a primary key.
    _staging_key = "row_id bigint NOT NULL AUTO_INCREMENT PRIMARY KEY"

    def build_indexed_columns_query(self, table: TableName) -> str:
        return (
            "SELECT column_name FROM information_schema.statistics "
            f"WHERE {self._match_table(table)} AND seq_in_index = 1"
        )

    def build_nontransactional_engine_query(self, table: TableName) -> str:
        return (
            "SELECT engine FROM information_schema.tables JOIN information_schema.engines USING (engine) "
            f"WHERE {self._match_table(table)} AND transactions <> 'YES'"
        )

    def build_create_staging(self, table: TableName, columns: list[str]) -> str:
        query = self._build_staging_query(table, columns)
        return f"CREATE TEMPORARY TABLE {self.staging_table} ({self._staging_key}) AS {query}"

    def build_create_value_staging(self, sql_type: str) -> str:
        return f"CREATE TEMPORARY TABLE {self.staging_table} ({self._staging_key}, c0 {sql_type}){self.table_options}"

    def build_joined_update(
        self, table: TableName, assignments: dict[str, str], match: str, condition: str = "1 = 1"
    ) -> str:
        return (
            f"UPDATE {self.staging_table} AS s STRAIGHT_JOIN {self.quote_table(table)} AS t ON {match} "
            f"SET {self._build_assignments(assignments, 't.')} WHERE {condition}"
        )

    def build_delete(self, table: TableName, key_columns: list[str]) -> str:
        match = self.build_key_match(key_columns)
        return f"DELETE t FROM {self.staging_table} AS s STRAIGHT_JOIN {self.quote_table(table)} AS t ON {match}"


class SQLiteTarget(TargetDialect, SQLite):
    # Any affinity other than text would convert a decimal to a float.
    types: ClassVar = {
        "string": "text", "int": "integer", "float": "real", "decimal": "text", "bool": "integer",
        "date": "text", "timestamp": "text", "uuid": "text", "bytes": "blob", "json": "text",
    }  # fmt: skip
    lossy_types = ()
    begin_write = ("BEGIN IMMEDIATE",)
    format_timestamp = staticmethod(_pad_fraction)

    def build_indexed_columns_query(self, table: TableName) -> str:
        name = self.quote_literal(table.name)
        return (
            f"SELECT name FROM pragma_table_info({name}) WHERE pk = 1 UNION SELECT c.name "
            f"FROM pragma_index_list({name}) AS i, pragma_index_info(i.name) AS c WHERE NOT i.partial AND c.seqno = 0"
        )

    def build_create_index(self, table: TableName, index_name: str, *columns: str) -> str:
        return super().build_create_index(TableName("", table.name), index_name, *columns)

    def build_delete(self, table: TableName, key_columns: list[str]) -> str:
        staged_columns = ", ".join(f"c{index}" for index in range(len(key_columns)))
        return (
            f"DELETE FROM {self.quote_table(table)} WHERE ({', '.join(map(self.quote, key_columns))}) "
            f"IN (SELECT {staged_columns} FROM {self.staging_table})"
        )


class DuckDBTarget(TargetDialect, DuckDB):
    types: ClassVar = {
        "string": "varchar", "int": "bigint", "float": "double", "decimal": "decimal(38,12)", "bool": "boolean",
        "date": "date", "timestamp": "timestamp with time zone", "uuid": "uuid", "bytes": "blob", "json": "json",
    }  # fmt: skip


class SQLServerTarget(TargetDialect, SQLServer):
    types: ClassVar = {
        "string": "nvarchar(max)", "int": "bigint", "float": "float", "decimal": "decimal(38,12)", "bool": "bit",
        "date": "date", "timestamp": "datetime2(6)", "uuid": "uniqueidentifier", "bytes": "varbinary(max)",
        "json": "nvarchar(max)",
    }  # fmt: skip
    max_row_bytes = 8060 - 16
    inline_bytes: ClassVar = {"nvarchar": 26, "varbinary": 26, "decimal": 17, "uniqueidentifier": 16}
    indexable_types: ClassVar = {"string": "nvarchar(255) COLLATE Latin1_General_100_BIN2", "bytes": "varbinary(255)"}
    identifier_type = "nvarchar(300)"
    limit_one_clause = "OFFSET 0 ROWS FETCH FIRST 1 ROWS ONLY"
    staging_table = "#scd_stream_stage"
    clear_staging_table = f"TRUNCATE TABLE {staging_table}"
    begin_write = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN TRANSACTION",)
    format_timestamp = staticmethod(_strip_zone_and_zeros)

    def build_indexed_columns_query(self, table: TableName) -> str:
        return (
            "SELECT col_name(c.object_id, c.column_id) FROM sys.index_columns AS c JOIN sys.indexes AS i "
            "ON i.object_id = c.object_id AND i.index_id = c.index_id "
            f"WHERE c.object_id = {self._build_table_id(table)} AND c.key_ordinal = 1 AND i.has_filter = 0"
        )

    def build_rename_column(self, table: TableName, old_name: str, new_name: str) -> str:
        column = self.quote_literal(f"{self.quote_table(table)}.{self.quote(old_name)}")
        return f"EXEC sp_rename {column}, {self.quote_literal(new_name)}, 'COLUMN'"

    def build_create_staging(self, table: TableName, columns: list[str]) -> str:
        return self._build_staging_query(table, columns, f"INTO {self.staging_table} ")

    def build_create_value_staging(self, sql_type: str) -> str:
        return f"CREATE TABLE {self.staging_table} (c0 {sql_type} NULL)"

    def build_joined_update(
        self, table: TableName, assignments: dict[str, str], match: str, condition: str = "1 = 1"
    ) -> str:
        return (
            f"UPDATE t SET {self._build_assignments(assignments)} FROM {self.quote_table(table)} AS t "
            f"JOIN {self.staging_table} AS s ON {match} WHERE {condition}"
        )

    def build_table_update(self, table: TableName, assignments: dict[str, str], condition: str) -> str:
        source = f"{self.quote_table(table)} AS t"
        return f"UPDATE t SET {self._build_assignments(assignments)} FROM {source} WHERE {condition}"

    def build_delete(self, table: TableName, key_columns: list[str]) -> str:
        match = self.build_key_match(key_columns)
        return f"DELETE t FROM {self.quote_table(table)} AS t JOIN {self.staging_table} AS s ON {match}"

    def build_insert(self, table: TableName, columns: list[str], key_count: int = 1, clause: str = "") -> str:
        set_identity_insert = (
            f"IF columnproperty({self._build_table_id(table)}, {self.quote_literal(columns[0])}, 'IsIdentity') = 1 "
            f"SET IDENTITY_INSERT {self.quote_table(table)}"
        )
        insert = super().build_insert(table, columns, key_count)
        return f"{set_identity_insert} ON; {insert}; {set_identity_insert} OFF"

    def _build_table_id(self, table: TableName) -> str:
        return f"object_id({self.quote_literal(self.quote_table(table))})"


TARGET_DIALECTS: dict[str, TargetDialect] = {
    dialect.engine: dialect
    for dialect in (PostgresTarget(), MySQLTarget(), SQLiteTarget(), DuckDBTarget(), SQLServerTarget())
}


def get_target_dialect(dialect: Dialect) -> TargetDialect:
    return TARGET_DIALECTS[dialect.engine]
