"""Declares every metric. `python -m scd_stream.daemon.metrics` prints the table in docs/monitoring.md."""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from prometheus_client import Metric as MetricFamily

_LEADER_ONLY = " Reported by the owner of shard 0."


class Metric(Enum):
    """Each value is the public name, the help text, and the labels other than `dimension`."""

    UP = "scd_stream_up", "1 while the dimension runs in this worker, and 0 after it has stopped."
    READY = "scd_stream_ready", "1 when every partition assigned to this worker is restored."
    INPUTS_TOTAL = (
        "scd_stream_inputs_total",
        "Events, snapshot rows and facts committed. Each has one outcome.",
        "outcome",
    )
    MESSAGES_TOTAL = "scd_stream_messages_total", "Messages committed to each output.", "output"
    INVALID_TOTAL = "scd_stream_invalid_total", "Messages sent to `invalid`.", "reason"
    VERSIONS_TOTAL = "scd_stream_versions_total", "New versions, counted once for each changed column.", "column"
    SHARDS = "scd_stream_shards", "Shards that this worker owns: `running`, `restoring` or `halted`.", "state"
    RESTORE_REMAINING_RECORDS = "scd_stream_restore_remaining_records", "Changelog offsets that remain to be restored."
    ROWS = "scd_stream_rows", "Rows in this worker's shards."
    CURRENT_MEMBERS = "scd_stream_current_members", "Members with a current row in this worker's shards."
    UNFILLED_INFERRED_MEMBERS = (
        "scd_stream_unfilled_inferred_members",
        "Inferred members in this worker's shards that no event has filled.",
    )
    KAFKA_UP = "scd_stream_kafka_up", "1 if Kafka responded during this scrape." + _LEADER_ONLY
    LAG_EVENTS = (
        "scd_stream_lag_events",
        "Offsets of an input topic that are not yet committed." + _LEADER_ONLY,
        "topic",
    )
    SHARD_LAG_RECORDS = (
        "scd_stream_shard_lag_records",
        "Record batches and transaction markers that a shard has not yet committed." + _LEADER_ONLY,
        "shard",
    )
    LAG_SECONDS = (
        "scd_stream_lag_seconds",
        "Age of the oldest unprocessed message in an input topic or `.shards`." + _LEADER_ONLY,
        "topic",
    )
    LAST_GOOD_SNAPSHOT_TIMESTAMP_SECONDS = (
        "scd_stream_last_good_snapshot_timestamp_seconds",
        "End time of the last fully applied snapshot, or 0." + _LEADER_ONLY,
    )
    LAST_GOOD_SNAPSHOT_DRIFTED_MEMBERS = (
        "scd_stream_last_good_snapshot_drifted_members",
        "Members that differed from the last fully applied snapshot." + _LEADER_ONLY,
    )
    SNAPSHOT_INTERVAL_SECONDS = "scd_stream_snapshot_interval_seconds", "`snapshot.every`, if set." + _LEADER_ONLY
    APPLY_READY = "scd_stream_apply_ready", "1 after `apply` has initialized its table and measured its lag."
    APPLY_LAG_MESSAGES = "scd_stream_apply_lag_messages", "Messages in `changes` not yet written, as of the last batch."
    APPLY_LAG_SECONDS = (
        "scd_stream_apply_lag_seconds",
        "Time since the table was last known to hold every change. It grows during an outage.",
    )
    APPLY_MESSAGES_TOTAL = "scd_stream_apply_messages_total", "Messages that `apply` has written."
    APPLY_RELOADED_ROWS_TOTAL = (
        "scd_stream_apply_reloaded_rows_total",
        "Rows that `apply` has written or deleted while reloading from the state.",
    )

    def __init__(self, public_name: str, help_text: str, *labels: str) -> None:
        self.public_name, self.help_text, self.labels = public_name, help_text, labels
        self.metric_type = "counter" if public_name.endswith("_total") else "gauge"

    def create_sample(self, value: float, *label_values: object) -> MetricSample:
        return MetricSample(self, float(value), dict(zip(self.labels, map(str, label_values), strict=True)))


class MetricSample(NamedTuple):
    metric: Metric
    value: float
    labels: dict[str, str]


def build_metric_families(samples_by_dimension: Iterable[tuple[str, Iterable[MetricSample]]]) -> list[MetricFamily]:
    families = {
        metric: MetricFamily(metric.public_name.removesuffix("_total"), metric.help_text, metric.metric_type)
        for metric in Metric
    }
    for dimension, samples in samples_by_dimension:
        for metric, value, labels in samples:
            families[metric].add_sample(metric.public_name, {"dimension": dimension} | labels, value)
    return [family for family in families.values() if family.samples]


def build_reference() -> Iterator[str]:
    yield "| metric | type | labels | meaning |"
    yield "|---|---|---|---|"
    for metric in Metric:
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        yield f"| `{metric.public_name}` | {metric.metric_type} | {labels} | {metric.help_text} |"


if __name__ == "__main__":
    print(*build_reference(), sep="\n")
