"""Consume a dimension from Python: complete changes in order, with a position to commit. See docs/python-api.md."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from scd_stream.backends.change_reader import ChangeOffset, PositionLost, StateDivergedError
from scd_stream.config import Config, load_config
from scd_stream.config.model import MESSAGE_FIELDS
from scd_stream.errors import UsageError
from scd_stream.sinks.change_stream import ChangeStream, open_change_stream

__all__ = ["Change", "Message", "PositionLost", "StateDivergedError", "Subscription", "subscribe"]

_POLL_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Message:
    """The change of one row."""

    output: str
    """Such as `new_scd2` or `deleted`."""
    surrogate_key: int
    row: dict[str, Any]
    """The whole row, in the format of `export`."""
    reason: str
    changed: list[str]
    sequence: int
    removed: bool
    """Whether the row must be deleted instead of written."""
    previous_from: str | None
    previous_to: str | None
    """With `previous_from`: the interval of a `corrected` row before the repair."""


@dataclass(frozen=True, slots=True)
class Change:
    """The effect of one observation on a member. Rows that close come before the row that opens."""

    shard: int
    messages: list[Message]


class Subscription:
    """Iteration yields the changes after `position`. On Kafka it blocks for more, unless `drain` is set.

    Raises:
        PositionLost: The next change is no longer available. Rebuild from `rows()`, and commit.
        StateDivergedError: The state was restored from a backup older than `position`.
        OutageError: Kafka or the schema registry is unavailable. Subscribe again.
    """

    def __init__(self, change_stream: ChangeStream, position: ChangeOffset | None, drain: bool) -> None:
        self._change_stream, self._drain = change_stream, drain or not change_stream.is_live
        self._buffered_changes: deque[Change] = deque()
        self._reset_position(position or change_stream.get_start_position())

    @property
    def position(self) -> str:
        """The position after the last yielded change. Store it with your own data, and pass it to `subscribe`."""
        return msgspec.json.encode(self._get_position()).decode()

    def commit(self) -> None:
        """Store `position` under the subscriber's name, as the default start of the next `subscribe`.

        Blocks until it is durable. Raises OutageError if Kafka is unavailable.
        """
        self._change_stream.reader.commit(self._get_position())

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a snapshot of all rows. Once it is exhausted, iteration continues from the snapshot's position.

        On Kafka it first blocks to restore the state. Raises StateDivergedError and OutageError like iteration.
        """
        with self._change_stream.open_state_snapshot() as snapshot:
            if self._batch_start.identity == self._change_stream.identity:
                with _add_divergence_remedy():
                    self._change_stream.divergence_check.require_position(
                        self._batch_start, snapshot.position.sequences
                    )
            yield from snapshot.rows
        self._reset_position(snapshot.position)

    def __iter__(self) -> Iterator[Change]:
        try:
            with _add_divergence_remedy():
                while self._buffered_changes or self._fetch_changes():
                    change = self._buffered_changes.popleft()
                    self._sequences[change.shard] = change.messages[-1].sequence
                    yield change
        except StateDivergedError:
            raise
        except PositionLost as error:
            raise PositionLost(f"Changes were lost: {error}. Rebuild from `subscription.rows()`, and commit.") from None

    def _reset_position(self, position: ChangeOffset) -> None:
        self._buffered_changes.clear()
        self._batch_start, self._sequences, self._is_positioned = position, list(position.sequences), False

    def _get_position(self) -> ChangeOffset:
        position = msgspec.structs.replace(
            self._batch_start, sequences=list(self._sequences), offsets=self._get_offsets()
        )
        # Until the position has been checked, it keeps the epochs that it was stored with.
        return self._change_stream.divergence_check.add_epochs(position) if self._is_positioned else position

    def _get_offsets(self) -> list[int]:
        """Return the batch's start offsets until it is consumed. Reread messages are deduplicated by `_seq`."""
        is_consumed = self._is_positioned and not self._buffered_changes
        return (self._change_stream.position if is_consumed else self._batch_start).offsets

    def _fetch_changes(self) -> bool:
        change_stream = self._change_stream
        if not self._is_positioned:
            if self._batch_start.identity != change_stream.identity:
                raise PositionLost("the position belongs to an earlier dimension of this name")
            change_stream.seek(self._batch_start)
            self._is_positioned = True
        while not self._buffered_changes:
            self._batch_start = change_stream.position
            if self._drain and change_stream.has_reached_end():
                return False
            self._is_positioned = False  # A failure below leaves the reader past messages that were never yielded.
            if messages := change_stream.read(_POLL_TIMEOUT_SECONDS):
                change_stream.refresh_schemas()
                self._buffered_changes.extend(self._group_messages(messages))
            self._is_positioned = True
        return True

    def _group_messages(self, records: list[dict[str, Any]]) -> Iterator[Change]:
        key_names = [schema.table.surrogate_key for schema in reversed(self._change_stream.schemas)]
        messages = []
        for fields in records:
            row = {name: value for name, value in fields.items() if name not in MESSAGE_FIELDS}
            message = Message(
                output=fields["_output"],
                surrogate_key=next(row[name] for name in key_names if name in row),
                row=row,
                reason=fields["_reason"],
                changed=fields["_changed"],
                sequence=fields["_seq"],
                removed=bool(fields.get("_removed")),
                previous_from=fields.get("_previous_from"),
                previous_to=fields.get("_previous_to"),
            )
            messages.append(message)
            if fields["_last"]:
                yield Change(fields["_shard"], messages)
                messages = []


@contextmanager
def _add_divergence_remedy() -> Iterator[None]:
    try:
        yield
    except StateDivergedError as error:
        raise StateDivergedError(
            f"The dimension's state has diverged from what this subscriber read, as after a restored backup: {error}. "
            "Its surrogate keys may now identify other members. To keep your keys, restore the newer state, or "
            "`scd-stream import` your rows into a new dimension and rebuild from `subscription.rows()`. "
            "To discard your rows, subscribe under a new name and without `position`."
        ) from None


@contextmanager
def subscribe(
    config: Config | Path | str, name: str, *, position: str | None = None, drain: bool = False
) -> Iterator[Subscription]:
    """Open a subscription to the dimension of `config`, which is a Config or the path of its file.

    Args:
        name: Identifies the subscriber's committed position.
        position: A stored `Subscription.position`. Defaults to the last commit of `name`, or else the first change.
        drain: End iteration after the changes that exist now. Always true in embedded mode.

    Raises:
        UsageError: `name`, `position` or the config is invalid, or the dimension does not exist.
        OutageError: Kafka is unavailable.
    """
    if not re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII):
        raise UsageError(f"{name!r} is not a valid subscriber name. Use up to 100 letters, digits, '.', '_' and '-'.")
    try:
        start = None if position is None else msgspec.json.decode(position, type=ChangeOffset)
    except msgspec.DecodeError:
        raise UsageError(f"{position!r:.80} is not a position. Pass a value of `subscription.position`.") from None
    config = config if isinstance(config, Config) else load_config(config)
    with open_change_stream(config, f"subscriber.{name}", allow_stale_config=True) as change_stream:
        yield Subscription(change_stream, start or change_stream.reader.get_committed(), drain)
