"""A shard's erasures, and the filter that keeps erased values out of all later input."""

from collections.abc import Callable, Iterable
from functools import cached_property

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.config.dimension_schema import JoinSchema
from scd_stream.engine.key_search import KeySearch
from scd_stream.history.eraser import Eraser, EraserFactory
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.erasure import Erasure
from scd_stream.model.member_state import Row
from scd_stream.model.observation import InvalidInput
from scd_stream.model.shard_records import AnyShardRecord, EventBatch, ImportedRowBatch, SnapshotRowBatch
from scd_stream.state.shard_store import ERASED_KEY_PREFIX, ERASURE_PREFIX, ShardStore

ERASED_MESSAGE = "erased"
"""Replaces the message of an erased member's invalid input."""
EraserFinder = Callable[[Iterable[bytes]], dict[bytes, Eraser]]
"""Returns an eraser for each of the business keys that is erased."""
_unpack_erasure, _unpack_row = build_unpacker(Erasure), build_unpacker(Row)


class Erasures:
    """Bound to one list of schema versions. It is false if the shard has never had an erasure."""

    def __init__(self, store: ShardStore, plans: ColumnPlans) -> None:
        self._store, self._plans = store.open_prefix(ERASURE_PREFIX), plans
        self._shared_keys = store.open_prefix(ERASED_KEY_PREFIX)
        stores = self._store, self._shared_keys
        self._has_records = any(each.scan(limit=1) or each.list_uncommitted_keys() for each in stores)
        self._last_result: tuple[bytes, Eraser | None] = b"", None

    def __bool__(self) -> bool:
        return self._has_records

    @cached_property
    def factory(self) -> EraserFactory:
        return EraserFactory(self._plans)

    def find_erasers(self, business_keys: Iterable[bytes]) -> dict[bytes, Eraser]:
        keys = list(set(business_keys)) if self else []
        entries = zip(keys, self._store.get_many(keys), strict=True)
        erasers = {key: self.factory.build_eraser(_unpack_erasure(stored)) for key, stored in entries if stored}
        return {key: eraser for key, eraser in erasers.items() if eraser.erasure.column_indexes != ()}

    def is_any_erased(self, business_keys: list[bytes]) -> bool:
        """Also consider the keys of other shards, which are known if the source format mixes members."""
        return bool(self and (self.find_erasers(business_keys) or any(self._shared_keys.get_many(business_keys))))

    def put_shared_keys(self, business_keys: Iterable[bytes], *, is_erased: bool) -> None:
        for key in business_keys:
            self._shared_keys.put(key, pack(True) if is_erased else None)
        self._has_records = True

    def get_eraser(self, business_key: bytes) -> Eraser | None:
        """Also return an erasure that was undone, which a fold with joins needs. The last result is cached."""
        if self._last_result[0] != business_key:
            stored = self._store.get(business_key)
            self._last_result = business_key, self.factory.build_eraser(_unpack_erasure(stored)) if stored else None
        return self._last_result[1]

    def put_erasure(self, business_key: bytes, erasure: Erasure) -> None:
        self._store.put(business_key, pack(erasure))
        self._has_records, self._last_result = True, (b"", None)
        self.attach_to_joiner()

    def attach_to_joiner(self) -> None:
        """Make join lookups skip the erased columns. Until the shard has an erasure, they cost nothing more."""
        if self and self._plans.joiner:
            self._plans.joiner.get_eraser = self.get_eraser


def build_table_eraser(eraser: Eraser, join: JoinSchema, table_factory: EraserFactory) -> Eraser:
    """Return the eraser for a member's rows in the child table `join`."""
    erasure, indexes = eraser.erasure, None
    if erasure.column_indexes is not None:
        indexes = tuple(table_index for index, table_index in join.value_indexes.items() if eraser.mask >> index & 1)
    return table_factory.build_eraser(Erasure(indexes, (), erasure.time, erasure.job_id))


class InputEraser:
    """Removes erased values from shard records. Facts are not a member's data."""

    def __init__(
        self, key_search: KeySearch, find_erasers: EraserFinder, is_any_erased: Callable[[list[bytes]], object]
    ) -> None:
        self._key_search, self._find_erasers, self._is_any_erased = key_search, find_erasers, is_any_erased

    def erase_record(self, record: AnyShardRecord) -> None:
        """Change `record` in place. It is idempotent."""
        if not isinstance(record, EventBatch | SnapshotRowBatch | ImportedRowBatch):
            return
        for invalid in record.invalid:
            self.erase_invalid_input(invalid)
        erasers = self._find_erasers(item.business_key for item in record.items)
        if not erasers:
            return
        if isinstance(record, ImportedRowBatch):
            for item in record.items:
                if eraser := erasers.get(item.business_key):
                    row = _unpack_row(item.row)
                    row.values = eraser.erase_values(row.values)
                    item.row = pack(row)
            return
        for observation in record.items:
            if eraser := erasers.get(observation.business_key):
                eraser.erase_observation(observation)
                observation.detail = None  # The hash of a snapshot row must not enter the snapshot cache.
                observation.raw = observation.raw and b""  # None would skip the check of the row size.

    def erase_invalid_input(self, invalid: InvalidInput) -> None:
        if self._is_any_erased(self._key_search.list_keys(invalid.business_key, invalid.raw, invalid.raw_key)):
            invalid.message = ERASED_MESSAGE
            invalid.raw = invalid.raw_key = invalid.original_size = None
