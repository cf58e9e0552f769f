"""The control topic decides whether a transaction committed, since Kafka can expose one that was aborted.

Invariants:
- A session is a sequence of one producer's transactions. It ends at the first failure, so only its last can be aborted.
- A transaction's control records lie between the open and the closed version of the session's commit record.
- A session numbers its records in each partition of `.shards`. The commit record counts those that are committed.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from confluent_kafka import Message
from msgspec import Struct

from scd_stream.common.clock import get_current_micros
from scd_stream.config.base import parse_duration

COMMIT_PREFIX = "commit/"
SKIPPED_COMMITS = "skipped-commits"
"""The commit records as `run --skip-lost` found them. Records that they count may be missing."""
SESSION_IDLE_TIMEOUT_MICROS = parse_duration("10m")
COMMIT_RECORD_RETENTION_MICROS = parse_duration("6h")
_TAG_HEADER, _PREVIOUS_HEADER = "scd-tag", "scd-previous"

type Headers = list[tuple[str, str | bytes | None]]
type ControlEntry = tuple[str, bytes | None]


class CommitRecord(Struct, omit_defaults=True):
    number: int
    """The number of the session's last committed transaction."""
    time: int
    record_counts: dict[int, int] = {}
    """By shard."""
    is_open: bool = False
    """The control records of transaction `number + 1` follow."""


_decode_commit_record = msgspec.json.Decoder(CommitRecord).decode


def read_tag(message: Message) -> tuple[str, int] | None:
    """Return the session id, and a shard record's index or a transaction's number. Format 1 has no tag."""
    if tag := _get_header(message, _TAG_HEADER):
        session_id, _, number = tag.decode().partition(":")
        return session_id, int(number)
    return None


def _get_header(message: Message, name: str) -> bytes | None:
    value = dict(message.headers() or ()).get(name)
    return value if isinstance(value, bytes) else None


class Session:
    """Tags and counts the records of one producer, until its first failure."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex[:16]
        self._committed = CommitRecord(0, get_current_micros())
        self._record_counts = Counter[int]()

    @property
    def is_expired(self) -> bool:
        """An idle session is not used again, so that deleting its commit record races with no write."""
        return get_current_micros() - self._committed.time > SESSION_IDLE_TIMEOUT_MICROS

    def tag_record(self, shard: int) -> Headers:
        self._record_counts[shard] += 1
        return [(_TAG_HEADER, f"{self._id}:{self._record_counts[shard] - 1}")]

    def frame_control_records(
        self, records: dict[str, bytes | None], get_committed_value: Callable[[str], bytes | None]
    ) -> Iterator[tuple[bytes, bytes | None, Headers]]:
        """Yield the transaction's messages for the control topic, if it has control or shard records."""
        previous, key = self._committed, (COMMIT_PREFIX + self._id).encode()
        if not records and self._record_counts == previous.record_counts:
            return
        self._committed = CommitRecord(previous.number + 1, get_current_micros(), dict(self._record_counts))
        yield key, msgspec.json.encode(msgspec.structs.replace(previous, is_open=True)), []
        tag = _TAG_HEADER, f"{self._id}:{self._committed.number}"
        for name, value in records.items():
            yield name.encode(), value, [tag, (_PREVIOUS_HEADER, get_committed_value(name))]
        yield key, msgspec.json.encode(self._committed), []


class CommitLog:
    """Buffers control records until their transaction is complete, and drops repeated ones."""

    def __init__(self) -> None:
        self.commits: dict[str, CommitRecord] = {}
        """By session."""
        self._pending: dict[str, dict[str, Message]] = {}

    def accept(self, message: Message, records: dict[str, bytes]) -> list[ControlEntry]:
        """Return the changes to `records` that take effect with this message."""
        key = (message.key() or b"").decode()
        if key.startswith(COMMIT_PREFIX):
            return self._accept_commit_record(key.removeprefix(COMMIT_PREFIX), message.value())
        released: list[ControlEntry] = []
        if tag := read_tag(message):
            session_id, number = tag
            if commit := self.commits.get(session_id):
                if number <= commit.number:
                    return []
                if commit.is_open and number == commit.number + 1:
                    self._pending.setdefault(session_id, {})[key] = message
                    # Compaction may have replaced the committed value with this one.
                    return [] if key in records else [(key, _get_header(message, _PREVIOUS_HEADER))]
            released = self._release(session_id)  # Compaction removed the commit records in between.
        return released + self._supersede({key: message})

    def _accept_commit_record(self, session_id: str, value: bytes | None) -> list[ControlEntry]:
        if value is None:
            self.commits.pop(session_id, None)
            return self._release(session_id)
        commit, previous = _decode_commit_record(value), self.commits.get(session_id)
        if previous and (commit.number, commit.is_open) <= (previous.number, previous.is_open):
            return []
        self.commits[session_id] = commit
        return self._release(session_id)

    def _release(self, session_id: str) -> list[ControlEntry]:
        return self._supersede(self._pending.pop(session_id, {}))

    def _supersede(self, messages: dict[str, Message]) -> list[ControlEntry]:
        """Drop the pending records that precede `messages`, so that the highest offset wins, as in compaction."""
        for pending in self._pending.values():
            for key in pending.keys() & messages.keys():
                if (pending[key].offset() or 0) < (messages[key].offset() or 0):
                    del pending[key]
        return [(key, message.value()) for key, message in messages.items()]
