"""The list of invalid events."""

from scd_stream.console.invalid_events import InvalidFilter
from scd_stream.console.pages.rendering import Context
from scd_stream.console.pages.request import PAGE_SIZE, PageRequest


def build_context(request: PageRequest) -> Context:
    store = request.monitor.invalid_events
    event_filter = InvalidFilter(
        reason=request.get_text("reason") or None,
        origin=request.get_text("origin").strip() or None,
        business_key=request.get_text("member") or None,
        key_text=request.get_text("key_text").strip() or None,
        text=request.get_text("text").strip() or None,
        since=request.parse_time("since", "From"),
        before=request.parse_time("before", "Before"),
    )
    event_count = store.count_events(event_filter)
    page_number = request.parse_page_number(event_count)
    return {
        "events": store.list_events(event_filter, (page_number - 1) * PAGE_SIZE, PAGE_SIZE),
        "event_count": event_count,
        "page_number": page_number,
        "page_size": PAGE_SIZE,
    }
