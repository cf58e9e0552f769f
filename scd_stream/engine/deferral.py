"""Defers the snapshot rows that would change an existing member until the job sends `CommitSnapshot`.

Invariants:
- A deferred member is not in the snapshot's bitmap of seen members, so the snapshot does not affect it yet.
- Once a member is deferred, so are its later rows, in order: the first row of a key still counts.
"""

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.history.drift import find_changed_values
from scd_stream.history.processor import HistoryProcessor
from scd_stream.model.member_state import MemberState
from scd_stream.model.observation import SNAPSHOT_SKIPPED, Observation
from scd_stream.model.shard_metadata import DeferralState
from scd_stream.model.shard_records import ColumnDrift
from scd_stream.state.bitmap import Bitmap
from scd_stream.state.shard_store import ShardStore

_MEMBERS_PREFIX, _CHUNK_PREFIX = b"vm", b"vr"
_STEP_BYTES = 256 << 10
_unpack_rows = build_unpacker(list[Observation])


class Deferral:
    """The deferred rows of one snapshot in one shard."""

    def __init__(self, store: ShardStore, job_id: str, state: DeferralState) -> None:
        self._state = state
        self._members = Bitmap(store.open_prefix(_MEMBERS_PREFIX + pack(job_id)))
        self._chunks = store.open_prefix(_CHUNK_PREFIX + pack(job_id))
        self._rows: list[Observation] = []
        self._ordinals: list[int] = []

    def __contains__(self, ordinal: int) -> bool:
        return ordinal in self._members

    def defer_row(self, processor: HistoryProcessor, member_state: MemberState, row: Observation) -> bool:
        """Return False if the caller must apply `row` now."""
        if member_state.ordinal not in self._members:
            if row.kind == SNAPSHOT_SKIPPED or not (changed := find_changed_values(processor, member_state, row)):
                return False
            self._count_changes(processor, row, changed)
            self._members.add(member_state.ordinal)
            self._ordinals.append(member_state.ordinal)
        if row.kind != SNAPSHOT_SKIPPED:
            self._rows.append(row)
        return True

    def save_rows(self) -> list[int]:
        """Store the rows deferred since the last call. Return the ordinals of the newly deferred members."""
        state, ordinals = self._state, self._ordinals
        if self._rows:
            self._chunks.put(state.next_chunk.to_bytes(4), pack(self._rows))
            state.next_chunk += 1
            state.row_count += len(self._rows)
            state.member_count += len(ordinals)
            self._members.save()
        self._rows, self._ordinals = [], []
        return ordinals

    def take_rows(self) -> list[Observation]:
        """Remove and return the oldest rows, about `_STEP_BYTES` of them."""
        rows: list[Observation] = []
        size = 0
        while size < _STEP_BYTES and (chunk := self._pop_chunk()):
            size += len(chunk)
            rows += _unpack_rows(chunk)
        self._state.row_count -= len(rows)
        return rows

    def _pop_chunk(self) -> bytes | None:
        if self._state.first_chunk == self._state.next_chunk:
            return None
        key = self._state.first_chunk.to_bytes(4)
        chunk = self._chunks.get(key)
        self._chunks.put(key, None)
        self._state.first_chunk += 1
        return chunk

    def discard_rows(self) -> int:
        """Delete the stored state. Return the number of rows that were never taken."""
        while self._pop_chunk():
            pass
        self._members.clear()
        return self._state.row_count

    def _count_changes(self, processor: HistoryProcessor, row: Observation, changed: dict[int, object]) -> None:
        changes, columns = self._state.changes, processor.plans.latest.schema.columns
        for column_index, stored in changed.items():
            name = columns[column_index].name
            if name not in changes:
                example = (
                    f"{row.origin}:{row.offset} has {row.values[column_index]!r:.80}, and the "
                    f"dimension has {stored!r:.80}"
                )
                changes[name] = ColumnDrift(0, example)
            changes[name].member_count += 1
