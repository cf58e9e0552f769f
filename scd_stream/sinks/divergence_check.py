"""Checks that a reader's position belongs to the history of the state, which a restored backup can replace."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from msgspec.structs import replace

from scd_stream.backends.base import Backend
from scd_stream.backends.change_reader import ChangeOffset, ChangeReader, StateDivergedError
from scd_stream.backends.epochs import Epochs, require_not_behind

BackendOpener = Callable[[], AbstractContextManager[Backend]]


class DivergenceCheck:
    """Call `update` before any other method."""

    def __init__(self, open_backend: BackendOpener, reader: ChangeReader) -> None:
        self._open_backend, self._reader = open_backend, reader
        self._embedded_sequences: list[int] | None = None

    def update(self, backend: Backend) -> None:
        """Afterwards, the known epochs cover every message that was read before this call."""
        self._epochs = Epochs(backend)
        if backend.local_shards:
            backend.local_shards.require_matching_outputs()
            with backend.open_state_reader() as state_reader:
                self._embedded_sequences = state_reader.get_sequences()

    def can_check(self, position: ChangeOffset) -> bool:
        """Return whether the epochs of `position` are known, so that `require_position` is conclusive."""
        return self._epochs.can_check(position)

    def add_epochs(self, position: ChangeOffset) -> ChangeOffset:
        return replace(position, epochs=self._epochs.find_ids(position.sequences))

    def require_stored_position(self, position: ChangeOffset) -> None:
        """Raises StateDivergedError. Another process may have stored `position` since the last `update`."""
        if self._embedded_sequences is not None:
            try:
                return self.require_position(position, self._embedded_sequences)
            except StateDivergedError:
                pass  # The cached sequences may be stale, so lock the embedded state and check again.
        with self._open_backend() as backend:
            self.update(backend)
            sequences = self._embedded_sequences
            if sequences is None and self._is_past_end(position):
                with backend.open_state_reader() as state_reader:  # Expensive: it restores the whole state.
                    sequences = state_reader.get_sequences()
        return self.require_position(position, sequences)

    def require_position(self, position: ChangeOffset, state_sequences: list[int] | None = None) -> None:
        """Raises StateDivergedError. `state_sequences` must have been read after `position`."""
        if state_sequences is not None:
            require_not_behind(position, state_sequences)
        self._epochs.require_same_history(position)

    def _is_past_end(self, position: ChangeOffset) -> bool:
        return any(offset > end for offset, end in zip(position.offsets, self._reader.get_end_offsets(), strict=True))
