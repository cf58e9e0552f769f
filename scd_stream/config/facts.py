"""The `[facts]` sections."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from scd_stream.config.base import ColumnName, OneOrMany, Section, Topic, suggest_name
from scd_stream.config.columns import MAX_COLUMNS, MAX_PRECISION, Column, ColumnType, TimeUnit

if TYPE_CHECKING:
    from scd_stream.config.model import Config

_MAX_IDENTIFIER_BYTES = 63
"""Postgres truncates a longer name."""


class KeyColumnNames(NamedTuple):
    """The columns that a fact table has for each dimension."""

    key: str
    member: str
    """A digest of the fact's business key."""
    time: str
    """The fact's time, in microseconds."""

    @classmethod
    def from_key(cls, key: str) -> Self:
        return cls(key, f"_{key}_member", f"_{key}_time")


class FactColumn(Section):
    """The settings of one column of a fact table."""

    type: ColumnType = "string"
    """The data type, as for a dimension's column."""
    fields: Annotated[list[str], OneOrMany] = Field(default=[], alias="from")
    """The fact's field to read, as for a dimension's column. The default is the column's name."""
    on_missing: Literal["invalid", "keep", "null"] = "invalid"
    """What happens when a fact lacks the field. `invalid` makes the fact invalid, `keep` keeps the value in the
    table, and `null` stores null."""
    empty_is_null: bool = False
    """Treat the empty string as null."""
    unit: TimeUnit | None = None
    """The unit of a numeric timestamp, when the message has no schema that states it."""
    precision: int | None = Field(default=None, ge=1, le=MAX_PRECISION)
    """The total number of digits of a `decimal` in the table."""
    scale: int | None = Field(default=None, ge=0, le=1000)
    """The number of decimal places. It also decodes a decimal that Debezium sends as base64 without a schema."""
    format: str | None = None
    """A `strptime` pattern for a `date` or `timestamp` that is not in ISO 8601 format."""

    @model_validator(mode="after")
    def _check_as_column(self) -> Self:
        self.to_column("")
        return self

    def to_column(self, name: str) -> Column:
        return Column.model_validate(self.model_dump(by_alias=True) | {"from": self.fields or [name]})


class Fact(Section):
    """A stream or file of facts that refer to members of this dimension. Each fact gets the surrogate key of the row
    that was valid at its time, and an unknown business key creates an inferred member."""

    key: dict[str, str]
    """The fact's field for each business key column, such as `{ id = "customer_id" }`. For a derived column, name
    either the column or all inputs of its expression."""
    time: str | None = None
    """The field that holds the fact's time. The default is the Kafka message timestamp, or the current time for a
    file."""
    topic: Topic | None = None
    """The Kafka topic from which `run` consumes the facts."""
    output: Topic | None = None
    """The topic for the facts with their surrogate keys. The default is `<name>.keyed.<NAME>`."""
    column: str | None = None
    """The name of the field that receives the surrogate key. The default is `table.surrogate_key`."""
    unknown: int | None = None
    """The surrogate key of the special member that a fact with a null business key gets, such as `-1`."""
    infer: bool = True
    """Whether an unknown business key creates an inferred member. With `false`, the fact gets the `unknown` key
    instead."""
    table: str | None = None
    """The fact table that `apply` writes, as `name` or `schema.name` in the database of `[target]`. Dimensions that
    name the same table form a star."""
    primary_key: Annotated[list[str], OneOrMany] = []
    """The columns that identify a row of `table`, such as `["id"]`."""
    columns: dict[ColumnName, FactColumn] = Field(default={}, max_length=MAX_COLUMNS)
    """The columns of `table` besides the surrogate keys, by name. In a star, the table has those of all configs."""

    def get_columns(self, time_unit: TimeUnit | None) -> dict[str, Column]:
        """Return `columns` as a dimension's. The one that reads `time` has `time_unit` by default."""
        columns = {name: column.to_column(name) for name, column in self.columns.items()}
        return columns | {
            name: column.model_copy(update={"unit": column.unit or time_unit})
            for name, column in columns.items()
            if column.type == "timestamp" and self.time in column.fields
        }


def check_facts(config: Config) -> None:
    for name, fact in config.facts.items():
        if set(fact.key) != {field for key in config.business_key for field in config.list_fact_inputs(fact, key)}:
            raise ValueError(
                f"facts.{name}.key: expected a field for each of {config.business_key}, found {list(fact.key)}"
            )
        if not fact.infer and fact.unknown is None:
            raise ValueError(f"facts.{name}: infer = false needs `unknown`, the key of a special member")
        if fact.table:
            _check_dimension(config, name)
            _check_table_columns(config, name)


def _check_dimension(config: Config, name: str) -> None:
    target = config.target
    if not target:
        raise ValueError(f"facts.{name}.table: a fact table is in the dimension's database. Add [target]")
    if target.format != "sql":
        raise ValueError(
            f"facts.{name}.table: facts are re-keyed in the transaction of the dimension's rows, and a commit of "
            f'target.format = "{target.format}" covers one table. Use a SQL target, or consume the keyed topic'
        )
    if config.facts[name].table == target.table:
        raise ValueError(f"facts.{name}.table: {target.table!r} is the dimension's table. Name another")
    has_versions = any(column.scd == 2 for key, column in config.columns.items() if key not in config.business_key)
    if has_versions and not (config.table.valid_from and config.table.valid_to):
        raise ValueError(f"facts.{name}.table: a fact's row is found by table.valid_from and valid_to. Enable both")


def _check_table_columns(config: Config, name: str) -> None:
    fact, key_names = config.facts[name], KeyColumnNames.from_key(config.get_fact_column(name))
    if not fact.primary_key or len(set(fact.primary_key)) < len(fact.primary_key):
        raise ValueError(f'facts.{name}.primary_key: list each column that identifies a fact once, as in ["id"]')
    for column_name in fact.primary_key:
        if column_name not in fact.columns:
            advice = suggest_name(column_name, list(fact.columns)) if fact.columns else "Add it."
            raise ValueError(f"facts.{name}.primary_key: {column_name!r} is not in facts.{name}.columns. {advice}")
    for column_name, count in Counter(column_name.lower() for column_name in (*fact.columns, *key_names)).items():
        if count > 1:
            raise ValueError(f"facts.{name}: {column_name!r} names two columns, counting `column`. Rename one")
    if len(key_names.member.encode()) > _MAX_IDENTIFIER_BYTES:
        raise ValueError(f"facts.{name}.column: {key_names.member!r} exceeds {_MAX_IDENTIFIER_BYTES} bytes. Shorten it")
    masked_keys = (key for key in config.business_key if config.columns[key].mask)
    masked_fields = {fact.key[field] for key in masked_keys for field in config.list_fact_inputs(fact, key)}
    for column_name, column in fact.get_columns(None).items():
        if not masked_fields.isdisjoint(column.fields):
            raise ValueError(f"facts.{name}.columns.{column_name}: it would store a masked business key. Remove it")
