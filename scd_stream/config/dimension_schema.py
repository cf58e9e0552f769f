"""The versioned part of a config, which gives stored state its meaning. Aliases pin the stored field names."""

from typing import Any

from pydantic import Field

from scd_stream.config.base import Duration, Section
from scd_stream.config.columns import Column, Table
from scd_stream.config.history import History, Keys, Source


class SchemaColumn(Section):
    """The column at one index of a row's values. Columns are only appended, so older records stay readable."""

    name: str
    column: Column
    dropped: bool = False
    added_at: int | None = None
    """The time of the migration that added the column, in microseconds. Events up to that time may lack it."""
    unmasked: Column | None = None
    """For a masked column: the settings under which its clear value is read. `column` describes the hash."""
    is_join_key: bool = False
    """The column is `dropped`, so it is not published, but it holds a source field that a join refers by."""

    @property
    def is_read(self) -> bool:
        """Whether the column's value is read from the source row."""
        return self.is_join_key or not (self.dropped or self.column.join)

    @property
    def source_column(self) -> Column:
        return self.unmasked or self.column


class JoinedTable(Section):
    """What the decoders of a joined table need to know of its join."""

    name: str
    has_unique_key: bool
    """Whether `on` includes the primary key, so that no two source rows have the same key."""
    is_child: bool


class JoinSchema(Section):
    table: DimensionSchema
    """The schema of the joined table's own history. It has the same `version` as the dimension's."""
    parent: str | None
    key_indexes: list[int]
    """The columns of the parent, or of the dimension, that refer to `table.business_key`."""
    value_indexes: dict[int, int]
    """For the index of each joined column of the dimension, its index in `table`."""
    dropped: bool = False

    @property
    def is_child(self) -> bool:
        """Whether the table's key is the business key, so that each row is only in the shard of its member."""
        return bool(self.table.joined_table and self.table.joined_table.is_child)


class DimensionSchema(Section):
    """One schema version. Each accepted config change is stored as the next `version`."""

    version: int = Field(alias="number")
    business_key: list[str]
    shards: int
    columns: list[SchemaColumn] = Field(alias="slots")
    """`column.inferred` is in canonical form here."""
    source: Source
    history: History
    table: Table
    keys: Keys
    margin: Duration
    special: dict[int, list[Any]]
    """The canonical values of each special member, keyed by surrogate key."""
    fields: dict[str, Column] = {}
    """How each input of an expression is read, keyed by its name in the expression."""
    hash_key_fingerprint: str | None = None
    """Identifies `source.hash_key`, which is never stored. None if no column is masked."""
    joins: dict[str, JoinSchema] = {}
    """Joins are only appended, each after its parent. A join's position is its number in stored keys."""
    joined_table: JoinedTable | None = None
    """Set only in `JoinSchema.table`."""

    def get_table_schema(self, join: str | None) -> DimensionSchema:
        """Return the schema under which the input of the join `join`, or of the source, is decoded."""
        return self if join is None else self.joins[join].table

    @property
    def column_indexes(self) -> dict[str, int]:
        """The index of each column that is not dropped, keyed by name."""
        return {
            schema_column.name: index for index, schema_column in enumerate(self.columns) if not schema_column.dropped
        }

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True)
