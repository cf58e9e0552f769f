"""Encodes and decodes the messages of the output topics, in JSON or Avro."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from scd_stream.common.clock import get_current_micros
from scd_stream.common.timestamps import to_datetime
from scd_stream.config import Config, DimensionSchema
from scd_stream.config.outputs import ROW_OUTPUTS
from scd_stream.errors import UsageError
from scd_stream.model.observation import InvalidInput
from scd_stream.model.reports import InvalidRecord, Report
from scd_stream.outputs.row_encoder import ChangeEncoder, RowEncoder, build_serial_encoder
from scd_stream.values.json import format_canonical_json, parse_json

if TYPE_CHECKING:
    from scd_stream.outputs.avro import AvroDecoder, AvroEncoder

_encode = msgspec.json.Encoder().encode
_parse_with_floats = msgspec.json.Decoder().decode


class MessageEncoder:
    """With Avro outputs, the constructor registers the schemas and can raise OutageError. Encoding does no I/O."""

    def __init__(self, config: Config, schema: DimensionSchema) -> None:
        self._schema, self._outputs = schema, config.outputs
        self._avro: AvroEncoder | None = None
        if config.outputs.format == "avro":
            from scd_stream.outputs import avro  # Slow to import.

            self._avro = avro.AvroEncoder(config, schema)
        self.encode = self._build_change_encoder("changes", None)
        self.encode_all = build_serial_encoder(self.encode) if self._avro else RowEncoder(schema).build_batch_encoder()
        self.projected_encoders = {
            output: self._build_change_encoder(output, route.columns)
            for output in (*ROW_OUTPUTS, "unchanged")
            if (route := config.outputs[output]).columns is not None and route.enabled
        }

    def encode_invalid(self, invalid: InvalidInput, input_kind: str = "event") -> bytes:
        now = to_datetime(get_current_micros())
        return self._encode_record("invalid", InvalidRecord.from_input(invalid, input_kind, now))

    def encode_report(self, output: str, report: Report) -> bytes:
        return self._encode_record(output, report)

    def _build_change_encoder(self, output: str, columns: list[str] | None) -> ChangeEncoder:
        if self._avro is None:
            return RowEncoder(self._schema, columns).build_change_encoder()
        return self._avro.build_change_encoder(output, columns)

    def _encode_record(self, output: str, record: Struct) -> bytes:
        values = msgspec.structs.astuple(record)
        fields = {"_output": output, **dict(zip(record.__struct_encode_fields__, values, strict=True))}
        # A disabled output has no registered schema, and its messages are discarded.
        return self._avro.encode(output, fields) if self._avro and self._outputs[output].enabled else _encode(fields)


class MessageDecoder:
    """Decodes a JSON message and its Avro equivalent to the same dict, with the values of `RowEncoder.to_dict`."""

    def __init__(self, config: Config, *, json_as_text: bool = False) -> None:
        self._config, self._json_as_text = config, json_as_text
        self._json_columns = [name for name, column in config.columns.items() if column.type == "json"]
        self._float_columns = [name for name, column in config.columns.items() if column.type == "float"]
        self._avro: AvroDecoder | None = None

    def decode(self, data: bytes) -> dict[str, Any]:
        """Raise ValueError if `data` is not a message, and OutageError if the schema registry is unavailable."""
        if data[:1] == b"\0":
            return self._get_avro_decoder().decode(data, self._json_as_text)
        message = parse_json(data) if self._json_columns else _parse_with_floats(data)
        if type(message) is not dict:
            raise ValueError("A message must be a JSON object.")
        if self._json_columns and "_shard" in message:
            for name in self._float_columns:
                # A message from before a migration may have a column of this name with any other type.
                if type(message.get(name)) in (int, Decimal):
                    message[name] = float(message[name])
            for name in self._json_columns if self._json_as_text else ():
                if message.get(name) is not None:
                    message[name] = format_canonical_json(message[name])
        return message

    def _get_avro_decoder(self) -> AvroDecoder:
        if self._avro is None:
            if not self._config.registry:
                raise UsageError("The outputs hold Avro messages. Add [registry] with a url to the config.")
            from scd_stream.outputs import avro

            self._avro = avro.AvroDecoder(self._config)
        return self._avro
