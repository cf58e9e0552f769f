"""The interface for reading the `changes` output, and a reader's position in it."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from scd_stream.errors import GuardError, ScdError


class ChangeOffset(Struct, frozen=True):
    identity: str
    """The dimension's id, which changes if it is deleted and recreated."""
    sequences: list[int]
    """For each shard, the last `_seq` that has been read."""
    offsets: list[int]
    """For each partition or file, an offset at or before the next message."""
    epochs: list[str] = []
    """For each shard, the epoch of that `_seq`. Empty in a position that an earlier release stored."""
    topic_id: str = ""
    """The id of the topic that `offsets` refer to. Empty for a file, and from an earlier release."""


class PositionLost(ScdError):
    """Messages after a position cannot be read any more. The reader must start again from all the rows."""


class StateDivergedError(GuardError, PositionLost):
    """The state lacks messages that the reader has consumed, so the reader's surrogate keys may be reassigned."""


class ChangeReader(Protocol):
    """Reads the raw messages of `changes`: one partition for each shard, or one file for all shards.

    Methods may block, and raise OutageError if the brokers are unavailable.
    """

    def get_end_offsets(self) -> list[int]:
        """Return the offsets after the last committed messages."""

    def fetch_topic_id(self) -> str:
        """Return the topic's id, which changes when it is recreated. Empty for a file."""

    def seek(self, offsets: list[int]) -> None:
        """Continue from `offsets`. Raises PositionLost if one is out of range."""

    def tell(self) -> list[int]:
        """Return the offsets of the next messages to read."""

    def read(self, limit: int, timeout: float) -> list[bytes]:
        """Return up to `limit` messages, waiting up to `timeout` seconds for the first. Raises PositionLost."""

    def find_earlier_copies(
        self, message: bytes, sequence: int, get_sequence: Callable[[bytes], int]
    ) -> dict[int, set[int]]:
        """Hash the shard's messages before `message`, from the last `read`. Return them by `_seq` from `sequence`."""

    def get_lag(self) -> tuple[int, float | None]:
        """Return the estimated count of unread messages, and the epoch seconds of the last message read."""

    def get_committed(self) -> ChangeOffset | None:
        """Return the position last committed under this reader's name."""

    def commit(self, position: ChangeOffset) -> None:
        """Durably store `position` under this reader's name."""

    def close(self) -> None: ...
