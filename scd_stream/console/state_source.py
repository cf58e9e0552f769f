"""The console's access to a dimension's members and control records, and its implementation for embedded mode."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

from scd_stream.backends.base import Backend
from scd_stream.backends.factory import open_read_only
from scd_stream.config import Config
from scd_stream.console.surrogate_index import SurrogateKeyIndex
from scd_stream.engine.state_reader import StateReader
from scd_stream.history.member_history import MemberHistory
from scd_stream.jobs.session import DimensionNotFoundError
from scd_stream.model.control_records import JobFailure, JobRecord


class Generation(NamedTuple):
    """When this changes, the console discards the row values that it has copied."""

    identity: str = ""
    erasure_id: str | None = None


@dataclass(frozen=True)
class ControlSummary:
    generation: Generation = field(default_factory=Generation)
    unfinished_jobs: list[JobRecord] = field(default_factory=list)
    failures: list[JobFailure] = field(default_factory=list)
    halt_reasons: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, backend: Backend) -> Self:
        """Raises DimensionNotFoundError if the dimension has been deleted."""
        if not (identity := backend.identity):
            raise DimensionNotFoundError(backend.config.name)
        control = backend.control
        generation = Generation(identity, control.get_applied_erasure(backend.config.shards))
        return cls(generation, control.list_jobs(), control.list_failures(), [*control.get_halt_reasons().values()])


class StateSource(Protocol):
    """One thread calls `refresh_state`, and any thread the other methods. All raise ScdError."""

    def refresh_state(self) -> AbstractContextManager[tuple[ControlSummary, StateReader]]:
        """Catch up with the dimension. The reader is at least as recent as the summary."""

    def open_state_reader(self) -> AbstractContextManager[StateReader]:
        """Open a consistent state of all shards."""

    def find_member(
        self, state_reader: StateReader, surrogate_key: int, *, is_exhaustive: bool
    ) -> MemberHistory | None:
        """Without `is_exhaustive`, the search may miss a new row whose key the shards did not issue."""


class EmbeddedStateSource:
    """Opens the last commit for each request, so it keeps no copy of the state and takes no lock."""

    def __init__(self, config: Config, stop_event: threading.Event) -> None:
        self._config, self._stop_event = config, stop_event
        self._index, self._identity = SurrogateKeyIndex(), ""

    @contextmanager
    def _open_backend(self) -> Iterator[Backend]:
        with open_read_only(self._config) as backend:
            if backend is None or backend.get_dimension() is None:
                raise DimensionNotFoundError(self._config.name)
            yield backend

    @contextmanager
    def refresh_state(self) -> Iterator[tuple[ControlSummary, StateReader]]:
        with self._open_backend() as backend, backend.open_state_reader() as state_reader:
            summary = ControlSummary.read(backend)
            yield summary, state_reader
            if summary.generation.identity != self._identity:
                self._index, self._identity = SurrogateKeyIndex(), summary.generation.identity
                for shard in state_reader.shard_metadata:
                    if not self._stop_event.is_set():
                        self._index.rebuild_shard(state_reader, shard)

    @contextmanager
    def open_state_reader(self) -> Iterator[StateReader]:
        with self._open_backend() as backend, backend.open_state_reader() as state_reader:
            yield state_reader

    def find_member(
        self, state_reader: StateReader, surrogate_key: int, *, is_exhaustive: bool
    ) -> MemberHistory | None:
        return self._index.rebuild_and_find_member(state_reader, surrogate_key, is_exhaustive=is_exhaustive)
