"""Compares the target table with the state, while both may be changing.

The table is read with its checkpoint, and then the state. Messages between the two positions identify the rows
that `apply` has yet to write. Those rows are excluded, but only if the checkpoint advances, which proves that an
`apply` process is running.
"""

import time
from collections import Counter
from contextlib import closing
from threading import Event

from msgspec import Struct

from scd_stream.backends.change_reader import ChangeOffset, PositionLost
from scd_stream.backends.factory import is_embedded
from scd_stream.config import Config
from scd_stream.errors import GuardError, OutageError
from scd_stream.sinks.base import Sink, SinkCheckpoint, TableDescription
from scd_stream.sinks.change_stream import ChangeStream, open_change_stream
from scd_stream.sinks.comparison import Difference, RowComparison
from scd_stream.sinks.fact_base import FactKeyChecker
from scd_stream.sinks.registry import open_sink, require_target
from scd_stream.sinks.resync import UNFINISHED_IMPORT_MESSAGE, check_divergence, compare_with_state, resync_sink
from scd_stream.sinks.takeover import needs_takeover

_POLL_INTERVAL_SECONDS = 0.1
_READ_TIMEOUT_SECONDS = 10.0
_DEFAULT_WAIT_SECONDS = 5.0


class VerificationReport(Struct):
    """The field names are the keys of `verify --json`."""

    table: str
    table_rows: int
    state_rows: int
    behind: int
    """The number of messages that the table lacked."""
    applying: bool
    """Whether `apply` was writing those messages, so that their rows were not compared."""
    problems: list[str]
    """Problems of the table as a whole."""
    counts: dict[str, int]
    """The number of differences of each kind."""
    differences: list[Difference]
    """The first `limit` differences."""
    mended: int | None = None
    """The number of rows that `--mend` wrote or deleted."""

    @property
    def is_consistent(self) -> bool:
        return not self.problems and not self.counts


def verify_sink(
    config: Config, mend: bool = False, limit: int = 20, wait_seconds: float | None = None
) -> VerificationReport:
    """List up to `limit` differences. A lagging checkpoint has `wait_seconds` to advance. `mend` fixes the table."""
    if wait_seconds is None:  # An embedded `apply` is no daemon, so it never waits for its commit interval.
        commit_interval = 0 if is_embedded(config) else require_target(config).commit_interval_seconds
        wait_seconds = _DEFAULT_WAIT_SECONDS + 2 * commit_interval
    with (
        open_change_stream(config, "verify", json_as_text=True) as change_stream,
        open_sink(config, "write" if mend else "read") as sink,
    ):
        if mend and change_stream.is_importing():
            raise GuardError(UNFINISHED_IMPORT_MESSAGE)
        report = _build_report(sink, change_stream, limit, wait_seconds, accept_divergence=mend)
        if isinstance(sink, FactKeyChecker):
            _add_fact_keys(report, sink, limit)
        if mend and not report.is_consistent:
            sink.ensure_schema(change_stream.schemas)
            report.mended = resync_sink(sink, change_stream, Event(), accept_divergence=True)
            report.mended += report.counts.get("fact_key", 0)
        return report


def _build_report(
    sink: Sink, change_stream: ChangeStream, limit: int, wait_seconds: float, accept_divergence: bool
) -> VerificationReport:
    description = sink.describe_table(change_stream.schemas)
    with closing(RowComparison(sink.layout)) as comparison:
        with sink.scan_rows() as scan:
            state_position = compare_with_state(scan, change_stream, comparison, Event())
        checkpoint = scan.checkpoint
        problems = _find_problems(description, checkpoint, state_position.identity)
        if check_divergence(sink.name, checkpoint, state_position, change_stream, comparison, accept_divergence):
            problems.append("The state has diverged from what was applied, but every surrogate key keeps its row.")
        lag, is_applying = 0, False
        if checkpoint and not problems:
            sequence_pairs = zip(state_position.sequences, checkpoint.position.sequences, strict=True)
            lag = sum(max(published - applied, 0) for published, applied in sequence_pairs)
            is_applying = bool(lag) and _wait_for_new_checkpoint(sink, checkpoint, wait_seconds)
            if is_applying:
                _ignore_pending_rows(checkpoint.position, state_position, change_stream, comparison)
        counts: Counter[str] = Counter()
        differences: list[Difference] = []
        for difference in comparison.iter_differences():
            counts[difference.kind] += 1
            if len(differences) < limit:
                differences.append(difference)
        row_counts = comparison.actual_row_count, comparison.expected_row_count
        return VerificationReport(sink.name, *row_counts, lag, is_applying, problems, dict(counts), differences)


def _add_fact_keys(report: VerificationReport, checker: FactKeyChecker, limit: int) -> None:
    problems, wrong_count, examples = checker.check_fact_keys(limit - len(report.differences))
    report.problems += problems
    if wrong_count:
        report.counts["fact_key"] = wrong_count
    for column, primary_key, actual, expected in examples:
        report.differences.append(Difference("fact_key", primary_key, {column: {"table": actual, "state": expected}}))


def _find_problems(description: TableDescription, checkpoint: SinkCheckpoint | None, identity: str) -> list[str]:
    if not description.exists:
        return ["The table does not exist."]
    problems = [f"The table has no column {name!r}." for name in description.missing_columns]
    if needs_takeover(checkpoint, identity):
        problems.append("The table was written before the restore, and `apply` has not taken it over.")
    elif checkpoint and checkpoint.position.identity != identity:
        problems.append("The table was written by another dimension, or by an earlier one of this name.")
    return problems


def _wait_for_new_checkpoint(sink: Sink, checkpoint: SinkCheckpoint, timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while sink.read_checkpoint() == checkpoint:
        if time.monotonic() >= deadline:
            return False
        time.sleep(max(_POLL_INTERVAL_SECONDS, timeout_seconds / 100))
    return True


def _ignore_pending_rows(
    start: ChangeOffset, end: ChangeOffset, change_stream: ChangeStream, comparison: RowComparison
) -> None:
    try:
        change_stream.seek(start)
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        while any(a < b for a, b in zip(change_stream.position.sequences, end.sequences, strict=True)):
            if messages := change_stream.read(_POLL_INTERVAL_SECONDS):
                pending = [message for message in messages if message["_seq"] <= end.sequences[message["_shard"]]]
                comparison.ignore_keys(row[0] for row in comparison.layout.to_comparable_rows(pending))
                deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                raise PositionLost("`changes` ends before the state does")
    except PositionLost as error:
        raise OutageError(f"The table's position advanced, but {error}. Try again once `apply` is current.") from None
