"""Finds the members whose values an invalid input holds, even if no decoder can read it, as with truncated JSON."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from typing import Any

from scd_stream.config import Config, DimensionSchema
from scd_stream.config.joins import build_table_config
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.schema.versions import build_schema
from scd_stream.sources.cells import RowLayout
from scd_stream.sources.masking import bind_hash_key
from scd_stream.sources.registry import get_source_format
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.values.json import JSON_ERRORS, parse_json

_MAX_CANDIDATES = 256
_JSON_SCALAR = rb'"(?:[^"\\]|\\.){0,2048}"|[-+.\w]{1,64}'


class KeySearch:
    def __init__(self, config: Config, join: str | None = None) -> None:
        """With `join`, it reads the input of that child table, whose keys are business keys."""
        self._config, self._join = config, join

    @cached_property
    def _schema(self) -> DimensionSchema:
        """The business key cannot change, so the config's own schema gives the same keys as the stored ones."""
        config = build_table_config(self._config, self._join) if self._join else self._config
        return bind_hash_key(config, build_schema(config))

    @cached_property
    def _row_mapper(self) -> RowMapper:
        schema = self._schema
        return RowMapper(
            schema, RowLayout(schema), get_source_format(schema.source.format).build_decoders(None, schema.source)
        )

    @cached_property
    def _patterns(self) -> list[re.Pattern[bytes]]:
        return [_compile_pattern(self._schema, field) for field in self._row_mapper.layout.key_fields]

    def list_keys(self, business_key: bytes | None, raw: bytes | None, raw_key: bytes | None) -> list[bytes]:
        """Return the business keys in an invalid input. `business_key` is the one that its decoder has read."""
        rows: Iterable[Any] = ()
        if (raw or raw_key) and (not self._join or self._join in self._config.joins):
            rows = self._unwrap_rows(raw) if business_key else self._search_rows((raw or b"") + b" " + (raw_key or b""))
        keys = (self._row_mapper.try_extract_business_key(self._row_mapper.layout.extract_cells(row)) for row in rows)
        return list(filter(None, (business_key, *keys)))

    def _unwrap_rows(self, raw: bytes | None) -> list[Any]:
        """Return the rows of a message that may have those of several members."""
        source_format = self._config.source.format
        if self._join:
            source_format = self._config.joins[self._join].format or source_format
        if not (raw and FORMAT_TRAITS[source_format].mixes_members):
            return []
        try:
            record = parse_json(raw)
        except JSON_ERRORS:
            return []
        unwrapped = get_source_format(source_format).unwrap_record(record) if type(record) is dict else None
        return [row for row in (*unwrapped.rows, *unwrapped.deleted_rows) if type(row) is dict] if unwrapped else []

    def _search_rows(self, text: bytes) -> Iterable[dict[str, Any]]:
        """Combine the values of the key fields in `text`, at any depth, in order of appearance."""
        candidates = islice(product(*(_find_values(pattern, text) for pattern in self._patterns)), _MAX_CANDIDATES)
        return (dict(zip(self._row_mapper.layout.key_fields, values, strict=True)) for values in candidates)


def _compile_pattern(schema: DimensionSchema, field: str) -> re.Pattern[bytes]:
    """A rejected row of a snapshot or an import has the column's name instead of the field's."""
    columns = (each for each in schema.columns if each.name in schema.business_key and field in each.column.fields)
    names = {field, field.rpartition(".")[2], *(schema_column.name for schema_column in columns)}
    return re.compile(rb'"(?:%b)"\s*:\s*(%b)' % (b"|".join(re.escape(name.encode()) for name in names), _JSON_SCALAR))


def _find_values(pattern: re.Pattern[bytes], text: bytes) -> list[Any]:
    values = []
    for literal in islice(dict.fromkeys(pattern.findall(text)), _MAX_CANDIDATES):
        with suppress(*JSON_ERRORS):
            values.append(parse_json(literal))
    return values
