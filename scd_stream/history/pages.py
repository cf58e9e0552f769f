"""Splits a member's log and rows into pages by time, so that no record grows with the history.

Appending a page writes no other record. The index is updated only when a repair reads it.
"""

from collections.abc import Callable
from typing import Any, Protocol

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.history.repair.access_mask import ROW_BOUNDS
from scd_stream.model.member_state import PageListHeader
from scd_stream.model.pages import LogPage, PageIndex, RowPage


class PageStore(Protocol):
    """A key-value store for pages. All keys of a member start with its business key."""

    def get(self, key: bytes, /) -> bytes | None: ...

    def put(self, key: bytes, value: bytes | None, /) -> None: ...


_KEY_TAGS = {LogPage: b"o", RowPage: b"r"}
_DECODERS: dict[type, Callable[[bytes], Any]] = {
    page_type: build_unpacker(page_type) for page_type in (LogPage, RowPage, PageIndex)
}
_MAX_UNINDEXED_PAGES = 4
STEP_BYTES = 4 << 20
"""The approximate size of the observations, rows and messages in one step of a large change."""


def is_page_full(count: int, size: int, header: PageListHeader | None) -> bool:
    """The limit grows with the page count: small records for most members, few pages for long histories."""
    if count < 4 or size <= 1024:
        return size > 262_144
    return not header or size > min(header.page_count * 4, 8192)


def should_split_page(count: int, size: int, remaining_count: int, header: PageListHeader) -> bool:
    """A repair splits a full page in half, so that repeated inserts at one time do not create many tiny pages."""
    return is_page_full(count, size if remaining_count >= count else size // 2, header)


class PageList[P: (LogPage, RowPage)]:
    def __init__(self, page_type: type[P], page_store: PageStore, business_key: bytes, header: PageListHeader) -> None:
        self.header = header
        self._decode = _DECODERS[page_type]
        self._page_store = page_store
        self._prefix = business_key + _KEY_TAGS[page_type]
        self._index: PageIndex | None = None

    def append(self, page: P) -> None:
        self._page_store.put(self._build_page_key(self._allocate_page_number()), pack(page))
        self._index = None

    @property
    def start_times(self) -> list[int]:
        return self._load_index().start_times

    @property
    def access_masks(self) -> list[int]:
        """The access mask of each log page. It is ROW_BOUNDS until a repair has computed it."""
        return self._load_index().access_masks

    def read(self, page_index: int) -> P:
        return self._read_page(self._load_index().page_numbers[page_index])

    def replace(self, first: int, stop: int, pages: list[P], access_masks: list[int] | None = None) -> None:
        if first == stop and not pages:
            return
        index = self._load_index()
        numbers = index.page_numbers[first:stop]
        for number in numbers[len(pages) :]:
            self._page_store.put(self._build_page_key(number), None)
        numbers = numbers[: len(pages)] + [self._allocate_page_number() for _ in pages[len(numbers) :]]
        for number, page in zip(numbers, pages, strict=True):
            self._page_store.put(self._build_page_key(number), pack(page))
        start_times, access_masks = [page.start_time for page in pages], access_masks or [ROW_BOUNDS] * len(pages)
        if start_times != index.start_times[first:stop] or access_masks != index.access_masks[first:stop]:
            index.start_times[first:stop], index.page_numbers[first:stop], index.access_masks[first:stop] = (
                start_times,
                numbers,
                access_masks,
            )
            self._save_index(index)

    def _load_index(self) -> PageIndex:
        if self._index is None and not self.header.page_count:
            self._index = PageIndex()
        if self._index is None:
            stored = self._page_store.get(self._prefix)
            self._index = index = _DECODERS[PageIndex](stored) if stored else PageIndex()
            new_numbers = range(index.indexed_page_count, self.header.page_count)
            index.page_numbers.extend(new_numbers)
            index.access_masks += [ROW_BOUNDS] * len(new_numbers)
            index.start_times += [self._read_page(number).start_time for number in new_numbers]
            if len(new_numbers) > _MAX_UNINDEXED_PAGES:
                self._save_index(index)
        return self._index

    def _save_index(self, index: PageIndex) -> None:
        index.indexed_page_count = self.header.page_count
        self._page_store.put(self._prefix, pack(index))

    def _read_page(self, number: int) -> P:
        page: P = self._decode(self._page_store.get(self._build_page_key(number)) or b"")
        return page

    def _allocate_page_number(self) -> int:
        self.header.page_count += 1
        return self.header.page_count - 1

    def _build_page_key(self, number: int) -> bytes:
        return self._prefix + number.to_bytes(4)
