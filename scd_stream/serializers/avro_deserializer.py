"""Deserializes Avro messages in the schema registry's wire format, each with its writer schema."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from io import BytesIO
from typing import Any
from uuid import UUID

from fastavro import parse_schema, schemaless_reader
from fastavro.schema import SchemaParseException

from scd_stream.config import Config
from scd_stream.serializers.avro_container import is_invalid_decimal
from scd_stream.serializers.connect_schema import AVRO_FLOAT, AVRO_TIME, CONNECT_DECIMAL, ConnectSchema
from scd_stream.serializers.message import DecodeError
from scd_stream.serializers.schema_registry import SchemaRegistry, UnknownSchemaError

_ID_PREFIX_BYTES, _GUID_PREFIX_BYTES = 5, 17
_MIN_BATCH_MESSAGES = 16  # Smaller batches are faster with fastavro.
_MAX_BATCHED_MESSAGE_BYTES = 32 << 10  # Bounds a batch's memory.


class _WriterSchema:
    def __init__(self, parsed: Any, named_schemas: dict[str, Any]) -> None:
        self.parsed, self._named_schemas = parsed, named_schemas
        self.connect_schema = _to_connect_schema(parsed, named_schemas, ())

    @cached_property
    def read_batch(self) -> Callable[[list[bytes]], list[Any]] | None:
        try:
            from scd_stream.serializers.avro_batch_reader import (
                build_batch_reader,  # Large, and needs the extra `avro`.
            )
        except ImportError:
            return None
        return build_batch_reader(self.parsed, self._named_schemas, _MIN_BATCH_MESSAGES)


class AvroDeserializer:
    def __init__(self, config: Config) -> None:
        self._registry = SchemaRegistry(config)
        self._schemas_by_prefix: dict[bytes, _WriterSchema] = {}

    def deserialize(self, raw: bytes) -> tuple[ConnectSchema, Any]:
        """`raw` starts with byte 0 and an id, or with byte 1 and a GUID."""
        prefix = _get_schema_prefix(raw)
        writer = self._schemas_by_prefix.get(prefix) or self._fetch_schema(prefix)
        body = BytesIO(raw)
        body.seek(len(prefix))
        try:
            document = schemaless_reader(body, writer.parsed)
            if body.tell() == len(raw):
                return writer.connect_schema, document
            problem = "trailing bytes"
        except Exception as error:  # fastavro raises arbitrary exceptions for corrupt input.
            problem = type(error).__name__
        raise DecodeError(
            "unreadable", f"the message does not match its Avro schema ({problem}). Check its producer and registry."
        )

    def deserialize_batch(self, raws: list[bytes | None]) -> list[tuple[ConnectSchema, Any] | None]:
        """Return the result of `deserialize` for each batched message, or else None. Never blocks or raises."""
        payloads: list[tuple[ConnectSchema, Any] | None] = [None] * len(raws)
        bodies_by_prefix: defaultdict[bytes, dict[int, bytes]] = defaultdict(dict)
        for index, raw in enumerate(raws):
            if (
                raw
                and len(raw) <= _MAX_BATCHED_MESSAGE_BYTES
                and (prefix := _get_schema_prefix(raw)) in self._schemas_by_prefix
            ):
                bodies_by_prefix[prefix][index] = raw[len(prefix) :]
        for prefix, bodies in bodies_by_prefix.items():
            writer = self._schemas_by_prefix[prefix]
            if len(bodies) >= _MIN_BATCH_MESSAGES and writer.read_batch:
                for index, document in zip(bodies, writer.read_batch(list(bodies.values())), strict=True):
                    if document is not None:
                        payloads[index] = writer.connect_schema, document
        return payloads

    def get_writer_schema(self, raw: bytes) -> Any:
        """Return the schema of a message that has been deserialized."""
        return self._schemas_by_prefix[_get_schema_prefix(raw)].parsed

    def _fetch_schema(self, prefix: bytes) -> _WriterSchema:
        if len(prefix) != (_GUID_PREFIX_BYTES if prefix[0] else _ID_PREFIX_BYTES):
            raise DecodeError("unreadable", "the message is too short to name an Avro schema. Check its producer.")
        schema_id = str(UUID(bytes=prefix[1:])) if prefix[0] else int.from_bytes(prefix[1:])
        try:
            registered = (
                self._registry.get_by_guid(schema_id)
                if isinstance(schema_id, str)
                else self._registry.get_by_id(schema_id)
            )
        except UnknownSchemaError:
            raise DecodeError(
                "unknown_schema",
                f"the registry has no schema {schema_id}. Check that its producer uses the same registry.",
            ) from None
        named_schemas: dict[str, Any] = {}
        self._schemas_by_prefix[prefix] = _WriterSchema(
            self._parse_schema(registered, named_schemas, schema_id), named_schemas
        )
        return self._schemas_by_prefix[prefix]

    def _parse_schema(self, registered: Any, named_schemas: dict[str, Any], schema_id: int | str) -> Any:
        if registered.schema_type not in (None, "AVRO"):
            raise DecodeError(
                "unreadable",
                f"the schema {schema_id} is {registered.schema_type}. Send Avro, or JSON without a registry schema.",
            )
        try:
            for reference in registered.references or ():
                if reference.name not in named_schemas:
                    self._parse_schema(
                        self._registry.get_by_version(reference.subject, reference.version), named_schemas, schema_id
                    )
            schema = json.loads(registered.schema_str, object_hook=_replace_invalid_decimal)
            return parse_schema(schema, named_schemas, _ignore_default_error=True)
        except (ValueError, LookupError, TypeError, SchemaParseException) as error:
            raise DecodeError(
                "unreadable", f"the schema {schema_id} is not Avro ({error}). Fix it in the registry."
            ) from None


def _get_schema_prefix(raw: bytes) -> bytes:
    return raw[: _GUID_PREFIX_BYTES if raw[0] else _ID_PREFIX_BYTES]


def _replace_invalid_decimal(avro: dict[str, Any]) -> dict[str, Any]:
    if not is_invalid_decimal(avro):
        return avro
    del avro["logicalType"]
    return avro | {"connect.name": CONNECT_DECIMAL, "connect.parameters": {"scale": avro.get("scale", 0)}}


def _to_connect_schema(
    avro: Any, named_schemas: dict[str, Any], enclosing_names: tuple[str, ...], field: str = ""
) -> ConnectSchema:
    """Extract the `connect.*` properties of an Avro schema. fastavro decodes Avro's own logical types."""
    optional = isinstance(avro, list) and "null" in avro
    if isinstance(avro, list):
        branches = [branch for branch in avro if branch != "null"]
        avro = branches[0] if len(branches) == 1 else {}
    if isinstance(avro, str):
        avro = {} if avro in enclosing_names else named_schemas.get(avro, {"type": avro})
    avro_type = avro.get("type", "")
    enclosing_names = (*enclosing_names, avro.get("name", ""))
    items, values = (
        _to_connect_schema(avro[part], named_schemas, enclosing_names) if part in avro else None
        for part in ("items", "values")
    )
    is_time = avro.get("logicalType") in ("time-millis", "time-micros")
    return ConnectSchema(
        type=str(avro_type),
        name=AVRO_FLOAT if avro_type == "float" else AVRO_TIME if is_time else avro.get("connect.name"),
        field=field,
        parameters=avro.get("connect.parameters"),
        fields=[
            _to_connect_schema(part["type"], named_schemas, enclosing_names, part["name"])
            for part in avro.get("fields", ())
        ],
        items=items,
        values=values,
        optional=optional,
    )
