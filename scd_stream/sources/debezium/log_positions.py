"""The log positions and commit times in a Debezium envelope's `source`."""

from collections.abc import Callable
from operator import eq, ge
from typing import Annotated, Any
from zlib import crc32

from msgspec import Meta, Struct, field

from scd_stream.model.observation import LogPosition
from scd_stream.values.scalars import MAX_INT

Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
Label = Annotated[str, Meta(max_length=512)]
_ROW_DIGITS = 8


class SourceInfo(Struct, gc=False):
    """The envelope's `source`: where and when the database logged the change."""

    ts_ms: int | None = None
    ts_us: int | None = None
    lsn: Count | Label | None = None
    file: Label | None = None
    pos: Count | None = None
    row: Count | None = None
    commit_lsn: Label | None = None
    change_lsn: Label | None = None
    event_serial_no: Count | None = None
    command_id: int | None = None
    commit_scn: Count | Label | None = None
    scn: Count | Label | None = None
    commit_ts_ms: int | None = None
    tx_seq: int | None = field(default=None, name="txSeq")
    rs_id: Label | None = None
    ssn: int | None = None

    def get_position(self) -> LogPosition:
        """Return the position as stored format 1 recorded it."""
        if type(self.lsn) is int:
            return self.lsn
        if self.file and self.pos is not None:
            return f"{self.file.rpartition('.')[2]:0>10}.{self.pos:012}.{self.row or 0:08}"
        if self.commit_lsn:  # Fixed-width hex already.
            return f"{self.commit_lsn}.{self.change_lsn or ''}.{self.event_serial_no or 0:08}"
        return f"{self.commit_scn or self.scn:0>20}.{self.scn:0>20}" if self.scn else None

    def refine_position(self, position: LogPosition) -> LogPosition:
        """Append to `position` the fields that order the events of one transaction on SQL Server and Oracle."""
        if self.commit_lsn and self.command_id is not None:
            return f"{self.commit_lsn}.{self.command_id:010}.{self.change_lsn or ''}.{self.event_serial_no or 0:08}"
        if self.scn and (self.tx_seq or self.rs_id):
            return f"{position}.{self.tx_seq or 0:010}.{(self.rs_id or '').strip()}.{self.ssn or 0:010}"
        return position

    def can_share_position(self) -> bool:
        """Return whether even the refined position may be that of several changes to one row."""
        return bool(self.file or (self.scn and not (self.tx_seq or self.rs_id)))

    def compute_fingerprint(self, before: object, after: object) -> int | None:
        """Digest both row images, or return None if the position identifies the event."""
        return crc32(repr((before, after)).encode()) if self.can_share_position() else None

    def get_commit_time(self) -> int:
        """Return microseconds, or 0 if unknown. Oracle's `ts_ms` is the time of the change, not of the commit."""
        return (self.commit_ts_ms or 0) * 1000 or self.ts_us or (self.ts_ms or 0) * 1000


class RepeatDetector:
    """Finds the events that can share their position with an earlier one, so that only those pay for the check."""

    def __init__(self) -> None:
        self.previous_positions: dict[str, LogPosition] = {}

    def may_any_repeat(self, positions: list[LogPosition], origin: str) -> bool:
        """Return False only if `may_repeat` would for each of `positions` in turn. It changes no state."""
        previous_positions = [self.previous_positions.get(origin), *positions[:-1]]
        types = set(map(type, [previous_positions[0], *positions]))
        if types != {int} and types != {str}:
            return True
        is_repeat: Callable[[Any, Any], bool] = eq if int in types else ge
        return any(map(is_repeat, previous_positions, positions, strict=True))

    def may_repeat(self, source: SourceInfo, position: LogPosition, origin: str) -> bool:
        previous = self.previous_positions.get(origin)
        self.previous_positions[origin] = position
        if type(position) is not str or type(previous) is int:
            return previous is None or previous == position
        if type(previous) is str and position > previous:
            return False
        if source.file:
            # Row numbers restart within a compressed transaction, and its start may not have been read.
            prefix = position[:-_ROW_DIGITS]
            self.previous_positions[origin] = previous if str(previous).startswith(prefix) else f"{prefix}~"
        return True
