"""One member's timeline, found by its business key or by a row's surrogate key."""

import re
from http import HTTPStatus

from scd_stream.common.timestamps import format_timestamp, to_micros
from scd_stream.console.invalid_events import InvalidFilter
from scd_stream.console.pages.rendering import Context
from scd_stream.console.pages.request import NotFoundError, PageRequest
from scd_stream.console.timeline import TimelineAxis
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import UsageError
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.explain import MemberNotFoundError, explain_member
from scd_stream.inspection.key_parser import BusinessKey, decode_business_key, parse_business_key
from scd_stream.inspection.member_search import count_newer_rows
from scd_stream.inspection.row_filter import RowFilter, RowQuery
from scd_stream.model.reports import format_business_key

_ROWS_PER_PAGE = 20
_OBSERVATION_LIMIT, _EXPANDED_OBSERVATION_LIMIT = 20, 500


def build_context(request: PageRequest) -> Context:
    query = RowQuery((), request.parse_integer("surrogate_key", "Surrogate key"), request.parse_time("as_of", "As of"))
    with request.monitor.state.open_state_reader() as state_reader:
        if query.surrogate_key is not None and not request.get_texts("key"):
            key = _find_owner(request, state_reader, query.surrogate_key)
        else:
            try:
                key = _parse_key(request, state_reader)
            except UsageError as error:
                return _describe_miss(request, state_reader, str(error), HTTPStatus.BAD_REQUEST)
        if (member := state_reader.get_member(key.encoded)) is None:
            message = str(MemberNotFoundError(request.monitor.config.name, key))
            return _describe_miss(request, state_reader, message, HTTPStatus.NOT_FOUND) | _count_invalid(request, key)
        is_typed = query == RowQuery() and not request.get_text("page")
        hint = _find_surrogate_key_hint(request, state_reader) if is_typed else None
        return (
            _build_timeline(request, state_reader, member, key, query) | _count_invalid(request, key) | {"hint": hint}
        )


def _parse_key(request: PageRequest, state_reader: StateReader) -> BusinessKey:
    columns, texts = state_reader.schema.business_key, request.get_texts("key")
    if len(texts) != len(columns):
        raise UsageError(f"The business key is {', '.join(columns)}. Give one value for each column.")
    return parse_business_key(request.monitor.config, state_reader.schema, dict(zip(columns, texts, strict=True)))


def _find_owner(request: PageRequest, state_reader: StateReader, surrogate_key: int) -> BusinessKey:
    if member := request.monitor.state.find_member(state_reader, surrogate_key, is_exhaustive=True):
        return decode_business_key(state_reader.schema, member.business_key)
    raise NotFoundError(f"{request.monitor.config.name} has no row with the surrogate key {surrogate_key}.")


def _find_surrogate_key_hint(request: PageRequest, state_reader: StateReader) -> tuple[int, BusinessKey] | None:
    """If the one value that was typed as a business key is also a surrogate key, return it and its member."""
    text = "\n".join(filter(None, request.get_texts("key"))).strip()
    if re.fullmatch("-?[0-9]{1,19}", text) and (
        member := request.monitor.state.find_member(state_reader, int(text), is_exhaustive=False)
    ):
        return int(text), decode_business_key(state_reader.schema, member.business_key)
    return None


def _describe_miss(request: PageRequest, state_reader: StateReader, message: str, status: HTTPStatus) -> Context:
    return {"error": message, "status": status, "hint": _find_surrogate_key_hint(request, state_reader)}


def _count_invalid(request: PageRequest, key: BusinessKey) -> Context:
    business_key = format_business_key(key.encoded)
    count = request.monitor.invalid_events.count_events(InvalidFilter(business_key=business_key))
    return {"invalid_count": count, "invalid_url": request.build_url("/invalid", member=business_key)}


def _build_timeline(
    request: PageRequest, state_reader: StateReader, member: MemberHistory, key: BusinessKey, query: RowQuery
) -> Context:
    """The selected row is the one that `query` matches, by default the newest. Its page is shown by default."""
    config = request.monitor.config
    selected_index = count_newer_rows(member, RowFilter(config, state_reader.schema, query))
    page_number = (selected_index or 0) // _ROWS_PER_PAGE + 1
    if request.get_text("page"):
        page_number = request.parse_page_number(sum(1 for _ in member.iter_rows()), _ROWS_PER_PAGE)
    limit = _EXPANDED_OBSERVATION_LIMIT if request.get_text("expanded") else _OBSERVATION_LIMIT
    skip_count = (page_number - 1) * _ROWS_PER_PAGE
    explanation = explain_member(config.name, state_reader, key, limit, skip_count=skip_count, row_limit=_ROWS_PER_PAGE)
    rows = explanation.rows[::-1]
    is_on_page = selected_index is not None and 0 <= selected_index - skip_count < len(rows)
    selected = rows[(selected_index or 0) - skip_count] if is_on_page else None
    if selected_index is not None and not is_on_page:
        selected = explain_member(config.name, state_reader, key, 1, skip_count=selected_index).rows[0]
    snapshots = [job for job in reversed(request.monitor.list_jobs()) if job.kind == "snapshot" and job.statistics]
    return {
        "member": explanation,
        "rows": rows,
        "selected": selected,
        "as_of": None if query.as_of is None else format_timestamp(query.as_of),
        "axis": TimelineAxis(rows) if rows else None,
        "page_number": page_number,
        "page_size": _ROWS_PER_PAGE,
        "snapshot_ids": {(job.join, format_timestamp(to_micros(job.as_of))): job.id for job in snapshots if job.as_of},
    }
