"""The interface of a source format, and the `ChangeEvent` that the parse, transform and map steps exchange.

docs/contributing.md describes how to add a format.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Final, Literal, NamedTuple, Protocol

from msgspec import Struct

from scd_stream.config.history import Source
from scd_stream.model.observation import LogPosition
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import SourceMessage
from scd_stream.sources.cells import Cells, Record, RowLayout

Operation = Literal["upsert", "read", "delete", "soft_delete", "truncate"]
"""A `read` is a row of a snapshot. A `soft_delete` is an upsert or a read that a transform turned into a delete."""
ROW_OPERATIONS: Final = frozenset({"upsert", "read"})
APPROXIMATE_TYPES: Final = ("float", "date", "timestamp")
"""The column types to which `ChangeEvent.approximate_cell_mask` applies."""

EventShape = Literal["log_entry", "flat_change", "flat_row"]
"""What a parser's events state, which selects the rules that date and order them.

- `log_entry`: a change from a database's log, with its operation, row images, time and position.
- `flat_change`: one row image of such a change. `event_time` replaces a missing `source.time` value.
- `flat_row`: a row that says nothing of a database's log. `event_time` is only the time of its message.
"""


class MessageKey(NamedTuple):
    """A deserialized Kafka key. It has a schema of its own."""

    schema: ConnectSchema | None
    fields: Record


class ChangeEvent(Struct, gc=False):
    """One change to one source row, independent of the format. Times are microseconds since 1970.

    Only `operation` and a row image are required. The other fields add what the source knows.
    """

    operation: Operation
    after: Cells = ()
    """The new row. Empty for a `delete`."""
    event_time: int | None = None
    position: LogPosition = None
    flags: int = 0
    """Bits of `Observation.flags`."""
    is_typed: bool = False
    """`after` was parsed by the row struct of `build_fast_parser`, and has no `UNCHANGED` cell."""
    before: Cells = ()
    """The previous row. Needed only for a `delete`, for a changed business key, and with MAY_REPEAT."""
    has_before_key: bool = False
    """The business key in `before` is real. For an upsert, it may differ from the one in `after`."""
    has_before_values: bool = False
    """All cells of `before` are real, so that their digest identifies the row."""
    key: MessageKey | None = None
    """The Kafka key of a `delete`. It takes precedence over `before`."""
    commit_time: int | None = None
    """The commit time, or 0 if unknown. Needed only with `source.time`, or where it can be after `event_time`."""
    refined_position: LogPosition = None
    """A more exact position, where stored format 1 recorded `position`."""
    fingerprint: int | None = None
    """A digest of the row images, where several changes of one row can share `position`."""
    approximate_cell_mask: int = 0
    """A bit for each cell of `after` that the change did not set, and that a dump has in another form."""


class ParserContext(NamedTuple):
    source: Source
    layout: RowLayout
    read_key: Callable[[SourceMessage], MessageKey | None]
    """Deserializes the Kafka key. Returns None unless it is an object."""
    from_log: bool
    """Messages come from a topic, so their timestamps and offsets are meaningful."""
    matches_delete_when: Callable[[Cells], bool | None] | None
    """Tests a row for `source.delete_when`, for a parser whose own deletes that setting may mark."""
    needs_before: bool = False
    """Every update must have its `before` image, if the message has one."""


FastParser = Callable[[bytes, SourceMessage, str], ChangeEvent | None]
"""Takes JSON bytes, their message and its origin. Returns None, and never raises, to fall back to `parse`."""


class EventParser(Protocol):
    """Parses the messages of one shape and one schema. It sees the messages of each origin in order."""

    shape: ClassVar[EventShape]
    metadata_fields: ClassVar[Sequence[str]]
    """The row's fields that the parser reads. `context.layout` has a cell for each."""

    def __init__(self, context: ParserContext) -> None: ...

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        """Return the message's events in order, with `UNCHANGED` in place of the format's placeholders.

        A truncate must be the only event of its message. Raises DecodeError, which makes the whole message invalid.
        Raises GuardError if the config must change. Blocks only in `context.read_key`, which may call the schema
        registry.
        """

    def build_fast_parser(self, row_struct: type[Struct]) -> FastParser | None:
        """Optionally build a parser that lets msgspec check types while it parses. Its results must equal `parse`'s.

        `astuple` of a `row_struct` instance gives the row's cells.
        """


class UnwrappedRecord(NamedTuple):
    kind: Literal["envelope", "flat", "control"]
    """A `control` message, such as a heartbeat, is about no row."""
    rows: list[Any]
    """The rows that the message inserts or updates, without metadata fields. One may not be an object."""
    deleted_rows: Sequence[Any] = ()
    """The rows that the message deletes. One may be None, or have only its key."""


class SourceFormat(Protocol):
    """One value of `source.format`. It has no state and does no I/O."""

    name: str
    title: str
    """The name in error messages."""
    parser_type: type[EventParser]
    """The parser of the format's usual messages."""
    tombstone_follows_delete: bool
    """Deletes have events of their own, so a tombstone directly after one is part of that delete."""
    missing_key_remedy: str
    """Ends the error message for a delete without a business key."""

    def select_parser(self, record: Record) -> type[EventParser] | None:
        """Return the parser for `record`, or None for a control message."""

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        """Return the rows of `record` for facts and `init`, or None if it is not recognizably of this format."""

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> LogicalTypeDecoders:
        """Build the decoders of the format's value encodings."""

    def decode_key(self, key: MessageKey, parser_type: type[EventParser]) -> MessageKey:
        """Return a tombstone's Kafka key with the field names of a row. `parser_type` parsed the last message."""

    def is_placeholder(self, value: Any) -> bool:
        """Return whether `value` stands for a value that did not change."""


def replace_placeholders(source_format: SourceFormat, record: Mapping[str, Any], replacement: object) -> Record:
    return {field: replacement if source_format.is_placeholder(value) else value for field, value in record.items()}
