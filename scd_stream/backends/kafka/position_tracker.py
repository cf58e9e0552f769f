"""Intake's positions in its initialized partitions, and when each was last caught up.

A compacted topic keeps a tombstone for at least `delete.retention.ms` after it was appended. The tracker samples
each partition's end offset. Once the position reaches a sample, every unread event is newer than the sample's time.
That holds for an idle partition, and for a busy one whose end intake never reaches.
"""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from scd_stream.backends.kafka.admin import KafkaAdmin, Partition, PendingRequest
from scd_stream.backends.kafka.control_store import KafkaControlStore
from scd_stream.backends.kafka.lost_offsets import InputState, fetch_input_states
from scd_stream.common.clock import get_current_micros
from scd_stream.config.base import SECOND
from scd_stream.errors import OutageError
from scd_stream.model.control_records import SourceOffset

log = logging.getLogger(__name__)
_MIN_SAMPLE_INTERVAL_MICROS, _MAX_SAMPLE_INTERVAL_MICROS = SECOND // 2, 60 * SECOND
MIN_RETENTION_MICROS = 10 * SECOND
"""A running worker assumes at least this tombstone retention, since one sample and one commit can take seconds."""


class _TrackedPartition:
    def __init__(self, state: InputState) -> None:
        stored = state.position
        self.state = state
        self.offset = state.next_offset
        self.caught_up_at = stored.caught_up_at if stored and stored.caught_up_at else state.time
        self.stored = stored
        self.samples: deque[tuple[int, int]] = deque()
        """Times and end offsets that `offset` has not reached."""
        if state.time - self.caught_up_at >= self.sample_interval:
            self.add_sample(state)

    @property
    def position(self) -> SourceOffset:
        return SourceOffset(self.offset, self.state.topic_id or "", self.caught_up_at)

    @property
    def sample_interval(self) -> int:
        retention = self.state.tombstone_retention
        if retention is None:
            return _MAX_SAMPLE_INTERVAL_MICROS
        return min(max(retention // 4, _MIN_SAMPLE_INTERVAL_MICROS), _MAX_SAMPLE_INTERVAL_MICROS)

    def add_sample(self, state: InputState) -> None:
        self.state = state
        self.samples.append((state.time, state.end))
        self.advance(self.offset)

    def advance(self, offset: int) -> None:
        self.offset = offset
        while self.samples and self.samples[0][1] <= offset:
            self.caught_up_at = self.samples.popleft()[0]

    def has_expired(self, read_offset: int) -> bool:
        """Whether compaction may have removed a tombstone after the committed offset."""
        if (retention := self.state.tombstone_retention) is None:
            return False
        end, retention = max(self.state.end, read_offset), max(retention, MIN_RETENTION_MICROS)
        state = replace(
            self.state,
            position=self.position,
            start=0,
            end=end,
            tombstone_retention=retention,
            time=get_current_micros(),
        )
        return state.describe_loss() is not None


class PositionTracker:
    def __init__(self, admin: KafkaAdmin, control: KafkaControlStore) -> None:
        self._admin, self._control = admin, control
        self._partitions: dict[Partition, _TrackedPartition] = {}
        self._sampling: PendingRequest[list[InputState]] | None = None
        self._sampled_at = get_current_micros()

    def add_partitions(self, states: Iterable[InputState]) -> None:
        self._partitions |= {state.partition: _TrackedPartition(state) for state in states}

    def remove_partitions(self, partitions: Iterable[Partition]) -> None:
        self._sampling = None
        for partition in partitions:
            self._partitions.pop(partition, None)

    def get_position(self, partition: Partition) -> SourceOffset:
        return self._partitions[partition].position

    def advance(self, offsets: dict[Partition, int]) -> dict[Partition, SourceOffset] | None:
        """Advance to `offsets`, and return the positions to commit, or None if events may have been lost."""
        if not self._sample_end_offsets() or not self._has_same_topics({topic for topic, _ in offsets}):
            return None
        changed = {}
        for partition, tracked in self._partitions.items():
            offset = offsets.get(partition, tracked.offset)
            if tracked.has_expired(offset):
                return None
            tracked.advance(offset)
            if tracked.position != tracked.stored:
                changed[partition] = tracked.stored = tracked.position
        return changed

    def _has_same_topics(self, topics: set[str]) -> bool:
        """A consumer keeps its offset in a recreated topic. Ids are unique, so a check after the read suffices."""
        actual_topics = self._admin.describe_topics(topics)
        return all(
            topic in actual_topics and actual_topics[topic].id == tracked.state.topic_id
            for (topic, _), tracked in self._partitions.items()
            if topic in topics
        )

    def _sample_end_offsets(self) -> bool:
        """Run one step, so that a leaderless partition delays no other. Return False if a topic id changed."""
        if self._sampling is None:
            if all(
                get_current_micros() - self._sampled_at < tracked.sample_interval
                for tracked in self._partitions.values()
            ):
                return True
            partitions, self._sampled_at = set(self._partitions), get_current_micros()
            topics = {topic for topic, _ in partitions}
            self._sampling = fetch_input_states(self._admin, self._control, topics, partitions)
        states: list[InputState] = []
        try:
            next(self._sampling)
            return True
        except StopIteration as stop:
            states = stop.value
        except OutageError as error:
            log.warning("%s: %s Trying again.", self._admin.config.name, error)
        self._sampling = None
        for state in states:
            if tracked := self._partitions.get(state.partition):
                if state.topic_id != tracked.state.topic_id:
                    return False
                tracked.add_sample(state)
        return True
