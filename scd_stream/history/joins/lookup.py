"""Evaluates the left join of one source row at one time, and records the keys that it refers to."""

from collections.abc import Callable
from itertools import compress
from operator import itemgetter
from typing import NamedTuple, Protocol

from msgspec import Struct

from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import build_key_encoder
from scd_stream.history.eraser import Eraser
from scd_stream.history.joins.timeline import NO_MATCH, JoinedVersion, Timeline
from scd_stream.model.member_state import FoldState
from scd_stream.model.observation import (
    MAX_TIME,
    MIN_TIME,
    Values,
)


class JoinedTables(Protocol):
    """One shard's joined tables. A join's number is its position in `DimensionSchema.joins`."""

    @property
    def cutover(self) -> int:
        """The time up to which imported rows include the changes of the joined tables."""

    def get_timeline(self, number: int, key: bytes, /) -> Timeline: ...

    def add_reference(self, number: int, key: bytes, business_key: bytes, /) -> None:
        """Record that a member has referred to `key`, so that a change of that key reaches it."""


class Lookup(Struct, frozen=True, gc=False):
    """The left join of one source row at one time."""

    values: Values
    """One value for each joined column."""
    next_time: int
    """The time of the next change in any of the matched keys, or MAX_TIME."""
    keys: list[bytes | None]
    """By join number. None if a foreign key is null."""
    versions: list[JoinedVersion]


class _CompiledJoin(NamedTuple):
    parent_number: int | None
    get_foreign_key: Callable[[Values], Values]
    encode_key: Callable[[Values], bytes]
    null_values: Values
    source_key_mask: int
    """The source columns that the chain of joins up to this one reads."""
    column_mask: int


class JoinResolver:
    def __init__(self, latest: DimensionSchema, tables: JoinedTables) -> None:
        self.tables = tables
        self._joins: list[_CompiledJoin] = []
        flat_indexes: dict[int, int] = {}
        offset = 0
        for join in latest.joins.values():
            parent_number = list(latest.joins).index(join.parent) if join.parent else None
            self._joins.append(
                _CompiledJoin(
                    parent_number,
                    build_value_getter(join.key_indexes),
                    build_key_encoder(join.table, join.key_indexes),
                    (None,) * len(join.table.columns),
                    build_mask(join.key_indexes)
                    if parent_number is None
                    else self._joins[parent_number].source_key_mask,
                    build_mask(list(join.value_indexes)),
                )
            )
            flat_indexes |= {index: offset + table_index for index, table_index in join.value_indexes.items()}
            offset += len(join.table.columns)
        self._joined_indexes = sorted(flat_indexes)
        self._select_values = build_value_getter([flat_indexes[index] for index in self._joined_indexes])
        self._encode_business_key = build_key_encoder(latest)
        self.get_eraser: Callable[[bytes], Eraser | None] | None = None
        """By business key. None while the shard has no erasure."""
        self._last_lookup: tuple[Values, int, Lookup] | None = None

    def look_up(self, source_values: Values, time: int) -> Lookup:
        # The same tuple cannot return after a table has changed, since each record decodes its members again.
        if self._last_lookup and self._last_lookup[0] is source_values and self._last_lookup[1] == time:
            return self._last_lookup[2]
        keys: list[bytes | None] = []
        versions: list[JoinedVersion] = []
        flat_values: Values = ()
        next_time, get_timeline = MAX_TIME, self.tables.get_timeline
        for number, (parent_number, get_foreign_key, encode_key, null_values, _, _) in enumerate(self._joins):
            parent = source_values if parent_number is None else versions[parent_number].values
            key = None if parent is None or None in get_foreign_key(parent) else encode_key(parent)
            version = NO_MATCH if key is None else get_timeline(number, key).find_version(time)
            keys.append(key)
            versions.append(version)
            flat_values += version.values or null_values
            next_time = version.end if version.end < next_time else next_time
        values = self._select_values(flat_values)
        if self.get_eraser and (eraser := self._find_eraser(source_values)):
            values = eraser.erase_joined_values(self._joined_indexes, values, time)
            next_time = min(next_time, eraser.get_next_change_time(time))
        lookup = Lookup(values, next_time, keys, versions)
        self._last_lookup = source_values, time, lookup
        return lookup

    def look_up_cursor(self, state: FoldState) -> Lookup:
        """Return the lookup whose `next_time` is the next joined change that `state` has not applied."""
        assert state.joined and state.source_values
        if not state.joined.is_imported:
            return self.look_up(state.source_values, state.joined.time)
        lookup = self.look_up(state.source_values, max(state.joined.time, self.tables.cutover))
        self._add_references(state.source_values, lookup, None)
        return lookup

    def _get_unobserved_mask(self, lookup: Lookup) -> int:
        """Return the columns of the joins whose table has had no row for the key so far, and of their descendants."""
        is_unobserved: list[bool] = []
        for join, key, version in zip(self._joins, lookup.keys, lookup.versions, strict=True):
            if key is None:
                is_unobserved.append(join.parent_number is not None and is_unobserved[join.parent_number])
            else:
                is_unobserved.append(version.values is None and version.start == MIN_TIME)
        return sum(join.column_mask for join in compress(self._joins, is_unobserved))

    def _find_eraser(self, source_values: Values) -> Eraser | None:
        return self.get_eraser(self._encode_business_key(source_values)) if self.get_eraser else None

    def _add_references(self, source_values: Values, lookup: Lookup, previous: Lookup | None) -> None:
        if previous and previous.keys == lookup.keys:
            return
        business_key = self._encode_business_key(source_values)
        for number, key in enumerate(lookup.keys):
            if key is not None and not (previous and previous.keys[number] == key):
                self.tables.add_reference(number, key, business_key)


def build_value_getter(indexes: list[int]) -> Callable[[Values], Values]:
    """`itemgetter` returns a tuple only for two or more indexes, or for a slice."""
    return (
        itemgetter(*indexes)
        if len(indexes) > 1
        else itemgetter(slice(indexes[0], indexes[0] + 1) if indexes else slice(0))
    )


def build_mask(indexes: list[int]) -> int:
    return sum({1 << index for index in indexes})
