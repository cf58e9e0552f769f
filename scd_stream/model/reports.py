"""The records of the outputs that hold no rows."""

from datetime import datetime

import msgspec
from msgspec import Struct, field

from scd_stream.common.limits import TRUNCATED_PAYLOAD_BYTES
from scd_stream.model.observation import InvalidInput


class AuditRecord(Struct):
    """One job, summed over its shards."""

    kind: str
    id: str
    config: int
    start: datetime
    end: datetime
    result: str
    rows_in: dict[str, int]
    rows_out: dict[str, int]
    as_of: datetime | None = None
    stop_reason: str | None = None
    withheld_deletes: int | None = None
    join: str | None = None


class StatisticsRecord(Struct):
    """Counts for one interval of a shard's stream, or for one job."""

    kind: str
    id: str
    shard: int | None
    start: datetime
    end: datetime
    source_rows: int
    existing_rows: int
    existing_members: int
    outcomes: dict[str, int]
    outputs: dict[str, int]
    invalid: dict[str, int]
    drifted: int | None = None
    deleted_members: int | None = None


def format_business_key(encoded: bytes) -> str:
    """Return the key's compared form as JSON text: a value, or an array for a composite key."""
    return msgspec.json.encode(msgspec.msgpack.decode(encoded)).decode()


def encode_business_key(text: str) -> bytes:
    """The inverse of `format_business_key`."""
    return msgspec.msgpack.encode(msgspec.json.decode(text))


class InvalidRecord(Struct):
    """Input that could not be applied, with all that a replay needs."""

    reason: str = field(name="_reason")
    column: str | None
    message: str
    origin: str
    offset: int
    timestamp: int | None
    text: str | None
    raw: bytes | None
    key: bytes | None
    size: int | None
    input: str = "event"
    """Or `snapshot`, `fact` or `import`, which a replay must not take for events."""
    business_key: str | None = None
    """From `format_business_key`, if the key could be read."""
    rejected_at: datetime | None = None

    @classmethod
    def from_input(cls, invalid: InvalidInput, input: str, rejected_at: datetime) -> InvalidRecord:
        return cls(
            reason=invalid.reason,
            column=invalid.column,
            message=invalid.message,
            origin=invalid.origin,
            offset=invalid.offset,
            timestamp=invalid.timestamp,
            text=None if invalid.raw is None else invalid.raw[:TRUNCATED_PAYLOAD_BYTES].decode(errors="replace"),
            raw=invalid.raw,
            key=invalid.raw_key,
            size=invalid.original_size,
            input=input,
            business_key=format_business_key(invalid.business_key) if invalid.business_key else None,
            rejected_at=rejected_at,
        )


Report = AuditRecord | StatisticsRecord
RECORDS: dict[str, type[Struct]] = {"invalid": InvalidRecord, "audit": AuditRecord, "statistics": StatisticsRecord}
