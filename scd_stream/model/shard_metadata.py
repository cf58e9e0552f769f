"""A shard's persistent state apart from its members. It is stored: only add fields, with defaults."""

from typing import Literal

from msgspec import Struct, field

from scd_stream.model.counters import Counts, ShardCounters
from scd_stream.model.observation import MIN_TIME
from scd_stream.model.rewrite_state import Rewrite
from scd_stream.model.shard_records import ColumnDrift
from scd_stream.model.table_event import TableEvent


class DeferralState(Struct):
    """The progress of one snapshot's deferred rows."""

    first_chunk: int = 0
    next_chunk: int = 0
    row_count: int = 0
    """The rows that are stored and not yet taken."""
    member_count: int = 0
    changes: dict[str, ColumnDrift] = {}
    """By column name."""


class CauseCount(Struct):
    """Stored in `ShardMetadata` and in a control record: only add fields, with defaults."""

    count: int
    first_time: int
    last_time: int


CauseCounts = dict[str, CauseCount]
"""By reason and column."""


class MemberScan(Struct):
    """The progress of a resumable scan over all members."""

    purpose: Literal["count", "mark", "rebuild", "refold"]
    """`count` counts the deletable members, `mark` applies `table_event`, and `rebuild` follows a migration.

    `refold` follows a migration that adds a join or a joined column, and publishes only the rows that change.
    """
    job_id: str = field(name="job")
    table_event: TableEvent | None = field(default=None, name="mark")
    next_ordinal: int = field(default=0, name="next_member")


class PendingChange(Struct):
    """A large change to one member that spans several commits, and how to count it at its end."""

    rewrite: Rewrite
    input_count: int | None
    """The increment of its outcome's count. None if it has no outcome of its own."""
    is_drift: bool
    """Whether the member counts as drifted if a row changes."""
    outcome: str | None = None
    """The output of the last message so far, or for an overwrite in order that of its first step."""
    job_id: str = field(default="", name="job")


class ShardMetadata(Struct):
    totals: ShardCounters
    format: int
    position: int = 0
    """The offset of the next record to read."""
    sequence: int = 0
    """The last `_seq`."""
    cutover: int = MIN_TIME
    counts: dict[str, Counts] = {}
    """By job, and under "" for the stream since its last statistics."""
    counting_since: int | None = None
    snapshots: dict[str, TableEvent] = {}
    """The snapshots in progress, by job id."""
    scan: MemberScan | None = field(default=None, name="sweep")
    queue: tuple[int, int] = (0, 0)
    """`PendingQueue.bounds`."""
    halt_reason: str | None = field(default=None, name="halted")
    deferrals: dict[str, DeferralState] = {}
    """By snapshot job."""
    invalid_causes: CauseCounts = {}
    pending_change: PendingChange | None = None

    @property
    def has_work(self) -> bool:
        return self.pending_change is not None or self.scan is not None or self.queue[0] != self.queue[1]
