"""Hashes masked columns, and removes every other trace of their clear values from decoded input."""

import hmac
from collections.abc import Callable
from typing import Any, Final

from pydantic import SecretStr

from scd_stream.config import Column, Config, DimensionSchema
from scd_stream.config.expressions import list_column_fields
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_normalizer
from scd_stream.model.observation import FACT, InvalidInput, Observation
from scd_stream.sources.nested_fields import list_parent_fields
from scd_stream.values.converters import build_converter

_REASONS_WITHOUT_VALUES: Final = frozenset(
    {"missing_field", "missing_key", "null_key", "null_value", "key_too_long", "too_large", "expression_failed"}
)


def compute_hmac(hash_key: SecretStr, data: bytes) -> bytes:
    return hmac.digest(hash_key.get_secret_value().encode(), data, "sha256")


def compute_key_fingerprint(config: Config) -> str | None:
    """Return None unless a column is masked. The input is not UTF-8, so no masked value has this hash."""
    if config.source.hash_key is None or not any(column.mask for column in config.columns.values()):
        return None
    return compute_hmac(config.source.hash_key, b"\xffscd-stream key fingerprint").hex()[:16]


def bind_hash_key(config: Config, schema: DimensionSchema) -> DimensionSchema:
    """Return `schema` with the key that no stored version has. Raises UsageError if it is not the recorded key."""
    if schema.hash_key_fingerprint is None:
        return schema
    if compute_key_fingerprint(config) != schema.hash_key_fingerprint:
        raise UsageError("source.hash_key is not the key that the dimension's masked columns were hashed with. Set it.")
    return schema.model_copy(update={"source": schema.source.model_copy(update={"hash_key": config.source.hash_key})})


def build_hasher(schema: DimensionSchema, column: Column) -> Callable[[Any], str | None]:
    """Build the mask of a canonical value of `column`. Values that the column compares as equal get one hash."""
    assert schema.source.hash_key, "the schema must come from `bind_hash_key`"
    keyed_state = hmac.new(schema.source.hash_key.get_secret_value().encode(), digestmod="sha256")
    normalize = build_normalizer(column) or build_converter(Column(), "UTC")

    def hash_value(value: Any) -> str | None:
        if (text := normalize(value)) is None:
            return None
        state = keyed_state.copy()
        state.update(text.encode())
        return state.hexdigest()

    return hash_value


def build_redactor(config: Config) -> Callable[[Any], Any] | None:
    """Build a function that redacts a decoded input in place and returns it. Return None if no column is masked."""
    masked_columns = config.masked_columns
    if not masked_columns or (hash_key := config.source.hash_key) is None:
        return None
    # An error without a column is about the whole message, and may quote any part of it.
    fields = [field for column in masked_columns.values() for field in list_column_fields(column)]
    sensitive_names = {None, *masked_columns, *fields}.union(*map(list_parent_fields, fields))
    has_masked_key = not masked_columns.keys().isdisjoint(config.business_key)

    def redact(item: Any) -> Any:
        if type(item) is Observation:
            if item.kind == FACT:
                if has_masked_key and item.detail:  # The Kafka key may be the clear business key.
                    item.detail = compute_hmac(hash_key, item.detail).hex().encode()
                return item
            if item.raw:
                item.raw = b""  # None would skip the shard's check of the row size.
            if item.fingerprint is not None:
                item.fingerprint = int.from_bytes(compute_hmac(hash_key, b"\xff%d" % item.fingerprint)[:4])
        elif type(item) is tuple:
            for observation in item:
                redact(observation)
        elif isinstance(item, InvalidInput):
            item.raw = item.raw_key = item.original_size = None
            if item.column in sensitive_names and item.reason not in _REASONS_WITHOUT_VALUES:
                item.message = (
                    f"{item.column or 'the input'} is invalid ({item.reason}). The details are withheld, because "
                    "they may quote a masked field. Read the input at its origin and offset."
                )
        return item

    return redact
