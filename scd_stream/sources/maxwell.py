"""`source.format = "maxwell"`: the JSON of Maxwell's daemon, with one MySQL row in each message."""

from collections.abc import Sequence
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct

from scd_stream.config import Column
from scd_stream.config.history import Source
from scd_stream.model.observation import ARRIVAL_POSITION
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import SourceMessage
from scd_stream.sources.base import ChangeEvent, EventParser, UnwrappedRecord
from scd_stream.sources.cells import Record
from scd_stream.sources.change_log import ChangeLogFormat, ChangeLogParser, Count, LogEntry, convert_message
from scd_stream.values.converters import Converter

_ROW_TYPES: Final = ("insert", "update", "delete", "bootstrap-insert")
_CONTROL_TYPES: Final = (
    "bootstrap-start",
    "bootstrap-complete",
    *(f"{subject}-{action}" for subject in ("database", "table") for action in ("create", "alter", "drop")),
)


class _Message(Struct, gc=False):
    type: Literal["insert", "update", "delete", "bootstrap-insert"]
    ts: Count
    data: dict[str, Any]
    old: dict[str, Any] | None = None
    """The previous values of the fields that an update changed."""
    database: str = ""
    table: str = ""
    position: Annotated[str, Meta(max_length=512, pattern=r":\d+$")] | None = None
    xid: int | None = None
    xoffset: int | None = None
    commit: bool = False
    """Marks the transaction's last row, which has no `xoffset`."""

    def get_log_entry(self) -> LogEntry:
        # `xid` is assigned when a transaction starts, so it is not in the order of the commits.
        position = ARRIVAL_POSITION
        if self.position:
            file_name, _, offset = self.position.rpartition(":")
            position = f"{file_name.rpartition('.')[2]:0>10}:{offset:0>12}"
        is_unique = self.xid is not None and (self.commit or self.xoffset is not None)
        return LogEntry(self.ts * 1_000_000, position, (self.xid, self.xoffset, self.commit), is_unique)


class MaxwellParser(ChangeLogParser):
    has_binlog_floats = True

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        change = convert_message(record, _Message, MaxwellFormat.title)
        if not self._is_selected(f"{change.database}.{change.table}", origin):
            return ()
        row, old, entry = change.data, change.old or {}, change.get_log_entry()
        if change.type == "delete":
            return (self._build_event("delete", row, None, entry),)
        if change.type == "update":
            # With output_nulls=false, a field that became null is only in `old`.
            return (self._build_event("update", row | old, dict.fromkeys(old) | row, entry),)
        return (self._build_event("insert" if change.type == "insert" else "read", None, row, entry),)


class _MaxwellDecoders(LogicalTypeDecoders):
    def build_decoder(self, field: str, column: Column) -> Converter | None:
        return _decode_set if column.type == "string" else None


def _decode_set(value: Any) -> Any:
    """Format a SET as MySQL does. Maxwell sends it as an array."""
    return ",".join(value) if type(value) is list and all(type(item) is str for item in value) else value


class MaxwellFormat(ChangeLogFormat):
    name = "maxwell"
    title = "Maxwell"
    parser_type: type[EventParser] = MaxwellParser
    missing_key_remedy = "Set MySQL's binlog_row_image to FULL."

    def select_parser(self, record: Record) -> type[EventParser] | None:
        return None if record.get("type") in _CONTROL_TYPES else MaxwellParser

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        if "database" not in record or type(record.get("ts")) is not int:
            return None
        if record.get("type") in _ROW_TYPES and type(record.get("data")) is dict:
            rows, is_delete = [record["data"]], record["type"] == "delete"
            return UnwrappedRecord("envelope", [], rows) if is_delete else UnwrappedRecord("envelope", rows)
        return UnwrappedRecord("control", []) if record.get("type") in _CONTROL_TYPES else None

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> LogicalTypeDecoders:
        return _MaxwellDecoders()
