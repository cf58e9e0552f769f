"""Rejects an observation that would make a row too large for one message.

Each input is within its own limit, but a row can combine many: kept values, and overwrites of earlier versions. So a
member with long values records the maximum size of each column. Only if their sum is near the limit is the observation
applied to a copy of the member, which gives the exact size.
"""

from collections.abc import Callable
from copy import deepcopy

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.history import row_size
from scd_stream.history.pages import PageStore
from scd_stream.history.processor import HistoryProcessor
from scd_stream.model.member_codec import expand_rows
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import Observation

Apply = Callable[[HistoryProcessor, MemberState, Observation], object]
_MAX_TRIAL_BYTES = 64 << 20
_UNRECORDED_BYTES = row_size.MAX_SHORT_VALUE_BYTES + (1 << 20)
"""An allowance for short values, imported rows, and rows stored before sizes were recorded."""
_unpack_sizes = build_unpacker(dict[int, int])


class _OverlayStore:
    """A `PageStore` whose writes stay in memory."""

    def __init__(self, page_store: PageStore) -> None:
        self._page_store = page_store
        self._writes: dict[bytes, bytes | None] = {}
        self.size = 0

    def get(self, key: bytes, /) -> bytes | None:
        return self._writes[key] if key in self._writes else self._page_store.get(key)

    def put(self, key: bytes, value: bytes | None, /) -> None:
        self._writes[key] = value
        self.size += len(value or b"")


class RowLimit:
    def __init__(self, processor: HistoryProcessor, page_store: PageStore) -> None:
        self._processor, self._page_store = processor, page_store
        self.max_short_length = row_size.get_max_short_length(processor.plans.latest.schema)

    def check_observation(self, member_state: MemberState, observation: Observation, apply: Apply) -> str | None:
        """Return the reason to reject `observation`. If there is none, record the sizes of its values."""
        is_long = row_size.has_long_value(observation.values, self.max_short_length)
        # A short observation that is late can join kept values, as when it supersedes the delete between them.
        if not (is_long or (observation.values and observation.time <= member_state.last_time)):
            return None
        key = observation.business_key + b"w"
        stored = self._page_store.get(key)
        if not (is_long or stored):
            return None
        expand_rows(member_state)
        max_sizes = _unpack_sizes(stored) if stored else {}
        for values in (observation.values, *(row.values for row in member_state.fold_state.rows)):
            for column_index, value in enumerate(values):
                if isinstance(value, str) and len(value) > self.max_short_length:
                    max_sizes[column_index] = max(max_sizes.get(column_index, 0), row_size.measure_json(value))
        is_near_limit = sum(max_sizes.values()) + _UNRECORDED_BYTES > row_size.MAX_ROW_BYTES
        if is_near_limit and (reason := self._try_observation(member_state, observation, apply)):
            return reason
        if (packed := pack(max_sizes)) != stored:
            self._page_store.put(key, packed)
        return None

    def _try_observation(self, member_state: MemberState, observation: Observation, apply: Apply) -> str | None:
        original, overlay, member_state = self._processor, _OverlayStore(self._page_store), deepcopy(member_state)
        processor = type(original)(original.plans, original.table_event_index, overlay, deepcopy(original.counters))
        apply(processor, member_state, deepcopy(observation))
        rewrite = processor.rewriter.pending
        while True:
            for change in processor.changes:
                if (size := row_size.measure_json(change.row.values)) > row_size.MAX_ROW_BYTES:
                    return row_size.describe_large_row(size)
            processor.changes.clear()
            if rewrite is None:
                return None
            if overlay.size > _MAX_TRIAL_BYTES:
                return (
                    f"it rewrites over {_MAX_TRIAL_BYTES:,} bytes of a member whose rows may come near the limit of "
                    f"{row_size.MAX_ROW_BYTES:,} bytes, which is too many to check. Drop a large column, and replay it."
                )
            if processor.rewriter.resume(processor.open_history(observation.business_key, member_state), rewrite):
                rewrite = None
