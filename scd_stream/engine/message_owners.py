"""Finds the published messages that belong to erased members."""

from collections.abc import Sequence
from typing import Any

import msgspec

from scd_stream.config import Config, DimensionSchema
from scd_stream.config.outputs import ROW_OUTPUTS
from scd_stream.engine.erasures import EraserFinder
from scd_stream.engine.key_search import KeySearch
from scd_stream.history.comparison import build_key_encoder
from scd_stream.history.eraser import Eraser
from scd_stream.model.reports import InvalidRecord, encode_business_key
from scd_stream.outputs.messages import MessageDecoder
from scd_stream.values.json import JSON_ERRORS

Message = dict[str, Any]
_OUTPUTS_WITH_ROWS = (*ROW_OUTPUTS, "unchanged")


class MessageOwners:
    """Pass it `changes` first: a message whose `columns` omit the business key is found by its surrogate key."""

    def __init__(self, config: Config, schemas: list[DimensionSchema], find_erasers: EraserFinder) -> None:
        schema = schemas[-1]
        self._find_erasers = find_erasers
        child_tables = [name for name, join in schema.joins.items() if join.is_child]
        self._key_searches = {name: KeySearch(config, name or None) for name in ("", *child_tables)}
        """By the name of the join, or "" for the source."""
        self._decode = MessageDecoder(config, json_as_text=True).decode
        self._encode_key, self._key_names = build_key_encoder(schema), set(schema.business_key)
        self._column_names = [schema_column.name for schema_column in schema.columns]
        self._surrogate_key_names = {each.table.surrogate_key for each in schemas}
        self._business_keys: dict[int, bytes] = {}
        """By the surrogate key of each erased row so far."""

    def find_erased(self, values: Sequence[bytes]) -> list[tuple[int, Message, Eraser]]:
        """Return the index and the content of each row message or `invalid` record that belongs to an erased member."""
        candidates = []
        for index, value in enumerate(values):
            try:
                message = self._decode(value)
                candidates += [(key, index, message) for key in self._list_business_keys(message)]
            except (ValueError, *JSON_ERRORS):
                continue  # It is not one of the dimension's messages.
        erasers, matches = self._find_erasers(key for key, _, _ in candidates), {}
        for key, index, message in candidates:
            if eraser := erasers.get(key):
                matches[index] = index, message, eraser
                if (surrogate_key := self._get_surrogate_key(message)) is not None:
                    self._business_keys[surrogate_key] = key
        return list(matches.values())

    def _list_business_keys(self, message: Message) -> list[bytes]:
        output = message.get("_output")
        if output in _OUTPUTS_WITH_ROWS:
            if message.keys() >= self._key_names:
                return [self._encode_key(tuple(map(message.get, self._column_names)))]
            key = self._business_keys.get(self._get_surrogate_key(message))
            return [key] if key else []
        input_kind, _, join = str(message.get("input")).partition(":")
        if output != "invalid" or input_kind == "fact" or join not in self._key_searches:
            return []
        record = msgspec.convert(message, InvalidRecord)
        business_key = encode_business_key(record.business_key) if record.business_key else None
        return self._key_searches[join].list_keys(business_key, record.raw, record.key)

    def _get_surrogate_key(self, message: Message) -> Any:
        return next((message[name] for name in self._surrogate_key_names if name in message), None)
