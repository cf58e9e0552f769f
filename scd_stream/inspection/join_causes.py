"""Finds the observation of a joined table that is behind a change of a member."""

from collections.abc import Iterator

from scd_stream.engine.joins.tables import ShardTables
from scd_stream.engine.shard_metadata import read_table_events
from scd_stream.engine.state_reader import StateReader
from scd_stream.history.comparison import get_shard
from scd_stream.history.joins.lookup import Lookup
from scd_stream.history.member_history import MemberHistory
from scd_stream.inspection.descriptions import NO_OP_OUTCOMES
from scd_stream.inspection.history_trace import ObservationEffect, trace_history
from scd_stream.model.observation import Observation


def trace_member(state_reader: StateReader, member: MemberHistory) -> Iterator[ObservationEffect]:
    """Yield the effects of the member's own observations, and of those of its joined tables."""
    shard = get_shard(member.business_key, state_reader.schema.shards)
    member.plans, tables = state_reader.open_joined_tables(shard)
    causes = JoinCauses(tables, list(state_reader.schema.joins))
    return trace_history(member, state_reader.read_table_events(shard), causes.find_causes)


class JoinCauses:
    def __init__(self, tables: ShardTables, join_names: list[str]) -> None:
        self._tables, self._join_names = tables, join_names
        self._observations: dict[tuple[int, bytes], dict[int, Observation]] = {}
        """By join number and key, the observation that decided each time."""

    def find_causes(self, lookup: Lookup, time: int) -> list[tuple[str, Observation]]:
        """Return the name and the observation of each join whose matched row changed at `time`."""
        return [
            (name, observation)
            for number, (name, key, version) in enumerate(
                zip(self._join_names, lookup.keys, lookup.versions, strict=True)
            )
            if key is not None and version.start == time and (observation := self._trace_key(number, key).get(time))
        ]

    def _trace_key(self, number: int, key: bytes) -> dict[int, Observation]:
        if (number, key) not in self._observations:
            reader = self._tables.readers[number]
            history = reader.read_history(key)
            observations = self._observations[number, key] = {}
            for effect in trace_history(history, read_table_events(reader.store)) if history else ():
                if effect.outcome not in NO_OP_OUTCOMES or effect.time not in observations:
                    observations[effect.time] = effect.observation
        return self._observations[number, key]
