"""Read access to a dimension's topics, in types that do not depend on the Kafka client."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from scd_stream.errors import UsageError
from scd_stream.serializers.message import SourceMessage

Partition = tuple[str, int]
"""Topic name and partition index."""


def format_partition(partition: Partition) -> str:
    return f"{partition[0]}/{partition[1]}"


def parse_partition(text: str) -> Partition:
    topic, _, index = text.rpartition("/")
    return topic, int(index)


@dataclass(frozen=True)
class OffsetBound:
    """A time, or offsets: `100` for all partitions, `2=100` for one, and `topic/2=100` among several topics."""

    offsets: list[str] = field(default_factory=list)
    time: int | None = None

    def __post_init__(self) -> None:
        if self.offsets and self.time is not None:
            raise UsageError("Give an offset or a time for each end of the range, not both.")

    def __bool__(self) -> bool:
        return bool(self.offsets) or self.time is not None


class PartitionLag(Struct):
    topic: str
    partition: int
    offsets: int
    seconds: float = 0
    """Age of the oldest unprocessed message, by its Kafka timestamp."""


class Diagnostic(NamedTuple):
    subject: str
    result: Literal["ok", "warning", "failed"]
    message: str


class TopicRetention(NamedTuple):
    topic: str
    lifetime_seconds: float | None
    """How long the topic can keep an erased value, under its actual settings. None means indefinitely."""
    changes: dict[str, tuple[str | None, str]]
    """The actual and the expected value of each setting that differs from `[retention]`."""
    expiring_count: int
    """The offsets that are older than the expected retention."""


class TopicTail(Protocol):
    def read_new_messages(self, timeout: float) -> Iterator[bytes]:
        """Yield the values committed since the last one that was taken. Ends after about `timeout` seconds."""


class TopicClient(Protocol):
    """Joins no group and writes no record. Every method blocks, and raises OutageError if the brokers do not answer."""

    def find_existing_topics(self, names: Iterable[str]) -> set[str]: ...

    def fetch_topic_ids(self, names: Iterable[str]) -> dict[str, str]:
        """Omit the topics that do not exist."""

    def read_newest_messages(self, topic: str, count: int) -> dict[str, Sequence[SourceMessage]]:
        """Return up to about `count` messages by `topic/partition`. Raises UsageError if `topic` does not exist."""

    def resolve_ranges(self, topics: list[str], first: OffsetBound, last: OffsetBound) -> dict[str, tuple[int, int]]:
        """Return the start and exclusive end offset by `topic/partition`.

        Raises UsageError if a topic does not exist, a bound is malformed, or retention has removed `first`.
        """

    def read_ranges(
        self, ranges: dict[str, tuple[int, int]], batch_size: int
    ) -> Iterator[list[tuple[str, Sequence[SourceMessage], int]]]:
        """Yield the batches of each poll, even if there are none: `topic/partition`, messages and the next offset."""

    def open_tail(self, backlogs: dict[str, int]) -> AbstractContextManager[TopicTail]:
        """Follow each topic in `backlogs`, starting that many offsets before the end of each partition."""

    def measure_lags(self) -> list[PartitionLag]:
        """Return the workers' lag in every input partition, and then in every shard."""

    def describe_retention(self) -> list[TopicRetention]:
        """Compare each existing topic of the dimension with `[retention]`."""

    def apply_retention(self, retention: TopicRetention) -> list[str]:
        """Set `retention.changes` on its topic. Return a message for each setting that the brokers refuse."""

    def run_diagnostics(self) -> Iterator[Diagnostic]:
        """Check the connection, the topics' settings and the source offsets."""
