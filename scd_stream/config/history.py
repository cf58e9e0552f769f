"""The `[source]`, `[history]`, `[keys]` and `[[special]]` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, field_validator

from scd_stream.config.base import LocalPath, OneOrMany, PositiveDuration, Section, Timestamp, Topic, Zone
from scd_stream.config.columns import TimeUnit

SourceFormatName = Literal["debezium", "maxwell", "canal", "ogg", "dms", "rows"]


class Source(Section):
    """Where change events come from, and how they are parsed."""

    format: SourceFormatName = "rows"
    """The format of the events. `debezium` reads Debezium change events, with their envelope or flattened. `maxwell`,
    `canal`, `ogg` and `dms` read the JSON of Maxwell, Canal, Oracle GoldenGate and AWS DMS. `rows` reads plain records
    with one field for each column."""
    topics: Annotated[list[Topic], OneOrMany] = []
    """The Kafka topics that `run` consumes."""
    tables: Annotated[list[str], OneOrMany] = []
    """The source tables to read from a topic that has several, such as `["shop.customers"]`. `*` matches any text. It
    applies to the formats `maxwell`, `canal`, `ogg` and `dms`."""
    time: str | None = None
    """The field that holds the event time, such as `"updated_at"`. The default is the commit time for change
    events, and the Kafka message timestamp for rows."""
    time_unit: TimeUnit | None = None
    """The unit of a number in the `time` field, when the message has no schema that states it. With `"ms"`,
    1704067200000 is 2024-01-01T00:00:00Z."""
    sequence: str | list[str] | None = None
    """The field that orders a member's events when they have the same time, such as `"lsn"`. A list of fields, such
    as `["lsn", "serial"]`, is compared in order."""
    sequence_as_text: bool = False
    """Compare `sequence` values as text even if they look like numbers or timestamps. Set it for hexadecimal values,
    where `0010` would otherwise be read as ten."""
    timezone: Zone = "UTC"
    """The time zone of source timestamps that have no UTC offset, such as `"Europe/Zurich"`."""
    decimals: Literal["base64", "text"] = "base64"
    """How Debezium encodes decimals in messages without a schema. Use `text` if the connector has
    `decimal.handling.mode=string`."""
    filter: str | None = None
    """A SQL condition, such as `"not is_test"`. A row for which it is not true counts as absent from the source, so
    a member whose row leaves the filter is deleted."""
    skip_when: str | None = None
    """A SQL condition, such as `"_change_type = 'update_preimage'"`. An input for which it is true is counted as
    ignored, and has no effect."""
    delete_when: dict[str, Any] | str = {}
    """What marks an event as a delete: a SQL condition such as `"deleted_at is not null"`, or field values such as
    `{ op = "DELETE" }`, or `{ op = ["D", "DELETE"] }` for alternatives. A snapshot row that matches counts as
    absent."""
    truncate_when: dict[str, Any] = {}
    """The field values that mark an event as a truncate of the source table, such as `{ op = "TRUNCATE" }`. It
    applies only to `format = "rows"`."""
    max_invalid: float = Field(default=0.5, ge=0, le=1)
    """The fraction of 1,000 consecutive events that may be invalid. Above it, consumption stops with exit code 3. 1
    disables the check."""
    hash_key: SecretStr | None = Field(default=None, min_length=1)
    """The secret key of the columns with `mask = "hash"`, such as `{ env = "HASH_KEY" }`. It cannot be changed
    later."""

    @field_validator("sequence")
    @classmethod
    def _unwrap_single_field(cls, sequence: str | list[str] | None) -> str | list[str] | None:
        """`["lsn"]` and `"lsn"` are one schema version."""
        return next(iter(sequence), None) if isinstance(sequence, list) and len(sequence) < 2 else sequence

    @property
    def sequence_fields(self) -> list[str]:
        return self.sequence if isinstance(self.sequence, list) else list(filter(None, [self.sequence]))


class History(Section):
    """How the validity intervals of rows are computed, and what a delete does."""

    granularity: PositiveDuration = "microsecond"
    """The precision to which the start and end of a row are truncated: `microsecond`, `millisecond`, `second`,
    `minute`, `hour`, `day`, or a duration such as `10ms`. With `day`, a change at 09:30 starts its row at 00:00."""
    timezone: Zone = "UTC"
    """The time zone in which a day begins, such as `"Europe/Zurich"`."""
    first_start: Timestamp | None = None
    """The start of every member's first row, such as `1900-01-01`, so that older facts find a row too. It does not
    apply to imported rows, or if the first event is earlier. By default the first row starts at the first event."""
    open_end: Timestamp | None = None
    """The end that a current row shows, such as `9999-12-31`. The default is null."""
    end: Literal["exclusive", "inclusive"] = "exclusive"
    """Whether a closed row's end is `exclusive`, equal to the next row's start, or `inclusive`, one unit of
    `granularity` earlier. With `inclusive` and `day`, a row that is replaced on 1 April ends on 31 March."""
    repair_window: PositiveDuration | None = None
    """How late an event may arrive, measured back from the member's newest observation. With `"30d"`, stored events
    that changed nothing are discarded after 30 days, and an event that arrives for the discarded period is invalid.
    By default all events are kept."""
    on_delete: Literal["expire", "remove", "ignore"] = "expire"
    """What a delete does. `expire` closes the member's current row, `remove` removes all of its rows, and `ignore`
    does nothing."""


class Keys(Section):
    """How surrogate keys are assigned. They are unique integers, but they are not consecutive."""

    start: int = Field(default=1, ge=-(2**62), le=2**62)
    """The lowest surrogate key to assign."""


class Special(Section):
    """A special member: one row with a fixed surrogate key, such as the "Unknown" member with key -1. Repeat the
    section for each one."""

    surrogate_key: int | None = Field(default=None, ge=-(2**62), le=2**62)
    """The member's surrogate key. No other row gets it."""
    values: dict[str, Any] = {}
    """The member's values by column, such as `{ name = "Unknown" }`. Omitted columns are null."""
    file: LocalPath | None = None
    """A file of special members, instead of `surrogate_key` and `values`. It must have the surrogate key column."""
