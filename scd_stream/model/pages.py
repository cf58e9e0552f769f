"""The stored pages of a member's observation log and older rows. Only append fields, with defaults."""

from msgspec import Struct

from scd_stream.model.member_state import FoldCheckpoint, Row
from scd_stream.model.observation import LogPosition, Values


class Page(Struct, array_like=True, gc=False):
    start_time: int
    """The page holds the entries from this time to the next page's `start_time`."""
    schema_version: int


class TieSummary(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """Summarizes the observations of one instant up to a page boundary, for binary search by position."""

    max_position: LogPosition = None
    count: int = 0
    """The number of UPSERT and DELETE events that have `max_position`."""
    is_unsorted: bool = False
    """False only if they are all change events, in ascending order of position."""


class LogPage(Page, array_like=True, gc=False):
    log: list[bytes]
    """With the other `log_` fields, it is a `LogSegment`."""
    exit_checkpoint: FoldCheckpoint
    """Valid only under the page's access mask. `MemberHistory.read_log_page` completes it."""
    tie_summary: TieSummary = TieSummary()
    """For the instant at which the next page starts."""
    log_origin: str = ""
    log_values: Values = ()
    log_size: int = 0


class RowPage(Page, array_like=True, gc=False):
    rows: list[Row]


class PageIndex(Struct, array_like=True, gc=False):
    start_times: list[int] = []
    page_numbers: list[int] = []
    access_masks: list[int] = []
    indexed_page_count: int = 0
    """Pages from this number on were appended in order, and are not in the index yet."""
