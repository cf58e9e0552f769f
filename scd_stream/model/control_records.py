"""The JSON records of the control store, and their keys."""

from typing import Literal

from msgspec import Struct, field

from scd_stream.model.reports import AuditRecord, StatisticsRecord
from scd_stream.model.shard_records import JobPhase
from scd_stream.model.table_event import TableEvent

DIMENSION_KEY = "dimension"
SCHEMA_PREFIX = "definition/"
SOURCE_OFFSET_PREFIX = "position/"
JOB_PREFIX = "job/"
RESPONSE_PREFIX = "reply/"
HALT_PREFIX = "halt/"
INVALID = "invalid/"
"""By shard, the counts of the stream's invalid input."""
LAST_REPORT_PREFIX = "last/"
"""By kind, the latest job that was reported."""
UNACKNOWLEDGED_REPORT_PREFIX = "unseen/"
"""By job, the report of a load that its command has yet to return."""
LAST_GOOD_SNAPSHOT_KEY = "last-good-snapshot"
FAILURES_KEY = "failures"
"""The latest jobs that ended with an error."""
INPUT_STARTED_KEY = "used"
"""Present once the dimension may have had input, after which nothing can be imported."""
CUTOVER = "cutover"
"""The cut-over time of the import, if there was one."""
LAST_ERASURE_KEY = "erasure"
"""The id of the latest `erase` job."""
PURGE_PREFIX = "purged/"
"""By shard, the latest `erase` job whose values are no longer in its owner's files."""
SCHEDULE_KEY = "schedule"
SOURCE_TOPICS = "source-topics"
"""The topics whose events the dimension accepts."""
RESTORE_KEY = "restore"
"""Present, instead of DIMENSION_KEY, while a restore is unfinished."""
INTAKE_PAUSE_KEY = "intake-pause"
"""The id of a backup's request that intake pause briefly."""

JobKind = Literal["load", "snapshot", "import", "replay", "resolve", "migrate", "erase", "undo_erase"]


class DimensionMetadata(Struct):
    format: int
    identity: str
    topic_ids: dict[str, str] = {}
    ancestors: dict[str, list[int]] = {}
    """For a restored dimension: by the identity of each one that it descends from, the last `_seq`s backed up."""


class RestoreRecord(Struct):
    checksum: str
    """Identifies the archive."""
    shards: int
    dimension: DimensionMetadata
    chunk_count: int = 0
    """The number of the archive's chunks that are committed."""


class SourceOffset(Struct):
    offset: int
    """The next offset that the repartition task reads."""
    topic_id: str
    caught_up_at: int | None = None
    """Every unread event was appended after this time, in microseconds. None counts from the next start."""


class JobRecord(Struct):
    id: str
    kind: JobKind
    schema_version: int = field(name="config")
    started_at: int = field(name="start")
    updated_at: int = field(name="touched")
    state: Literal["sending", "sealed", "ended"] = "sending"
    result: str = "done"
    input_counts: dict[str, int] = field(default_factory=dict, name="inputs")
    """How many rows each input has sent, which is where a file resumes."""
    offset_ranges: dict[str, tuple[int, int]] = field(default_factory=dict, name="ranges")
    """For a replay: the next and the end offset of each partition."""
    table_event: TableEvent | None = field(default=None, name="mark")
    max_deleted: float | None = None
    """For a snapshot. None when it is forced."""
    max_changed: float | None = None
    """For a snapshot. None when it is forced, or when no events feed the dimension."""
    unreadable_key_count: int = 0
    """The number of a prepared snapshot's rows whose business key is unreadable. 0 when it is forced."""
    as_of: int | None = None
    """For a load or a replay of files: `--as-of`."""
    stop_reason: str | None = None
    """The threshold that the job exceeded. It holds no row values."""
    join: str | None = None
    """The joined table that the job feeds, instead of the source."""


class JobFailure(Struct):
    kind: JobKind
    started_at: int
    ended_at: int
    inputs: list[str]
    as_of: int | None
    message: str


class JobReport(Struct):
    audit: AuditRecord
    statistics: StatisticsRecord


def build_schema_key(number: int) -> str:
    return f"{SCHEMA_PREFIX}{number:06}"


def build_halt_key(shard: int) -> str:
    return f"{HALT_PREFIX}{shard}"


def build_purge_key(shard: int) -> str:
    return f"{PURGE_PREFIX}{shard}"


def invalid_key(shard: int) -> str:
    return f"{INVALID}{shard}"


def build_response_key(job_id: str, phase: JobPhase, shard: int | str = "") -> str:
    return f"{RESPONSE_PREFIX}{job_id}/{phase}/{shard}"
