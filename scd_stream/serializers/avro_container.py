"""Opens an Avro container file, also if its schema has a decimal that Avro forbids."""

import json
from io import BufferedReader, BytesIO
from typing import Any

import fastavro
from fastavro.read import HEADER_SCHEMA, LOGICAL_READERS

from scd_stream.serializers.logical_types import decode_decimal

_UNBOUNDED_DECIMAL = "connect-decimal"


def is_invalid_decimal(avro: dict[str, Any]) -> bool:
    """Confluent's converter writes scales that Avro forbids and fastavro rejects. Connect's Decimal allows them."""
    return avro.get("logicalType") == "decimal" and not 0 <= avro.get("scale", 0) <= avro.get("precision", -1)


def open_container(file: BufferedReader) -> fastavro.reader:
    """Return a reader of the records of `file`. Raises whatever fastavro raises for a corrupt header."""
    header: Any = fastavro.schemaless_reader(file, HEADER_SCHEMA)
    schema = json.loads(header["meta"]["avro.schema"], object_hook=_rename_invalid_decimal)
    header["meta"]["avro.schema"] = json.dumps(schema).encode()
    prefix = BytesIO()
    fastavro.schemaless_writer(prefix, HEADER_SCHEMA, header)
    stream: Any = _PrefixedStream(prefix.getvalue(), file)
    return fastavro.reader(stream)


class _PrefixedStream:
    """Reads `prefix` and then `file`. No read may span both, which holds if `prefix` is a whole header."""

    def __init__(self, prefix: bytes, file: BufferedReader) -> None:
        self._prefix, self._file = BytesIO(prefix), file

    def read(self, size: int) -> bytes:
        return self._prefix.read(size) or self._file.read(size)


def _rename_invalid_decimal(avro: dict[str, Any]) -> dict[str, Any]:
    return avro | {"logicalType": _UNBOUNDED_DECIMAL} if is_invalid_decimal(avro) else avro


def _read_unbounded_decimal(data: bytes, writer_schema: Any, _reader_schema: Any) -> Any:
    return decode_decimal(writer_schema.get("scale", 0), data)


LOGICAL_READERS.update({f"{base}-{_UNBOUNDED_DECIMAL}": _read_unbounded_decimal for base in ("bytes", "fixed")})
