"""The stored header of a shard's snapshot cache: only add fields, with defaults."""

from msgspec import Struct

from scd_stream.model.observation import MIN_TIME


class SnapshotCacheHeader(Struct):
    fingerprint: bytes
    """Everything but the member's state that determines whether a row changes nothing."""
    time: int = MIN_TIME
    """The time of the latest snapshot whose rows are cached."""
    job_id: str = ""
    """The job of that snapshot. Empty if several had that time."""
