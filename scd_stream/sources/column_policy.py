"""What a null, empty, missing or unchanged cell means for a column. Every mapper derives its rules from here."""

from typing import Any

from scd_stream.config import DimensionSchema
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.serializers.message import WRONG_ENCODING, DecodeError
from scd_stream.sources.cells import MISSING, UNCHANGED, get_source_fields
from scd_stream.values.converters import ConversionError, Converter, build_converter, is_empty
from scd_stream.values.scalars import WrongEncodingError


class ColumnPolicy:
    def __init__(self, schema: DimensionSchema, schema_column: SchemaColumn, *, is_input: bool = False) -> None:
        """With `is_input`, `schema_column` stands for a field that an expression reads."""
        self.name, self.column, self._added_at = schema_column.name, schema_column.source_column, schema_column.added_at
        self.fields = get_source_fields(schema, schema_column)
        self.is_key = self.name in schema.business_key and not is_input
        self.is_transformed = self.column.expr is not None or self.column.mask is not None
        self.accepts_null = not self.is_key and self.column.on_null == "null"
        """A null cell is a null value. Otherwise it is invalid, or keeps the previous value."""
        self.checks_empty = self.column.empty_is_null and not self.accepts_null
        """Empty text is subject to the rule for null, so it cannot be passed through."""
        self.convert = build_converter(self.column, schema.source.timezone)

    def is_required(self, time: int | None) -> bool:
        """Return whether a row dated `time` must have the field. None stands for a time before any migration."""
        predates_column = self._added_at is not None and (time is None or time <= self._added_at)
        return self.is_key or (self.column.on_missing == "invalid" and not predates_column)

    def resolve_cell(self, cell: Any, decode: Converter | None = None, time: int | None = None) -> Any:
        """Return the canonical value of `cell`, None or UNCHANGED. Raises DecodeError if the column rejects it."""
        if cell is MISSING or (cell is UNCHANGED and self.is_key):
            return self.resolve_missing(time, self.fields)
        if cell is UNCHANGED:
            return UNCHANGED
        try:
            value = decode(cell) if decode and cell is not None else cell
            is_null = value is None or (self.checks_empty and is_empty(value, self.column))
            value = None if is_null else self.convert(value)
        except ConversionError as error:
            reason = WRONG_ENCODING if isinstance(error, WrongEncodingError) else "wrong_type"
            raise DecodeError(reason, f"{self.name}: {error}", self.name) from None
        return self._resolve_null() if value is None else value

    def resolve_missing(self, time: int | None, fields: list[str]) -> Any:
        if not self.is_required(time):
            return None if self.column.on_missing == "null" else UNCHANGED
        problem = f"{self.name}: the field {' or '.join(map(repr, fields))} is missing."
        if self.is_key:
            raise DecodeError("missing_key", f"{problem} The business key needs it: send it, or fix `from`.", self.name)
        remedy = f"Send it, or set the column's `{'from' if self.column.expr is None else 'expr'}` or `on_missing`."
        raise DecodeError("missing_field", f"{problem} {remedy}", self.name)

    def _resolve_null(self) -> Any:
        if self.accepts_null:
            return None
        if self.is_key:
            raise DecodeError("null_key", f"{self.name}: the business key is null. Fix the source row.", self.name)
        if self.column.on_null == "invalid":
            message = f"{self.name}: the value is null. Fix the source row, or change `on_null`."
            raise DecodeError("null_value", message, self.name)
        return UNCHANGED
