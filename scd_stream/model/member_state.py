"""The stored state of a member. These structs are the stored format: only append fields, with defaults."""

from typing import Any, Final

from msgspec import Struct, field

from scd_stream.model.observation import MIN_TIME, LogPosition, Observation, Values

FIRST_ROW_FLAG: Final = 1  # The member's first row, whose published start is `history.first_start`.
INFERRED_FLAG: Final = 2
IMPORTED_FLAG: Final = 4  # An imported row never merges with the previous row.
SPECIAL_FLAG: Final = 8
PINNED_FLAG: Final = 16  # The row differs from the previous row in an erased column, so they never merge.


class AuditValues(Struct, array_like=True, frozen=True, gc=False):
    version: int | None = None
    added_at: int | None = None
    changed_at: int | None = None
    overwritten_at: int | None = None
    versioned_at: int | None = None
    reason: str | None = None


class Row(Struct, array_like=True, omit_defaults=True, gc=False):
    """One version, valid in [start, end). It is current while `end` is None."""

    surrogate_key: int
    start: int
    end: int | None
    values: Values
    flags: int = 0
    closing_schema_version: int = 0
    """The schema version that closed the row. Its `frozen_mask` protects columns from later overwrites."""
    audit: AuditValues | None = None
    """None unless the table has audit columns."""


class Handover(Struct, array_like=True, frozen=True, gc=False):
    """The latest insert of a source row at the member's business key, kept while it can cancel a delete."""

    commit_time: int
    position: LogPosition
    displaced: tuple[Values, ...]
    """The source rows that held the key at that commit, and whose deletes have not arrived."""
    successor: Values | None = None
    """The inserted row, while the fold shows a displaced row that `source.time` dates after it."""


class JoinState(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """How far the fold has applied the changes of the rows that the member refers to."""

    time: int
    schema_version: int
    values: Values | None = None
    """The joined columns' values at `time`, if they differ from those of the last row."""
    is_imported: bool = False
    """The values are those of an imported row, and not the result of a lookup."""


class FoldState(Struct, array_like=True, omit_defaults=True, gc=False):
    """All state that the fold carries from one observation to the next."""

    rows: list[Row] = []
    """The last two rows. No later observation can change the bounds of earlier rows."""
    is_present: bool = False
    """Whether the member exists in the source."""
    time: int = MIN_TIME
    event_time: int = MIN_TIME
    """The time of the latest change event. A snapshot within `snapshot.margin` after it is not applied."""
    overwritten_values: dict[int, Any] = {}
    """By column index, the latest value that overwrote all versions."""
    source_values: Values | None = None
    """The source's latest values, if they differ from those of the last row."""
    overwrite_time: int | None = None
    initialized_mask: int = 0
    """A bit for each column of `ColumnPlan.lazy_init_mask` that has had its first value."""
    handover: Handover | None = None
    joined: JoinState | None = None


class FoldCheckpoint(Struct, array_like=True, gc=False):
    """The state of the fold at the boundary between two pages of observations."""

    state: FoldState
    pending: Observation | None = None


class PageListHeader(Struct, array_like=True, omit_defaults=True, gc=False):
    """Describes a list whose older entries are in pages. Its tail is in `MemberState`."""

    tail_start_time: int = MIN_TIME
    """Entries from this time on are in the tail."""
    page_count: int = 0
    """The number of page numbers allocated so far."""


class LogCursor(Struct, array_like=True, omit_defaults=True, gc=False):
    """The progress of the live stream, or of one replay, through a member's log events."""

    time: int = MIN_TIME
    position: LogPosition = None
    origin: str = ""
    """`time`, `position` and `origin` are those of the last change that was read in log order."""
    approximate_time: int = MIN_TIME
    """The latest time of a snapshot read or a tombstone, which a later event may move back."""
    origins_awaiting_tombstone: tuple[str, ...] = ()
    """The origins whose last event was a delete, so that a tombstone may follow."""
    replay_id: str = ""
    tie_count: int = 0
    """The number of stored events with this time and position that the replay has passed."""
    redelivery: tuple[int, LogPosition, int] | None = None
    """While the events of one position are redelivered: their time, their position and the index of the next."""
    redelivery_start: int = 0
    """The index at which `redelivery` began."""


class MemberState(Struct, array_like=True, omit_defaults=True, gc=False):
    """A member's root record. Applying an observation in time order reads no other record."""

    ordinal: int
    """The member's index within its shard, and so its bit in a snapshot's bitmap of seen members."""
    schema_version: int
    fold_state: FoldState
    log: list[bytes] = []
    """The tail of the observation log. With the other `log_` fields, it is a `LogSegment`."""
    older_rows: list[Row] = []
    """The tail of the rows that are not in `fold_state`, sorted by start."""
    last_time: int = MIN_TIME
    """The time of the last stored observation."""
    stream_cursor: LogCursor | None = None
    max_source_time: int = MIN_TIME
    max_position: LogPosition = None
    """`(max_source_time, max_position)` is an upper bound for all stored log events."""
    log_header: PageListHeader | None = None
    row_header: PageListHeader | None = None
    has_moved_events: bool = False
    """Whether any log event is stored at a time other than its source time."""
    removed_at: int | None = None
    """The time of the last delete under `on_delete = "remove"`."""
    has_log_delete: bool = False
    replay_cursor: LogCursor | None = None
    compacted_until: int = MIN_TIME
    """Events before this time that changed nothing have been dropped, under `history.repair_window`."""
    log_origin: str = ""
    log_values: Values = ()
    log_size: int = 0
    packed_rows: list[bytes] = []
    """In a collapsed state, all rows but the last. See `member_codec`."""
    packed_fold_count: int = 0
    cursor_origin: str = ""
    """If set, `stream_cursor` is None and stands for a cursor at `max_source_time`, `max_position` and this origin."""


class RowChange(Struct, gc=False):
    """One output message. `row` is mutable, so copy it before the next observation is applied."""

    output: str
    row: Row
    reason: str
    changed_mask: int = field(default=0, name="changed")
    """A bit for each changed column."""
    previous_row: Row | None = field(default=None, name="before")
    """For the `corrected` output: the row before the change."""
    removed: bool = False
