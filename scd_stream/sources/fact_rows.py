"""Decodes facts to the rows of a fact table. A row is read as a dimension's is, with its primary key as the key."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.columns import Table
from scd_stream.config.dimension_schema import SchemaColumn
from scd_stream.config.history import History, Keys, Source
from scd_stream.model.observation import TRUNCATE, InvalidInput, Observation, Values
from scd_stream.serializers.message import DecodeError, SourceMessage
from scd_stream.sources.decoder import Decoded, EventDecoder
from scd_stream.sources.facts import FactDecoder, RequiredField
from scd_stream.sources.record_reader import RecordReader

_TRUNCATE_MESSAGE = "a truncate has no order among other partitions' facts. Delete the fact table's rows yourself."


class FactChange(NamedTuple):
    primary_key: Values
    row: Observation
    """Its `values` are empty for a delete."""
    references: Sequence[Observation]
    """For each dimension, the fact's business key and time. Empty for a delete."""


def build_row_schema(source: Source, primary_key: list[str], columns: dict[str, Column]) -> DimensionSchema:
    """Return a schema that publishes only `columns`, with `primary_key` first."""
    names = dict.fromkeys([*primary_key, *columns])
    return DimensionSchema(
        number=1,
        business_key=primary_key,
        shards=1,
        slots=[SchemaColumn(name=name, column=columns[name]) for name in names],
        source=Source(timezone=source.timezone, decimals=source.decimals),
        history=History(),
        table=Table(
            surrogate_key=primary_key[0], valid_from=False, valid_to=False, is_current=False, is_inferred=False
        ),
        keys=Keys(),
        margin="0s",
        special={},
    )


class FactTableDecoder:
    """A fact is valid if it is for the table's columns and for each of `key_decoders`, one for each dimension."""

    def __init__(self, config: Config, row_schema: DimensionSchema, key_decoders: list[FactDecoder]) -> None:
        self._key_decoders, self._has_composite_key = key_decoders, len(row_schema.business_key) > 1
        self._record_reader = RecordReader(config, row_schema, as_of=0)

        @cache
        def get_row_decoder(format_name: str) -> EventDecoder:
            source = row_schema.source.model_copy(update={"format": format_name})
            return EventDecoder(config, row_schema.model_copy(update={"source": source}), as_of=0, from_log=True)

        self._get_row_decoder = get_row_decoder

    @property
    def columns(self) -> dict[str, Column]:
        """The options under which each field of a table file is read."""
        columns = {field: column for decoder in self._key_decoders for field, column in decoder.columns.items()}
        return columns | self._record_reader.fields

    @property
    def required_fields(self) -> list[RequiredField]:
        fields = [field for decoder in self._key_decoders for field in decoder.required_fields]
        requirements = self._record_reader.requirements
        return fields + [RequiredField(rule.fields, "the facts' `columns`") for rule in requirements if rule.required]

    def decode(self, message: SourceMessage, origin: str) -> list[FactChange] | InvalidInput:
        references = [decoder.decode(message, origin) for decoder in self._key_decoders]
        return self._build_changes(self._decode_rows(message, origin), references)

    def validate_message(self, message: SourceMessage, origin: str) -> Decoded:
        """Return the result of the only key decoder, unless the message is invalid for the table's columns."""
        decoded = self._key_decoders[0].decode(message, origin)
        changes = self._build_changes(self._decode_rows(message, origin), [decoded])
        return changes if isinstance(changes, InvalidInput) else decoded

    def read(
        self, record: Mapping[str, Any], origin: str, line: int, default_time: int
    ) -> list[FactChange] | InvalidInput:
        references = [decoder.read(record, origin, line, default_time) for decoder in self._key_decoders]
        return self._build_changes(self._record_reader.read_event(record, origin, line), references)

    def _decode_rows(self, message: SourceMessage, origin: str) -> Decoded:
        rows = self._get_row_decoder(self._key_decoders[0].get_format_name(origin)).decode(message, origin)
        if isinstance(rows, Observation) and rows.kind == TRUNCATE:
            return DecodeError("unreadable", _TRUNCATE_MESSAGE).to_invalid_message(message, origin)
        return rows

    def _build_changes(
        self, decoded_rows: Decoded, decoded_references: Sequence[Decoded]
    ) -> list[FactChange] | InvalidInput:
        observations: list[list[Observation]] = []
        for decoded in (*decoded_references, decoded_rows):
            observations.append([])
            for item in decoded if isinstance(decoded, tuple) else filter(None, [decoded]):
                if isinstance(item, InvalidInput):
                    item.business_key = None  # A primary key identifies no member.
                    return item
                observations[-1].append(item)
        rows, references = observations.pop(), zip(*observations, strict=False)
        return [FactChange(self._decode_key(row), row, next(references) if row.values else ()) for row in rows]

    def _decode_key(self, row: Observation) -> Values:
        key = msgspec.msgpack.decode(row.business_key)
        return tuple(key) if self._has_composite_key else (key,)


def build_fact_decoder(config: Config, schema: DimensionSchema, name: str) -> Callable[[SourceMessage, str], Decoded]:
    """Build the decoder of a fact topic's messages, which also checks the columns of the facts' table."""
    fact, decoder = config.facts[name], FactDecoder(config, schema, name)
    if not fact.table:
        return decoder.decode
    row_schema = build_row_schema(config.source, fact.primary_key, fact.get_columns(config.source.time_unit))
    return FactTableDecoder(config, row_schema, [decoder]).validate_message
