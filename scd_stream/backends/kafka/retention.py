"""The topic settings that bound how long Kafka keeps erased values."""

from collections.abc import Iterator

from confluent_kafka import KafkaError
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.topic_client import TopicRetention
from scd_stream.common.clock import get_current_micros
from scd_stream.config import Config
from scd_stream.config.base import DAY, parse_duration
from scd_stream.config.outputs import OUTPUTS, ROW_OUTPUTS

_DAY_MS = DAY // 1000
_DEFAULT_SEGMENT_MS = 7 * _DAY_MS
_MAX_LIFETIME_MS = 100 * 365 * _DAY_MS
"""A longer setting counts as unlimited, as the default of `max.compaction.lag.ms` does."""
_MAX_APPEND_INTERVAL_SECONDS = 3600
_REFUSAL_CODES = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)


def build_retention_settings(config: Config) -> dict[str, dict[str, str]]:
    """Return the settings by topic. A topic that two outputs share gets those of `invalid`, or else of the rows."""
    retention = config.retention
    output_topics = [config.get_output_topic(output) for output in OUTPUTS if output != "audit"]
    compaction = {"max.compaction.lag.ms": str(_to_milliseconds(retention.state))}
    return {
        **dict.fromkeys([*map(config.get_keyed_topic, config.facts), *output_topics], _build_expiry(retention.outputs)),
        config.get_output_topic("invalid"): _build_expiry(retention.invalid),
        config.get_internal_topic("state"): compaction,
        config.get_internal_topic("control"): compaction,
        # Workers delete its records once they are applied, and the broker removes only whole segments.
        config.get_internal_topic("shards"): {"segment.ms": _build_expiry(retention.outputs)["segment.ms"]},
    }


def get_append_interval_seconds(config: Config) -> float:
    """Kafka compacts only closed segments, and closes one only on an append. So workers append this often."""
    return min(_to_milliseconds(config.retention.state) / 4000, _MAX_APPEND_INTERVAL_SECONDS)


def describe_retention(admin: KafkaAdmin) -> list[TopicRetention]:
    config, expected_settings = admin.config, build_retention_settings(admin.config)
    topics_with_values = {
        *map(config.get_output_topic, (*ROW_OUTPUTS, "changes", "unchanged", "invalid")),
        *map(config.get_internal_topic, ("state", "control")),
    }
    descriptions = []
    for topic, actual in sorted(admin.get_topic_settings(admin.describe_topics(expected_settings)).items()):
        expected = expected_settings[topic]
        changes = {name: (actual.get(name), value) for name, value in expected.items() if actual.get(name) != value}
        expiring_count = _count_older(admin, topic, int(expected["retention.ms"])) if "retention.ms" in changes else 0
        lifetime_seconds = _compute_lifetime_seconds(config, actual) if topic in topics_with_values else 0
        descriptions.append(TopicRetention(topic, lifetime_seconds, changes, expiring_count))
    return descriptions


def apply_retention(admin: KafkaAdmin, retention: TopicRetention) -> Iterator[str]:
    """Send each setting by itself, since MSK refuses only `segment.ms`. Yield a message for each refusal."""
    for name, (_, value) in retention.changes.items():
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ResourceType.TOPIC, retention.topic, incremental_configs=[entry])
        [future] = admin.requests.client.incremental_alter_configs([resource], request_timeout=30).values()
        admin.wait(admin.requests.await_future(future, *_REFUSAL_CODES))
        if error := future.exception():
            cause = error.args[0].str().rstrip(".")
            yield f"Kafka refused {name}={value} for {retention.topic}: {cause}. Change [retention] or that policy."


def _to_milliseconds(duration: str) -> int:
    return max(parse_duration(duration) // 1000, 1)


def _build_expiry(duration: str) -> dict[str, str]:
    retention_ms = _to_milliseconds(duration)
    return {"retention.ms": str(retention_ms), "segment.ms": str(min(retention_ms, _DAY_MS))}


def _compute_lifetime_seconds(config: Config, settings: dict[str, str]) -> float | None:
    if "delete" in settings.get("cleanup.policy", "delete"):
        # A segment expires with its newest record.
        retention_ms = int(settings.get("retention.ms") or -1)
        segment_ms = int(settings.get("segment.ms") or _DEFAULT_SEGMENT_MS)
        return (retention_ms + segment_ms) / 1000 if 0 <= retention_ms < _MAX_LIFETIME_MS else None
    lag_ms = int(settings.get("max.compaction.lag.ms") or -1)
    return lag_ms / 1000 + get_append_interval_seconds(config) if 0 <= lag_ms < _MAX_LIFETIME_MS else None


def _count_older(admin: KafkaAdmin, topic: str, age_ms: int) -> int:
    partitions = admin.list_partitions([topic])
    first_kept = admin.get_offsets_for_time(partitions, get_current_micros() - age_ms * 1000)
    return sum(max(first_kept[key] - start, 0) for key, start in admin.get_start_offsets(partitions).items())
