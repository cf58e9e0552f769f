"""Evaluates a config's expressions on a row's cells. Inputs are converted as a column of their type converts them."""

from collections.abc import Callable
from typing import Any, Final

from scd_stream.config import Column, DimensionSchema
from scd_stream.config.columns import SourceField
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.config.expressions import compile_setting
from scd_stream.errors import ScdError
from scd_stream.serializers.logical_types import LogicalTypeDecoders, decode_integer, decode_struct
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells, RowLayout, build_cell_getter
from scd_stream.sources.column_policy import ColumnPolicy
from scd_stream.values.converters import Converter, is_empty

_CANONICAL_TYPES: Final[dict[str, type]] = {"string": str, "bool": bool}


class MissingInput(Exception):
    """A row lacks a field that an expression reads. Its catcher applies the rule of the expression's setting."""

    def __init__(self, field: str) -> None:
        self.field = field


def build_evaluator(
    setting: str,
    text: str,
    result_type: str,
    schema: DimensionSchema,
    layout: RowLayout,
    decoders: LogicalTypeDecoders,
    *,
    get_missing_rule: Callable[[Column], str],
    column_name: str | None = None,
    reuses_values: bool = False,
) -> Callable[[Cells], Any]:
    """Build a function that returns a canonical value, or UNCHANGED if an input is unavailable.

    `get_missing_rule` returns the `on_missing` of an input. The function raises DecodeError or MissingInput.
    With `reuses_values` it takes the cells followed by the row's mapped values, of which none may be UNCHANGED.
    """
    expression = compile_setting(text, schema.fields, result_type)
    evaluate = expression.evaluate
    cell_indexes, checked_inputs = [], []
    for input_index, column in enumerate(schema.fields[name] for name in expression.fields):
        if reuses_values and (column_index := _find_equal_column(layout, column)) is not None:
            cell_indexes.append(len(layout.fields) + column_index)
            continue
        cell_indexes.append(layout.cell_indexes[column.fields[0]])
        decode = decoders.build_decoder(column.fields[0], column)
        is_plain = decode in (None, decode_integer, decode_struct) and not column.empty_is_null
        read = _build_input_reader(schema, column, decode, get_missing_rule(column))
        # A cell of the canonical type needs no conversion.
        checked_inputs.append((input_index, is_plain and _CANONICAL_TYPES.get(column.type), read))
    get_inputs = build_cell_getter(cell_indexes)

    def evaluate_cells(cells: Cells) -> Any:
        inputs = get_inputs(cells)
        for index, canonical_type, read in checked_inputs:
            if type(inputs[index]) is not canonical_type:
                if (value := read(inputs[index])) is UNCHANGED:
                    return UNCHANGED
                inputs = (*inputs[:index], value, *inputs[index + 1 :])
        try:
            return evaluate(inputs)
        except ScdError as error:
            message = f"{setting}: {error}. Fix the source row, or guard the expression with `case` or `nullif`."
            raise DecodeError("expression_failed", message, column_name) from None

    return evaluate_cells


def _find_equal_column(layout: RowLayout, field: Column) -> int | None:
    """Return the index of a column whose value is that of the input `field`."""
    options = {"fields", "expr", "mask", *SourceField.model_fields}
    expected = field.model_dump(include=options)
    for column_index, schema_column in () if field.empty_is_null else layout.columns.items():
        if (column := schema_column.column).fields == field.fields and column.model_dump(include=options) == expected:
            return column_index
    return None


def _build_input_reader(
    schema: DimensionSchema, column: Column, decode: Converter | None, on_missing: str
) -> Converter:
    field = column.fields[0]
    policy = ColumnPolicy(schema, SchemaColumn(name=field, column=column), is_input=True)
    resolve_cell, empty_is_null = policy.resolve_cell, column.empty_is_null

    def read_input(cell: Any) -> Any:
        if cell is MISSING:
            if on_missing == "invalid":
                raise MissingInput(field)
            return None if on_missing == "null" else UNCHANGED
        if cell is None or (empty_is_null and is_empty(cell, column)):
            return None
        return resolve_cell(cell, decode)

    return read_input
