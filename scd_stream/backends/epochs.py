"""Reads the recorded epochs (see `engine/epochs.py`), and checks a reader's position against them."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

from scd_stream.backends.base import Backend
from scd_stream.backends.change_reader import ChangeOffset, StateDivergedError
from scd_stream.backends.control_store import ControlStore

MAX_EPOCHS_PER_SHARD = 1000
_BEFORE_FIRST, _UNKNOWN = "0", ""


def list_expired_epochs(control: ControlStore) -> list[tuple[int, int]]:
    """Return the shard and first `_seq` of all but each shard's last `MAX_EPOCHS_PER_SHARD` epochs."""
    return [
        (shard, first_sequence)
        for shard, epochs in control.get_epochs().items()
        for first_sequence, _ in epochs[:-MAX_EPOCHS_PER_SHARD]
    ]


class Epochs:
    """The epochs that were committed before this object was created."""

    def __init__(self, backend: Backend) -> None:
        self._epochs = backend.control.get_epochs()

    def find_ids(self, sequences: Iterable[int]) -> list[str]:
        """Return, for each shard, the id of the epoch that published `sequences[shard]`."""
        return [self._find_id(shard, sequence) for shard, sequence in enumerate(sequences)]

    def can_check(self, position: ChangeOffset) -> bool:
        """Return False if `position` has no epochs, or its epochs have been pruned."""
        return bool(position.epochs) and _UNKNOWN not in (*position.epochs, *self.find_ids(position.sequences))

    def require_same_history(self, position: ChangeOffset) -> None:
        for shard, consumed_id in enumerate(position.epochs):
            recorded_id = self._find_id(shard, position.sequences[shard])
            if consumed_id != recorded_id and _UNKNOWN not in (consumed_id, recorded_id):
                raise StateDivergedError(
                    f"shard {shard} was read up to _seq {position.sequences[shard]}, "
                    "and the state did not publish the messages that were read"
                )

    def _find_id(self, shard: int, sequence: int) -> str:
        epochs = self._epochs.get(shard, [])
        if index := bisect_right(epochs, sequence, key=itemgetter(0)):
            return epochs[index - 1][1]
        return _UNKNOWN if sequence and len(epochs) >= MAX_EPOCHS_PER_SHARD else _BEFORE_FIRST


def require_not_behind(position: ChangeOffset, state_sequences: list[int]) -> None:
    for shard, (consumed, published) in enumerate(zip(position.sequences, state_sequences, strict=True)):
        if consumed > published:
            raise StateDivergedError(f"shard {shard} was read up to _seq {consumed}, and the state ends at {published}")
