"""Reads and writes one member's observation log and rows, across its `MemberState` and its pages."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import groupby
from operator import attrgetter

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.history.fold import copy_without_keys
from scd_stream.history.pages import PageList, PageStore, should_split_page
from scd_stream.history.plan import ColumnPlans
from scd_stream.history.repair.access_mask import ROW_BOUNDS, merge_states
from scd_stream.model.log_entries import LogSegment, clear_entries, decode_entries
from scd_stream.model.member_codec import expand_rows
from scd_stream.model.member_state import FoldCheckpoint, FoldState, MemberState, PageListHeader, Row
from scd_stream.model.observation import MAX_TIME, MIN_TIME, LogPosition, Observation
from scd_stream.model.pages import LogPage, RowPage

PageRange = tuple[int, int]
"""A half-open range of page indexes. The tail in `MemberState` counts as the last page."""
get_start_time = attrgetter("start")
_unpack_rows = build_unpacker(list[Row])


class MemberHistory:
    def __init__(
        self, business_key: bytes, member_state: MemberState, page_store: PageStore, plans: ColumnPlans
    ) -> None:
        expand_rows(member_state)
        self.business_key, self.state, self.plans = business_key, member_state, plans
        self._page_store = page_store
        self._log_pages: PageList[LogPage] | None = None

    def get_log_pages(self) -> PageList[LogPage]:
        if self._log_pages is None:
            self._log_pages = PageList(
                LogPage, self._page_store, self.business_key, self.state.log_header or PageListHeader()
            )
        return self._log_pages

    def read_log_page(self, page_index: int, entry: FoldState | None = None) -> LogPage:
        """Read a page and complete its exit state. `entry` is the previous page's exit state, if the caller has it."""
        page, access_mask = self._read_upgraded_page(page_index), self.get_log_pages().access_masks[page_index]
        if not access_mask & ROW_BOUNDS:
            entry = entry or self.compose_entry_state(page_index, 0, FoldState())
            page.exit_checkpoint.state = merge_states(entry, page.exit_checkpoint.state, access_mask, self.plans)
        return page

    def compose_entry_state(self, page_index: int, first_index: int, state: FoldState) -> FoldState:
        """Return the state that this page does not access: each part from the last page that does, or `state`."""
        access_masks = self.get_log_pages().access_masks
        covered_mask, source_indexes = access_masks[page_index], []
        for mask, run in groupby(reversed(access_masks[first_index:page_index])):
            if mask & ~covered_mask:
                source_indexes.append(page_index - 1)
                covered_mask |= mask
                if mask & ROW_BOUNDS:
                    break
            page_index -= len(list(run))
        for source_index in reversed(source_indexes):
            state = merge_states(
                state,
                self._read_upgraded_page(source_index).exit_checkpoint.state,
                access_masks[source_index],
                self.plans,
            )
        return state

    def _read_upgraded_page(self, page_index: int) -> LogPage:
        page = self.get_log_pages().read(page_index)
        if page.schema_version != self.plans.latest_version:
            self.plans.upgrade_checkpoint(page.exit_checkpoint)
        return page

    def get_row_pages(self) -> PageList[RowPage]:
        return PageList(RowPage, self._page_store, self.business_key, self.state.row_header or PageListHeader())

    def decode_entries(self, segment: LogSegment, start: int = 0) -> list[Observation]:
        observations = decode_entries(segment, self.business_key, start)
        if len(self.plans) > 1:
            for observation in observations:
                self.plans.upgrade_observation(observation)
        return observations

    def decode_entries_at(self, time: int, segment: LogSegment) -> list[Observation]:
        """Decode the entries at `time`. A byte search skips the earlier ones without decoding them."""
        packed = pack(time)
        for index, entry in enumerate(segment.log):
            if packed in entry:
                return [observation for observation in self.decode_entries(segment, index) if observation.time == time]
        return []

    def read_observations_at(self, time: int, page_range: PageRange) -> list[Observation]:
        if not self.state.log_header:
            return self.decode_entries_at(time, self.state)
        pages, observations = self.get_log_pages(), []
        for page_index in range(*page_range):
            is_tail = page_index >= len(pages.start_times)
            observations += self.decode_entries_at(time, self.state if is_tail else pages.read(page_index))
        return observations

    def find_log_pages(self, start: int, last: int) -> PageRange:
        return find_page_range(self.get_log_pages(), start, last) if self.state.log_header else (0, 1)

    def iter_observations(self) -> Iterator[Observation]:
        pages = self.get_log_pages()
        for page_index in range(len(pages.start_times)):
            yield from self.decode_entries(pages.read(page_index))
        yield from self.decode_entries(self.state)

    def read_rows(self) -> list[Row]:
        member_state = self.state
        return (
            list(self.iter_rows())
            if member_state.row_header
            else sorted([*member_state.older_rows, *member_state.fold_state.rows], key=get_start_time)
        )

    def iter_rows(self, start: int = MIN_TIME, stop: int = MAX_TIME) -> Iterator[Row]:
        """Yield the rows that start in [start, stop), sorted by start. One page is in memory at a time."""
        pages = self.get_row_pages()
        indexes = range(*find_page_range(pages, start, stop - 1))
        older = (row for index in indexes for row in self.read_row_page(pages, index))
        return (
            row for row in merge(older, self.state.fold_state.rows, key=get_start_time) if start <= row.start < stop
        )

    def read_row_page(self, pages: PageList[RowPage], index: int) -> list[Row]:
        """Read a page. The tail in `MemberState` counts as the last page."""
        if index == len(pages.start_times):
            return self.state.older_rows
        page = pages.read(index)
        if page.schema_version != self.plans.latest_version:
            self.plans.upgrade_rows(page.rows)
        return page.rows

    def estimate_row_overhead(self, state: FoldState) -> int:
        """Estimate the bytes that a message adds to a stored row, including `state.overwritten_values`."""
        return 200 + 24 * len(self.plans.latest.column_indexes) + len(pack(state.overwritten_values))

    def read_spooled_rows(self, number: int) -> list[Row]:
        return _unpack_rows(self._page_store.get(self._make_spool_key(number)) or b"")

    def write_spooled_rows(self, number: int, rows: list[Row] | None) -> None:
        """Store the new rows of a large repair between its steps. None deletes them."""
        self._page_store.put(self._make_spool_key(number), None if rows is None else pack(rows))

    def _make_spool_key(self, number: int) -> bytes:
        return self.business_key + b"t" + number.to_bytes(4)

    def find_row_at(self, time: int) -> Row | None:
        """Return the row for a fact at `time`, reading as few pages as possible."""
        rows = filter_non_empty_rows(self.state.fold_state.rows)
        if not (rows and rows[0].start <= time):
            row_range = RowRange(self, time, time + 1)
            rows = filter_non_empty_rows(row_range.rows)
            if not (rows and (rows[0].start <= time or row_range.first == 0)):
                rows = self.read_rows_for_facts()
        return rows[find_row_index_at([row.start for row in rows], time)] if rows else None

    def read_rows_for_facts(self) -> list[Row]:
        """Return the non-empty rows. If there are none, return the first row by start and surrogate key."""
        rows = self.read_rows()
        return filter_non_empty_rows(rows) or sorted(rows, key=lambda row: (row.start, row.surrogate_key))[:1]

    def roll_page(self, time: int) -> None:
        """Move the tails of the log and of the older rows to new pages. The next observation is at `time`."""
        member_state, schema_version = self.state, self.plans.latest_version
        log = self.get_log_pages()
        log.append(
            LogPage(
                log.header.tail_start_time,
                schema_version,
                member_state.log,
                FoldCheckpoint(copy_without_keys(member_state.fold_state)),
                log_origin=member_state.log_origin,
                log_values=member_state.log_values,
                log_size=member_state.log_size,
            )
        )
        clear_entries(member_state)
        member_state.log_header = log.header
        log.header.tail_start_time = time
        finished_count = (
            bisect_left(member_state.older_rows, member_state.fold_state.rows[0].start, key=get_start_time)
            if member_state.fold_state.rows
            else 0
        )
        if finished_count:
            rows = self.get_row_pages()
            rows.append(RowPage(rows.header.tail_start_time, schema_version, member_state.older_rows[:finished_count]))
            member_state.older_rows, member_state.row_header = member_state.older_rows[finished_count:], rows.header
            rows.header.tail_start_time = member_state.fold_state.rows[0].start

    def insert_paged_row(self, row: Row) -> None:
        row_range = RowRange(self, row.start, row.start + 1)
        row_range.save([*row_range.rows, row])

    def get_stored_time(self, source_time: int, position: LogPosition) -> int:
        """Return the time at which a log event would be stored: `source_time`, unless it was moved."""
        stored_time = (
            self._page_store.get(self._build_moved_event_key(source_time, position))
            if self.state.has_moved_events
            else None
        )
        return source_time if stored_time is None else int.from_bytes(stored_time, signed=True)

    def move_event(self, event: Observation, time: int) -> None:
        event.source_time, event.time = event.original_time, time
        self.state.has_moved_events = True
        self._page_store.put(
            self._build_moved_event_key(event.source_time, event.position), time.to_bytes(8, signed=True)
        )

    def _build_moved_event_key(self, source_time: int, position: LogPosition) -> bytes:
        return self.business_key + b"m" + pack((source_time, position))


def filter_non_empty_rows(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.start != row.end]


def find_row_index_at(starts: Sequence[int], time: int) -> int:
    """Return the index of the last row that starts at or before `time`, or 0 if there is none."""
    return max(bisect_right(starts, time) - 1, 0)


def find_page_range(pages: PageList[LogPage] | PageList[RowPage], start: int, last: int) -> PageRange:
    """Return the pages that may hold entries in [start, last]."""
    bounds = [*pages.start_times, pages.header.tail_start_time]
    return max(bisect_left(bounds, start) - 1, 0), max(bisect_right(bounds, last), 1)


class RowRange:
    """The pages of older rows that cover the starts in [start, stop), loaded for editing."""

    def __init__(self, member: MemberHistory, start: int, stop: int) -> None:
        self._member = member
        self._pages = pages = member.get_row_pages()
        self.first, self._stop = find_page_range(pages, start, stop - 1)
        self._has_tail = self._stop > len(pages.start_times)
        self.rows = [row for index in range(self.first, self._stop) for row in member.read_row_page(pages, index)]
        self._stop -= self._has_tail

    def save(self, rows: list[Row]) -> None:
        member_state, pages, schema_version = self._member.state, self._pages, self._member.plans.latest_version
        start_time = [*pages.start_times, pages.header.tail_start_time][self.first]
        new_pages, size = [RowPage(start_time, schema_version, [])], 0
        for row_index, row in enumerate(sorted(rows, key=get_start_time)):
            if should_split_page(len(new_pages[-1].rows), size, len(rows) - row_index, pages.header):
                new_pages.append(RowPage(row.start, schema_version, []))
                size = 0
            new_pages[-1].rows.append(row)
            size += len(pack(row))
        if self._has_tail:
            tail = new_pages.pop()
            member_state.older_rows, pages.header.tail_start_time = tail.rows, tail.start_time
        pages.replace(self.first, self._stop, new_pages)
        member_state.row_header = pages.header if pages.header.page_count else None
