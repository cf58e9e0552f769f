"""Detects input partitions that no longer hold every event from the committed source offset on."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from confluent_kafka import KafkaError

from scd_stream.backends.kafka.admin import (
    COORDINATOR_TIMEOUT_SECONDS,
    KafkaAdmin,
    Partition,
    PendingRequest,
    format_partition,
)
from scd_stream.backends.kafka.admin_requests import expand_partitions
from scd_stream.backends.kafka.control_store import KafkaControlStore
from scd_stream.backends.kafka.topics import get_tombstone_retention_seconds
from scd_stream.common.clock import get_current_micros
from scd_stream.config.base import SECOND
from scd_stream.errors import ScdError
from scd_stream.model.control_records import SourceOffset


class CleanupPolicy(NamedTuple):
    is_compacted: bool
    tombstone_retention: int | None
    """`delete.retention.ms` in microseconds. None if no tombstone is ever removed."""


@dataclass(frozen=True)
class InputState:
    """An input partition as the broker reported it, with its committed source offset."""

    partition: Partition
    position: SourceOffset | None
    topic_id: str | None
    """None if the topic does not exist."""
    start: int = 0
    end: int = 0
    tombstone_retention: int | None = None
    time: int = 0
    """Every offset from `end` on was appended after this time."""

    @property
    def has_valid_offset(self) -> bool:
        position = self.position
        return position is not None and position.topic_id == self.topic_id and self.start <= position.offset <= self.end

    @property
    def next_offset(self) -> int:
        """The first unread offset that still exists."""
        return self.position.offset if self.position and self.has_valid_offset else self.start

    def describe_loss(self) -> str | None:
        """Return None if no unread event can have been removed."""
        position, topic = self.position, self.partition[0]
        if position is None:
            return None
        if position.topic_id != self.topic_id:
            return f"The topic {topic} was deleted{' and recreated' if self.topic_id else ''}"
        if not self.has_valid_offset:
            return f"{format_partition(self.partition)} no longer has offset {position.offset}"
        if self.tombstone_retention is None or position.caught_up_at is None or position.offset == self.end:
            return None
        if (age := self.time - position.caught_up_at) <= self.tombstone_retention:
            return None
        return (
            f"{format_partition(self.partition)} is compacted, and was last read to its end {age / SECOND:,.0f} s ago, "
            f"which exceeds delete.retention.ms={self.tombstone_retention // 1000}"
        )


def fetch_input_states(
    admin: KafkaAdmin,
    control: KafkaControlStore,
    topics: Collection[str],
    selected: Collection[Partition] | None = None,
) -> PendingRequest[list[InputState]]:
    """Describe the `selected` partitions of `topics` (default: all), and each with an offset in a deleted topic."""
    time = get_current_micros()
    existing = yield from admin.requests.describe_topics(topics)
    policies = yield from fetch_cleanup_policies(admin, existing)
    partitions = [partition for partition in expand_partitions(existing) if selected is None or partition in selected]
    # In this order, a position that was valid when it was read lies between start and end.
    starts = yield from admin.requests.get_start_offsets(partitions)
    yield from control.sync()
    source_offsets = control.get_source_offsets()
    ends = yield from admin.requests.get_high_watermarks(partitions)
    states = {}
    for partition, position in source_offsets.items():
        topic_id = existing[partition[0]].id if partition[0] in existing else None
        if partition[0] in topics and position.topic_id != topic_id:
            states[partition] = InputState(partition, position, topic_id)
    for key in partitions:
        retention = policy.tombstone_retention if (policy := policies[key[0]]) else None
        states[key] = InputState(
            key, source_offsets.get(key), existing[key[0]].id, starts[key], ends[key], retention, time
        )
    return [states[partition] for partition in sorted(states)]


def fetch_cleanup_policies(admin: KafkaAdmin, topics: Iterable[str]) -> PendingRequest[dict[str, CleanupPolicy | None]]:
    """Return None for a topic that is missing, or on which this client lacks the DescribeConfigs ACL."""
    topics = list(topics)
    ignored_codes = KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_TOPIC_OR_PART
    settings = yield from admin.requests.get_topic_settings(topics, *ignored_codes)
    return {name: parse_cleanup_policy(settings[name]) if name in settings else None for name in topics}


def parse_cleanup_policy(settings: dict[str, str]) -> CleanupPolicy:
    is_compacted = "compact" in settings.get("cleanup.policy", "")
    seconds = get_tombstone_retention_seconds(settings) if is_compacted else math.inf
    return CleanupPolicy(is_compacted, None if math.isinf(seconds) else round(seconds * SECOND))


def find_lost_offsets(admin: KafkaAdmin, control: KafkaControlStore) -> dict[Partition, str]:
    """Return the reason for each input partition whose unread events may have been removed."""
    request = fetch_input_states(admin, control, admin.config.input_topics)
    states = admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS).wait(request)
    return {state.partition: loss for state in states if (loss := state.describe_loss())}


def require_no_loss(states: Iterable[InputState]) -> None:
    """Ignore a topic that does not exist: the worker waits for it, and this check fails once it is recreated."""
    for state in states:
        if state.topic_id and (loss := state.describe_loss()):
            raise ScdError(
                f"{loss}, so events may be lost. To continue without them, start once with `run --skip-lost`, "
                "and then take a `snapshot` to repair the dimension."
            )
