"""Maps a row's cells to the value of one column: read from a field, derived by an expression, or masked."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final

from msgspec import Meta

from scd_stream.config import Column, DimensionSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders, decode_integer, decode_struct
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells, RowLayout
from scd_stream.sources.column_policy import ColumnPolicy
from scd_stream.sources.evaluation import MissingInput, build_evaluator
from scd_stream.sources.masking import build_hasher
from scd_stream.values.converters import Converter
from scd_stream.values.scalars import MAX_INT, MIN_INT

CellMapper = Callable[[Cells, int | None], Any]
"""Takes a row's cells and time. Returns a canonical value, None or UNCHANGED, or raises DecodeError."""
# The types under which a JSON value is canonical as parsed. A float is still converted, because of -0.0.
_STRUCT_TYPES: Final[dict[str, Any]] = {
    "string": str,
    "int": Annotated[int, Meta(ge=MIN_INT, le=MAX_INT)],
    "float": float,
    "bool": bool,
}


class FieldMapper:
    """Maps a column that reads a field."""

    def __init__(self, policy: ColumnPolicy, cell_indexes: Mapping[str, int], decoders: LogicalTypeDecoders) -> None:
        self.policy = policy
        self.sources = [(cell_indexes[field], decoders.build_decoder(field, policy.column)) for field in policy.fields]
        # The fast paths reject a struct, and a boolean for an integer, so they need neither of these decoders.
        self._fast_decode = None if self.sources[0][1] in (decode_struct, decode_integer) else self.sources[0][1]

    def map_cell(self, cells: Cells, time: int | None) -> Any:
        """Apply the policy to the first of the column's fields that the row has."""
        for cell_index, decode in self.sources:
            if cells[cell_index] is not MISSING:
                return self.policy.resolve_cell(cells[cell_index], decode, time)
        return self.policy.resolve_cell(MISSING, None, time)

    def build_fast_converter(self) -> Converter:
        """Build a converter that returns None or raises ConversionError for any value that needs `map_cell`."""
        convert, decode, column_type = self.policy.convert, self._fast_decode, self.policy.column.type
        if column_type in ("string", "json", "bytes") and (decode or self.policy.checks_empty):
            return lambda _: None
        if column_type == "string":
            return lambda value: value if type(value) is str else None
        return (lambda value: convert(decode(value))) if decode else convert

    def get_struct_type(self) -> Any:
        """Return a type under which whatever msgspec accepts is canonical, or Any if there is none."""
        policy = self.policy
        struct_type = _STRUCT_TYPES.get(policy.column.type)
        if struct_type is None or len(self.sources) > 1 or self._fast_decode or policy.checks_empty:
            return Any
        if policy.is_key:
            return Any if struct_type is float else struct_type
        if policy.column.on_missing != "invalid":
            return Any
        return struct_type | None if policy.accepts_null else struct_type


def build_cell_mapper(
    schema: DimensionSchema,
    policy: ColumnPolicy,
    layout: RowLayout,
    decoders: LogicalTypeDecoders,
    *,
    reuses_values: bool = False,
) -> CellMapper:
    """See `build_evaluator` for `reuses_values`."""
    if policy.column.expr is None:
        map_cell: CellMapper = FieldMapper(policy, layout.cell_indexes, decoders).map_cell
    else:
        map_cell = _build_derived_mapper(schema, policy, policy.column.expr, layout, decoders, reuses_values)
    if not policy.column.mask:
        return map_cell
    hash_value = build_hasher(schema, policy.column)

    def map_masked_cell(cells: Cells, time: int | None) -> Any:
        value = map_cell(cells, time)
        return value if value is None or value is UNCHANGED else hash_value(value)

    return map_masked_cell


def get_missing_rule(policy: ColumnPolicy, field: Column) -> str:
    """Return the `on_missing` of an input of a derived column. The field's own setting comes first."""
    if policy.is_key:  # A key from a partial row would identify another member.
        return "invalid"
    return policy.column.on_missing if field.on_missing == "invalid" else field.on_missing


def _build_derived_mapper(
    schema: DimensionSchema,
    policy: ColumnPolicy,
    text: str,
    layout: RowLayout,
    decoders: LogicalTypeDecoders,
    reuses_values: bool,
) -> CellMapper:
    evaluate = build_evaluator(
        f"columns.{policy.name}.expr",
        text,
        policy.column.type,
        schema,
        layout,
        decoders,
        get_missing_rule=lambda field: get_missing_rule(policy, field),
        column_name=policy.name,
        reuses_values=reuses_values and not policy.is_key,
    )
    has_checks = policy.checks_empty or policy.is_key

    def map_derived_cell(cells: Cells, time: int | None) -> Any:
        try:
            value = evaluate(cells)
        except MissingInput as error:
            return policy.resolve_missing(time, [error.field])
        return policy.resolve_cell(value) if value is None or has_checks else value

    return map_derived_cell
