"""A source row as a tuple of cells, which is cheaper to build and to index than a dict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from itertools import repeat
from operator import itemgetter
from typing import Any, Final

from msgspec import Struct, defstruct

from scd_stream.config import Column, DimensionSchema
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.config.expressions import list_input_fields
from scd_stream.sources.nested_fields import build_path_reader

Record = dict[str, Any]
"""A deserialized message or source row, by field name."""
Cells = tuple[Any, ...]
"""A source row's values, in the order of `RowLayout.fields`."""

MISSING: Final = object()
"""The cell of a field that the row does not have."""


class _Sentinel(Enum):
    UNCHANGED = "unchanged"


UNCHANGED: Final = _Sentinel.UNCHANGED
"""The cell of a field that the source omitted because it did not change. The column keeps its previous value."""


class RowLayout:
    """Assigns a cell to each field that the columns and the expressions read, and then to each of `extra_fields`."""

    def __init__(
        self,
        schema: DimensionSchema,
        extra_fields: Iterable[str] = (),
        is_placeholder: Callable[[Any], bool] = lambda value: value is UNCHANGED,
    ) -> None:
        self.columns = {index: column for index, column in enumerate(schema.columns) if column.is_read}
        """The columns that are read from the row, by column index."""
        self._plain_columns = {index: column for index, column in self.columns.items() if column.column.expr is None}
        self._inputs = {column.fields[0]: column for column in schema.fields.values()}
        self.extra_fields = list(extra_fields)
        column_fields = _list_fields(schema, self.columns.values())
        self.fields = list(dict.fromkeys([*column_fields, *self._inputs, *self.extra_fields]))
        self.cell_indexes = {field: index for index, field in enumerate(self.fields)}
        key_columns = (column for column in self.columns.values() if column.name in schema.business_key)
        self.key_fields = _list_fields(schema, key_columns)
        self.path_readers = {
            field: build_path_reader(field, MISSING, is_placeholder) for field in self.fields if "." in field
        }
        """The reader of each field that may be nested."""

    def extract_cells(self, record: Mapping[str, Any]) -> Cells:
        if self.path_readers:
            record = {**record, **{field: read_path(record) for field, read_path in self.path_readers.items()}}
        return tuple(map(record.get, self.fields, repeat(MISSING)))

    def extract_rows(self, columns: Mapping[str, Sequence[Any]], row_count: int) -> list[Cells]:
        """Return the cells of each row of a table that is given column by column."""
        if not self.path_readers.keys() <= columns.keys():
            rows = zip(*columns.values(), strict=True)
            return [self.extract_cells(dict(zip(columns, row, strict=True))) for row in rows]
        return list(zip(*(columns.get(field, [MISSING] * row_count) for field in self.fields), strict=True))

    def build_getter(self, fields: Iterable[str]) -> Callable[[Cells], Cells]:
        return build_cell_getter([self.cell_indexes[field] for field in fields])

    def find_column(self, field: str, *types: str) -> Column | None:
        """Return the first column or typed input that reads `field` and, if `types` are passed, has one of them."""
        readers = self._plain_columns.values()
        columns = [column.source_column for column in readers if field in (column.column.fields or [column.name])]
        if field in self._inputs and self._inputs[field].type != "string":
            columns.append(self._inputs[field])
        return next((column for column in columns if not types or column.type in types), None)

    def list_column_cells(self, *types: str) -> list[tuple[int, int]]:
        """Return the column index and cell index of each field read by a column of `types`, or by any column.

        Derived columns are excluded.
        """
        return [
            (column_index, self.cell_indexes[field])
            for column_index, column in self._plain_columns.items()
            if not types or column.source_column.type in types
            for field in column.column.fields or [column.name]
        ]

    def list_value_cells(self, *types: str) -> set[int]:
        """Return the index of each cell that a column or an expression reads as one of `types`, or at all."""
        inputs = (field for field, column in self._inputs.items() if not types or column.type in types)
        return {index for _, index in self.list_column_cells(*types)} | {self.cell_indexes[field] for field in inputs}


def get_source_fields(schema: DimensionSchema, schema_column: SchemaColumn) -> list[str]:
    """Return the alternative fields of a column, or the inputs of a derived one."""
    if (text := schema_column.column.expr) is not None:
        return [schema.fields[name].fields[0] for name in list_input_fields(text)]
    return schema_column.column.fields or [schema_column.name]


def _list_fields(schema: DimensionSchema, columns: Iterable[SchemaColumn]) -> list[str]:
    return list(dict.fromkeys(field for column in columns for field in get_source_fields(schema, column)))


def build_cell_getter(indexes: list[int]) -> Callable[[Cells], Cells]:
    """Build an `itemgetter` that returns a tuple for any number of `indexes`."""
    first = indexes[0] if indexes else 0
    if indexes == list(range(first, first + len(indexes))):
        return itemgetter(slice(first, first + len(indexes)))
    return itemgetter(*indexes)


def build_field_struct(fields: Sequence[tuple[Any, ...]]) -> type[Struct] | None:
    """Define a struct from `(name, type[, default])` tuples. Return None if msgspec rejects a name."""
    attributes: list[Any] = [(f"f{index}", *field[1:]) for index, field in enumerate(fields)]
    names = {f"f{index}": field[0] for index, field in enumerate(fields)}
    try:
        return defstruct("Row", attributes, rename=names, kw_only=True, gc=False)
    except ValueError:
        return None
