"""Deserializes many Avro messages of one schema in one call to pyruhvro, which is faster than fastavro.

fastavro is the reference: a message gets the document that fastavro would return, or falls back to fastavro.
pyruhvro trusts its input, so it gets a simplified schema with the same encoding, never the writer's schema.
"""

import json
import struct
from collections.abc import Callable
from functools import partial
from itertools import count
from random import SystemRandom
from typing import Any, NamedTuple

import pyarrow
from fastavro.read import LOGICAL_READERS
from pyruhvro import deserialize_array

from scd_stream.values.converters import Converter

_SCALAR_TYPES = {
    "boolean": ("boolean", pyarrow.bool_()),
    "int": ("long", pyarrow.int64()),  # pyruhvro would truncate an overlong int to 32 bits.
    "long": ("long", pyarrow.int64()),
    "float": ("float", pyarrow.float32()),
    "double": ("double", pyarrow.float64()),
    "string": ("string", pyarrow.string()),
    "bytes": ("string", pyarrow.binary()),  # `bytes` selects a slower reader, which drops errors.
}
# pyruhvro ignores trailing bytes. To detect them, a random number is appended to each message and read back.
_END_MARKER = SystemRandom().random()
_END_MARKER_BYTES = struct.pack("<d", _END_MARKER)


class _BatchDecodeError(Exception):
    """pyruhvro does not support this schema safely, or rejects these bytes."""


class _ReadPlan(NamedTuple):
    avro: Any
    """The simplified Avro schema that pyruhvro reads."""
    arrow: Any
    """The Arrow type under which its result is viewed."""
    convert: Converter | None = None
    """Applies the logical types to a value that is not null."""


def build_batch_reader(
    writer_schema: Any, named_schemas: dict[str, Any], min_batch_size: int
) -> Callable[[list[bytes]], list[Any]] | None:
    """Build a reader of message bodies, or return None if the schema is unsupported.

    The reader returns each document, or None for up to twice `min_batch_size` bodies around a corrupt one.
    """
    try:
        reader = _BatchReader(_ReadPlanBuilder(named_schemas).build_plan(writer_schema, ()), min_batch_size)
        reader.read_or_raise([])
    except _BatchDecodeError, RecursionError:
        return None
    return reader.read


class _BatchReader:
    def __init__(self, plan: _ReadPlan, min_batch_size: int) -> None:
        fields = [{"name": "document", "type": plan.avro}, {"name": "end", "type": "double"}]
        self._schema = json.dumps({"type": "record", "name": "Message", "fields": fields})
        self._plan, self._min_batch_size = plan, min_batch_size

    def read(self, bodies: list[bytes]) -> list[Any]:
        try:
            return self.read_or_raise(bodies)
        except _BatchDecodeError:
            half = len(bodies) // 2
            if half < self._min_batch_size:
                return [None] * len(bodies)
        return self.read(bodies[:half]) + self.read(bodies[half:])

    def read_or_raise(self, bodies: list[bytes]) -> list[Any]:
        try:
            batch = deserialize_array([body + _END_MARKER_BYTES for body in bodies], self._schema)
            if batch["end"].to_pylist() == [_END_MARKER] * len(bodies):
                documents: list[Any] = batch["document"].view(self._plan.arrow).to_pylist()  # This checks the UTF-8.
                return _convert_items(self._plan.convert, documents) if self._plan.convert else documents
        except BaseException as error:
            # A panic in Rust is not an Exception, and its class cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
        raise _BatchDecodeError


class _ReadPlanBuilder:
    def __init__(self, named_schemas: dict[str, Any]) -> None:
        self._named_schemas = named_schemas
        self._names = map("T{}".format, count())

    def build_plan(self, avro: Any, enclosing_names: tuple[str, ...]) -> _ReadPlan:
        if isinstance(avro, list):
            if len(avro) != 2 or avro.count("null") != 1:
                raise _BatchDecodeError
            plan = self.build_plan(avro[1 - avro.index("null")], enclosing_names)
            return plan._replace(avro=[branch if branch == "null" else plan.avro for branch in avro])
        if isinstance(avro, str):
            avro = {"type": avro} if avro in _SCALAR_TYPES else self._named_schemas.get(avro, {})
        avro_type = str(avro.get("type"))
        if avro_type in _SCALAR_TYPES:
            read_logical = LOGICAL_READERS.get(f"{avro_type}-{avro.get('logicalType')}")
            return _ReadPlan(
                *_SCALAR_TYPES[avro_type], (lambda value: read_logical(value, avro, None)) if read_logical else None
            )
        if avro_type == "enum":
            return _ReadPlan(
                {"type": avro_type, "name": next(self._names), "symbols": avro["symbols"]}, pyarrow.string()
            )
        if avro_type == "array":
            return self._build_array_plan(self.build_plan(avro["items"], enclosing_names))
        if avro_type == "record" and avro["name"] not in enclosing_names:
            enclosing_names = (*enclosing_names, avro["name"])
            return self._build_record_plan(
                [(field["name"], self.build_plan(field["type"], enclosing_names)) for field in avro["fields"]]
            )
        raise _BatchDecodeError

    def _build_array_plan(self, items: _ReadPlan) -> _ReadPlan:
        if pyarrow.types.is_nested(items.arrow):  # Memory is bounded by the input's size only for arrays of scalars.
            raise _BatchDecodeError
        convert = partial(_convert_items, items.convert) if items.convert else None
        return _ReadPlan({"type": "array", "items": items.avro}, pyarrow.list_(items.arrow), convert)

    def _build_record_plan(self, plans: list[tuple[str, _ReadPlan]]) -> _ReadPlan:
        fields = [{"name": name, "type": plan.avro} for name, plan in plans]
        converters = [(name, plan.convert) for name, plan in plans if plan.convert]
        return _ReadPlan(
            {"type": "record", "name": next(self._names), "fields": fields},
            pyarrow.struct([(name, plan.arrow) for name, plan in plans]),
            partial(_convert_fields, converters) if converters else None,
        )


def _convert_items(convert: Converter, items: list[Any]) -> list[Any]:
    return [None if item is None else convert(item) for item in items]


def _convert_fields(converters: list[tuple[str, Converter]], record: dict[str, Any]) -> dict[str, Any]:
    for name, convert in converters:
        if (value := record[name]) is not None:
            record[name] = convert(value)
    return record
