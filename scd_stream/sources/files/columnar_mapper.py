"""Reads a snapshot's ordinary rows a column at a time, which is several times faster than row by row.

A row with a bad value, a matching condition, or a null that `ColumnPolicy` restricts is left to `RecordReader`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import compress, repeat
from operator import add
from typing import Annotated, Any

import msgspec

from scd_stream.common.limits import MAX_KEY_BYTES, MAX_MESSAGE_BYTES
from scd_stream.config import DimensionSchema
from scd_stream.history.comparison import build_key_encoder
from scd_stream.model.observation import SNAPSHOT_ROW, Observation
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import UNCHANGED, Cells
from scd_stream.sources.column_mappers import CellMapper
from scd_stream.sources.column_policy import ColumnPolicy
from scd_stream.sources.files.field_reader import FieldBatch
from scd_stream.sources.nested_fields import list_parent_fields
from scd_stream.sources.record_reader import add_parent_fields, build_record_mapper, compute_ambiguous_mask
from scd_stream.sources.timestamp_extractor import TimestampExtractor
from scd_stream.sources.transforms import RowConditions
from scd_stream.values.converters import ConversionError
from scd_stream.values.scalars import MAX_INT, MIN_INT, to_decimal
from scd_stream.values.temporal import is_zero_date

ColumnCells = Sequence[Any]
_pack = msgspec.msgpack.Encoder().encode
_INTS = list[Annotated[int, msgspec.Meta(ge=MIN_INT, le=MAX_INT)]]


class ColumnarRowMapper:
    """`fields` are those that the table has, and `unchanged_mask` the columns that it leaves as they are."""

    def __init__(
        self,
        schema: DimensionSchema,
        fields: Collection[str],
        is_textual: bool,
        origin: str,
        as_of: int,
        unchanged_mask: int,
    ) -> None:
        source = schema.source
        self._origin, self._as_of, self._version, self._unchanged_mask = origin, as_of, schema.version, unchanged_mask
        row_mapper = build_record_mapper(schema)
        self._readers: list[_ColumnReader | None] = [None] * len(schema.columns)
        self._cell_mappers = {}
        """The mappers of the columns that need the whole row."""
        self._transformed_steps: list[tuple[int, CellMapper]] = []
        for column_index, policy in row_mapper.policies.items():
            if unchanged_mask >> column_index & 1:
                continue
            parents = [parent for field in policy.fields if field not in fields for parent in list_parent_fields(field)]
            if policy.is_transformed and not unchanged_mask:
                self._transformed_steps.append((column_index, row_mapper.value_mappers[column_index]))
            elif policy.is_transformed or any(parent in fields for parent in parents):
                self._cell_mappers[column_index] = row_mapper.cell_mappers[column_index]
            elif field := next((field for field in policy.fields if field in fields), None):
                self._readers[column_index] = _ColumnReader(field, policy, is_textual)
        self._ambiguous = compute_ambiguous_mask(schema, is_typed=not is_textual)
        self._encode_key = build_key_encoder(schema)
        self._layout = row_mapper.layout
        self._extract_source_time = (
            TimestampExtractor(source, row_mapper, as_of).extract_snapshot_row_time
            if source.time and any(field in fields for field in add_parent_fields([source.time]))
            else None
        )
        self._classify_row = RowConditions(schema, row_mapper).build_classifier(can_truncate=False)
        key_indexes = [schema.column_indexes[name] for name in schema.business_key]
        self._key_readers = {index: reader for index in key_indexes if (reader := self._readers[index])}
        has_plain_key = len(self._key_readers) == len(key_indexes)
        self.key_fields = list({reader.field for reader in self._key_readers.values() if has_plain_key})
        """The fields that `read_keys` needs. Empty if a business key column is derived, masked or nested."""

    def read_keys(self, batch: FieldBatch) -> list[bytes] | None:
        """Return each row's business key, or b"" for a row that needs `RecordReader`. None if a key is not Unicode."""
        fallback_indexes: set[int] = set()
        columns: list[Iterable[Any]] = [repeat(None)] * (max(self._key_readers) + 1)
        for column_index, reader in self._key_readers.items():
            columns[column_index] = reader.read(batch.cells[reader.field], fallback_indexes)
        try:
            keys = list(map(self._encode_key, zip(*columns, strict=False)))
        except UnicodeError:
            return None
        for index in fallback_indexes:
            keys[index] = b""
        return keys

    def read(self, batch: FieldBatch) -> list[Observation | None]:
        fallback_indexes: set[int] = set()
        count = len(batch.lines)
        nulls = [None] * count
        needs_rows = self._cell_mappers or self._transformed_steps or self._classify_row or self._extract_source_time
        cell_rows = self._layout.extract_rows(batch.cells, count) if needs_rows else []
        columns = [
            reader.read(batch.cells[reader.field], fallback_indexes) if reader else nulls for reader in self._readers
        ]
        for column_index, map_cell in self._cell_mappers.items():
            columns[column_index] = _map_rows(map_cell, cell_rows, fallback_indexes, repeat(self._as_of))
        if self._transformed_steps:
            extended_rows = list(map(add, cell_rows, zip(*columns, strict=True), strict=True))
            for column_index, map_cell in self._transformed_steps:
                columns[column_index] = _map_rows(map_cell, extended_rows, fallback_indexes, repeat(self._as_of))
        rows = list(zip(*columns, strict=True))
        try:
            business_keys = list(map(self._encode_key, rows))
            is_too_large = len(_pack(rows)) > MAX_MESSAGE_BYTES and max(map(len, map(_pack, rows))) > MAX_MESSAGE_BYTES
        except UnicodeError:
            is_too_large = True
        if is_too_large or max(map(len, business_keys)) > MAX_KEY_BYTES:
            return [None] * count
        source_times: Any = nulls
        if self._extract_source_time:
            source_times = map(self._extract_source_time, cell_rows)
        leading_fields = (
            business_keys,
            *map(repeat, (SNAPSHOT_ROW, self._as_of)),
            rows,
            nulls,
            repeat(self._origin),
            batch.lines,
        )
        observations: list[Observation | None] = list(
            map(
                Observation,
                *leading_fields,
                repeat(self._version),
                repeat(self._unchanged_mask),
                source_times,
                nulls,
                nulls,
                repeat(self._ambiguous),
            )
        )
        if self._classify_row:
            fallback_indexes.update(compress(range(count), _map_rows(self._classify_row, cell_rows, fallback_indexes)))
        for index in fallback_indexes:
            observations[index] = None
        return observations


def _map_rows(
    function: Callable[..., Any], cell_rows: list[Cells], fallback_indexes: set[int], *arguments: Iterable[Any]
) -> list[Any]:
    """Apply `function` to each row. A row for which it fails or returns UNCHANGED gets None, and is a fallback."""
    values: list[Any] = []
    results = map(function, cell_rows, *arguments, strict=False)
    while len(values) < len(cell_rows):
        try:
            values.extend(results)
        except DecodeError, UnicodeError:  # `values` keeps the results before the failure, and `map` resumes after it.
            values.append(UNCHANGED)
    if UNCHANGED in values:
        fallback_indexes.update(index for index, value in enumerate(values) if value is UNCHANGED)
        return [None if value is UNCHANGED else value for value in values]
    return values


class _ColumnReader:
    def __init__(self, field: str, policy: ColumnPolicy, is_textual: bool) -> None:
        self.field, self._policy = field, policy
        column, convert = policy.column, policy.convert
        self._convert_all: Callable[[ColumnCells], ColumnCells | None] | None = None
        if column.type == "string":
            self._convert_all = None if policy.checks_empty else partial(_check_texts, is_textual)
        elif column.type not in ("json", "bytes"):
            # A column has few distinct days. Typed cells are not cached, since 1 and True are one dict key.
            convert_cached = (
                lru_cache(maxsize=1 << 14)(convert) if is_textual and column.type in ("date", "bool") else convert
            )
            parse = None if column.format else (_TEXT_PARSERS if is_textual else _TYPED_PARSERS).get(column.type)
            self._convert_all = partial(_convert_cells, parse, convert_cached)

    def read(self, cells: ColumnCells, fallback_indexes: set[int]) -> ColumnCells:
        """Return the column's values, and add the index of each row that needs `RecordReader` to `fallback_indexes`."""
        if self._convert_all:
            non_null_cells = cells if all(cells) else [cell for cell in cells if cell is not None]
            if (len(non_null_cells) == len(cells) or self._policy.accepts_null) and (
                values := self._convert_all(non_null_cells)
            ) is not None:
                if values is non_null_cells:
                    return cells
                if len(non_null_cells) == len(cells):
                    return values
                remaining = iter(values)
                return [None if cell is None else next(remaining) for cell in cells]
        return [self._read_cell(index, cell, fallback_indexes) for index, cell in enumerate(cells)]

    def _read_cell(self, index: int, cell: Any, fallback_indexes: set[int]) -> Any:
        try:
            value = self._policy.resolve_cell(cell)
        except DecodeError, UnicodeError:
            value = UNCHANGED
        if value is UNCHANGED or (value is None and type(cell) is str and is_zero_date(cell)):
            fallback_indexes.add(index)
            return None
        return value


def _check_texts(is_textual: bool, cells: ColumnCells) -> ColumnCells | None:
    return cells if is_textual or set(map(type, cells)) == {str} else None


def _convert_cells(
    parse: Callable[[ColumnCells], ColumnCells | None] | None, convert: Callable[[Any], Any], cells: ColumnCells
) -> ColumnCells | None:
    if parse:
        with suppress(msgspec.MsgspecError, TypeError, UnicodeError):
            if values := parse(cells):
                return values
    with suppress(ConversionError, UnicodeError):
        if None not in (values := list(map(convert, cells))):
            return values
    return None


def _parse_json_numbers(decode: Callable[[str], list[Any]], cells: ColumnCells) -> ColumnCells | None:
    """Parse the whole column in one call, if every cell is a JSON number."""
    numbers = decode(f"[{','.join(cells)}]")
    return numbers if len(numbers) == len(cells) else None


def _normalize_negative_zeros(numbers: ColumnCells | None) -> ColumnCells | None:
    return numbers and (numbers if all(numbers) else [number + 0.0 for number in numbers])


def _check_canonical_timestamps(cells: ColumnCells) -> ColumnCells | None:
    """Return `cells` if they are all canonical UTC timestamps already."""
    in_utc = "".join(cells).count("Z") == len(cells)
    return cells if in_utc and msgspec.to_builtins(msgspec.convert(cells, list[datetime])) == list(cells) else None


def _parse_plain_decimals(cells: ColumnCells) -> ColumnCells | None:
    """Plain digits are canonical unless they end in a zero."""
    joined = ",".join(cells) + ","
    if _are_plain_decimals(joined) and joined.count(",") == len(cells):
        return [to_decimal(cell) if cell[-1] == "0" else cell for cell in cells]
    return None


_are_plain_decimals = re.compile(r"(?:-?+(?:0|[1-9][0-9]{0,99}+)(?:\.[0-9]{1,100}+)?+,)++").fullmatch
_parse_floats = partial(_parse_json_numbers, msgspec.json.Decoder(list[float]).decode)
_TEXT_PARSERS: dict[str, Callable[[ColumnCells], ColumnCells | None]] = {
    "int": partial(_parse_json_numbers, msgspec.json.Decoder(_INTS).decode),
    "float": lambda cells: _normalize_negative_zeros(_parse_floats(cells)),
    "decimal": _parse_plain_decimals,
    "timestamp": _check_canonical_timestamps,
}
_TYPED_PARSERS: dict[str, Callable[[ColumnCells], ColumnCells | None]] = {
    "int": partial(msgspec.convert, type=_INTS),
    "bool": partial(msgspec.convert, type=list[bool]),
}
