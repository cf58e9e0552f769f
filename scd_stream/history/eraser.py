"""Replaces the erased columns in one member's values, observations and join lookups."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.history.erased_columns import compute_erased_mask
from scd_stream.history.plan import ColumnPlan, ColumnPlans
from scd_stream.model.erasure import Erasure
from scd_stream.model.observation import (
    FACT,
    FULL_BEFORE,
    IMPORTED,
    MAX_TIME,
    MIN_TIME,
    ErasedChanges,
    Observation,
    Values,
)

_get_time = attrgetter("time")


class Eraser:
    def __init__(self, factory: EraserFactory, erasure: Erasure) -> None:
        self.erasure, self._plans, self._joined_mask = erasure, factory.plans, factory.joined_mask
        self.mask = factory.get_mask(erasure.column_indexes)
        self.replacements = factory.plans.upgrade_values(erasure.replacements)

    @property
    def published_mask(self) -> int:
        """`mask` has unlimited bits if all columns are erased. This has only those of the published columns."""
        return sum(1 << index for index in self._plans.latest.schema.column_indexes.values()) & self.mask

    def list_replacements(self) -> list[tuple[SchemaColumn, Any]]:
        """Return each erased column with its value, including dropped columns."""
        pairs = enumerate(zip(self._plans.latest.schema.columns, self.replacements, strict=True))
        return [pair for index, pair in pairs if self.mask >> index & 1]

    def erase_values(self, values: Values) -> Values:
        """Return the values of a row."""
        return _replace_values(values, self.mask, self.replacements)

    def erase_observation(self, observation: Observation) -> None:
        """Also remove the digests, with which a guess of a value could be confirmed. It is idempotent."""
        is_row, plan = observation.kind == IMPORTED, self._plans.get(observation.schema_version)
        mask = self.mask if is_row else self.mask & ~self._joined_mask  # Only a row has joined values.
        if observation.kind == FACT or not mask:
            return
        observation.before = observation.fingerprint = None
        observation.flags &= ~FULL_BEFORE
        replacements = self._get_input_replacements(plan) if plan and not is_row else self.replacements
        if observation.values and plan:
            self._plans.upgrade_observation(observation)
            # An omitted value must not become null where the other observations have an `inferred` value.
            inferred_mask = sum(1 << index for index, value in enumerate(replacements) if value is not None)
            observation.unchanged_mask |= mask & plan.keep_on_null_mask
            observation.unchanged_mask &= ~(mask & inferred_mask)
        observation.values = _replace_values(observation.values, mask, replacements)

    def erase_joined_values(self, column_indexes: Sequence[int], values: Values, time: int) -> Values:
        """Return the result of a join lookup at `time`, whose `values` are those of `column_indexes`."""
        end_times, replacements = self.erasure.end_times, self._get_input_replacements(self._plans.latest)
        return tuple(
            replacements[index] if self.mask >> index & 1 or time <= end_times.get(index, MIN_TIME) else value
            for index, value in zip(column_indexes, values, strict=True)
        )

    def _get_input_replacements(self, plan: ColumnPlan) -> Values:
        """In an input, a type 3 column has the value of the column that it tracks. Any other would be a change."""
        tracked_indexes = {index: other for index, other in plan.previous_value_columns.items() if other is not None}
        return tuple(self.replacements[tracked_indexes.get(index, index)] for index in plan.column_indexes)

    def find_joined_changes(self, time: int) -> ErasedChanges | None:
        changes = self.erasure.joined_changes
        index = bisect_left(changes, time, key=_get_time)
        return changes[index] if index < len(changes) and changes[index].time == time else None

    def get_next_change_time(self, after: int) -> int:
        changes = self.erasure.joined_changes
        index = bisect_right(changes, after, key=_get_time)
        return changes[index].time if index < len(changes) else MAX_TIME


class EraserFactory:
    """Bound to one list of schema versions."""

    def __init__(self, plans: ColumnPlans) -> None:
        self.plans = plans
        self.joined_mask = sum(1 << index for index, each in enumerate(plans.latest.schema.columns) if each.column.join)
        self.get_mask = lru_cache(maxsize=256)(partial(compute_erased_mask, plans))

    def build_eraser(self, erasure: Erasure) -> Eraser:
        return Eraser(self, erasure)

    def list_erased_indexes(self, column_indexes: tuple[int, ...] | None) -> list[int]:
        """Return the columns that a request for `column_indexes` erases."""
        mask = self.get_mask(column_indexes)
        return [index for index in self.plans.latest.column_indexes if mask >> index & 1]


def _replace_values(values: Values, mask: int, replacements: Values) -> Values:
    """`values` may have the columns of a schema version that is still in the pending queue."""
    replacements += (None,) * (len(values) - len(replacements))
    return tuple(replacements[index] if mask >> index & 1 else value for index, value in enumerate(values))
