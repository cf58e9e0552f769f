"""Recognizes the values with which a source fills the fields of a row image that the database did not log."""

from typing import Any, Final
from uuid import UUID

# The values in `before` of a NOT NULL column that Postgres did not log.
_TYPE_DEFAULTS: Final = (None, 0, "", "AA==", b"", b"\0", "{}", list[Any](), "00:00:00Z", str(UUID(int=0)), UUID(int=0))


def is_type_default(value: Any) -> bool:
    return value in _TYPE_DEFAULTS or str(value).startswith("1970-01-01")
