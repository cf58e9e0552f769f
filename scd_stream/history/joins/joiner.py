"""Wraps the transition function, so that each step sees the joined values as of its time.

Invariants:
- A member's log holds no joined value. Its rows are a function of that log and of the joined tables' timelines.
- `FoldState.source_values` is the source row alone. It has the foreign keys, and None in each joined column.
- `FoldState.joined.time` is the time up to which the changes of the joined tables have been applied.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import iter_set_bits
from scd_stream.history.equivalence import resolve_ambiguous_values
from scd_stream.history.fold import Fold
from scd_stream.history.joins.fold import JoinedFold
from scd_stream.history.joins.lookup import JoinedTables, JoinResolver, Lookup, build_mask, build_value_getter
from scd_stream.history.outcome import Outcome
from scd_stream.history.plan import ROLE_DROPPED, ColumnPlan, ColumnPlans
from scd_stream.history.repair.access_mask import has_real_row
from scd_stream.history.transition import apply_observation, carry_forward
from scd_stream.model.member_state import FoldCheckpoint, FoldState, JoinState
from scd_stream.model.observation import (
    DELETE_KINDS,
    FACT,
    IMPORTED,
    JOINED,
    LOG_READ,
    LOG_UPSERT,
    UPSERT,
    Observation,
    Values,
)
from scd_stream.model.table_event import TableEvent

_ROW_EVENT_KINDS = frozenset({UPSERT, LOG_UPSERT, LOG_READ})


class _VersionPlan(NamedTuple):
    plan: ColumnPlan
    """It also has the joined columns of later versions, since a join applies to all observations with its key."""
    merge: Callable[[Values], Values]
    """Takes the source values, the joined values and None, and returns the values of a row."""
    hidden_mask: int


class Joiner(JoinResolver):
    def __init__(self, schemas: Sequence[DimensionSchema], plans: ColumnPlans, tables: JoinedTables) -> None:
        latest = schemas[-1]
        super().__init__(latest, tables)
        self._plans = plans
        self._joined_mask = build_mask(self._joined_indexes)
        self.key_mask = build_mask([index for join in self._joins for index in iter_set_bits(join.source_key_mask)])
        self._get_foreign_keys = itemgetter(*iter_set_bits(self.key_mask))
        self._get_joined_values = build_value_getter(self._joined_indexes)
        self._null_values = (None,) * len(self._joined_indexes)
        self._version_plans = {schema.version: self._compile_version(schemas, n) for n, schema in enumerate(schemas)}
        row_mask, count = self._joined_mask | self._version_plans[latest.version].hidden_mask, len(latest.columns)
        self._fill_from_row = build_value_getter([index + count * (row_mask >> index & 1) for index in range(count)])

    def _compile_version(self, schemas: Sequence[DimensionSchema], position: int) -> _VersionPlan:
        columns = list(schemas[position].columns)
        for later in schemas[position + 1 :]:
            added = later.columns[len(columns) :]
            columns += [
                column if column.column.join else column.model_copy(update={"dropped": True}) for column in added
            ]
        plan = ColumnPlan([*schemas[:position], schemas[position].model_copy(update={"columns": columns})], schemas[-1])
        hidden = [index for index in iter_set_bits(self.key_mask) if plan.roles[index] == ROLE_DROPPED]
        sources = {index: len(columns) + n for n, index in enumerate(self._joined_indexes)} | dict.fromkeys(hidden, -1)
        return _VersionPlan(
            plan, build_value_getter([sources.get(n, n) for n in range(len(columns))]), build_mask(hidden)
        )

    def get_plan(self, schema_version: int) -> ColumnPlan:
        return self._version_plans[schema_version].plan

    def open_fold(self, start: FoldCheckpoint, table_events: list[TableEvent]) -> Fold:
        return JoinedFold(start, table_events, self._plans, self)

    def keeps_joined_values(self, state: FoldState, observation: Observation) -> bool:
        """Whether `observation` is a whole row that continues the open row with the same foreign keys."""
        joined = state.joined
        return (
            joined is not None
            and observation.kind in _ROW_EVENT_KINDS
            and observation.time > joined.time
            and observation.schema_version == joined.schema_version == self._plans.latest_version
            and not (observation.unchanged_mask or state.handover or joined.values or joined.is_imported)
            and state.rows[-1].end is None
            and state.initialized_mask & self.key_mask == self.key_mask
            and self._get_foreign_keys(observation.values) == self._get_foreign_keys(state.source_values or ())
            and not (self.get_eraser and self._find_eraser(observation.values))
        )

    def apply_without_join(
        self, state: FoldState, observation: Observation, time: int, plan: ColumnPlan
    ) -> tuple[Outcome, int]:
        """The common step, where `keeps_joined_values` is true. It takes the joined values from the last row."""
        values = resolve_ambiguous_values(state, observation, plan) if observation.ambiguous else observation.values
        row_values, previous_values = state.rows[-1].values, state.source_values or ()
        # Only the columns of `lazy_init_mask` read the previous source row.
        state.source_values = self._fill_from_row(previous_values + row_values) if plan.lazy_init_mask else None
        merged = Observation(b"", UPSERT, time, self._fill_from_row(values + row_values))
        result = apply_observation(state, merged, time, plan)
        state.source_values, state.joined = values, JoinState(time, plan.schema_version)
        return result

    def apply_observation(
        self, state: FoldState, observation: Observation, time: int, lookup: Lookup | None
    ) -> tuple[Outcome, int, Lookup | None]:
        """Apply one step, and also return its lookup. `lookup` is that of the previous step, if it is known."""
        kind = observation.kind
        if kind in DELETE_KINDS or kind in (FACT, IMPORTED):
            return *self._apply_without_lookup(state, observation, time), None
        source_values = self._resolve_source_values(state, observation)
        time = max(time, state.joined.time) if state.joined and not state.joined.is_imported else time
        previous, lookup = lookup, self.look_up(source_values, time)
        self._add_references(source_values, lookup, previous)
        return *self._apply_values(state, observation, time, lookup.values, source_values), lookup

    def apply_frozen(
        self, state: FoldState, observation: Observation, time: int, plan: ColumnPlan
    ) -> tuple[Outcome, int]:
        """Apply `observation` as if no joined table had changed, to learn whether the source row alone differs."""
        joined = state.joined
        if not observation.values:
            return apply_observation(state, observation, time, plan)
        source_values = self._resolve_source_values(state, observation)
        result = self._apply_values(state, observation, time, self._get_current_values(state), source_values)
        state.joined = joined
        return result

    def _get_current_values(self, state: FoldState) -> Values:
        """Return the joined values as of `state.joined.time`."""
        if not state.joined:
            return self._null_values
        return state.joined.values or self._get_joined_values(state.rows[-1].values)

    def build_change(self, state: FoldState, time: int) -> Observation:
        """Return the observation for the change of a joined table at `time`."""
        assert state.joined and state.source_values
        versions = self.look_up(state.source_values, time).versions
        schema_version = max(state.joined.schema_version, *(v.schema_version for v in versions if v.start == time), 0)
        return Observation(self._encode_business_key(state.source_values), JOINED, time, schema_version=schema_version)

    def _apply_values(
        self,
        state: FoldState,
        observation: Observation,
        time: int,
        joined_values: Values,
        source_values: Values,
    ) -> tuple[Outcome, int]:
        plan, merge, _ = self._version_plans[observation.schema_version]
        is_change, was_present, previous_time = observation.kind == JOINED, state.is_present, state.time
        unchanged_mask = (plan.lazy_init_mask if is_change else observation.unchanged_mask) & ~self._joined_mask
        known_key_mask = self.key_mask & (state.initialized_mask | (0 if is_change else ~unchanged_mask))
        if known_key_mask != self.key_mask:  # An imported row, or one from before the join, has no foreign key.
            unchanged_mask |= sum(join.column_mask for join in self._joins if join.source_key_mask & ~known_key_mask)
        is_imported = is_change and state.joined is not None and state.joined.is_imported
        if is_imported:  # A table that is loaded after another must not null the imported values in between.
            unchanged_mask |= self._get_unobserved_mask(self.look_up(source_values, time))
        previous_values = self._get_current_values(state)
        if state.source_values:
            state.source_values = merge((*state.source_values, *previous_values, None))
        values = merge((*source_values, *joined_values, None))
        merged = Observation(b"", UPSERT, observation.time, values, unchanged_mask=unchanged_mask)
        erased = observation.erased_changes if observation.detail else None
        if self.get_eraser and not (state.joined and state.joined.time >= time):
            eraser = self._find_eraser(source_values)
            if joined_changes := eraser and eraser.find_joined_changes(time):
                erased = joined_changes.merge(erased)
        result = apply_observation(state, merged, time, plan, erased)
        if is_change:
            state.is_present, state.time = was_present, previous_time
        state.initialized_mask |= known_key_mask
        differing = state.source_values and self._get_joined_values(state.source_values)
        is_stored = differing and differing != self._get_joined_values(state.rows[-1].values)
        state.joined = JoinState(time, plan.schema_version, differing if is_stored else None, is_imported)
        state.source_values = source_values
        return result

    def _resolve_source_values(self, state: FoldState, observation: Observation) -> Values:
        """Return the source row after `observation`, with the values that it leaves unchanged."""
        if not has_real_row(state):
            return observation.values
        previous = state.source_values or state.rows[-1].values
        if observation.kind == JOINED:
            return previous
        plan = self._version_plans[observation.schema_version].plan
        values = resolve_ambiguous_values(state, observation, plan) if observation.ambiguous else observation.values
        carried_mask = observation.unchanged_mask & ~(0 if state.rows[-1].end is None else plan.versioned_mask)
        return carry_forward(values, previous, carried_mask) if carried_mask else values

    def _apply_without_lookup(self, state: FoldState, observation: Observation, time: int) -> tuple[Outcome, int]:
        plan, _, hidden_mask = self._version_plans[observation.schema_version]
        result = apply_observation(
            state, observation, time, self._plans[plan.schema_version] if observation.kind == FACT else plan
        )
        if not state.rows:
            state.joined = None
        elif observation.kind == IMPORTED and has_real_row(state):
            values = state.rows[-1].values
            state.source_values = carry_forward(values, (None,) * len(values), self._joined_mask)
            state.initialized_mask |= self.key_mask & ~hidden_mask & ~observation.unchanged_mask
            state.joined = JoinState(time, plan.schema_version, None, True)
            self.look_up_cursor(state)
        return result
