"""Reads an existing dimension table for `import`. It is the inverse of `RowEncoder`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from scd_stream.common.formula_escape import unescape_formulas
from scd_stream.common.timestamps import to_micros
from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.base import DAY
from scd_stream.config.columns import Flag
from scd_stream.history.granularity import build_unit_shifter
from scd_stream.model.member_state import IMPORTED_FLAG, INFERRED_FLAG, AuditValues, Row
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.model.published_columns import get_column_types
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import Record
from scd_stream.sources.files.columnar_mapper import ColumnarRowMapper
from scd_stream.sources.files.field_reader import FieldBatch, FieldReader
from scd_stream.sources.files.file_stream import FileStream
from scd_stream.sources.files.header import RequiredColumn
from scd_stream.sources.files.json_lines import read_records
from scd_stream.sources.files.open_file import RecordStream, read_table, translate_read_errors
from scd_stream.sources.files.tabular_file import TabularFile, build_tabular_file
from scd_stream.sources.record_reader import RecordReader, try_encode_record
from scd_stream.values.converters import ConversionError, Converter, build_converter
from scd_stream.values.json import format_canonical_json
from scd_stream.values.scalars import to_bool, to_int, truncate_repr
from scd_stream.values.temporal import build_timestamp_parser

_REQUIRED_ROLES = ("surrogate_key", "valid_from", "valid_to", "is_current")
_AUDIT_ROLES = ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")


class ImportRow(Struct, gc=False):
    business_key: bytes
    row: Row
    """It starts at 0 if the table has no start column."""
    current: bool | None
    """The current flag, or None if it is null or the table has none."""
    line: int


class InvalidRow(InvalidInput):
    """A row that cannot be imported, but whose surrogate key is readable."""

    key: int | None = None


def read_import_file(
    config: Config, schema: DimensionSchema, path: Path | str, *, now: int, null_rows_inferred: bool = False
) -> RecordStream[ImportRow | InvalidInput]:
    with translate_read_errors(FileStream(path)) as stream:
        reader = _ImportReader(config, schema, stream.name, now, null_rows_inferred)
        if stream.format == "jsonl":
            return RecordStream(
                stream.name,
                read_records(stream, config, reader.read_json, reader.columns),
                stream.get_read_fraction,
                stream.close,
            )
        table = read_table(stream, config.files, reader.required_columns, reader.columns)
        return RecordStream(stream.name, reader.read_table(table), table.get_read_fraction, stream.close)


def read_import_records(
    config: Config,
    schema: DimensionSchema,
    name: str,
    columns: list[str],
    rows: Iterable[Sequence[Any]],
    *,
    now: int,
    null_rows_inferred: bool = False,
) -> RecordStream[ImportRow | InvalidInput]:
    """Read the rows of a database table."""
    reader = _ImportReader(config, schema, name, now, null_rows_inferred)
    return RecordStream(name, reader.read_table(build_tabular_file(name, columns, rows)))


class _ImportReader:
    def __init__(
        self, config: Config, schema: DimensionSchema, origin: str, now: int, null_rows_inferred: bool
    ) -> None:
        table, history = schema.table, schema.history
        self._files, self._origin, self._metadata_names = config.files, origin, table.get_column_names()
        published = _build_published_schema(schema)
        self._record_reader = RecordReader(config, published, as_of=now)
        self._create_columnar_mapper = partial(ColumnarRowMapper, published, origin=origin, as_of=now, unchanged_mask=0)
        data_columns = {
            name: schema.columns[column_index].column for name, column_index in schema.column_indexes.items()
        }
        types = get_column_types(schema)
        self.columns = {
            name: Column.model_validate({"type": types[name]}) for name in self._metadata_names.values()
        } | data_columns
        self.required_columns = [
            RequiredColumn(
                [name], "Add it: `import` uses the names in [columns], not `from`.", name in schema.business_key
            )
            for name in data_columns
        ]
        self.required_columns += [
            RequiredColumn(
                [name], f"Name the table's own column in table.{role}" + (", or set that to false." if index else ".")
            )
            for index, role in enumerate(_REQUIRED_ROLES)
            if (name := self._metadata_names.get(role))
        ]
        self._required_names = {required_column.names[0] for required_column in self.required_columns}
        self._json_names = [name for name, column in data_columns.items() if column.type == "json"]
        self._text_names = [name for name, column in self.columns.items() if column.type in ("string", "json", "bytes")]
        attribute_indexes = [
            column_index for name, column_index in schema.column_indexes.items() if name not in schema.business_key
        ]
        self._null_if_inferred = attribute_indexes if null_rows_inferred else []
        self._has_audit_columns = table.has_audit_columns
        self._open_end = None if history.open_end is None else to_micros(history.open_end)
        self._far_future = now + 365 * DAY
        self._to_exclusive = build_unit_shifter(history, 1) if history.end == "inclusive" else None
        parse_timestamp = build_timestamp_parser(history.timezone)
        by_role: dict[str, Converter] = {
            "surrogate_key": to_int,
            "is_current": _build_flag_converter(table.current_values, "table.current_values"),
            "is_inferred": _build_flag_converter(table.inferred_values, "table.inferred_values"),
            "version": to_int,
            "reason": build_converter(Column(), history.timezone),
        }
        self._metadata_converters = [
            (role, name, by_role.get(role, lambda value: to_micros(parse_timestamp(value))))
            for role, name in self._metadata_names.items()
        ]

    def read_table(self, table: TabularFile) -> Iterable[ImportRow | InvalidInput]:
        fields = FieldReader(table, self._files, self.columns, self.required_columns)
        is_escaped = fields.is_textual and self._files.escape_formulas
        read_batch = partial(
            self._read_batch, self._create_columnar_mapper(fields.column_indexes, fields.is_textual), is_escaped
        )
        return fields.read_rows(self._read_escaped_row if is_escaped else self._read_row, read_batch)

    def read_json(self, record: Record, line: int) -> ImportRow | InvalidInput:
        for required_column in () if record.keys() >= self._required_names else self.required_columns:
            if (name := required_column.names[0]) not in record:
                missing = DecodeError("missing_field", f"the field {name!r} is missing. {required_column.remedy}", name)
                missing.business_key = self._record_reader.read_imported_row(record, self._origin, line).business_key
                return self._attach_surrogate_key(missing.to_invalid_input(self._origin, line, None), record)
        for name in self._json_names:
            if type(record[name]) is str:  # Here "1" is a JSON string, not the text of a number.
                record[name] = format_canonical_json(record[name])
        return self._read_row(record, line)

    def _read_batch(
        self, columnar_mapper: ColumnarRowMapper, is_escaped: bool, batch: FieldBatch
    ) -> list[ImportRow | None]:
        """Convert column by column. Return None for each row that needs `_read_row`."""
        cells = batch.cells
        if is_escaped:
            cells = cells | {name: unescape_formulas(cells[name]) for name in self._text_names if name in cells}
        names = [name for name in self._metadata_names.values() if name in cells]
        records = map(dict, map(zip, repeat(names), zip(*map(cells.__getitem__, names), strict=True)))
        rows: list[ImportRow | None] = []
        for observation, record in zip(columnar_mapper.read(FieldBatch(batch.lines, cells)), records, strict=True):
            try:
                rows.append(self._build_row(observation, record) if observation else None)
            except DecodeError:
                rows.append(None)
        return rows

    def _read_escaped_row(self, record: Record, line: int) -> ImportRow | InvalidInput:
        names = [name for name in self._text_names if name in record]
        record.update(zip(names, unescape_formulas([record[name] for name in names]), strict=True))
        return self._read_row(record, line)

    def _read_row(self, record: Record, line: int) -> ImportRow | InvalidInput:
        observation = self._record_reader.read_imported_row(record, self._origin, line)
        if isinstance(observation, InvalidInput):
            return self._attach_surrogate_key(observation, record)
        try:
            return self._build_row(observation, record)
        except DecodeError as error:
            error.business_key = observation.business_key
            return self._attach_surrogate_key(
                error.to_invalid_input(self._origin, line, try_encode_record(record)), record
            )

    def _build_row(self, observation: Observation, record: Record) -> ImportRow:
        by_role = self._read_metadata(record)
        is_all_null = self._null_if_inferred and all(
            observation.values[column_index] is None for column_index in self._null_if_inferred
        )
        flags = IMPORTED_FLAG | INFERRED_FLAG if is_all_null or by_role.get("is_inferred") else IMPORTED_FLAG
        audit = AuditValues(*map(by_role.get, _AUDIT_ROLES)) if self._has_audit_columns else None
        start, end = by_role.get("valid_from", 0), self._to_exclusive_end(by_role.get("valid_to"))
        row = Row(by_role["surrogate_key"], start, end, observation.values, flags, 0, audit)
        return ImportRow(observation.business_key, row, by_role.get("is_current"), observation.offset)

    def _read_metadata(self, record: Record) -> dict[str, Any]:
        by_role = {}
        for role, name, convert in self._metadata_converters:
            if (value := record.get(name)) is not None:
                try:
                    by_role[role] = convert(value)
                except ConversionError as error:
                    raise DecodeError("wrong_type", f"{name}: {error}", name) from None
            elif role in ("surrogate_key", "valid_from"):
                raise DecodeError("null_value", f"{name}: it is null. Set it in every row.", name)
        return by_role

    def _to_exclusive_end(self, end: int | None) -> int | None:
        if end is None or end == self._open_end or end > self._far_future:
            return None
        return self._to_exclusive(end) if self._to_exclusive else end

    def _attach_surrogate_key(self, invalid: InvalidInput, record: Record) -> InvalidInput:
        try:
            return InvalidRow(**asdict(invalid), key=to_int(record.get(self._metadata_names["surrogate_key"])))
        except ConversionError:
            return invalid


def _build_published_schema(schema: DimensionSchema) -> DimensionSchema:
    """Return `schema` without mappings, transforms and null policies, so that published values read back unchanged."""
    identity_settings: dict[str, Any] = {
        "fields": [],
        "on_null": "null",
        "on_missing": "invalid",
        "expr": None,
        "mask": None,
        "join": None,
    }
    columns = [
        schema_column.model_copy(
            update={
                "column": schema_column.column.model_copy(update=identity_settings),
                "unmasked": None,
                "is_join_key": False,
            }
        )
        for schema_column in schema.columns
    ]
    source = schema.source.model_copy(update={"time": None, "filter": None, "skip_when": None, "delete_when": {}})
    return schema.model_copy(update={"columns": columns, "source": source, "fields": {}, "hash_key_fingerprint": None})


def _build_flag_converter(values: tuple[Flag, Flag], setting: str) -> Callable[[Any], bool]:
    def normalize(value: Any) -> Any:
        if isinstance(values[0], bool):
            return to_bool(value)
        if isinstance(values[0], int):
            return int(value) if isinstance(value, bool) else to_int(value)
        return str(value).strip().casefold()

    flag_by_value = {normalize(values[0]): True, normalize(values[1]): False}
    cache: dict[str, bool] = {}

    def read(value: Any) -> bool:
        try:
            if type(value) is not str or len(cache) > 100:
                return flag_by_value[normalize(value)]
            if value not in cache:
                cache[value] = flag_by_value[normalize(value)]
            return cache[value]
        except ConversionError, KeyError:
            problem = f"{truncate_repr(value)} is neither {values[0]!r} nor {values[1]!r}"
            raise ConversionError(f"{problem}. Fix it, or set {setting}.") from None

    return read
