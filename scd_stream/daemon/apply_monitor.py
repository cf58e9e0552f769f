"""Health and metrics of `apply`."""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client import Metric as MetricFamily

from scd_stream.daemon.metrics import Metric, MetricSample, build_metric_families
from scd_stream.sinks.runner import SinkMetrics


@dataclass
class ApplyMonitor:
    metrics: dict[str, SinkMetrics]
    """By the name of a dimension or of a fact table."""

    def get_liveness_failures(self) -> list[str]:
        """Never fail: a reload is one transaction of unbounded duration, and a restart would roll it back."""
        return []

    def get_readiness_failures(self) -> list[str]:
        return [
            f"{name}: the table is being initialized or loaded"
            for name, metrics in self.metrics.items()
            if metrics.current_at is None
        ]

    def collect(self) -> Iterable[MetricFamily]:
        samples = [(name, _list_samples(metrics)) for name, metrics in self.metrics.items()]
        return [*build_metric_families(samples), *PROCESS_COLLECTOR.collect()]


def _list_samples(metrics: SinkMetrics) -> list[MetricSample]:
    lag_seconds = metrics.lag_seconds
    samples = [
        Metric.APPLY_READY.create_sample(lag_seconds is not None),
        Metric.APPLY_MESSAGES_TOTAL.create_sample(metrics.messages),
        Metric.APPLY_RELOADED_ROWS_TOTAL.create_sample(metrics.reloaded_rows),
    ]
    if lag_seconds is not None:
        samples += [
            Metric.APPLY_LAG_MESSAGES.create_sample(metrics.lag_messages),
            Metric.APPLY_LAG_SECONDS.create_sample(lag_seconds),
        ]
    return samples
