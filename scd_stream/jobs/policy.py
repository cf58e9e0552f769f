"""Everything in the job life cycle that depends on the job's kind."""

from collections.abc import Callable
from dataclasses import dataclass

from scd_stream.backends.control_store import ControlWriter
from scd_stream.config.base import parse_duration
from scd_stream.jobs.snapshot_thresholds import CommitDecision, decide_snapshot
from scd_stream.model.control_records import JobKind, JobRecord, JobReport
from scd_stream.model.shard_records import ShardResponse

JOB_TIMEOUT_MICROS = parse_duration("15m")
RESUMABLE_JOB_TIMEOUT_MICROS = parse_duration("7d")


@dataclass(frozen=True)
class JobPolicy:
    timeout_micros: int | None = JOB_TIMEOUT_MICROS
    """Time without a commit after which a running job is abandoned. None means never."""
    is_resumable: bool = False
    """Running the command again continues the job, so the death of its process does not abandon it."""
    decide_commit: Callable[[JobRecord, list[ShardResponse]], CommitDecision] | None = None
    """For a two-phase job: turns the shards' responses to the prepare phase into its outcome."""
    on_success: Callable[[ControlWriter, JobReport], None] | None = None
    """Writes further control records in the commit that reports the result `done`."""


JOB_POLICIES: dict[JobKind, JobPolicy] = {
    "load": JobPolicy(
        RESUMABLE_JOB_TIMEOUT_MICROS, is_resumable=True, on_success=ControlWriter.put_unacknowledged_report
    ),
    "replay": JobPolicy(RESUMABLE_JOB_TIMEOUT_MICROS, is_resumable=True),
    "snapshot": JobPolicy(decide_commit=decide_snapshot, on_success=ControlWriter.put_last_good_snapshot),
    "import": JobPolicy(timeout_micros=None),  # Abandoning it would leave a partial table.
    "resolve": JobPolicy(),
    "migrate": JobPolicy(),
    "erase": JobPolicy(),
    "undo_erase": JobPolicy(),
}
