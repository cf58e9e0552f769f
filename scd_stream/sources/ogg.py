"""`source.format = "ogg"`: the operations that Oracle GoldenGate's JSON formatter writes."""

from collections.abc import Sequence
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct

from scd_stream.serializers.message import DecodeError, SourceMessage
from scd_stream.sources.base import ChangeEvent, EventParser, UnwrappedRecord
from scd_stream.sources.cells import Record
from scd_stream.sources.change_log import ChangeLogFormat, ChangeLogParser, Count, LogEntry, convert_message

_POSITION_DIGITS: Final = 32
_REMEDY: Final = "Check source.format, and that the formatter's metaColumnsTemplate has op_type, op_ts and pos."


class _Message(Struct, gc=False):
    op_type: Literal["I", "U", "D", "T"]
    op_ts: str
    """The commit time. `current_ts` is the formatter's clock, which differs in a redelivery."""
    pos: Count | Annotated[str, Meta(max_length=_POSITION_DIGITS)] | None = None
    """The trail file's number and the offset in it."""
    table: str = ""
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None


class GoldenGateParser(ChangeLogParser):
    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        change = convert_message(record, _Message, GoldenGateFormat.title, _REMEDY)
        if not self._is_selected(change.table, origin):
            return ()
        entry = LogEntry(self._parse_time("op_ts", change.op_ts))
        if str(change.pos).isdecimal():
            entry = LogEntry(entry.time, f"{change.pos:0>{_POSITION_DIGITS}}", None, is_unique=True)
        if change.op_type == "T":
            return (ChangeEvent("truncate", (), entry.time, entry.position),)
        image_name, image = ("before", change.before) if change.op_type == "D" else ("after", change.after)
        if image is None:
            problem = f"the op_type {change.op_type} has no `{image_name}`."
            raise DecodeError("unreadable", f"{problem} Set the handler's format to json, without flattening.")
        if change.op_type == "D":
            return (self._build_event("delete", image, None, entry),)
        if change.op_type == "I":
            return (self._build_event("insert", None, image, entry),)
        return (self._build_event("update", change.before, _merge_images(change.before, image), entry),)


def _merge_images(before: Any, after: Any) -> Any:
    """A compressed update omits from `after` the fields that did not change."""
    return before | after if type(before) is dict and type(after) is dict else after


class GoldenGateFormat(ChangeLogFormat):
    name = "ogg"
    title = "GoldenGate"
    parser_type: type[EventParser] = GoldenGateParser
    missing_key_remedy = "Log the columns with ADD TRANDATA ALLCOLS, and set NOCOMPRESSDELETES in the Extract."

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        if "op_type" not in record or "op_ts" not in record:
            return None
        if record["op_type"] != "T" and "before" not in record and "after" not in record:
            return None  # The row formatter's messages are plain rows.
        if record["op_type"] == "D":
            return UnwrappedRecord("envelope", [], [record.get("before")])
        after = record.get("after") if record["op_type"] in ("I", "U") else None
        return UnwrappedRecord("envelope", [] if after is None else [_merge_images(record.get("before"), after)])
