"""The interface through which `apply` reads a fact topic."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from scd_stream.backends.topic_client import Partition
from scd_stream.serializers.message import SourceMessage

FactMessages = list[tuple[int, Sequence[SourceMessage], int]]
"""Batches of a partition's index, its messages in order, and the offset after them."""


class TopicRange(NamedTuple):
    topic_id: str
    start_offsets: dict[int, int]
    end_offsets: dict[int, int]


class FactReader(Protocol):
    """Joins no group. Methods block, and raise OutageError if the brokers are unavailable."""

    def fetch_range(self) -> TopicRange:
        """Describe the fact topic. Raises OutageError if it does not exist."""

    def fetch_end_offsets(self, topic: str) -> dict[Partition, int]:
        """Return offsets that are past every committed message of any `topic`, and possibly past uncommitted ones."""

    def seek(self, offsets: dict[int, int]) -> None:
        """Read only these partitions from now on."""

    def read(self, timeout: float) -> FactMessages:
        """Return a batch of bounded size, waiting up to `timeout` seconds for its first message."""

    def close(self) -> None: ...
