"""Aggregates the `statistics` and `audit` outputs in bounded memory."""

import copy
from collections import Counter
from datetime import datetime
from typing import Any, NamedTuple, Self

import msgspec

from scd_stream.console.job_history import MAX_JOBS, JobEntry, add_report
from scd_stream.model.reports import AuditRecord, StatisticsRecord


class TimeRange(NamedTuple):
    """The time axis of a chart."""

    bar_count: int
    minutes_per_bar: int
    bar_label: str


TIME_RANGES = {
    "hour": TimeRange(60, 1, "minute"),
    "day": TimeRange(48, 30, "30 minutes"),
    "week": TimeRange(56, 180, "3 hours"),
}
INITIAL_MESSAGE_COUNTS = {"statistics": 150_000, "audit": MAX_JOBS}
"""How many of each output's latest messages are read at startup."""
RETENTION_MINUTES = max(time_range.bar_count * time_range.minutes_per_bar for time_range in TIME_RANGES.values())
_NO_OP_OUTCOMES = ("unchanged", "duplicate", "already_applied", "ignored", "held", "keyed", "unknown")


def get_epoch_minute(time: datetime) -> int:
    return int(time.timestamp() // 60)


class LagSample(NamedTuple):
    events: int
    """Input messages that have not been repartitioned."""
    seconds: int
    """The age of the oldest unprocessed message in an input topic or the repartition topic."""


class Activity:
    def __init__(self) -> None:
        self.inputs: dict[str, Counter[int]] = {kind: Counter() for kind in ("changed", "unchanged", "invalid")}
        """Input counts by epoch minute."""
        self.lags: dict[str, Counter[int]] = {unit: Counter() for unit in LagSample._fields}
        """The maximum lag in each epoch minute."""
        self.latest_lag: LagSample | None = None
        self.jobs: dict[str, JobEntry] = {}
        """The reported jobs, by id."""
        self.unreadable_count = 0

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate.inputs = {kind: counts.copy() for kind, counts in self.inputs.items()}
        duplicate.lags = {unit: counts.copy() for unit, counts in self.lags.items()}
        duplicate.jobs = self.jobs.copy()
        return duplicate

    def add_message(self, message: dict[str, Any], current_minute: int) -> None:
        """Aggregate `message`. Messages of other outputs that share the topic are ignored."""
        match message.get("_output"):
            case "statistics":
                statistics = msgspec.convert(message, StatisticsRecord)
                self._add_input_counts(statistics, current_minute)
                if statistics.id:
                    add_report(self.jobs, statistics)
            case "audit":
                add_report(self.jobs, msgspec.convert(message, AuditRecord))

    def record_lag(self, lag: LagSample, current_minute: int) -> None:
        self.latest_lag = lag
        for unit, amount in lag._asdict().items():
            self.lags[unit][current_minute] = max(amount, self.lags[unit][current_minute])

    def evict_expired(self, current_minute: int) -> None:
        for by_minute in (*self.inputs.values(), *self.lags.values()):
            for minute in [minute for minute in by_minute if minute <= current_minute - RETENTION_MINUTES]:
                del by_minute[minute]
        if len(self.jobs) > MAX_JOBS:
            self.jobs = {job.id: job for job in sorted(self.jobs.values(), key=lambda job: job.end)[-MAX_JOBS:]}

    def _add_input_counts(self, record: StatisticsRecord, current_minute: int) -> None:
        invalid = record.outcomes.get("invalid", 0)
        unchanged = sum(record.outcomes.get(outcome, 0) for outcome in _NO_OP_OUTCOMES)
        counts = {"changed": record.source_rows - unchanged - invalid, "unchanged": unchanged, "invalid": invalid}
        first_minute, last_minute = get_epoch_minute(record.start), get_epoch_minute(record.end)
        minute_count = last_minute - first_minute + 1
        # Distribute each count over the record's minutes, in integers that sum to the count.
        for minute in range(
            max(first_minute, current_minute - RETENTION_MINUTES + 1), min(last_minute, current_minute + 1) + 1
        ):
            elapsed_minutes = minute - first_minute
            for kind, count in counts.items():
                self.inputs[kind][minute] += (
                    count * (elapsed_minutes + 1) // minute_count - count * elapsed_minutes // minute_count
                )
