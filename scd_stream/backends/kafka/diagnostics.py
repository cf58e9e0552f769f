"""The Kafka checks of `scd-stream check`."""

from collections.abc import Iterator

from scd_stream.backends.kafka import clients, topics
from scd_stream.backends.kafka.admin import KafkaAdmin, format_partition
from scd_stream.backends.kafka.control_store import SyncedControlStore
from scd_stream.backends.kafka.lost_offsets import fetch_cleanup_policies, find_lost_offsets
from scd_stream.backends.topic_client import Diagnostic
from scd_stream.errors import ScdError


def run_diagnostics(admin: KafkaAdmin, control: SyncedControlStore) -> Iterator[Diagnostic]:
    clients.create_reader(admin.config).close()  # Only a consumer rejects some invalid settings.
    yield Diagnostic("kafka", "ok", "It answers.")
    try:
        yield _check_topics(admin, control)
    except ScdError as error:
        yield Diagnostic("topics", "failed", str(error))
    if warnings := list(_iter_compaction_warnings(admin)):
        yield Diagnostic("compaction", "warning", "\n".join(warnings))


def _check_topics(admin: KafkaAdmin, control: SyncedControlStore) -> Diagnostic:
    specs, dimension = topics.build_topic_specs(admin.config), control.get_dimension()
    topics.require_internal_topics(admin, control)
    existing = admin.describe_topics(specs)
    problems = topics.find_topic_problems(admin, specs, existing) + [
        f"{format_partition(partition)} has lost unread offsets. {loss}. See 'Lost offsets' in docs/troubleshooting.md."
        for partition, loss in (find_lost_offsets(admin, control.cache) if dimension else {}).items()
    ]
    if problems:
        return Diagnostic("topics", "failed", "\n".join(problems))
    missing_count = len(specs) - len(existing)
    return Diagnostic("topics", "ok", f"{len(existing)} exist with safe settings, and {missing_count} will be created.")


def _iter_compaction_warnings(admin: KafkaAdmin) -> Iterator[str]:
    existing = admin.describe_topics(admin.config.input_topics)
    for topic, policy in admin.wait(fetch_cleanup_policies(admin, existing)).items():
        if policy is None:
            yield f"{topic} may be compacted, which a worker cannot detect. Grant DescribeConfigs on it."
        elif policy.is_compacted:
            yield (
                f"{topic} is compacted, so Kafka can drop versions and tombstones before they are read. "
                "Set cleanup.policy=delete, or min.compaction.lag.ms above your longest outage."
            )
            if policy.tombstone_retention is not None:
                limit = f"delete.retention.ms={policy.tombstone_retention // 1000}"
                yield f"A worker that is further behind than {limit} stops with lost offsets."
