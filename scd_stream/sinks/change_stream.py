"""Reads complete changes from `changes`, ordered and deduplicated, for `apply`, `verify` and subscribers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

from msgspec.structs import replace

from scd_stream.backends.change_reader import ChangeOffset, ChangeReader, PositionLost
from scd_stream.backends.factory import is_embedded, open_change_reader
from scd_stream.backends.timeouts import start_broker_timer
from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import OutageError
from scd_stream.jobs.session import open_dimension
from scd_stream.outputs.messages import MessageDecoder
from scd_stream.outputs.row_encoder import RowEncoder
from scd_stream.sinks.divergence_check import BackendOpener, DivergenceCheck

ChangeMessage = dict[str, Any]
BATCH_MESSAGES = 20_000


@dataclass(frozen=True)
class StateSnapshot:
    """Every row of the dimension, and the position of the first change that they do not include."""

    schema: DimensionSchema
    position: ChangeOffset
    rows: Iterator[ChangeMessage]


class ChangeStream:
    """An open embedded backend holds a lock. So it is opened briefly, and the stream ends at its state of that time."""

    def __init__(self, config: Config, reader: ChangeReader, open_backend: BackendOpener, json_as_text: bool) -> None:
        self.reader = reader
        self.is_live = not is_embedded(config)
        self._config, self._open_backend, self._json_as_text = config, open_backend, json_as_text
        self.schemas: list[DimensionSchema] = []
        self._end_sequences: list[int] | None = None
        self.divergence_check = DivergenceCheck(open_backend, reader)
        with self._open_backend() as backend:
            dimension = backend.get_dimension()
            assert dimension
            self.identity, self.ancestors = dimension.identity, dimension.ancestors
            self.divergence_check.update(backend)
            self._set_schemas(backend.get_schemas())
            self.end_offsets = reader.get_end_offsets()
            if not self.is_live:
                with backend.open_state_reader() as state_reader:
                    self._end_sequences = state_reader.get_sequences()

    def get_start_position(self) -> ChangeOffset:
        """The `changes` of a restored dimension lack the restored rows, so its start belongs to an ancestor."""
        identity = next(iter(self.ancestors), self.identity)
        return ChangeOffset(identity, [0] * self.schemas[-1].shards, [0] * len(self.end_offsets))

    def seek(self, position: ChangeOffset) -> None:
        self.divergence_check.require_stored_position(position)
        topic_id = self.reader.fetch_topic_id()
        if position.topic_id not in ("", topic_id):
            raise PositionLost("`changes` was deleted and recreated")
        position = replace(position, topic_id=topic_id)
        self.reader.seek(position.offsets)
        self.position = self._checked_position = self.divergence_check.add_epochs(position)
        self._timer = start_broker_timer(self._config, "reading `changes`")
        self._read_sequences = list(position.sequences)
        self._duplicate_runs: dict[int, tuple[int, dict[int, set[int]]]] = {}
        """For each shard that is in a run of duplicates: the last `_seq`, and the hashes of their earlier copies."""
        self._partial_changes: list[list[ChangeMessage]] = [[] for _ in position.sequences]

    def read(self, timeout: float) -> list[ChangeMessage]:
        """Return the messages of complete changes, and advance `position` past them. Raises PositionLost."""
        messages: list[ChangeMessage] = []
        read_sequences, partial_changes, decode = self._read_sequences, self._partial_changes, self._decode
        for data in self.reader.read(BATCH_MESSAGES, timeout):
            try:
                message = decode(data)
                shard, sequence, is_last = message["_shard"], message["_seq"], message["_last"]
                increment = sequence - read_sequences[shard]
            except ValueError, LookupError, TypeError:
                raise PositionLost("`changes` has a record that is not a row message") from None
            if increment != 1:
                if increment > 1:
                    raise PositionLost(
                        f"in `changes`, shard {shard} goes from _seq {read_sequences[shard]} to {sequence}"
                    )
                self._check_duplicate(shard, sequence, data)
                continue
            read_sequences[shard] = sequence
            if self._duplicate_runs:
                self._duplicate_runs.pop(shard, None)
            pending = partial_changes[shard]
            pending.append(message)
            if is_last:
                messages += pending
                pending.clear()
        self._advance_position()
        return messages

    def _check_duplicate(self, shard: int, sequence: int, data: bytes) -> None:
        """If Kafka exposes an aborted transaction, its retry follows. Skip a duplicate only if its bytes are equal."""
        last_sequence, hashes = self._duplicate_runs.pop(shard, (None, {}))
        if last_sequence != sequence - 1:
            hashes = self.reader.find_earlier_copies(data, sequence, self._get_sequence)
        if hashes.get(sequence, set()) - {hash(data)}:
            raise PositionLost(f"in `changes`, shard {shard} has two different messages with _seq {sequence}")
        if sequence < self._read_sequences[shard]:
            self._duplicate_runs[shard] = sequence, hashes

    def _get_sequence(self, data: bytes) -> int:
        try:
            return int(self._decode(data)["_seq"])
        except ValueError, LookupError, TypeError:
            return 0

    def has_reached_end(self) -> bool:
        """Return whether all messages up to `end_offsets` have been read."""
        if any(offset < end for offset, end in zip(self.reader.tell(), self.end_offsets, strict=True)):
            if self.is_live:
                self._timer.check(self.reader.tell())
            return False
        if self._end_sequences not in (None, self.position.sequences):
            raise PositionLost("`changes` does not end where the state does")
        return True

    def refresh_schemas(self) -> bool:
        """Return whether there is a new schema version. Afterwards, `schemas` covers every message read so far.

        It also updates `position.epochs`, so call it before `position` is stored.
        """
        version = self.schemas[-1].version
        if self.is_live:
            with self._open_backend() as backend:
                self._set_schemas(backend.get_schemas())
                self.divergence_check.update(backend)
            self.divergence_check.require_position(self._checked_position)
        self.position = self._checked_position = self.divergence_check.add_epochs(self.position)
        return self.schemas[-1].version != version

    def is_importing(self) -> bool:
        """Return whether the state may still lack rows of an import."""
        with self._open_backend() as backend:
            return bool(backend.control.list_jobs("import"))

    @contextmanager
    def open_state_snapshot(self) -> Iterator[StateSnapshot]:
        with self._open_backend() as backend:
            if backend.identity != self.identity:
                raise OutageError("The dimension was deleted or recreated while it was being read.")
            # Read the end offsets first. Later messages that the snapshot includes are deduplicated by `_seq`.
            topic_id, offsets = self.reader.fetch_topic_id(), self.reader.get_end_offsets()
            with backend.open_state_reader() as state_reader:
                self._set_schemas(backend.get_schemas())
                self.divergence_check.update(backend)
                position = ChangeOffset(self.identity, state_reader.get_sequences(), offsets, topic_id=topic_id)
                position = self.divergence_check.add_epochs(position)
                if not self.is_live:
                    self.end_offsets, self._end_sequences = offsets, position.sequences
                encoder = RowEncoder(state_reader.schema, json_as_text=self._json_as_text)
                yield StateSnapshot(state_reader.schema, position, map(encoder.to_dict, state_reader.iter_rows()))

    def _set_schemas(self, schemas: list[DimensionSchema]) -> None:
        if schemas[-1:] != self.schemas[-1:]:
            columns = {
                schema_column.name: schema_column.column
                for schema_column in schemas[-1].columns
                if not schema_column.dropped
            }
            config = self._config.model_copy(update={"columns": columns})
            self._decode = MessageDecoder(config, json_as_text=self._json_as_text).decode
        self.schemas = schemas

    def _advance_position(self) -> None:
        offsets = self.reader.tell()
        for shard, pending in enumerate(self._partial_changes):
            if pending or shard in self._duplicate_runs:  # They must be read again after a restart.
                partition = shard % len(offsets)
                offsets[partition] = self.position.offsets[partition]
        sequences = [
            sequence - len(pending)
            for sequence, pending in zip(self._read_sequences, self._partial_changes, strict=True)
        ]
        self.position = replace(self.position, sequences=sequences, offsets=offsets)


@contextmanager
def open_change_stream(
    config: Config,
    reader_name: str,
    *,
    json_as_text: bool = False,
    allow_stale_config: bool = False,
    stop_event: Event | None = None,
) -> Iterator[ChangeStream]:
    """The stream uses the stored schemas. `allow_stale_config` accepts a config from before a migration."""
    open_backend: BackendOpener = partial(open_dimension, config, migrating=allow_stale_config, stopping=stop_event)
    with ExitStack() as stack:
        if not is_embedded(config):  # Only an embedded backend holds a lock, and must be reopened for each use.
            shared_backend = nullcontext(stack.enter_context(open_backend()))
            open_backend = lambda: shared_backend  # noqa: E731
        reader = stack.enter_context(closing(open_change_reader(config, reader_name)))
        yield ChangeStream(config, reader, open_backend, json_as_text)
