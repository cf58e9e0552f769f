"""One step of a scan over the members in business key order. The browser requests the next step."""

import time
from collections.abc import Callable
from typing import NamedTuple

from scd_stream.console.pages.request import PAGE_SIZE, PageRequest
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import UsageError
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.key_parser import BusinessKey, decode_business_key

STEP_SECONDS = 1.0


class ScanStep[T](NamedTuple):
    matches: list[tuple[BusinessKey, T]]
    next_url: str | None = None
    """None after the last member."""
    is_page_full: bool = True
    scanned_count: int = 0
    """Including the earlier steps."""
    member_count: int = 0


def scan_members[T](
    request: PageRequest, state_reader: StateReader, select: Callable[[MemberHistory], T | None]
) -> ScanStep[T]:
    """Continue after the parameter `after`, until the page has its `missing` matches or the step's time is over."""
    try:
        after = bytes.fromhex(request.get_text("after"))
    except ValueError:
        raise UsageError("The link is damaged. Start the search again.") from None
    missing_count = min(request.parse_integer("missing", "The link") or PAGE_SIZE, PAGE_SIZE)
    scanned_count = request.parse_integer("scanned", "The link") or 0
    member_count = sum(metadata.totals.member_count for metadata in state_reader.shard_metadata.values())
    matches: list[tuple[BusinessKey, T]] = []
    deadline, is_over = time.monotonic() + STEP_SECONDS, False
    for member in state_reader.iter_members_by_key(after):
        if is_over:
            remainder = max(missing_count - len(matches), 0)
            url = request.build_changed_url(after=after.hex(), scanned=scanned_count, missing=remainder or None)
            return ScanStep(matches, url, not remainder, scanned_count, member_count)
        if (match := select(member)) is not None:
            matches.append((decode_business_key(state_reader.schema, member.business_key), match))
        after, scanned_count = member.business_key, scanned_count + 1
        is_over = len(matches) >= missing_count or time.monotonic() > deadline
    return ScanStep(matches)
