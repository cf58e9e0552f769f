"""Builds a schema version from a config and the previous version."""

from functools import partial
from typing import Any

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.config.expressions import resolve_input_fields
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_key_encoder
from scd_stream.schema.joins import JoinSchemaBuilder
from scd_stream.sources.masking import compute_key_fingerprint
from scd_stream.values.converters import ConversionError, build_converter


def build_schema(config: Config, previous: DimensionSchema | None = None, now: int | None = None) -> DimensionSchema:
    """Return the version after `previous`. `now` becomes the `added_at` of new columns."""
    columns = {name: _build_stored_column(config, name, column) for name, column in config.columns.items()}
    schema_columns = [
        schema_column.model_copy(update={"dropped": True})
        if schema_column.dropped or schema_column.name not in columns
        else columns.pop(schema_column.name).model_copy(update={"added_at": schema_column.added_at})
        for schema_column in (previous.columns if previous else [])
    ]
    schema_columns += [column.model_copy(update={"added_at": now if previous else None}) for column in columns.values()]
    schema = DimensionSchema(
        number=previous.version + 1 if previous else 1,
        business_key=config.business_key,
        shards=config.shards,
        slots=schema_columns,
        source=config.source.model_copy(update={"topics": [], "max_invalid": 1.0, "hash_key": None}),
        history=config.history,
        table=config.table,
        keys=config.keys,
        margin=config.snapshot.margin,
        special=(previous.special if previous else {}),
        fields=resolve_input_fields(config),
        hash_key_fingerprint=compute_key_fingerprint(config),
    )
    if config.joins or (previous and previous.joins):
        builder = JoinSchemaBuilder(config, partial(build_schema, now=now), partial(_build_stored_column, config))
        schema = builder.add_joins(schema, previous.joins if previous else {}, now if previous else None)
    # The JSON round trip gives exactly the value that another worker reads.
    return DimensionSchema.model_validate_json(_add_special_members(config, schema).to_json())


def relax_until_cutover(schema: DimensionSchema, cutover: int | None) -> DimensionSchema:
    """Return a schema for decoding, in which events up to `cutover` may lack any column."""
    if cutover is None:
        return schema
    schema_columns = [
        schema_column.model_copy(
            update={"added_at": cutover if schema_column.added_at is None else max(cutover, schema_column.added_at)}
        )
        for schema_column in schema.columns
    ]
    return schema.model_copy(update={"columns": schema_columns})


def _build_stored_column(config: Config, name: str, column: Column) -> SchemaColumn:
    column = column.model_copy(update={"on_change": "ignore"})
    published = column.model_copy(update={"type": "string"}) if column.mask else column
    inferred = {"inferred": _canonicalize_value(config, published, column.inferred, f"columns.{name}.inferred")}
    unmasked = column.model_copy(update=inferred) if column.mask else None
    return SchemaColumn(name=name, column=published.model_copy(update=inferred), unmasked=unmasked)


def _canonicalize_value(config: Config, column: Column, value: Any, setting: str) -> Any:
    try:
        return None if value is None else build_converter(column, config.source.timezone)(value)
    except ConversionError as error:
        raise UsageError(f"{setting}: {error}") from None


def _add_special_members(config: Config, schema: DimensionSchema) -> DimensionSchema:
    """A special member that the config no longer lists is kept, because its key was published."""
    members: dict[int, list[Any]] = {}
    for key, fields in _read_special_members(config):
        if key in members:
            raise UsageError(f"special: two members have the surrogate key {key}. Give each its own.")
        members[key] = [
            None
            if schema_column.dropped
            else _canonicalize_value(
                config, schema_column.column, fields.get(schema_column.name), f"special {key}, {schema_column.name}"
            )
            for schema_column in schema.columns
        ]
    column_count = len(schema.columns)
    special = {key: values + [None] * (column_count - len(values)) for key, values in schema.special.items()} | members
    encode_key = build_key_encoder(schema)
    keys_by_business_key: dict[bytes, int] = {}
    for key, values in special.items():
        if (other_key := keys_by_business_key.setdefault(encode_key(tuple(values)), key)) != key:
            raise UsageError(f"special: the members {other_key} and {key} have one business key. Give each its own.")
    for name, fact in config.facts.items():
        if fact.unknown is not None and fact.unknown not in special:
            raise UsageError(f"facts.{name}.unknown: {fact.unknown} is no special member's key. Add a [[special]].")
    return schema.model_copy(update={"special": special})


def _read_special_members(config: Config) -> list[tuple[int, dict[str, Any]]]:
    members = []
    for special in config.special:
        if special.surrogate_key is not None:
            members.append((special.surrogate_key, special.values))
        elif special.file:
            from scd_stream.sources.readers import read_special_members  # Table files are slow to import.

            members += read_special_members(config, special.file)
    return members
