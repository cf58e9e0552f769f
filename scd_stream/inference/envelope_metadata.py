"""Reads what a change event's envelope declares about its source table."""

from typing import Any, NamedTuple

from scd_stream.sources.cells import Record

_PRIMARY_KEY_FIELDS = ("pkNames", "primary_key_columns", "primary_keys")
"""Of Canal, Maxwell and GoldenGate."""


class EnvelopeMetadata(NamedTuple):
    table: str
    """As `source.tables` matches it."""
    primary_key: list[str]
    sql_types: dict[str, str]
    is_document: bool
    """The row is a MongoDB document, whose values state their types and whose fields are optional."""


def read_envelope_metadata(envelope: Record) -> EnvelopeMetadata:
    source, dms_metadata = _get_object(envelope, "source"), _get_object(envelope, "metadata")
    name_parts = (
        envelope.get("database") or dms_metadata.get("schema-name"),
        envelope.get("table") or dms_metadata.get("table-name") or source.get("table") or source.get("collection"),
    )
    is_document = source.get("connector") == "mongodb"
    declared_key = next((key for name in _PRIMARY_KEY_FIELDS if type(key := envelope.get(name)) is list), [])
    sql_types = {name: str(sql_type).lower() for name, sql_type in _get_object(envelope, "mysqlType").items()}
    return EnvelopeMetadata(
        ".".join(map(str, filter(None, name_parts))),
        ["_id"] if is_document else list(map(str, declared_key)),
        sql_types,
        is_document,
    )


def _get_object(record: Record, name: str) -> dict[str, Any]:
    return value if type(value := record.get(name)) is dict else {}
