"""A schema version, compiled to the masks and lookups that the fold reads."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from msgspec.structs import replace

from scd_stream.config import DimensionSchema
from scd_stream.config.base import parse_duration
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.history.comparison import Normalizer, build_normalizer
from scd_stream.history.granularity import build_time_truncator
from scd_stream.history.type_promotion import build_value_upgrader
from scd_stream.model.member_codec import expand_rows
from scd_stream.model.member_state import FIRST_ROW_FLAG, INFERRED_FLAG, FoldCheckpoint, FoldState, MemberState, Row
from scd_stream.model.observation import Observation, Values

if TYPE_CHECKING:
    from scd_stream.history.joins.joiner import Joiner

ROLE_VERSIONED: Final = 2
ROLE_OVERWRITTEN: Final = 1
ROLE_FIXED: Final = 0
ROLE_PREVIOUS_VALUE: Final = 3
ROLE_DROPPED: Final = -1


class ColumnPlan:
    """The rules of one schema version, for values with the columns of the latest version."""

    def __init__(self, schemas: list[DimensionSchema], latest: DimensionSchema) -> None:
        self.schema = schema = schemas[-1]
        self.schema_version = schema.version
        self.column_indexes = range(len(latest.columns))
        padding = len(latest.columns) - len(schema.columns)
        self.roles = [_get_role(schema, each) for each in schema.columns] + [ROLE_DROPPED] * padding
        self.normalizers: list[Normalizer | None] = [build_normalizer(each.column) for each in schema.columns] + [
            None
        ] * padding
        self.versioned_indexes = [
            column_index for column_index in self.column_indexes if self.roles[column_index] == ROLE_VERSIONED
        ]
        self.versioned_mask = self._build_role_mask(ROLE_VERSIONED)
        self.copied_mask = self._build_role_mask(ROLE_VERSIONED, ROLE_OVERWRITTEN, ROLE_FIXED)
        """Columns that can take the observation's value."""
        normalized_mask = sum(1 << index for index, normalize in enumerate(self.normalizers) if normalize)
        self.conditional_mask = self._build_role_mask(ROLE_FIXED) | normalized_mask
        """Columns in which a different value is not always a change."""
        self.previous_value_columns = {
            column_index: self._find_current_value_column(column_index)
            for column_index in self.column_indexes
            if self.roles[column_index] == ROLE_PREVIOUS_VALUE
        }
        """For each type 3 column, the index of a column with the latest value of the same field, if any."""
        self.all_versions_mask = _build_all_versions_mask(schema)
        ever_all_versions_mask = 0
        for earlier in schemas:
            ever_all_versions_mask |= _build_all_versions_mask(earlier)
        self.frozen_mask = self.versioned_mask | ever_all_versions_mask & ~self.all_versions_mask
        """Columns that later overwrites must not change in the rows that this version closed."""
        self.lazy_init_mask = _build_mask(schema, lambda each: each.added_at is not None or each.column.scd == 3)
        """Columns whose first value does not count as a change."""
        self.keep_on_null_mask = _build_mask(schema, lambda each: each.column.on_null == "keep" and each.is_read)
        self.key_indexes = [schema.column_indexes[name] for name in schema.business_key]
        self.inferred_values: Values = tuple(None if s.dropped else s.column.inferred for s in schema.columns)
        self.inferred_values += (None,) * padding
        self.truncate_time = build_time_truncator(schema.history)
        self.on_delete = schema.history.on_delete
        self.margin = parse_duration(schema.margin)
        self.has_audit_columns = latest.table.has_audit_columns
        self.positions_are_offsets = not FORMAT_TRAITS[schema.source.format].has_envelope and not schema.source.sequence

    def _build_role_mask(self, *roles: int) -> int:
        return sum(1 << index for index, role in enumerate(self.roles) if role in roles)

    def _find_current_value_column(self, column_index: int) -> int | None:
        sources = [(each.column.join, each.column.fields) for each in self.schema.columns]
        same_field_indexes = (n for n, source in enumerate(sources) if source == sources[column_index])
        return next((n for n in same_field_indexes if self.roles[n] in (ROLE_VERSIONED, ROLE_OVERWRITTEN)), None)

    def are_equal(self, column_index: int, one: Any, other: Any) -> bool:
        normalize = self.normalizers[column_index]
        return bool(normalize(one) == normalize(other) if normalize else one == other)

    def is_null(self, column_index: int, value: Any) -> bool:
        return self.are_equal(column_index, value, None)


def _get_role(schema: DimensionSchema, schema_column: SchemaColumn) -> int:
    if schema_column.dropped:
        return ROLE_DROPPED
    return ROLE_FIXED if schema_column.name in schema.business_key else schema_column.column.scd


def _build_mask(schema: DimensionSchema, predicate: Callable[[SchemaColumn], bool]) -> int:
    return sum(
        1 << n
        for n, schema_column in enumerate(schema.columns)
        if not schema_column.dropped and predicate(schema_column)
    )


def _build_all_versions_mask(schema: DimensionSchema) -> int:
    def reaches_all_versions(schema_column: SchemaColumn) -> bool:
        role = _get_role(schema, schema_column)
        return role == ROLE_FIXED or (role != ROLE_VERSIONED and schema_column.column.overwrite == "all")

    return _build_mask(schema, reaches_all_versions)


class ColumnPlans(dict[int, ColumnPlan]):
    """The plans by schema version. An observation is always folded under the version that decoded it."""

    def __init__(self, schemas: list[DimensionSchema]) -> None:
        latest = schemas[-1]
        super().__init__({schema.version: ColumnPlan(schemas[: n + 1], latest) for n, schema in enumerate(schemas)})
        self.latest = self[latest.version]
        self.latest_version = latest.version
        self.max_margin = max(plan.margin for plan in self.values())
        self.can_remove_rows = any(plan.on_delete == "remove" for plan in self.values())
        repair_window = latest.history.repair_window
        self.repair_window = parse_duration(repair_window) if repair_window else None
        self.visible_flags = INFERRED_FLAG | (FIRST_ROW_FLAG if latest.history.first_start else 0)
        self.joiner: Joiner | None = None
        """Set by the owner of the joined tables, if the dimension has any."""
        self.upgrade_values = build_value_upgrader(schemas)
        for plan in self.values():
            plan.inferred_values = self.upgrade_values(plan.inferred_values)

    def upgrade_observation(self, observation: Observation) -> Observation:
        """Convert an observation to the latest columns and types. Added columns count as unchanged."""
        if observation.schema_version != self.latest_version and observation.values:
            observation.unchanged_mask |= (1 << len(self.latest.column_indexes)) - (1 << len(observation.values))
            observation.values = self.upgrade_values(observation.values)
        return observation

    def upgrade_rows(self, rows: list[Row]) -> None:
        for row in rows:
            row.values = self.upgrade_values(row.values)

    def upgrade_fold_state(self, state: FoldState) -> None:
        self.upgrade_rows(state.rows)
        if state.source_values:
            state.source_values = self.upgrade_values(state.source_values)
        if handover := state.handover:
            state.handover = replace(
                handover,
                displaced=tuple(map(self.upgrade_values, handover.displaced)),
                successor=handover.successor and self.upgrade_values(handover.successor),
            )
        if state.overwritten_values:
            values = self.upgrade_values(tuple(map(state.overwritten_values.get, self.latest.column_indexes)))
            state.overwritten_values = {column_index: values[column_index] for column_index in state.overwritten_values}

    def upgrade_member_state(self, member_state: MemberState) -> None:
        expand_rows(member_state)
        self.upgrade_fold_state(member_state.fold_state)
        self.upgrade_rows(member_state.older_rows)
        member_state.schema_version = self.latest_version

    def upgrade_checkpoint(self, checkpoint: FoldCheckpoint) -> None:
        self.upgrade_fold_state(checkpoint.state)
        if checkpoint.pending:
            self.upgrade_observation(checkpoint.pending)
