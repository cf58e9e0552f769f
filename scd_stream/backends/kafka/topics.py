"""Creates a dimension's topics, and validates the settings of the existing ones."""

import logging
import math
from typing import Any, NamedTuple

from confluent_kafka import KafkaError
from confluent_kafka.admin import NewTopic

from scd_stream.backends.control_store import ControlStore
from scd_stream.backends.kafka.admin import KafkaAdmin, TopicInfo
from scd_stream.backends.kafka.clients import MAX_MESSAGE_BYTES
from scd_stream.backends.kafka.lost_topic import build_missing_topic_error, require_same_topic
from scd_stream.backends.kafka.retention import build_retention_settings
from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config
from scd_stream.config.outputs import OUTPUTS
from scd_stream.errors import OutageError, ScdError

log = logging.getLogger(__name__)
_UNLIMITED_RETENTION = {"retention.ms": "-1", "retention.bytes": "-1"}
_LOOKUP_RETENTION = {"retention.ms": "3600000", "segment.ms": "3600000"}
_COMPACT_POLICY = {"cleanup.policy": "compact"}
_DELETE_POLICY = {"cleanup.policy": "delete"}
_TUNING_SETTINGS = ("segment.bytes", "segment.ms")
"""These only speed up compaction and record deletion. MSK Express and Serverless reject them."""
_CREATION_ERROR_CODES = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.TOPIC_EXCEPTION,
)
_DEFAULT_TOMBSTONE_RETENTION_MS = 86_400_000
_CREATION_RETRY = RetryPolicy(0.05, 0.05, timeout_seconds=30)


class TopicSpec(NamedTuple):
    partitions: int
    required: dict[str, str]
    """Settings that prevent data loss. If there are any, the partition count must also be exactly `partitions`."""
    preferred: dict[str, str]


def build_control_topic_spec(config: Config) -> dict[str, TopicSpec]:
    topic = config.get_internal_topic("control")
    return {topic: TopicSpec(1, _COMPACT_POLICY, {"segment.ms": "600000"} | build_retention_settings(config)[topic])}


def build_topic_specs(config: Config) -> dict[str, TopicSpec]:
    shards = config.shards
    specs = {config.get_keyed_topic(name): TopicSpec(shards, {}, _DELETE_POLICY) for name in config.facts}
    if config.fact_topics:
        specs[config.get_internal_topic("lookups")] = TopicSpec(1, {}, _DELETE_POLICY | _LOOKUP_RETENTION)
    for output in OUTPUTS:
        if config.outputs[output].enabled:
            is_report = output in ("invalid", "audit", "statistics")
            retention = _UNLIMITED_RETENTION if output in ("invalid", "audit") else {}
            specs.setdefault(
                config.get_output_topic(output), TopicSpec(1 if is_report else shards, {}, _DELETE_POLICY | retention)
            )
    specs |= build_control_topic_spec(config) | {
        config.get_output_topic("changes"): TopicSpec(shards, _DELETE_POLICY, {}),
        config.get_internal_topic("shards"): TopicSpec(
            shards, _DELETE_POLICY | _UNLIMITED_RETENTION, {"segment.bytes": str(128 << 20)}
        ),
        config.get_internal_topic("state"): TopicSpec(shards, _COMPACT_POLICY, {"segment.bytes": str(128 << 20)}),
    }
    settings = build_retention_settings(config)
    return {name: spec._replace(preferred=spec.preferred | settings.get(name, {})) for name, spec in specs.items()}


def require_internal_topics(admin: KafkaAdmin, control: ControlStore) -> list[str]:
    """Return the names of the topics that hold the shards' input and state. Raise if an internal topic was lost."""
    names = [admin.config.get_internal_topic(kind) for kind in ("shards", "state")]
    existing, dimension = admin.describe_topics(names), control.get_dimension()
    if dimension:
        for name, topic_id in dimension.topic_ids.items():
            require_same_topic(name, topic_id, existing.get(name))
    # Read the control topic again, since another process may be creating the dimension.
    elif any(admin.get_topic_high_watermarks(names[1:]).values()) and not control.get_dimension():
        evidence = f"it records no dimension, but {names[1]} has records"
        raise build_missing_topic_error(admin.config.get_internal_topic("control"), evidence)
    return names


def ensure_topics(admin: KafkaAdmin, specs: dict[str, TopicSpec]) -> dict[str, TopicInfo]:
    existing = admin.describe_topics(specs)
    for problem in find_topic_problems(admin, specs, existing):
        raise ScdError(problem)
    size_limit = {"max.message.bytes": str(MAX_MESSAGE_BYTES)}
    missing = {
        name: NewTopic(name, spec.partitions, config=size_limit | spec.preferred | spec.required)
        for name, spec in specs.items()
        if name not in existing
    }
    if not missing:
        return existing
    _create_topics(admin, missing)

    def describe_all_topics() -> dict[str, TopicInfo]:
        topics = admin.describe_topics(specs)
        if absent := specs.keys() - topics.keys():
            raise OutageError(f"Kafka has not yet created the topic {min(absent)}. Try again.")
        return topics

    return _CREATION_RETRY.call(describe_all_topics)


def _create_topics(admin: KafkaAdmin, new_topics: dict[str, Any]) -> None:
    """Retry a topic that the broker rejects once, without `_TUNING_SETTINGS`."""
    retries = {}
    for name, future in admin.requests.client.create_topics(list(new_topics.values()), request_timeout=30).items():
        admin.wait(admin.requests.await_future(future, KafkaError.TOPIC_ALREADY_EXISTS, *_CREATION_ERROR_CODES))
        error, topic = future.exception(), new_topics[name]
        if error is None or error.args[0].code() == KafkaError.TOPIC_ALREADY_EXISTS:
            continue
        cause = error.args[0].str().rstrip(".")
        essential_settings = {key: value for key, value in topic.config.items() if key not in _TUNING_SETTINGS}
        if essential_settings == topic.config:
            settings = ", ".join(f"{key}={value}" for key, value in essential_settings.items())
            raise ScdError(
                f"Kafka refused to create the topic {name}: {cause}. Create it yourself with "
                f"{topic.num_partitions} partitions and {settings}, or change the brokers' policy or the topic's name."
            )
        log.info("Kafka refused the topic %s: %s. Trying without its segment settings.", name, cause)
        retries[name] = NewTopic(name, topic.num_partitions, config=essential_settings)
    if retries:
        _create_topics(admin, retries)


def get_tombstone_retention_seconds(settings: dict[str, str]) -> float:
    """Read `delete.retention.ms`. Redpanda reports -1 if it never removes tombstones."""
    retention_ms = int(settings.get("delete.retention.ms") or _DEFAULT_TOMBSTONE_RETENTION_MS)
    return math.inf if retention_ms < 0 else retention_ms / 1000


def find_topic_problems(admin: KafkaAdmin, specs: dict[str, TopicSpec], existing: dict[str, TopicInfo]) -> list[str]:
    problems = []
    for name, settings in admin.get_topic_settings(name for name in existing if specs[name].required).items():
        spec = specs[name]
        if existing[name].partitions != spec.partitions:
            problems.append(
                f"The topic {name} has {existing[name].partitions} partitions, expected {spec.partitions}. "
                "If it is new, delete it so that it is recreated. Otherwise restore `shards`."
            )
        problems += [
            f"The topic {name} has {key}={settings[key]}, which would lose data. Set it to {value}."
            for key, value in spec.required.items()
            if settings.get(key, value) != value
        ]
    return problems
