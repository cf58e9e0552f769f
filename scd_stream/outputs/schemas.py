"""The Avro schema and the JSON Schema of each output, and the JSON Schema of the config."""

import json
import re
from typing import Any, Final, NamedTuple

from msgspec import inspect

from scd_stream.config import Config, DimensionSchema
from scd_stream.config.outputs import OUTPUTS
from scd_stream.model.reports import RECORDS
from scd_stream.outputs.row_encoder import RowEncoder

JsonObject = dict[str, Any]
_JSON_SCHEMA_DIALECT: Final = "https://json-schema.org/draft/2020-12/schema"


class _Field(NamedTuple):
    name: str
    type: str
    nullable: bool = False
    optional: bool = False
    """Whether a JSON message can omit the field."""


_MESSAGE_FIELDS = [
    _Field("_output", "string"),
    _Field("_reason", "string"),
    _Field("_changed", "names"),
    _Field("_shard", "int"),
    _Field("_seq", "int", optional=True),
    _Field("_last", "bool"),
    _Field("_previous_from", "timestamp", optional=True),
    _Field("_previous_to", "timestamp", nullable=True, optional=True),
    _Field("_removed", "bool", optional=True),
]
_AVRO_TYPES: dict[str, Any] = {
    "string": "string",
    "int": "long",
    "float": "double",
    "decimal": "string",  # Avro's decimal has a fixed scale, but the scale of a column's values can vary.
    "bool": "boolean",
    "date": {"type": "int", "logicalType": "date"},
    "timestamp": {"type": "long", "logicalType": "timestamp-micros"},
    "uuid": {"type": "string", "logicalType": "uuid"},
    "bytes": "bytes",
    "json": "string",
    "names": {"type": "array", "items": "string"},
    "counts": {"type": "map", "values": "long"},
}
_JSON_TYPES: dict[str, JsonObject] = {
    "string": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]},
    "decimal": {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"},
    "bool": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "timestamp": {"type": "string", "format": "date-time"},
    "uuid": {"type": "string", "format": "uuid"},
    "bytes": {"type": "string", "contentEncoding": "base64"},
    "json": {},
    "names": {"type": "array", "items": {"type": "string"}},
    "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
}
_RECORD_TYPES: dict[type, str] = {
    inspect.StrType: "string",
    inspect.IntType: "int",
    inspect.BytesType: "bytes",
    inspect.DateTimeType: "timestamp",
    inspect.DictType: "counts",
}


def build_avro_schema(config: Config, schema: DimensionSchema, output: str) -> JsonObject:
    """Make every column nullable with a default, so that adding or dropping one is fully compatible."""
    fields = _list_fields(config, schema, output)
    field_names = {field.name for field in fields}
    avro_fields = []
    for field in fields:
        name = _escape_avro_name(field.name)
        while name != field.name and name in field_names:
            name += "_"
        avro_field: JsonObject = {"name": name, "type": _AVRO_TYPES[field.type]}
        if field.nullable or field.optional:
            avro_field |= {"type": ["null", avro_field["type"]], "default": None}
        if name != field.name:
            avro_field["scd.column"] = field.name
        if field.type in ("decimal", "json"):
            avro_field["scd.type"] = field.type
        avro_fields.append(avro_field)
    namespace = f"scd_stream.{_escape_avro_name(config.name)}"
    return {"type": "record", "name": _get_record_name(config, output), "namespace": namespace, "fields": avro_fields}


def build_json_schema(config: Config, schema: DimensionSchema, output: str) -> JsonObject:
    """Allow additional properties, since a migration can add columns."""
    fields = _list_fields(config, schema, output)
    return {
        "$schema": _JSON_SCHEMA_DIALECT,
        "title": f"{config.name}.{output}",
        "type": "object",
        "properties": {field.name: _get_json_type(field) for field in fields},
        "required": [field.name for field in fields if not field.optional],
    }


def build_config_schema() -> JsonObject:
    """Build the schema for editors, in which a secret may be written as `{ env = "NAME" }` or `{ file = "path" }`."""
    schema = Config.model_json_schema(by_alias=True)
    secret = {"type": "object", "properties": {"env": {"type": "string"}, "file": {"type": "string"}}}
    for section in ("Target", "Snapshot"):
        settings = schema["$defs"][section]["properties"]
        for name, setting in settings.items():
            settings[name] = {"description": setting["description"], "anyOf": [setting, secret]}
    history = schema["$defs"]["History"]["properties"]
    for name in ("first_start", "open_end"):  # A date without a time is valid.
        history[name] = {"description": history[name]["description"], "type": "string"}
    for section in ("kafka", "registry"):  # Their dotted names nest unless they are quoted.
        schema["properties"][section] = {"type": "object", "description": schema["properties"][section]["description"]}
    return {"$schema": _JSON_SCHEMA_DIALECT} | schema


def build_schema_files(config: Config, dimension_schema: DimensionSchema) -> dict[str, str]:
    """Return the text of every schema by file name."""
    schemas = {}
    for output in OUTPUTS:
        schemas[f"{output}.schema.json"] = build_json_schema(config, dimension_schema, output)
        schemas[f"{output}.avsc"] = build_avro_schema(config, dimension_schema, output)
    schemas["config.schema.json"] = build_config_schema()
    return {name: json.dumps(schema, indent=2, ensure_ascii=False) + "\n" for name, schema in schemas.items()}


def list_enabled_outputs(config: Config) -> list[str]:
    return [output for output in OUTPUTS if config.outputs[output].enabled]


def _list_fields(config: Config, schema: DimensionSchema, output: str) -> list[_Field]:
    if output in RECORDS:
        record = inspect.type_info(RECORDS[output])
        assert isinstance(record, inspect.StructType)
        return [_Field("_output", "string"), *map(_convert_record_field, record.fields)]
    types = RowEncoder(schema, config.outputs[output].columns).types
    key = schema.table.surrogate_key
    return [_Field(name, column_type, nullable=name != key) for name, column_type in types.items()] + _MESSAGE_FIELDS


def _convert_record_field(field: inspect.Field) -> _Field:
    if isinstance(field.type, inspect.UnionType):
        return _Field(
            field.encode_name, _RECORD_TYPES[type(field.type.types[0])], nullable=True, optional=not field.required
        )
    return _Field(field.encode_name, _RECORD_TYPES[type(field.type)])


def _get_json_type(field: _Field) -> JsonObject:
    json_type = _JSON_TYPES[field.type]
    if not field.nullable or not json_type:
        return json_type
    if "anyOf" in json_type:
        return {"anyOf": [*json_type["anyOf"], {"type": "null"}]}
    return json_type | {"type": [json_type["type"], "null"]}


def _get_record_name(config: Config, output: str) -> str:
    if output in RECORDS:
        return output.title()
    return "Row" if config.outputs[output].columns is None else f"{output.title().replace('_', '')}Row"


def _escape_avro_name(name: str) -> str:
    """Escape `name`. An Avro name has only ASCII letters, digits and underscores, and no leading digit."""
    return re.sub(r"^[0-9]|[^A-Za-z0-9_]", lambda match: f"_x{ord(match[0]):X}_", name)
