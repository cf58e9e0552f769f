"""Loads member states, tracks the modified ones, and writes them to the shard's write buffer."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

from scd_stream.engine.snapshot_cache import SnapshotCache
from scd_stream.history.plan import ColumnPlans
from scd_stream.model.member_codec import pack_member_state, unpack_collapsed_state, unpack_member_state
from scd_stream.model.member_state import MemberState
from scd_stream.state.member_index import MemberIndex
from scd_stream.state.shard_store import MEMBER_INDEX_PREFIX, ShardStore

_KEYS_WITH_ROWS_CACHE_SIZE = 200_000
"""The total for all shards."""
_SCAN_BATCH_SIZE = 500


class MemberCache:
    """Holds modified states for one record only, while they are still in the CPU's cache."""

    def __init__(
        self,
        store: ShardStore,
        plans: ColumnPlans,
        create_member_state: Callable[[], MemberState],
        snapshot_cache: SnapshotCache,
    ) -> None:
        self._store, self._plans, self._snapshot_cache = store, plans, snapshot_cache
        self._create_member_state = create_member_state
        self._member_index = MemberIndex(store.open_prefix(MEMBER_INDEX_PREFIX))
        self._dirty_states: dict[bytes, MemberState] = {}
        self._dirty_records: dict[bytes, bytes] = {}
        self._dirty_ordinals: list[int] = []
        """With `_dirty_records`: the modified states that have been packed."""
        self._new_keys: list[bytes] = []
        self._first_new_ordinal = 0
        self._keys_with_rows: set[bytes] = set()

    def load(self, business_keys: Iterable[bytes], *, collapsed: bool = False) -> dict[bytes, MemberState]:
        """Read the existing members, upgraded to the latest schema version. It does not see unsaved changes.

        With `collapsed`, a state may hold only its last row, until `HistoryProcessor` needs the others.
        """
        keys, plans = list(dict.fromkeys(business_keys)), self._plans
        unpack = unpack_collapsed_state if collapsed else unpack_member_state
        entries = zip(keys, self._store.members.get_many(keys), strict=True)
        member_states = {business_key: unpack(stored) for business_key, stored in entries if stored}
        for member_state in member_states.values() if len(plans) > 1 else ():
            if member_state.schema_version != plans.latest_version:
                plans.upgrade_member_state(member_state)
        return member_states

    def load_for_update(self, business_keys: Iterable[bytes]) -> dict[bytes, MemberState]:
        """Save, then load the members and mark them as modified."""
        self.save()
        self._dirty_states = self.load(business_keys)
        return self._dirty_states.copy()

    def iter_for_update(self, business_keys: list[bytes]) -> Iterator[MemberState]:
        """Save, then yield the collapsed or new state for each key, and mark it as modified. Keys may repeat.

        A state is valid only until the next is requested. It is decoded at its key's first occurrence and packed after
        the last, so that its objects are still in the CPU's cache.
        """
        self.save()
        last_indexes = {business_key: index for index, business_key in enumerate(business_keys)}
        records = dict(zip(last_indexes, self._store.members.get_many(list(last_indexes)), strict=True))
        dirty_states, plans = self._dirty_states, self._plans
        for index, business_key in enumerate(business_keys):
            if record := records.pop(business_key, None):
                dirty_states[business_key] = member_state = unpack_collapsed_state(record)
                if member_state.schema_version != plans.latest_version:
                    plans.upgrade_member_state(member_state)
            else:
                member_state = self.get_or_create(business_key)
            yield member_state
            if last_indexes[business_key] == index:
                self._pack_state(business_key)

    def iter_by_ordinal(self, ordinals: list[int]) -> Iterator[tuple[bytes, MemberState]]:
        """Yield the business key and the state for each of the ascending `ordinals`."""
        for batch in batched(ordinals, _SCAN_BATCH_SIZE, strict=False):
            yield from self.load(self._member_index.get_business_keys(batch)).items()

    def find_keys_without_rows(self, business_keys: set[bytes]) -> set[bytes]:
        """Return the keys whose member is missing or has no row. The other keys are cached."""
        cached, plans = self._keys_with_rows, self._plans
        if plans.can_remove_rows or len(cached) > _KEYS_WITH_ROWS_CACHE_SIZE // plans.latest.schema.shards:
            cached.clear()
        member_states = self.load(business_keys - cached, collapsed=True)
        cached.update(key for key, state in member_states.items() if state.fold_state.rows)
        return business_keys - cached

    def get_or_create(self, business_key: bytes) -> MemberState:
        """Return the modified state, or else create a member. The caller has checked that none is stored."""
        if business_key not in self._dirty_states:
            self._dirty_states[business_key] = member_state = self._create_member_state()
            if not self._new_keys:
                self._first_new_ordinal = member_state.ordinal
            self._new_keys.append(business_key)
        return self._dirty_states[business_key]

    def mark_dirty(self, business_key: bytes, member_state: MemberState) -> None:
        self._dirty_states[business_key] = member_state

    def save(self) -> None:
        """Write the modified states to the write buffer, and evict them. It leaves them collapsed."""
        for business_key in list(self._dirty_states):
            self._pack_state(business_key)
        self._store.members.put_all(self._dirty_records, list(self._dirty_records.values()))
        self._snapshot_cache.invalidate(self._dirty_ordinals)
        if self._new_keys:
            self._member_index.extend(self._first_new_ordinal, self._new_keys)
        self._dirty_records, self._dirty_ordinals, self._new_keys = {}, [], []

    def _pack_state(self, business_key: bytes) -> None:
        member_state = self._dirty_states.pop(business_key)
        self._dirty_records[business_key] = pack_member_state(member_state)
        self._dirty_ordinals.append(member_state.ordinal)
