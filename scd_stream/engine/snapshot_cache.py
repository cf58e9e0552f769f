"""A shard's snapshot cache: for each member, the hash of the snapshot row that last agreed with it.

Invariants:
- While an entry is valid, a later snapshot's row with that hash would change nothing and store nothing.
- The commit that modifies a member also clears the stored bit that marks its entry as valid.
- The hashes are in memory only while a snapshot runs. Losing the unsaved ones only makes the next snapshot slower.
"""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from itertools import batched
from typing import TYPE_CHECKING, Final, NamedTuple
from zlib import crc32

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.config import Config
from scd_stream.model.snapshot_cache import SnapshotCacheHeader
from scd_stream.state.shard_store import ShardStore

if TYPE_CHECKING:
    from scd_stream.engine.row_hash_index import RowHashIndex

ENTRY_BYTES: Final = 16
"""12 bytes of the row's hash, and the CRC-32 of its business key."""
MAX_MEMBERS: Final = 1 << 24
"""The total for all shards, which bounds memory. The rows of any further members are always processed."""
_RULES_VERSION = 3
"""Increment it when the parsing or the comparison of a row changes, to invalidate the stored hashes."""
_HEADER_PREFIX, _ENTRY_PREFIX, _VALIDITY_PREFIX = b"ch", b"ce", b"cv"
_PAGE_MEMBERS = 512
_PAGE_BYTES, _PAGE_BITMAP_BYTES = _PAGE_MEMBERS * ENTRY_BYTES, _PAGE_MEMBERS // 8
_PAGES_PER_STEP = 256
_unpack_bytes, _unpack_header = build_unpacker(bytes), build_unpacker(SnapshotCacheHeader)


class CacheView(NamedTuple):
    """What one snapshot may match in one shard. It is current until the shard processes another record."""

    entries: bytearray
    validity: bytearray
    seen: bytearray
    """The bitmap of the members that the snapshot has seen."""
    has_saved_entries: bool


def build_index(views: list[CacheView]) -> RowHashIndex:
    from scd_stream.engine.row_hash_index import RowHashIndex  # NumPy is slow to import.

    return RowHashIndex(views)


class SnapshotCache:
    def __init__(self, store: ShardStore, config: Config) -> None:
        self._config = config
        self._header_store, self._entry_store, self._validity_store = map(
            store.open_prefix, (_HEADER_PREFIX, _ENTRY_PREFIX, _VALIDITY_PREFIX)
        )
        self._stored_validity = bytearray()
        for key, value in self._validity_store.iter_entries():
            _write_slice(self._stored_validity, int.from_bytes(key) * _PAGE_BITMAP_BYTES, _unpack_bytes(value))
        self._header: SnapshotCacheHeader | None = None
        """None unless the entries are in memory."""
        self._dirty_pages: set[int] = set()
        self.entries = bytearray()
        """By member ordinal."""
        self.validity = bytearray()
        """A bit for each of `entries`, laid out as in `Bitmap.bits`."""
        self.index: RowHashIndex | None = None
        self.lookup_count = 0
        """The rows that the shard has received for a lookup since the entries were loaded."""

    @property
    def has_saved_entries(self) -> bool:
        """Whether an earlier snapshot has cached rows. It is current after `load`."""
        return bool(self._stored_validity)

    def load(self, schema_version: int) -> SnapshotCacheHeader:
        """Read the entries into memory. Discard them if another release, schema or `on_change` accepted the rows."""
        change_policies = {name: column.on_change for name, column in self._config.columns.items()}
        fingerprint = pack([_get_release(), _RULES_VERSION, schema_version, change_policies])
        if self._header and self._header.fingerprint == fingerprint:
            return self._header
        self._unload()
        stored = self._header_store.get(b"")
        self._header = _unpack_header(stored) if stored else SnapshotCacheHeader(fingerprint)
        keys = [page.to_bytes(4) for page in range(len(self._stored_validity) // _PAGE_BITMAP_BYTES)]
        if self._header.fingerprint != fingerprint:
            self._header, self._stored_validity = SnapshotCacheHeader(fingerprint), bytearray()
            for key in keys:
                self._entry_store.put(key, None)
                self._validity_store.put(key, None)
            return self._header
        for step_keys in batched(keys, _PAGES_PER_STEP, strict=False):
            for page in self._entry_store.get_many(list(step_keys)):
                self.entries += _unpack_bytes(page) if page else bytes(_PAGE_BYTES)
        self.validity = self._stored_validity.copy()
        return self._header

    def store(self, job_id: str, time: int, schema_version: int, rows: Iterable[tuple[int, bytes, bytes]]) -> None:
        """Cache the rows of the snapshot at `time`. Each has a member ordinal, a business key and a hash."""
        header = self.load(schema_version)
        if time >= header.time and job_id != header.job_id:
            header.time, header.job_id = time, job_id if time > header.time else ""
        entries, validity, ordinal_limit = self.entries, self.validity, MAX_MEMBERS // self._config.shards
        for ordinal, business_key, row_hash in rows:
            if ordinal < ordinal_limit:
                while (start := ordinal * ENTRY_BYTES) >= len(entries):
                    entries += bytes(_PAGE_BYTES)
                    validity += bytes(_PAGE_BITMAP_BYTES)
                entries[start : start + ENTRY_BYTES] = row_hash[:12] + crc32(business_key).to_bytes(4, "little")
                validity[ordinal >> 3] |= 1 << (ordinal & 7)
                self._dirty_pages.add(ordinal // _PAGE_MEMBERS)

    def invalidate(self, ordinals: Iterable[int]) -> None:
        """`ordinals` is not consumed if the cache is empty."""
        if self.validity or self._stored_validity:
            ordinals = list(ordinals)
            _clear_bits(self.validity, ordinals)
            for page in _clear_bits(self._stored_validity, ordinals):
                self._save_validity(page)

    def delete_entry(self, ordinal: int) -> None:
        """Overwrite the member's hash, with which a guess of an erased value could be confirmed."""
        page, start = divmod(ordinal * ENTRY_BYTES, _PAGE_BYTES)
        if stored := self._entry_store.get(page.to_bytes(4)):
            entries = bytearray(_unpack_bytes(stored))
            _write_slice(entries, start, bytes(ENTRY_BYTES))
            self._entry_store.put(page.to_bytes(4), pack(entries))
        if ordinal * ENTRY_BYTES < len(self.entries):
            _write_slice(self.entries, ordinal * ENTRY_BYTES, bytes(ENTRY_BYTES))

    def save_step(self) -> bool:
        """Write some modified pages. After the last one, free the memory and return True."""
        for page in sorted(self._dirty_pages)[:_PAGES_PER_STEP]:
            self._dirty_pages.remove(page)
            self._header_store.put(b"", pack(self._header))
            self._entry_store.put(page.to_bytes(4), pack(self.entries[page * _PAGE_BYTES : (page + 1) * _PAGE_BYTES]))
            start = page * _PAGE_BITMAP_BYTES
            _write_slice(self._stored_validity, start, self.validity[start : start + _PAGE_BITMAP_BYTES])
            self._save_validity(page)
        if not self._dirty_pages:
            self._unload()
        return not self._dirty_pages

    def _save_validity(self, page: int) -> None:
        start = page * _PAGE_BITMAP_BYTES
        self._validity_store.put(page.to_bytes(4), pack(self._stored_validity[start : start + _PAGE_BITMAP_BYTES]))

    def _unload(self) -> None:
        self._header, self._dirty_pages, self.entries, self.validity = None, set(), bytearray(), bytearray()
        self.index, self.lookup_count = None, 0


@cache
def _get_release() -> str:
    return version("scd-stream")


def _clear_bits(bits: bytearray, ordinals: list[int]) -> set[int]:
    """Return the pages in which a bit was set."""
    pages, bit_count = set(), len(bits) * 8
    for ordinal in ordinals:
        if ordinal < bit_count and bits[ordinal >> 3] >> (ordinal & 7) & 1:
            bits[ordinal >> 3] ^= 1 << (ordinal & 7)
            pages.add(ordinal // _PAGE_MEMBERS)
    return pages


def _write_slice(buffer: bytearray, start: int, data: bytes | bytearray) -> None:
    buffer += bytes(max(start - len(buffer), 0))
    buffer[start : start + len(data)] = data
