"""The settings of the dimension's data columns and metadata columns."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from scd_stream.config.base import ColumnName, OneOrMany, Section

ColumnType = Literal["string", "int", "float", "decimal", "bool", "date", "timestamp", "uuid", "bytes", "json"]
TimeUnit = Literal["s", "ms", "us", "ns"]
Flag = bool | int | str
MAX_COLUMNS = 1000
MAX_PRECISION = 38
"""The limit of Iceberg, Delta, DuckDB and SQL Server."""


class Column(Section):
    """The settings of one column. Each can also be set for all columns in `[column_defaults]`."""

    type: ColumnType = "string"
    """The data type, which determines how values are parsed and compared."""
    scd: Literal[0, 1, 2, 3] = 2
    """What a change of the value does. Type 2 closes the current row and adds a new version. Type 1 overwrites the
    value. Type 0 keeps the earliest value that is not null. Type 3 holds the value that the source field had before
    its latest change."""
    fields: Annotated[list[str], OneOrMany] = Field(default=[], alias="from")
    """The source field to read. The default is the column's name. With a list, such as `["town", "city"]`, the first
    field that is present is used. `"address.city"` is the field with exactly that name, or else a nested field. A
    type 3 column names the field or the derived column that it tracks: `city_was = { scd = 3, from = "city" }`."""
    join: str | None = None
    """The name of the joined table whose fields `from` or `expr` reads. By default they read the source row."""
    expr: str | None = None
    """A SQL expression over source fields that computes the value, such as `"lower(email)"`. Without `type`, the
    column has the type of the expression."""
    mask: Literal["hash"] | None = None
    """`hash` publishes the hex HMAC-SHA-256 of the value under `source.hash_key`, as a string. The clear value is
    stored nowhere."""
    overwrite: Literal["all", "current"] = "all"
    """Whether a type 1 or type 3 change overwrites all versions of the member, or only the current one."""
    on_change: Literal["ignore", "report", "reject", "halt"] = "ignore"
    """What happens when a type 0 value changes. `ignore` keeps the old value silently. `report` also publishes the
    event to `invalid`, and applies its other columns. `reject` makes the whole event invalid. `halt` stops the
    member's shard until you change this setting."""
    on_null: Literal["null", "keep", "invalid"] = "null"
    """What a null in the source field does. `null` stores it, `keep` keeps the previous value, and `invalid` makes
    the event invalid."""
    on_missing: Literal["invalid", "keep", "null"] = "invalid"
    """What happens when an event lacks the source field. `invalid` makes the event invalid, `keep` keeps the
    previous value, and `null` stores null. Use `keep` for a source that sends only the changed fields."""
    inferred: Any = None
    """The column's value in the placeholder row of an inferred member, such as `"Unknown"`."""
    ignore_case: bool = False
    """Compare values without regard to letter case, so that `Oslo` to `OSLO` is not a change. In a business key,
    both identify the same member."""
    trim: bool = False
    """Compare values without their leading and trailing spaces, so that `"Oslo"` to `"Oslo "` is not a change. In a
    business key, both identify the same member."""
    empty_is_null: bool = False
    """Treat the empty string as null."""
    unit: TimeUnit | None = None
    """The unit of a numeric timestamp, when the message has no schema that states it. With `"ms"`, 1704067200000 is
    2024-01-01T00:00:00Z."""
    precision: int | None = Field(default=None, ge=1, le=MAX_PRECISION)
    """The total number of digits of a `decimal` in target tables and Parquet exports. With `precision = 12` and
    `scale = 2`, its type there is `decimal(12,2)`. A value that does not fit stops the write, and is never rounded."""
    scale: int | None = Field(default=None, ge=0, le=1000)
    """The number of decimal places. With `precision`, the default is 0. It also decodes a decimal that Debezium sends
    as base64 without a schema: with `scale = 2`, `"MDk="` is 123.45."""
    format: str | None = None
    """A `strptime` pattern for a `date` or `timestamp` that is not in ISO 8601 format, such as `"%d/%m/%y"`."""

    @field_validator("scd", mode="before")
    @classmethod
    def _parse_scd_string(cls, scd: Any) -> Any:
        """Accept a digit as a string, which is how an environment variable supplies it."""
        return int(scd) if scd in ("0", "1", "2", "3") else scd

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.precision and (self.scale or 0) > self.precision:
            raise ValueError(
                f"scale = {self.scale} exceeds precision = {self.precision}, which counts all digits. Raise precision"
            )
        return self


class SourceField(Section):
    """How to read a source field that expressions use and that no column publishes unchanged."""

    type: ColumnType = "string"
    """The data type that the field has in expressions."""
    on_missing: Literal["invalid", "keep", "null"] = "invalid"
    """What happens when an event lacks the field. `invalid` makes the event invalid, `keep` keeps the previous value
    of the columns that are derived from it, and `null` reads it as null."""
    trim: bool = False
    """With `empty_is_null`, treat a string of spaces as null too."""
    empty_is_null: bool = False
    """Treat the empty string as null."""
    unit: TimeUnit | None = None
    """The unit of a numeric timestamp, as for a column."""
    scale: int | None = Field(default=None, ge=0, le=1000)
    """The number of decimal places of a base64 decimal without a schema, as for a column."""
    format: str | None = None
    """A `strptime` pattern for a `date` or `timestamp`, as for a column."""


class Table(Section):
    """The names and values of the metadata columns, which scd-stream adds to each row. The audit columns, from
    `version` to `reason`, exist only if you name them."""

    surrogate_key: ColumnName = "surrogate_key"
    """The name of the surrogate key column."""
    valid_from: ColumnName | Literal[False] = "valid_from"
    """The name of the column that holds the start of a row's validity. `false` omits the column."""
    valid_to: ColumnName | Literal[False] = "valid_to"
    """The name of the column that holds the end of a row's validity. `false` omits the column."""
    is_current: ColumnName | Literal[False] = "is_current"
    """The name of the column that flags a member's current row. `false` omits the column."""
    is_inferred: ColumnName | Literal[False] = "is_inferred"
    """The name of the column that flags the placeholder row of an inferred member. `false` omits the column."""
    current_values: tuple[Flag, Flag] = (True, False)
    """The values of the current flag for a current row and for a closed row, such as `["Y", "N"]`."""
    inferred_values: tuple[Flag, Flag] = (True, False)
    """The values of the inferred flag for an inferred row and for any other row, such as `[1, 0]`."""
    version: ColumnName | None = None
    """The name of a column that numbers a member's rows from 1. A row with a zero-length interval has 0."""
    row_added: ColumnName | None = None
    """The name of a column that holds the time of the event or snapshot that created the row."""
    last_changed: ColumnName | None = None
    """The name of a column that holds the time of the latest event or snapshot that created, overwrote or closed the
    row."""
    scd1_updated: ColumnName | None = None
    """The name of a column that holds the time of the row's latest overwrite."""
    scd2_changed: ColumnName | None = None
    """The name of a column that holds the time of the latest type 2 change or delete that opened or closed the row."""
    reason: ColumnName | None = None
    """The name of a column that says why the row was created: `new`, `returned`, `inferred`, `special`, `imported`,
    or a list of changed columns such as `changed: city`."""

    @field_validator("valid_from", "valid_to", "is_current", "is_inferred", mode="before")
    @classmethod
    def _parse_false_string(cls, name: Any) -> Any:
        """Accept "false" as a string, which is how an environment variable supplies it."""
        return False if isinstance(name, str) and name.lower() == "false" else name

    @field_validator("current_values", "inferred_values")
    @classmethod
    def _validate_flag_values(cls, values: tuple[Flag, Flag]) -> tuple[Flag, Flag]:
        if values[0] == values[1] or type(values[0]) is not type(values[1]):
            raise ValueError(f"{list(values)} must be two different values of one type, such as ['Y', 'N']")
        return values

    def get_column_names(self) -> dict[str, str]:
        """Return the names of the enabled metadata columns, keyed by role."""
        return {role: name for role, name in self if isinstance(name, str)}

    @property
    def has_audit_columns(self) -> bool:
        return any((self.version, self.row_added, self.last_changed, self.scd1_updated, self.scd2_changed, self.reason))
