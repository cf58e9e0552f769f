"""A shard's business keys by member ordinal, so that a scan reads only the members that it needs."""

from collections.abc import Iterable
from itertools import groupby

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.state.shard_store import PrefixedStore

KEYS_PER_PAGE = 128
_unpack = build_unpacker(list[bytes])


class MemberIndex:
    def __init__(self, store: PrefixedStore) -> None:
        self._store = store

    def extend(self, first_ordinal: int, keys: list[bytes]) -> None:
        """Append `keys`. `first_ordinal` must equal the number of keys in the index."""
        page, used_count = divmod(first_ordinal, KEYS_PER_PAGE)
        keys = self._read_page(page) + keys if used_count else keys
        for start in range(0, len(keys), KEYS_PER_PAGE):
            self._store.put((page + start // KEYS_PER_PAGE).to_bytes(4), pack(keys[start : start + KEYS_PER_PAGE]))

    def get_business_keys(self, ordinals: Iterable[int]) -> list[bytes]:
        """`ordinals` must be in ascending order."""
        business_keys = []
        for page, group in groupby(ordinals, key=lambda ordinal: ordinal // KEYS_PER_PAGE):
            page_keys = self._read_page(page)
            business_keys += [page_keys[ordinal % KEYS_PER_PAGE] for ordinal in group]
        return business_keys

    def _read_page(self, page: int) -> list[bytes]:
        return _unpack(self._store.get(page.to_bytes(4)) or b"")
