"""A persistent set of member ordinals, with one bit for each."""

import re
from collections.abc import Iterator
from typing import Any

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.state.shard_store import PrefixedStore

_PAGE_BYTES = 4096
_PAGE_SHIFT = 15
_NON_FULL_BYTE = re.compile(rb"[^\xff]")
_unpack = build_unpacker(bytes)


class Bitmap:
    def __init__(self, store: PrefixedStore) -> None:
        self._store = store
        self.bits = bytearray()
        """Ordinal n is bit n % 8 of byte n // 8."""
        self._stored_pages: set[int] = set()
        self._dirty_pages: set[int] = set()
        for key, value in store.scan():
            page = int.from_bytes(key)
            self._grow_to(page << _PAGE_SHIFT)
            self.bits[page * _PAGE_BYTES : (page + 1) * _PAGE_BYTES] = _unpack(value)
            self._stored_pages.add(page)

    def __contains__(self, ordinal: Any) -> bool:
        return ordinal >> 3 < len(self.bits) and bool(self.bits[ordinal >> 3] >> (ordinal & 7) & 1)

    def add(self, ordinal: int) -> None:
        if ordinal >> 3 >= len(self.bits):
            self._grow_to(ordinal)
        self.bits[ordinal >> 3] |= 1 << (ordinal & 7)
        self._dirty_pages.add(ordinal >> _PAGE_SHIFT)

    def add_all(self, ordinals: list[int]) -> None:
        max_ordinal, bits = max(ordinals), self.bits
        self._grow_to(max_ordinal)
        for ordinal in ordinals:
            bits[ordinal >> 3] |= 1 << (ordinal & 7)
        self._dirty_pages.update(range(min(ordinals) >> _PAGE_SHIFT, (max_ordinal >> _PAGE_SHIFT) + 1))

    def iter_missing(self, ordinals: range) -> Iterator[int]:
        """Yield the `ordinals` that are not in the set."""
        self._grow_to(ordinals.stop)
        index = ordinals.start >> 3
        while (match := _NON_FULL_BYTE.search(self.bits, index)) and (start := match.start() * 8) < ordinals.stop:
            index = match.end()
            yield from (ordinal for ordinal in range(start, start + 8) if ordinal in ordinals and ordinal not in self)

    def save(self) -> None:
        for page in self._dirty_pages:
            self._store.put(page.to_bytes(4), pack(self.bits[page * _PAGE_BYTES : (page + 1) * _PAGE_BYTES]))
        self._stored_pages |= self._dirty_pages
        self._dirty_pages.clear()

    def clear(self) -> None:
        for page in self._stored_pages:
            self._store.put(page.to_bytes(4), None)
        self.bits, self._stored_pages, self._dirty_pages = bytearray(), set(), set()

    def _grow_to(self, ordinal: int) -> None:
        self.bits += bytes(max(((ordinal >> _PAGE_SHIFT) + 1) * _PAGE_BYTES - len(self.bits), 0))
