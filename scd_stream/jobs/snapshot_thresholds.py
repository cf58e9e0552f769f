"""Decides whether a prepared snapshot commits, from counts over all shards: `max_deleted` and `max_changed`."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from scd_stream.engine.reports import sum_counters
from scd_stream.model.control_records import JobRecord
from scd_stream.model.shard_records import CommitSnapshot, ShardResponse

_MIN_DELETE_LIMIT = 10
_MIN_CHANGE_LIMIT = 20
_MAX_LISTED_COLUMNS = 5


class StopReason(NamedTuple):
    message: str
    """Holds no row values, so it can be logged."""
    example: str | None = None
    """Holds row values: only for the terminal."""


class CommitDecision(NamedTuple):
    result: str
    """The job's result in `audit`."""
    stop_reason: StopReason | None
    commit_record: CommitSnapshot | None = None
    """Sent to every shard. Without it, the shards discard the snapshot's deferred changes and deletes."""


def decide_snapshot(job_record: JobRecord, responses: list[ShardResponse]) -> CommitDecision:
    if job_record.table_event is None or not all(response.is_complete for response in responses):
        message = "The snapshot took so long that it expired. It deleted nothing. Run it again."
        return CommitDecision("incomplete", StopReason(message))
    counts = sum_counters(responses).members
    present_count = counts["present"] + sum(response.deferred_member_count for response in responses)
    if stop_reason := _check_changes(job_record, responses, present_count):
        return CommitDecision("stopped", stop_reason)
    stop_reason = _check_deletes(job_record, counts["deletable"], present_count)
    table_event = replace(job_record.table_event, deletes_withheld=stop_reason is not None)
    return CommitDecision("held" if stop_reason else "done", stop_reason, CommitSnapshot(job_record.id, table_event))


def _check_changes(job_record: JobRecord, responses: list[ShardResponse], present_count: int) -> StopReason | None:
    if job_record.max_changed is None:
        return None
    counts, examples = Counter[str](), dict[str, str]()
    for response in responses:
        for column, change in response.changes.items():
            counts[column] += change.member_count
            examples.setdefault(column, change.example)
    limit = max(_MIN_CHANGE_LIMIT, job_record.max_changed * present_count)
    columns = [column for column, count in counts.most_common(_MAX_LISTED_COLUMNS) if count > limit]
    if not columns:
        return None
    column_counts = ", ".join(f"column {column} in {counts[column]:,}" for column in columns)
    return StopReason(
        f"The snapshot would change {column_counts} of {present_count:,} members. The likely cause is a format "
        "or scale that differs from the stream's. It added new members, and changed and deleted none. Correct the "
        "snapshot or the config. If the changes are real, run it again with --force, or raise "
        "snapshot.max_changed.",
        "\n".join(f"Example of {column}: {examples[column]}." for column in columns),
    )


def _check_deletes(job_record: JobRecord, absent_count: int, present_count: int) -> StopReason | None:
    if job_record.max_deleted is None:
        return None
    summary = (
        f"The snapshot lacks {absent_count:,} of {present_count:,} members. "
        "Its rows were applied, and its deletes held."
    )
    # Even if no member is absent: the row may belong to a member whose first event has yet to arrive.
    if job_record.unreadable_key_count:
        return StopReason(
            f"{summary} Rows whose business key cannot be read, and which may be any member's: "
            f"{job_record.unreadable_key_count:,}. The output `invalid` has them. Correct them and run it again, "
            "or run it with --force to delete the absent members."
        )
    if 0 < present_count == absent_count or absent_count > max(
        _MIN_DELETE_LIMIT, job_record.max_deleted * present_count
    ):
        return StopReason(
            f"{summary} If they were really deleted, run it again with --force, or raise snapshot.max_deleted."
        )
    return None
