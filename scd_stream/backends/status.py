"""The progress of shards and input partitions. Field names are keys of `status --json`."""

from msgspec import Struct


class ShardStatus(Struct):
    shard: int
    halted: str | None
    owner: str | None = None
    lag_records: int | None = None
    lag_seconds: float | None = None
    rows: int | None = None
    """Like `current` and `inferred`, None on Kafka, where counting would require restoring the state."""
    current: int | None = None
    inferred: int | None = None


class InputStatus(Struct):
    topic: str
    partition: int
    owner: str | None
    lag_events: int
    lag_seconds: float
    lost: bool
    lost_reason: str | None
