"""Avro output messages in the Confluent wire format: a zero byte, the 4-byte schema ID, then the record."""

import json
from io import BytesIO
from typing import Any

import msgspec
from fastavro import parse_schema, schemaless_writer

from scd_stream.config import Config, DimensionSchema
from scd_stream.outputs.avro_row_encoder import build_avro_change_encoder
from scd_stream.outputs.row_encoder import ChangeEncoder
from scd_stream.outputs.schemas import build_avro_schema, list_enabled_outputs
from scd_stream.serializers.avro_deserializer import AvroDeserializer
from scd_stream.serializers.message import DecodeError
from scd_stream.serializers.schema_registry import SchemaRegistry
from scd_stream.values.json import parse_json
from scd_stream.values.scalars import to_float


class AvroEncoder:
    def __init__(self, config: Config, dimension_schema: DimensionSchema) -> None:
        self._dimension_schema, registry = dimension_schema, SchemaRegistry(config)
        self._schemas = {
            output: build_avro_schema(config, dimension_schema, output) for output in list_enabled_outputs(config)
        }
        self._writers: dict[str, tuple[bytes, Any]] = {}
        for output, schema in self._schemas.items():
            schema_id = registry.register(self._get_subject(config, output), json.dumps(schema))
            self._writers[output] = b"\0" + schema_id.to_bytes(4), parse_schema(schema)

    def encode(self, output: str, record: dict[str, Any]) -> bytes:
        prefix, schema = self._writers[output]
        body = BytesIO()
        schemaless_writer(body, schema, record)
        return prefix + body.getvalue()

    def build_change_encoder(self, output: str, columns: list[str] | None) -> ChangeEncoder:
        return build_avro_change_encoder(self._dimension_schema, columns, self._writers[output][0])

    def _get_subject(self, config: Config, output: str) -> str:
        """Apply TopicNameStrategy, or TopicRecordNameStrategy if the topic has several record types."""
        topic, schema = config.get_output_topic(output), self._schemas[output]
        records = {other["name"] for name, other in self._schemas.items() if config.get_output_topic(name) == topic}
        return f"{topic}-value" if len(records) == 1 else f"{topic}-{schema['namespace']}.{schema['name']}"


class AvroDecoder:
    """Decodes an Avro output message to the same dict as its JSON equivalent."""

    def __init__(self, config: Config) -> None:
        self._deserializer = AvroDeserializer(config)

    def decode(self, data: bytes, json_as_text: bool) -> dict[str, Any]:
        try:
            _, record = self._deserializer.deserialize(data)
        except DecodeError as error:
            raise ValueError(f"A message cannot be read: {error.message}") from None
        if type(record) is not dict:
            raise ValueError("A message must be an Avro record.")
        record = msgspec.to_builtins(record)
        message = {}
        for field in self._deserializer.get_writer_schema(data)["fields"]:
            value = record[field["name"]]
            if type(value) is float:
                value = to_float(value)
            elif field.get("scd.type") == "json" and value is not None and not json_as_text:
                value = parse_json(value)
            message[_get_column_name(field)] = value
        if message.get("_previous_from") is None:
            message.pop("_previous_to", None)
        for name in ("_seq", "_previous_from", "_removed"):
            if message.get(name) is None:
                message.pop(name, None)
        return message


def _get_column_name(field: dict[str, Any]) -> str:
    return str(field.get("scd.column", field["name"]))
