"""The stored progress of a change to one member that spans several commits. Only add fields, with defaults."""

from msgspec import Struct, field

from scd_stream.model.member_state import FoldState, Row
from scd_stream.model.observation import MAX_TIME, MIN_TIME, Observation
from scd_stream.model.pages import LogPage
from scd_stream.model.table_event import TableEvent


class Continuation(Struct, gc=False):
    """The point at which a refold paused. The pages before it are already rewritten."""

    remaining_pages: int
    old_page: LogPage
    """The old version of the last rewritten page, without its entries."""
    old_table_events: list[TableEvent] = field(name="old_marks")
    last_edited_time: int = field(name="last")
    is_exhaustive: bool


class Rewrite(Struct, gc=False):
    """The progress of a `Rewriter` change."""

    member: bytes
    cause: Observation | None = None
    table_events: list[TableEvent] = field(default_factory=list, name="marks")
    republishes: bool = False
    """Whether every row is published, as after a migration."""
    overwritten_slots: int = 0
    """For an in-order overwrite, which has no first pass: a bit for each overwritten column."""
    continuation: Continuation | None = None
    """Set while the first pass is in progress."""
    state: FoldState | None = None
    """`state`, `start`, `times` and `removed_at` are the `RefoldResult` of the first pass so far."""
    start: int = MIN_TIME
    times: tuple[int, int] = (MAX_TIME, MAX_TIME)
    removed_at: int | None = None
    spool: tuple[int, int] = (0, 0)
    """The half-open range of the numbers of the spooled row lists."""
    next_start: int = MIN_TIME
    """The second pass has finished the rows that start before this time."""
    previous_row: Row | None = None
    """The last spooled row that the second pass has finished."""
    erased_mask: int | None = None
    """With `republishes`, after an erasure: a bit for each erased column."""
