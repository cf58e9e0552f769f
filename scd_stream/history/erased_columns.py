"""Decides which columns an erasure covers: the requested ones, and each that can hold or reveal their values."""

from collections.abc import Iterable
from itertools import product

from scd_stream.config import DimensionSchema
from scd_stream.config.expressions import list_column_fields
from scd_stream.history.comparison import iter_set_bits
from scd_stream.history.plan import ColumnPlans

_Field = tuple[str | None, str]
"""The name of a join, or None for the source, and a field's path."""


def compute_erased_mask(plans: ColumnPlans, column_indexes: Iterable[int] | None) -> int:
    """Return a bit for each erased column. For None, the mask is negative, and so also covers future columns."""
    key_mask, schema = sum(1 << index for index in plans.latest.key_indexes), plans.latest.schema
    if column_indexes is None:
        return ~key_mask
    fields, mask = _list_fields(plans), 0
    for requested_index, (index, other) in product(column_indexes, enumerate(schema.columns)):
        requested = schema.columns[requested_index]
        if requested.column.expr:  # The inputs of an expression are not copies of its result.
            is_related = (requested.column.join, requested.column.expr) == (other.column.join, other.column.expr)
        else:
            is_related = _have_common_field(fields[requested_index], fields[index])
        mask |= (is_related or requested.name == other.name) << index
    return _add_dependent_joins(schema, fields, mask & ~key_mask)


def _list_fields(plans: ColumnPlans) -> list[set[_Field]]:
    """Return the fields that each column has read in any schema version."""
    fields: list[set[_Field]] = [set() for _ in plans.latest.column_indexes]
    for plan in plans.values():
        for index, schema_column in enumerate(plan.schema.columns):
            fields[index].update((schema_column.column.join, path) for path in list_column_fields(schema_column.column))
    return fields


def _add_dependent_joins(schema: DimensionSchema, fields: list[set[_Field]], mask: int) -> int:
    """A join whose foreign key is erased has no values. Each join follows its parent in `schema.joins`."""
    erased_joins = set()
    for name, join in schema.joins.items():
        if join.parent is None:
            is_erased = any(mask >> index & 1 for index in join.key_indexes)
        else:
            key_columns = (schema.joins[join.parent].table.columns[index].column for index in join.key_indexes)
            key_fields = {(join.parent, path) for column in key_columns for path in list_column_fields(column)}
            plain_indexes = (index for index in iter_set_bits(mask) if not schema.columns[index].column.expr)
            is_erased = join.parent in erased_joins or any(
                _have_common_field(fields[index], key_fields) for index in plain_indexes
            )
        if is_erased:
            erased_joins.add(name)
            mask |= sum(1 << index for index in join.value_indexes)
    return mask


def _have_common_field(fields: Iterable[_Field], other_fields: Iterable[_Field]) -> bool:
    """A field overlaps itself and the fields that are nested in it."""
    return any(
        join == other_join and (f"{path}.".startswith(f"{other_path}.") or other_path.startswith(f"{path}."))
        for (join, path), (other_join, other_path) in product(fields, other_fields)
    )
