"""An append-only list on disk, which is read back in batches."""

from collections.abc import Iterator
from typing import IO

from scd_stream.common.serde import build_unpacker, pack

_BATCH_SIZE = 4000


class SpillFile[T]:
    def __init__(self, file: IO[bytes], item_type: type[T]) -> None:
        self._file = file
        self._unpack = build_unpacker(list[item_type])  # type: ignore[valid-type]
        self._batch: list[T] = []
        self.count = 0

    def add(self, item: T) -> None:
        self._batch.append(item)
        self.count += 1
        if len(self._batch) == _BATCH_SIZE:
            self._flush()

    def iter_batches(self) -> Iterator[list[T]]:
        self._flush()
        self._file.seek(0)
        while size := int.from_bytes(self._file.read(8)):
            yield self._unpack(self._file.read(size))

    def _flush(self) -> None:
        if self._batch:
            packed = pack(self._batch)
            self._file.write(len(packed).to_bytes(8) + packed)
            self._batch = []
