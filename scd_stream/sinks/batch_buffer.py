"""Collects the batches that are read during one commit interval."""

from operator import length_hint

from scd_stream.sinks.base import SinkBatch
from scd_stream.sinks.target_layout import ComparableRow

MAX_BUFFER_BYTES = 256 << 20
_CELL_BYTES = 56
"""The approximate memory of a Python value and its reference, without its characters."""


class BatchBuffer:
    def __init__(self) -> None:
        self._batches: list[SinkBatch] = []
        self._size = self._measured_count = self.message_count = 0

    def add(self, batch: SinkBatch, message_count: int) -> None:
        self._batches.append(batch)
        self.message_count += message_count

    def is_full(self) -> bool:
        # Measured here, so that a target without a commit interval never pays for it.
        for batch in self._batches[self._measured_count :]:
            self._size += _CELL_BYTES * len(batch.deleted_keys)
            self._size += sum(sum(map(length_hint, row)) + _CELL_BYTES * len(row) for row in batch.rows)
        self._measured_count = len(self._batches)
        return self._size >= MAX_BUFFER_BYTES

    def merge_batches(self) -> SinkBatch:
        """Return one batch with the last write of each surrogate key."""
        if len(self._batches) == 1:
            return self._batches[0]
        rows: dict[int | None, ComparableRow | None] = {}
        for batch in self._batches:
            rows |= dict.fromkeys(batch.deleted_keys)
            rows.update((row[0], row) for row in batch.rows)
        return SinkBatch([key for key, row in rows.items() if row is None], list(filter(None, rows.values())))
