"""Maps a source row's cells to the dimension's canonical values and business key."""

from types import NoneType
from typing import Any, Final

from msgspec import Struct

from scd_stream.common.limits import MAX_KEY_BYTES
from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import build_key_encoder
from scd_stream.history.equivalence import encode_mask
from scd_stream.model.observation import Values
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells, RowLayout, build_cell_getter, build_field_struct
from scd_stream.sources.column_mappers import FieldMapper, build_cell_mapper
from scd_stream.sources.column_policy import ColumnPolicy
from scd_stream.values.converters import ConversionError

TEXT_OR_NULL: Final = frozenset({str, NoneType})
_TYPES_TO_CONVERT: Final = Any, float, float | None


class RowMapper:
    """Maps rows with one layout and one set of value encodings."""

    def __init__(self, schema: DimensionSchema, layout: RowLayout, decoders: LogicalTypeDecoders) -> None:
        self.layout, self.decoders = layout, decoders
        self.policies = {index: ColumnPolicy(schema, column) for index, column in layout.columns.items()}
        self.cell_mappers = {
            index: build_cell_mapper(schema, policy, layout, decoders) for index, policy in self.policies.items()
        }
        self._columns = {
            index: FieldMapper(policy, layout.cell_indexes, decoders)
            for index, policy in self.policies.items()
            if not policy.is_transformed
        }
        self.value_mappers = {
            index: build_cell_mapper(schema, policy, layout, decoders, reuses_values=True)
            for index, policy in self.policies.items()
            if policy.is_transformed
        }
        """Faster mappers of the derived and masked columns. They take the cells followed by the other values."""
        self._key_steps = [step for step in self.cell_mappers.items() if self.policies[step[0]].is_key]
        self._column_count = len(schema.columns)
        self._encode_key = build_key_encoder(schema)
        self._cell_types = self._compute_cell_types()
        self._prepare_fast_paths()
        self.ambiguous_mask = sum(
            1 << index
            for index, policy in self.policies.items()
            if index in self._columns and any(decoders.is_ambiguous(field, policy.column) for field in policy.fields)
        )
        self.ambiguous = encode_mask(self.ambiguous_mask)
        """The value of `Observation.ambiguous` that the encodings imply."""

    def _compute_cell_types(self) -> list[Any]:
        layout = self.layout
        candidates: list[list[Any]] = [[Any] if field in layout.extra_fields else [] for field in layout.fields]
        for column in self._columns.values():
            for cell_index, _ in column.sources:
                candidates[cell_index].append(column.get_struct_type())
        return [types[0] if types and all(other == types[0] for other in types) else Any for types in candidates]

    def _prepare_fast_paths(self) -> None:
        columns, cell_types, column_indexes = self._columns, self._cell_types, range(self._column_count)
        first_cells = [columns[index].sources[0][0] if index in columns else 0 for index in column_indexes]
        self._get_column_cells = build_cell_getter(first_cells)
        self._dropped_indexes = [index for index in column_indexes if index not in self.policies]
        self._get_text_cells = build_cell_getter(
            [index for index, cell_type in enumerate(cell_types) if cell_type == str | None]
        )
        steps = [
            (index, column.build_fast_converter(), column.policy.accepts_null) for index, column in columns.items()
        ]
        self._all_steps = steps
        self._typed_steps = [step for step in steps if cell_types[first_cells[step[0]]] in _TYPES_TO_CONVERT]
        self._non_text_steps = [step for step in steps if cell_types[first_cells[step[0]]] != str | None]

    def build_row_struct(self) -> type[Struct] | None:
        """Define a struct whose `astuple` gives typed cells. Return None if msgspec rejects a field's name."""
        # So that a message of another shape does not parse as a row, and one with nested fields is parsed in full.
        required_fields = {self.layout.key_fields[0], *self.layout.path_readers}
        return build_field_struct(
            [
                (field, cell_type) if cell_type is not Any or field in required_fields else (field, Any, MISSING)
                for field, cell_type in zip(self.layout.fields, self._cell_types, strict=True)
            ]
        )

    def map_row(self, cells: Cells, time: int, is_typed: bool = False) -> tuple[Values, int]:
        """Return the canonical values, and the mask of the columns that keep their previous value."""
        values = list(self._get_column_cells(cells))
        unchanged_mask = 0
        for column_index in self._dropped_indexes:
            values[column_index] = None
        if is_typed:
            steps = self._typed_steps
        elif TEXT_OR_NULL.issuperset(map(type, self._get_text_cells(cells))):  # Most of a wide row is text.
            steps = self._non_text_steps
        else:
            steps = self._all_steps
        for column_index, convert_fast, accepts_null in steps:
            value = values[column_index]
            if value is None:
                if accepts_null:
                    continue
            elif value is not MISSING and value is not UNCHANGED:
                try:
                    values[column_index] = value = convert_fast(value)
                    if value is not None:
                        continue
                except ConversionError:
                    pass
            values[column_index] = value = self._columns[column_index].map_cell(cells, time)
            if value is UNCHANGED:
                values[column_index] = None
                unchanged_mask |= 1 << column_index
        if self.value_mappers:
            mappers, extended_cells = self.cell_mappers if unchanged_mask else self.value_mappers, (*cells, *values)
            for column_index in self.value_mappers:
                values[column_index] = value = mappers[column_index](extended_cells, time)
                if value is UNCHANGED:
                    values[column_index] = None
                    unchanged_mask |= 1 << column_index
        return tuple(values), unchanged_mask

    def map_typed_rows(self, cell_rows: list[Cells]) -> list[Values] | None:
        """Map rows that have no `UNCHANGED` cell, one column at a time. Return None if a row needs `map_row`."""
        if self.value_mappers:
            return None
        rows = list(map(list, map(self._get_column_cells, cell_rows)))
        for column_index in self._dropped_indexes:
            _set_column(rows, column_index, [None] * len(rows))
        for column_index, convert_fast, accepts_null in self._typed_steps:
            cells = [row[column_index] for row in rows]
            cell_types = set(map(type, cells))
            if type(MISSING) in cell_types or (NoneType in cell_types and not accepts_null):
                return None
            try:
                if NoneType in cell_types:
                    values = [None if cell is None else convert_fast(cell) for cell in cells]
                else:
                    values = list(map(convert_fast, cells))
            except ConversionError:
                return None
            if not all(values) and values.count(None) != cells.count(None):
                return None
            _set_column(rows, column_index, values)
        return list(map(tuple, rows))

    def map_key(self, cells: Cells) -> Values:
        """Return values in which only the columns of the business key are set."""
        values = [None] * self._column_count
        for column_index, map_cell in self._key_steps:
            values[column_index] = map_cell(cells, None)
        return tuple(values)

    def encode_business_key(self, values: Values) -> bytes:
        business_key = self._encode_key(values)
        if len(business_key) > MAX_KEY_BYTES:
            raise DecodeError(
                "key_too_long",
                f"the business key has {len(business_key):,} bytes, over {MAX_KEY_BYTES:,}. "
                "Fix the source row, or choose a shorter key.",
                self.policies[self._key_steps[0][0]].name,
            )
        return business_key

    def extract_business_key(self, cells: Cells) -> bytes:
        return self.encode_business_key(self.map_key(cells))

    def try_extract_business_key(self, cells: Cells) -> bytes | None:
        try:
            return self.extract_business_key(cells)
        except DecodeError, UnicodeError:
            return None


def _set_column(rows: list[list[Any]], column_index: int, values: list[Any]) -> None:
    for row, value in zip(rows, values, strict=True):
        row[column_index] = value
