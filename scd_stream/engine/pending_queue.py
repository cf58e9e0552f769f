"""A shard's persistent queue of the records that wait behind a member scan, a large change or a halt."""

from scd_stream.model.shard_records import AnyShardRecord, decode_record, encode_record
from scd_stream.state.shard_store import PrefixedStore


class PendingQueue:
    def __init__(self, store: PrefixedStore, bounds: tuple[int, int]) -> None:
        self._store = store
        self._start, self._stop = bounds

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def bounds(self) -> tuple[int, int]:
        """The index of the first record and the index after the last. `ShardMetadata.queue` stores them."""
        return self._start, self._stop

    def append(self, record: AnyShardRecord) -> None:
        for encoded in encode_record(record):
            self._store.put(_build_key(self._stop), encoded)
            self._stop += 1

    def push_front(self, record: AnyShardRecord) -> None:
        for encoded in reversed(encode_record(record)):
            self._start -= 1
            self._store.put(_build_key(self._start), encoded)

    def pop_front(self) -> AnyShardRecord:
        key = _build_key(self._start)
        record = decode_record(self._store.get(key) or b"")
        self._store.put(key, None)
        self._start += 1
        return record


def _build_key(index: int) -> bytes:
    return index.to_bytes(8, signed=True)
