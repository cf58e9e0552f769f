"""Health and metrics of a worker. They are computed on request, so they add no work to the consumer loops."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client import Metric as MetricFamily

from scd_stream.backends.kafka.consumer_loop import WorkerContext
from scd_stream.backends.kafka.lag import measure_lags
from scd_stream.backends.kafka.shard_task import ShardTask
from scd_stream.common.heartbeat import get_last_heartbeat
from scd_stream.config.base import SECOND, parse_duration
from scd_stream.config.outputs import OUTPUTS
from scd_stream.daemon.dimension import DimensionWorker
from scd_stream.daemon.metrics import Metric, MetricSample, build_metric_families
from scd_stream.errors import ScdError

LIVENESS_TIMEOUT_SECONDS = 120
_LAG_TIMEOUT_SECONDS = 4
"""The total for all dimensions, which must stay below Prometheus's default scrape timeout of 10 s."""


class WorkerMonitor:
    def __init__(self, dimensions: list[DimensionWorker]) -> None:
        self._dimensions = dimensions

    def get_liveness_failures(self) -> list[str]:
        """Ignore stopped dimensions, because a restart would not fix them and would interrupt the others."""
        return [
            f"{dimension.config.name}: {task.name} has made no progress for {idle_seconds:.0f} s"
            for dimension in self._dimensions
            if not dimension.stopping.is_set()
            for task, thread in dimension.task_threads.items()
            if (idle_seconds := time.monotonic() - max(task.last_iteration_at, get_last_heartbeat(thread)))
            > LIVENESS_TIMEOUT_SECONDS
        ]

    def get_readiness_failures(self) -> list[str]:
        return [
            f"{dimension.config.name}: {failure}"
            for dimension in self._dimensions
            if (failure := _get_readiness_failure(dimension))
        ]

    def collect(self) -> Iterable[MetricFamily]:
        deadline = time.monotonic() + _LAG_TIMEOUT_SECONDS
        families = build_metric_families(
            (dimension.config.name, _iter_samples(dimension, deadline)) for dimension in self._dimensions
        )
        return [*families, *PROCESS_COLLECTOR.collect()]


def _get_readiness_failure(dimension: DimensionWorker) -> str | None:
    if dimension.stopping.is_set():
        return "has stopped; see the log"
    if not dimension.tasks:
        return "is starting"
    return next((f"{task.name} is joining or restoring" for task in dimension.tasks if not task.is_ready), None)


def _iter_samples(dimension: DimensionWorker, deadline: float) -> Iterator[MetricSample]:
    config, counters, is_up = dimension.config, dimension.committed_counters, not dimension.stopping.is_set()
    yield Metric.UP.create_sample(is_up)
    yield Metric.READY.create_sample(not _get_readiness_failure(dimension))
    # Prometheus misses the first increment of a series that does not start at zero.
    for metric, counts, initial_labels in (
        (Metric.INPUTS_TOTAL, counters.outcomes, ["invalid"]),
        (
            Metric.MESSAGES_TOTAL,
            counters.outputs,
            [output for output in OUTPUTS if output not in ("changes", "audit", "statistics")],
        ),
        (Metric.INVALID_TOTAL, counters.invalid, []),
        (Metric.VERSIONS_TOTAL, counters.versioned, []),
    ):
        for label, count in (dict.fromkeys(initial_labels, 0) | dict(counts)).items():
            yield metric.create_sample(count, label)
    if is_up and dimension.context and (task := dimension.shard_task):
        yield from _iter_shard_samples(task)
        if (config.get_internal_topic("shards"), 0) in task.membership.assignment:
            yield from _iter_snapshot_samples(dimension.context)
            yield from _iter_lag_samples(dimension.context, deadline)


def _iter_shard_samples(task: ShardTask) -> Iterator[MetricSample]:
    shards = list(task.shards.values())
    halted = sum(bool(shard.halt_reason) for shard in shards)
    restoring = max(len(task.membership.assignment) - len(shards), 0)
    yield Metric.SHARDS.create_sample(len(shards) - halted, "running")
    yield Metric.SHARDS.create_sample(restoring, "restoring")
    yield Metric.SHARDS.create_sample(halted, "halted")
    yield Metric.RESTORE_REMAINING_RECORDS.create_sample(task.restore_remaining if restoring else 0)
    yield Metric.ROWS.create_sample(sum(shard.get_totals().row_count for shard in shards))
    yield Metric.CURRENT_MEMBERS.create_sample(sum(shard.get_totals().current_count for shard in shards))
    yield Metric.UNFILLED_INFERRED_MEMBERS.create_sample(sum(shard.get_totals().inferred_count for shard in shards))


def _iter_snapshot_samples(context: WorkerContext) -> Iterator[MetricSample]:
    if every := context.config.snapshot.every:
        yield Metric.SNAPSHOT_INTERVAL_SECONDS.create_sample(parse_duration(every) / SECOND)
    report = context.control.get_last_good_snapshot()
    yield Metric.LAST_GOOD_SNAPSHOT_TIMESTAMP_SECONDS.create_sample(report.audit.end.timestamp() if report else 0)
    if report:
        yield Metric.LAST_GOOD_SNAPSHOT_DRIFTED_MEMBERS.create_sample(report.statistics.drifted or 0)


def _iter_lag_samples(context: WorkerContext, deadline: float) -> Iterator[MetricSample]:
    try:
        admin = context.admin.with_timeout(deadline - time.monotonic())
        lags = measure_lags(admin, context.control, context.dimension.identity)
    except ScdError:
        yield Metric.KAFKA_UP.create_sample(False)  # Omit the lag instead of reporting a stale value.
        return
    yield Metric.KAFKA_UP.create_sample(True)
    for topic in dict.fromkeys(lag.topic for lag in lags):
        topic_lags = [lag for lag in lags if lag.topic == topic]
        yield Metric.LAG_SECONDS.create_sample(max(lag.seconds for lag in topic_lags), topic)
        if topic == context.config.get_internal_topic("shards"):
            yield from (Metric.SHARD_LAG_RECORDS.create_sample(lag.offsets, lag.partition) for lag in topic_lags)
        else:
            yield Metric.LAG_EVENTS.create_sample(sum(lag.offsets for lag in topic_lags), topic)
