"""A shard's state for each snapshot in progress: the bitmap of seen members, and the deferred rows."""

from scd_stream.common.serde import pack
from scd_stream.engine.deferral import Deferral
from scd_stream.history.table_events import TableEventIndex
from scd_stream.model.shard_metadata import DeferralState, ShardMetadata
from scd_stream.model.table_event import TableEvent
from scd_stream.state.bitmap import Bitmap
from scd_stream.state.shard_store import SEEN_BITMAP_PREFIX, ShardStore


class RunningSnapshots:
    """Keyed by job id. It maintains `metadata.snapshots` and `metadata.deferrals`."""

    def __init__(self, store: ShardStore, metadata: ShardMetadata, table_event_index: TableEventIndex) -> None:
        self._store, self._metadata, self._table_event_index = store, metadata, table_event_index
        self._seen_members: dict[str, Bitmap] = {}
        self._deferrals = {job_id: Deferral(store, job_id, state) for job_id, state in metadata.deferrals.items()}
        for job_id, table_event in metadata.snapshots.items():
            self.open_snapshot(job_id, table_event)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._seen_members

    def open_snapshot(self, job_id: str, table_event: TableEvent) -> Bitmap:
        """Register the snapshot if it is new, and return its bitmap of seen member ordinals."""
        if job_id not in self:
            self._metadata.snapshots[job_id] = table_event
            self._seen_members[job_id] = Bitmap(self._store.open_prefix(SEEN_BITMAP_PREFIX + pack(job_id)))
            self._table_event_index.add_running(job_id, table_event, self._seen_members[job_id])
        return self._seen_members[job_id]

    def get_seen_members(self, job_id: str) -> Bitmap:
        return self._seen_members[job_id]

    def get_deferral(self, job_id: str) -> Deferral | None:
        return self._deferrals.get(job_id)

    def open_deferral(self, job_id: str) -> Deferral:
        if job_id not in self._deferrals:
            state = self._metadata.deferrals[job_id] = DeferralState()
            self._deferrals[job_id] = Deferral(self._store, job_id, state)
        return self._deferrals[job_id]

    def count_deferred_rows(self, job_id: str) -> int:
        return self._metadata.deferrals[job_id].row_count if job_id in self._deferrals else 0

    def close_snapshot(self, job_id: str) -> int:
        """Delete the snapshot's state, and return the number of deferred rows that were never applied."""
        self._seen_members.pop(job_id).clear()
        del self._metadata.snapshots[job_id]
        self._table_event_index.remove_running(job_id)
        self._metadata.deferrals.pop(job_id, None)
        return self._deferrals.pop(job_id).discard_rows() if job_id in self._deferrals else 0

    def save(self) -> None:
        for bitmap in self._seen_members.values():
            bitmap.save()
