"""Detects a `state.dir` that is older than its `outputs.dir`, before it publishes surrogate keys a second time."""

import mmap
from collections.abc import Iterable
from pathlib import Path

import msgspec

from scd_stream.backends.base import Backend
from scd_stream.config import Config
from scd_stream.engine.epochs import EPOCH_PREFIX
from scd_stream.errors import GuardError, ScdError

EPOCH_FILE = ".epoch"


class _MessageHeader(msgspec.Struct):
    shard: int = msgspec.field(name="_shard")
    sequence: int = msgspec.field(name="_seq")


def record_output_epoch(config: Config, control_records: Iterable[tuple[str, bytes | None]]) -> None:
    """If a commit starts an epoch, write that epoch to `outputs.dir`."""
    if entries := [
        key.encode() + b" " + value for key, value in control_records if value and key.startswith(EPOCH_PREFIX)
    ]:
        path = config.outputs.dir / EPOCH_FILE
        try:
            path.write_bytes(entries[-1])
        except OSError as error:
            raise ScdError(f"Cannot write {path}: {error.strerror}. Nothing is lost: fix that and run again.") from None


def require_matching_outputs(backend: Backend) -> None:
    """Accept outputs that are older than the state, since their readers reload at the gap in `_seq`."""
    config = backend.config
    changes_path, epoch_path = (
        config.get_output_file(config.get_output_topic("changes")),
        config.outputs.dir / EPOCH_FILE,
    )
    header = _read_last_header(changes_path)
    if header is None:
        return
    state_sequence = 0
    if backend.get_dimension():
        with backend.open_state_reader([header.shard]) as state_reader:
            [state_sequence] = state_reader.get_sequences()
    key, _, epoch_id = (epoch_path.read_text() if epoch_path.exists() else "").partition(" ")
    if header.sequence > state_sequence:
        evidence = f"it has _seq {header.sequence} of shard {header.shard}, and the state ends at {state_sequence}"
    elif key and backend.control.get(key) != epoch_id.encode():
        evidence = f"the state lacks the epoch that {epoch_path} names"
    else:
        return
    raise GuardError(
        f"{changes_path} holds messages that the state in {config.state.dir} did not publish: {evidence}. "
        "Continuing could give their surrogate keys to other members. Restore the state that wrote these outputs. "
        "If it is lost, move state.dir and outputs.dir away, `scd-stream import` the target table, and run "
        "`scd-stream verify --mend`. If nothing has read these outputs, move only outputs.dir away."
    )


def _read_last_header(path: Path) -> _MessageHeader | None:
    """Return the header of the last complete line, or None if there is none or it is not a row message."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = max(content.rfind(b"\n"), 0)
            return msgspec.json.decode(content[content.rfind(b"\n", 0, end) + 1 : end], type=_MessageHeader)
    except OSError, ValueError:  # The file's readers and writers report these.
        return None
