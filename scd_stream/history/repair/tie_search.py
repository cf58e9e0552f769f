"""Binary search by position among the observations of one instant, which may span many pages."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Final

from scd_stream.history.member_history import MemberHistory, PageRange
from scd_stream.model.observation import (
    DELETE,
    LOG_DELETE,
    LOG_UPSERT,
    UPSERT,
    LogPosition,
    Observation,
    get_position_sort_key,
)
from scd_stream.model.pages import TieSummary

TIMED_KINDS: Final = frozenset({UPSERT, DELETE})
_POSITION_ORDERED_KINDS: Final = TIMED_KINDS | {LOG_UPSERT, LOG_DELETE}
_MAX_COUNT: Final = 2**62


def extend_tie_summary(summary: TieSummary, tied: list[Observation]) -> TieSummary:
    max_position, count = summary.max_position, summary.count
    for observation in tied:
        if observation.kind not in _POSITION_ORDERED_KINDS:
            return TieSummary(is_unsorted=True)
        if observation.position != max_position:
            if get_position_sort_key(observation.position) < get_position_sort_key(max_position):
                return TieSummary(is_unsorted=True)
            max_position, count = observation.position, 0
        count += observation.kind in TIMED_KINDS
    return summary if summary.is_unsorted else TieSummary(max_position, count)


def narrow_page_range(member: MemberHistory, page_range: PageRange, time: int, position: LogPosition) -> PageRange:
    """Narrow an instant's `page_range` to the pages that hold `position` or its insertion point."""
    if not _is_searchable(member, page_range, time):
        return page_range
    return _find_first_page_reaching(member, page_range, position, 0), _find_first_page_reaching(
        member, page_range, position, _MAX_COUNT
    ) + 1


def search_ties(
    member: MemberHistory, time: int, position: LogPosition, tie_index: int = 0, last: LogPosition = None
) -> Iterator[tuple[PageRange, int, list[Observation]]]:
    """Yield the parts of the instant that hold the observations of `position`, from tie `tie_index` on.

    Each part is (page range, number of ties before it, observations). `last` extends the search up to that position.
    """
    page_range = member.find_log_pages(time, time)
    if not _is_searchable(member, page_range, time):
        yield page_range, 0, member.read_observations_at(time, page_range)
        return
    for page in range(_find_first_page_reaching(member, page_range, position, tie_index), page_range[1]):
        previous_summary = member.get_log_pages().read(page - 1).tie_summary if page > page_range[0] else TieSummary()
        if get_position_sort_key(previous_summary.max_position) > get_position_sort_key(
            position if last is None else last
        ):
            return
        yield (
            (page, page + 1),
            previous_summary.count * (previous_summary.max_position == position),
            member.read_observations_at(time, (page, page + 1)),
        )


def _is_searchable(member: MemberHistory, page_range: PageRange, time: int) -> bool:
    first, stop = page_range
    if stop - first <= 2:
        return False
    return not extend_tie_summary(
        member.get_log_pages().read(stop - 2).tie_summary, member.read_observations_at(time, (stop - 1, stop))
    ).is_unsorted


def _find_first_page_reaching(member: MemberHistory, page_range: PageRange, position: LogPosition, count: int) -> int:
    def is_reached(page: int) -> bool:
        summary = member.get_log_pages().read(page).tie_summary
        return (get_position_sort_key(summary.max_position), summary.count) >= (get_position_sort_key(position), count)

    return bisect_left(range(page_range[1] - 1), True, page_range[0], key=is_reached)
