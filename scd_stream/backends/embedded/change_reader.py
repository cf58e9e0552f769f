"""Reads the file `changes.jsonl`, in which the shards are interleaved."""

import mmap
from collections.abc import Callable
from itertools import islice

import msgspec

from scd_stream.backends.change_reader import ChangeOffset, PositionLost
from scd_stream.common.atomic_file import open_atomically
from scd_stream.config import Config
from scd_stream.errors import UsageError
from scd_stream.history.row_size import MAX_BATCH_BYTES


class FileChangeReader:
    """It reads no further than `ends` last said, so it never meets what a command is still writing."""

    def __init__(self, config: Config, reader: str) -> None:
        self._path = config.get_output_file(config.get_output_topic("changes"))
        self._position_file = config.outputs.dir / f"{self._path.stem}.{reader}.position"
        self._offset = self._end = 0
        self._line_length = 1.0

    def get_end_offsets(self) -> list[int]:
        self._end = 0
        if self._path.exists() and self._path.stat().st_size:
            with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._end = content.rfind(b"\n") + 1
        return [self._end]

    def fetch_topic_id(self) -> str:
        return ""

    def seek(self, offsets: list[int]) -> None:
        if offsets[0] > self._end:
            raise PositionLost(f"{self._path} has {self._end} bytes, where {offsets[0]} had been read")
        self._offset = offsets[0]

    def tell(self) -> list[int]:
        return [self._offset]

    def read(self, limit: int, timeout: float) -> list[bytes]:
        if self._offset >= self._end:
            return []
        lines, start = [], self._offset
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(start)
                for line in islice(file, limit):
                    if self._offset + len(line) > self._end:
                        break
                    self._offset += len(line)
                    lines.append(line)
                    if self._offset - start >= MAX_BATCH_BYTES:
                        break
        if not lines:
            raise PositionLost(f"{self._path} was cut or replaced while it was read")
        self._line_length = (self._offset - start) / len(lines)
        return lines

    def find_earlier_copies(
        self, message: bytes, sequence: int, get_sequence: Callable[[bytes], int]
    ) -> dict[int, set[int]]:
        return {}  # A commit is appended at a fixed offset, so it is never in the file twice.

    def get_lag(self) -> tuple[int, float | None]:
        return round((self._end - self._offset) / self._line_length), None

    def get_committed(self) -> ChangeOffset | None:
        try:
            return msgspec.json.decode(self._position_file.read_bytes(), type=ChangeOffset)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise UsageError(f"{self._position_file} holds no position. Delete it to read from the start.") from None

    def commit(self, position: ChangeOffset) -> None:
        self._position_file.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(self._position_file) as file:
            file.write(msgspec.json.encode(position))

    def close(self) -> None:
        """The file is open only during a read."""
