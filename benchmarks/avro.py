"""The stream's events as Confluent's Avro converter writes them, and a registry that serves their schemas."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import fastavro
from msgspec.json import decode, encode

from benchmarks import debezium
from benchmarks.table import Column
from tests.sources.registry_double import RegistryDouble

#: The table of scd-stream's config that turns Avro output on.
OUTPUTS = '[outputs]\nformat = "avro"\n'
_PRIMITIVES = {"int32": "int", "int64": "long"}


class AvroEvents(RegistryDouble):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self._columns = columns
        schemas = [_to_avro_schema(each, set()) for each in debezium.build_connect_schemas(columns)]
        self._writers = [(b"\0" + self.add(each).to_bytes(4), fastavro.parse_schema(each)) for each in schemas]
        self._output_schemas: dict[int, Any] = {}
        self._encoded: dict[Path, list[Any]] = {}
        #: The `[registry]` table of scd-stream's config.
        self.config = "[registry]\n" + "".join(f'"{name}" = "{value}"\n' for name, value in self.settings.items())

    def convert_to_json(self, value: bytes) -> bytes:
        """Decode an output message with the schema that scd-stream registered."""
        schema_id = int.from_bytes(value[1:5])
        if schema_id not in self._output_schemas:
            self._output_schemas[schema_id] = fastavro.parse_schema(decode(self.schemas[schema_id - 1]["schema"]))
        return encode(fastavro.schemaless_reader(BytesIO(value[5:]), self._output_schemas[schema_id]))

    def read_records(self, path: Path) -> list[tuple[bytes, bytes | None]]:
        if path not in self._encoded:  # encoding takes longer than a round
            key, value = self._writers
            events = debezium.read_records(path, self._columns, False)
            self._encoded[path] = [(_encode_framed(*key, k), v and _encode_framed(*value, v)) for k, v in events]
        return self._encoded[path]


def _encode_framed(prefix: bytes, schema: Any, document: bytes) -> bytes:
    record = decode(document)
    for part in ("before", "after"):
        if record.get(part):
            record[part] = (debezium.ROW_SCHEMA, record[part])  # naming the union branch avoids a validation
    body = BytesIO()
    fastavro.schemaless_writer(body, schema, record)
    return prefix + body.getvalue()


def _to_avro_schema(schema: dict[str, Any], defined_names: set[str]) -> Any:
    name, avro = schema.get("name"), _PRIMITIVES.get(schema["type"], schema["type"])
    properties = {
        f"connect.{key}": schema[key] for key in ("version", "parameters", "default", "name") if key in schema
    }
    if avro == "struct" and name in defined_names:
        avro = name
    elif avro == "struct":
        defined_names.add(schema["name"])
        namespace, _, name = schema["name"].rpartition(".")
        fields = [_to_avro_field(each, defined_names) for each in schema["fields"]]
        avro = {"type": "record", "name": name, "namespace": namespace, "fields": fields} | properties
    elif properties:
        avro = {"type": avro} | properties
    if not schema["optional"]:
        return avro
    return [avro, "null"] if "default" in schema else ["null", avro]  # a default must match the first branch


def _to_avro_field(schema: dict[str, Any], defined_names: set[str]) -> dict[str, Any]:
    default = {"default": schema.get("default")} if schema["optional"] else {}
    return {"name": schema["field"], "type": _to_avro_schema(schema, defined_names)} | default
