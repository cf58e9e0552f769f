"""The input records of a shard, and its responses. They are stored: only append fields, with defaults."""

from typing import Any, ClassVar, Literal, NewType

from msgspec import Struct, field
from msgspec.structs import replace

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.model.counters import Counts
from scd_stream.model.format_version import FORMAT_VERSION, require_readable
from scd_stream.model.observation import MIN_TIME, ErasedChanges, InvalidInput, Observation
from scd_stream.model.table_event import TableEvent

_TARGET_RECORD_BYTES = 900_000
LookupPhase = NewType("LookupPhase", str)
"""Names one `CacheLookup` of a job."""


class ShardRecord(Struct, tag=True, array_like=True):
    job_id: str
    """The job's id. Empty for the live stream."""


class RecordBatch(ShardRecord, tag=True, array_like=True):
    input_kind: ClassVar[str]
    items: list[Any] = []
    invalid: list[InvalidInput] = []
    ignored_count: int = 0
    """Inputs that held nothing to apply."""


class EventBatch(RecordBatch, tag="Events", array_like=True):
    input_kind = "event"
    items: list[Observation] = []
    replaying: bool = False


class SnapshotRowBatch(RecordBatch, tag="SnapshotRows", array_like=True):
    input_kind = "snapshot"
    items: list[Observation] = []
    table_event: TableEvent | None = None
    defers_changes: bool = False
    """Rows that would change an existing member are deferred until `CommitSnapshot`."""


class UnchangedRows(ShardRecord, tag="SettledRows", array_like=True):
    """The ordinals of the members whose snapshot row matched the snapshot cache."""

    table_event: TableEvent
    ordinals: list[int]


class CacheLookup(ShardRecord, tag="CacheLookup", array_like=True):
    """The shard counts the rows that its snapshot cache holds as unchanged, and answers with their positions."""

    table_event: TableEvent
    phase: LookupPhase
    row_hashes: bytes
    """16 bytes for each row. No two rows have the same business key."""


class FactBatch(RecordBatch, tag="Facts", array_like=True):
    input_kind = "fact"
    items: list[Observation] = []
    infer: bool = True
    unknown: int | None = None
    topic: str | None = None
    """Where the response goes, if anywhere."""
    column: str = ""
    request_id: str = ""
    """The Kafka key of the response, whose value is `FactKeys`. Format 1 has none, and expects the keyed facts."""


FactKeys = dict[int, int | None]
"""The surrogate key of each fact of a request, by the fact's `position`."""


class ImportedRow(Struct, array_like=True, gc=False):
    business_key: bytes
    row: bytes
    line: int


class ImportedRowBatch(RecordBatch, tag="ImportedRows", array_like=True):
    input_kind = "import"
    items: list[ImportedRow] = []
    origin: str = ""
    schema_version: int = 1


class Truncate(ShardRecord, tag="Truncate", array_like=True):
    table_event: TableEvent
    replaying: bool = False


class RegisterSchema(ShardRecord, tag="Define", array_like=True):
    schema: str


class PrepareSnapshot(ShardRecord, tag="Seal", array_like=True):
    """A snapshot has sent all its rows. The shard answers with what it would delete."""

    table_event: TableEvent
    expected_row_count: int


class CommitSnapshot(ShardRecord, tag="Verdict", array_like=True):
    """Applies the snapshot's deferred rows, then deletes the absent members unless `deletes_withheld` is set."""

    table_event: TableEvent


class FinishJob(ShardRecord, tag="End", array_like=True):
    """The shard answers with the job's counts, and forgets the job."""

    lowest_key: int = MIN_TIME
    cutover: int = MIN_TIME
    """`lowest_key` and `cutover` are set only when an import commits."""


class EraseMembers(ShardRecord, tag="Erase", array_like=True):
    business_keys: tuple[bytes, ...]
    column_indexes: tuple[int, ...] | None
    """None means all but the business key."""
    time: int
    is_undo: bool = False
    next_page: int = 0
    joined_changes: tuple[ErasedChanges, ...] = ()
    """In the pending queue, `next_page` and `joined_changes` are the progress of the first member."""


class ShareErasedKeys(ShardRecord, tag="ErasedKeys", array_like=True):
    """Tells every shard which keys are erased, since an invalid message may have rows of other shards' members."""

    business_keys: tuple[bytes, ...]
    is_erased: bool


class EraseReferences(ShardRecord, tag="EraseReferences", array_like=True):
    """Follows a shard's last `EraseMembers`, if the dimension has a broadcast table."""

    last_reference: bytes = b""
    """In the pending queue, the last key that the scan has visited."""


class JoinRecord(ShardRecord, tag="Joined", array_like=True):
    """A record for a joined table instead of the source."""

    join: str
    payload: bytes
    """A result of `encode_record`."""


class JoinStep(ShardRecord, tag="JoinStep", array_like=True):
    """The unfinished work of a `JoinRecord`. It exists only in a shard's pending queue."""

    join: str
    changed_keys: list[tuple[bytes, int]] = []
    """The keys whose members have yet to be visited, each with the time from which it has changed."""
    last_member: bytes = b""
    """The business key of the last visited member of the first key."""


AnyShardRecord = (
    EventBatch
    | SnapshotRowBatch
    | UnchangedRows
    | CacheLookup
    | FactBatch
    | ImportedRowBatch
    | Truncate
    | RegisterSchema
    | PrepareSnapshot
    | CommitSnapshot
    | FinishJob
    | JoinRecord
    | JoinStep
    | EraseMembers
    | ShareErasedKeys
    | EraseReferences
)
JobPhase = Literal["sealed", "ended"] | LookupPhase
_unpack = build_unpacker(AnyShardRecord)  # type: ignore[arg-type, var-annotated]


class ColumnDrift(Struct):
    """The members in which a snapshot would change one column."""

    member_count: int
    example: str
    """Holds row values, so it is never logged."""


class ShardResponse(Struct):
    counts: Counts
    row_count: int = field(name="rows")
    current_count: int = field(name="current")
    is_complete: bool = field(default=True, name="complete")
    """False if the shard lacks some of a snapshot's rows."""
    deferred_member_count: int = 0
    changes: dict[str, ColumnDrift] = {}
    """By column, what the snapshot's deferred rows would change."""
    cache_hits: bytes | None = None
    """A bit for each row of a `CacheLookup`, most significant first. None if the cache cannot serve the snapshot."""


def encode_record(record: AnyShardRecord) -> list[bytes]:
    """One Kafka message, or several where a batch is large."""
    packed = pack(record)
    if (
        len(packed) <= _TARGET_RECORD_BYTES
        or not isinstance(record, RecordBatch)
        or len(record.items) + len(record.invalid) < 2
    ):
        return [bytes([FORMAT_VERSION]) + packed]
    items, invalid = _find_split_point(record)
    first = replace(record, items=record.items[:items], invalid=record.invalid[:invalid])
    second = replace(record, items=record.items[items:], invalid=record.invalid[invalid:], ignored_count=0)
    return encode_record(first) + encode_record(second)


def _find_split_point(record: RecordBatch) -> tuple[int, int]:
    """Return the item count and the invalid count of the first half. Snapshot rows stay in line order."""
    if not (record.items and record.invalid):
        return len(record.items) // 2, len(record.invalid) // 2
    if not isinstance(record, SnapshotRowBatch):
        return len(record.items), 0
    lines = sorted([(row.offset, False) for row in record.items] + [(bad.offset, True) for bad in record.invalid])
    invalid = sum(is_invalid for _, is_invalid in lines[: len(lines) // 2])
    return len(lines) // 2 - invalid, invalid


def decode_record(message: bytes) -> AnyShardRecord:
    require_readable(message[0], "A shard record")
    record: AnyShardRecord = _unpack(memoryview(message)[1:])  # type: ignore[arg-type]
    return record
