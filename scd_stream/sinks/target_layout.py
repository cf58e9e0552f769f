"""Converts row messages to comparable rows, the form in which the runner and a sink exchange rows."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from scd_stream.common.timestamps import format_timestamp, to_micros
from scd_stream.config import DimensionSchema
from scd_stream.model.published_columns import get_column_types
from scd_stream.values.converters import Converter

ComparableRow = tuple[Any, ...]
"""The canonical values that the table must return for a row, in the order of `TargetLayout.names`. JSON is text."""
CONVERSION_BATCH_ROWS = 500
"""A batch of this size stays in the CPU cache while its columns are converted."""


class TargetLayout:
    """The published columns of the last of `schemas`. The surrogate key is first.

    `normalizers` has a function for each column that the table stores in another form than the canonical one,
    such as a timestamp as local time. It maps a non-null value to the value that the table returns.
    """

    def __init__(self, schemas: list[DimensionSchema], normalizers: Mapping[str, Converter | None]) -> None:
        self.schema = schemas[-1]
        self.names = list(get_column_types(self.schema))
        self._normalizers = [normalizers.get(name) for name in self.names]
        self._former_names = get_former_names(schemas)
        self._get_values = itemgetter(*self.names)
        self.is_current = self._build_current_predicate()

    def to_comparable_rows(self, messages: Sequence[Mapping[str, Any]]) -> list[ComparableRow]:
        try:
            rows = list(map(self._get_values, messages))
        except KeyError:  # A message was published under an earlier schema version.
            rows = [tuple(self._find_value(message, name) for name in self.names) for message in messages]
        return convert_columns(rows, self._normalizers)

    def _find_value(self, message: Mapping[str, Any], name: str) -> Any:
        return next((message[alias] for alias in (name, *self._former_names.get(name, ())) if alias in message), None)

    def _build_current_predicate(self) -> Callable[[ComparableRow], bool]:
        table, open_end = self.schema.table, self.schema.history.open_end
        value: Any
        if table.is_current:
            name, value = table.is_current, table.current_values[0]
        elif table.valid_to:
            name, value = table.valid_to, open_end and format_timestamp(to_micros(open_end))
        else:
            return lambda row: False
        index = self.names.index(name)
        normalize = self._normalizers[index]
        current_value = normalize(value) if normalize and value is not None else value
        return lambda row: bool(row[index] == current_value)


def convert_columns(rows: list[tuple[Any, ...]], converters: list[Converter | None]) -> list[tuple[Any, ...]]:
    """Apply `converters[i]` to the non-null values of column `i`."""
    if not rows or not any(converters):
        return rows
    columns = [
        [None if value is None else convert(value) for value in values] if convert else values
        for convert, values in zip(converters, zip(*rows, strict=True), strict=True)
    ]
    return list(zip(*columns, strict=True))


def get_former_names(schemas: list[DimensionSchema]) -> dict[str, list[str]]:
    """Return the earlier names of each column that `[table]` configures, newest first."""
    current_columns = get_column_types(schemas[-1])
    earlier_names = [schema.table.get_column_names() for schema in reversed(schemas[:-1])]
    return {
        name: [names[role] for names in earlier_names if role in names and names[role] not in current_columns]
        for role, name in schemas[-1].table.get_column_names().items()
    }
