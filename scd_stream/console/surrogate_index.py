"""Finds a member by a row's surrogate key. The index is in memory, takes 12 bytes a row, and holds no row values."""

from array import array
from collections.abc import Iterable
from itertools import batched

from scd_stream.engine.state_reader import StateReader
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.member_search import get_issuing_shard, has_row, iter_member_rows
from scd_stream.values.scalars import MAX_INT, MIN_INT

_KEY_BYTES = 8
_BATCH_SIZE = 1000


class _ShardIndex:
    """One thread may add members while others search."""

    def __init__(self) -> None:
        self._keys, self._ordinals = bytearray(), array("I")
        self.member_count, self.next_key = 0, 0
        """The shard's counters when it was last indexed."""

    def add_members(self, members: Iterable[MemberHistory], member_count: int, next_key: int) -> None:
        """Add all rows of the new members, and the new rows of the others."""
        for member in members:
            ordinal = member.state.ordinal
            for row in iter_member_rows(member):
                if ordinal >= self.member_count or row.surrogate_key >= self.next_key:
                    self._ordinals.append(ordinal)
                    self._keys += row.surrogate_key.to_bytes(_KEY_BYTES, "little", signed=True)
        self.member_count, self.next_key = member_count, next_key

    def find_ordinal(self, surrogate_key: int) -> int | None:
        encoded, offset = surrogate_key.to_bytes(_KEY_BYTES, "little", signed=True), -1
        while (offset := self._keys.find(encoded, offset + 1)) >= 0:
            if offset % _KEY_BYTES == 0:
                return self._ordinals[offset // _KEY_BYTES]
        return None


class SurrogateKeyIndex:
    """Thread-safe. An entry stays valid, since a surrogate key never moves to another member."""

    def __init__(self) -> None:
        self._shards: dict[int, _ShardIndex] = {}

    def rebuild_shard(self, state_reader: StateReader, shard: int) -> None:
        """Scan `shard`, unless it has had no new member or row since it was indexed."""
        totals, index = state_reader.shard_metadata[shard].totals, self._shards.get(shard)
        if index is None or (index.member_count, index.next_key) != (totals.member_count, totals.next_key):
            index = _ShardIndex()
            members = StateReader(state_reader.database, state_reader.schemas, [shard]).iter_members()
            index.add_members(members, totals.member_count, totals.next_key)
            self._shards[shard] = index

    def add_changes(self, state_reader: StateReader, shard: int, business_keys: Iterable[bytes]) -> None:
        """`business_keys` are those of all members that were written since `shard` was indexed."""
        totals = state_reader.shard_metadata[shard].totals
        members = (
            member
            for keys in batched(business_keys, _BATCH_SIZE, strict=False)
            for member in state_reader.get_members(keys).values()
        )
        self._shards[shard].add_members(members, totals.member_count, totals.next_key)

    def find_member(self, state_reader: StateReader, surrogate_key: int) -> MemberHistory | None:
        """Search only the rows that are indexed."""
        for shard, index in self._shards.copy().items() if MIN_INT <= surrogate_key <= MAX_INT else ():
            ordinal = index.find_ordinal(surrogate_key)
            member = None if ordinal is None else state_reader.get_member_by_ordinal(shard, ordinal)
            if member and has_row(member, surrogate_key):  # A delete may have removed the row.
                return member
        return None

    def rebuild_and_find_member(
        self, state_reader: StateReader, surrogate_key: int, *, is_exhaustive: bool
    ) -> MemberHistory | None:
        """Without `is_exhaustive`, scan at most the shard that has issued `surrogate_key` since it was indexed."""
        first_shard = get_issuing_shard(state_reader.schema, surrogate_key)
        index, totals = self._shards.get(first_shard), state_reader.shard_metadata[first_shard].totals
        is_new = (index.next_key if index else MIN_INT) <= surrogate_key < totals.next_key
        member = self.find_member(state_reader, surrogate_key)
        for shard in [first_shard, *state_reader.shard_metadata] if is_exhaustive else [first_shard] * is_new:
            if member is None:
                self.rebuild_shard(state_reader, shard)
                member = self.find_member(state_reader, surrogate_key)
        return member
