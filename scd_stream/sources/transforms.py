"""The transform step, which runs on events and snapshot rows after parsing and before the business key is computed.

It decides what a row does. `column_mappers` derives and masks its values.
A transform must be deterministic. Its settings belong to the schema version, since its output is stored.
"""

from collections.abc import Callable, Mapping
from decimal import InvalidOperation
from typing import Any, Literal

from scd_stream.config import DimensionSchema
from scd_stream.config.expressions import CONDITION, list_input_fields
from scd_stream.config.history import Source
from scd_stream.serializers.logical_types import decode_struct
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.base import ROW_OPERATIONS, ChangeEvent, EventShape, Operation
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells
from scd_stream.sources.evaluation import MissingInput, build_evaluator
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.values.scalars import ConversionError, convert_byte_to_bool, to_decimal

Transform = Callable[[ChangeEvent], bool]
"""Modifies its argument. Returns False to skip the input, and raises DecodeError to make it invalid."""
RowPredicate = Callable[[Cells], bool | None]
_TYPED_FLAGS: dict[str, list[Any]] = {"true": [True], "false": [False], "1": [1], "0": [0]}
_TEXT_FLAGS = {1: ["true", "t"], 0: ["false", "f"]}


def list_transform_fields(source: Source) -> list[str]:
    """Return the fields of the conditions that are tables of values. `RowLayout` has those of the expressions."""
    return [*(() if isinstance(source.delete_when, str) else source.delete_when), *source.truncate_when]


class RowConditions:
    """`skip_when`, `truncate_when`, `delete_when` and `filter`. The first that applies to a row decides."""

    def __init__(self, schema: DimensionSchema, row_mapper: RowMapper) -> None:
        source, cell_indexes = schema.source, row_mapper.layout.cell_indexes
        self._schema, self._row_mapper = schema, row_mapper
        self._is_skipped = self._build_predicate("skip_when", source.skip_when)
        self._is_truncate = build_row_predicate(source.truncate_when, cell_indexes)
        self.is_delete = (
            self._build_predicate("delete_when", source.delete_when)
            if isinstance(source.delete_when, str)
            else build_row_predicate(source.delete_when, cell_indexes)
        )
        self._is_included = self._build_predicate("filter", source.filter)

    def build_classifier(self, *, can_truncate: bool) -> Callable[[Cells], Operation | Literal["skip"] | None] | None:
        """Build a function that returns None for an ordinary row. Return None if there is no condition."""
        is_skipped, is_delete, is_included = self._is_skipped, self.is_delete, self._is_included
        is_truncate = self._is_truncate if can_truncate else None

        def classify_row(cells: Cells) -> Operation | Literal["skip"] | None:
            if is_skipped and is_skipped(cells):
                return "skip"
            if is_truncate and is_truncate(cells):
                return "truncate"
            if (is_delete and is_delete(cells)) or (is_included and not is_included(cells)):
                return "soft_delete"
            return None

        return classify_row if is_skipped or is_truncate or is_delete or is_included else None

    def build_transform(self, shape: EventShape) -> Transform | None:
        if not (classify_row := self.build_classifier(can_truncate=shape != "log_entry")):
            return None

        def transform(event: ChangeEvent) -> bool:
            if event.operation not in ROW_OPERATIONS:
                return not self._is_skipped_delete(event, shape)
            try:
                operation = classify_row(event.after)
            except DecodeError as error:
                error.business_key = self._row_mapper.try_extract_business_key(event.after)
                raise
            if operation == "skip":
                return False
            if operation:
                event.operation = operation
            return True

        return transform

    def is_absent(self, cells: Cells) -> bool:
        """Whether `delete_when` or `filter` excludes the row. Raises DecodeError."""
        return bool(self.is_delete and self.is_delete(cells)) or bool(
            self._is_included and not self._is_included(cells)
        )

    def fails_filter(self, cells: Cells) -> bool:
        """Whether `filter` excludes the row. A row that marks a delete may lack the filter's fields."""
        try:
            is_included = self._is_included(cells) if self._is_included else True
        except DecodeError:
            return False
        return is_included is False or not (is_included or (self.is_delete and self.is_delete(cells)))

    def _is_skipped_delete(self, event: ChangeEvent, shape: EventShape) -> bool:
        """A delete's row may hold defaults in place of its values, and those must not make the delete vanish."""
        if not (self._is_skipped and event.before):
            return False
        layout = self._row_mapper.layout
        cells = layout.build_getter(list_input_fields(self._schema.source.skip_when or ""))(event.before)
        has_real_inputs = shape == "flat_change" and all(cell and cell is not MISSING for cell in cells)
        try:
            return (event.has_before_values or has_real_inputs) and bool(self._is_skipped(event.before))
        except DecodeError:
            return False

    def _build_predicate(self, name: str, text: str | None) -> RowPredicate | None:
        if text is None:
            return None
        setting, rows = f"source.{name}", self._row_mapper
        evaluate = build_evaluator(
            setting,
            text,
            CONDITION,
            self._schema,
            rows.layout,
            rows.decoders,
            # A marker is often sent only where it is set. A missing input of the filter would delete the member.
            get_missing_rule=lambda field: "invalid" if name == "filter" and field.on_missing != "null" else "null",
        )

        get_inputs = rows.layout.build_getter(list_input_fields(text))

        def test_row(cells: Cells) -> bool | None:
            try:
                if (result := evaluate(cells)) is not UNCHANGED:
                    return result  # type: ignore[no-any-return]
                if name != "filter" and all(cell is UNCHANGED for cell in get_inputs(cells)):
                    return False  # A partial update that does not set the marker.
                problem = "a field that it reads is unavailable. Make the source send unchanged values."
            except MissingInput as error:
                problem = f'the field {error.field!r} is missing. Send it, or set its `on_missing` to "null".'
            raise DecodeError("missing_field", f"{setting}: {problem}")

        return test_row


def build_row_predicate(expected: Mapping[str, Any], cell_indexes: Mapping[str, int]) -> RowPredicate | None:
    """Build a test that every field in `expected` has its value, or one of its list of values."""
    if not expected:
        return None
    tests = [
        (cell_indexes[field], _build_value_predicate(values if isinstance(values, list) else [values]))
        for field, values in expected.items()
    ]
    if len(tests) == 1:
        cell_index, matches = tests[0]
        return lambda cells: matches(cells[cell_index])
    return lambda cells: all(matches(cells[cell_index]) for cell_index, matches in tests)


def _build_value_predicate(expected_values: list[Any]) -> Callable[[Any], bool]:
    literals = [*expected_values, *(form for expected in expected_values for form in _list_other_forms(expected))]
    if all(isinstance(expected, str) for expected in expected_values) and literals == expected_values:
        return literals.__contains__
    return lambda value: any(_is_equal(value, expected) for expected in literals)


def _list_other_forms(expected: Any) -> list[Any]:
    """A flag that is a boolean or an integer in an event is text in a CSV file, and one setting must match both."""
    if isinstance(expected, str):
        return _TYPED_FLAGS.get(expected, [])
    return _TEXT_FLAGS.get(expected, []) if type(expected) is int else []


def _is_equal(value: Any, expected: Any) -> bool:
    """Compare by the type of `expected`, because a CSV file has `true` and `1` as text."""
    convert = convert_byte_to_bool if isinstance(expected, bool) else to_decimal
    try:
        if value == expected:
            return True
        return not isinstance(expected, str) and convert(decode_struct(value)) == convert(expected)
    except ConversionError, InvalidOperation:  # Comparing a signalling NaN raises InvalidOperation.
        return False
