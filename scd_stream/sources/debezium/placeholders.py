"""The values that Debezium sends in place of those that the database did not log."""

from decimal import InvalidOperation
from typing import Any, Final
from uuid import UUID

from scd_stream.sources.base import MessageKey
from scd_stream.sources.cells import UNCHANGED, Cells, Record, RowLayout, build_cell_getter
from scd_stream.sources.type_defaults import is_type_default
from scd_stream.values.scalars import to_base64

_TEXT: Final = "__debezium_unavailable_value"
_BYTES: Final = _TEXT.encode()
_UUID: Final = "b68a35a7-17ad-35b3-af2a-ae46edb4545a"  # Java's name-based UUID of the placeholder.
_SCALARS: Final = frozenset({_TEXT, _BYTES, to_base64(_BYTES), f'{{"{_TEXT}":"{_TEXT}"}}'})
_CONTAINERS: Final = (list(_BYTES), {_TEXT: _TEXT}, *([item] for item in (*_SCALARS, _UUID, UUID(_UUID))))
TEXT_MARKER: Final = _BYTES
BASE64_MARKER: Final = to_base64(_BYTES).rstrip("=").encode()
"""A JSON message has one of the markers if any of its strings is a placeholder."""


def is_unavailable(value: Any) -> bool:
    """Return whether `value` is the placeholder for a large value that did not change."""
    value_type = type(value)
    if value_type is str or value_type is bytes:
        return value in _SCALARS
    try:
        return (value_type is list or value_type is dict) and value in _CONTAINERS
    except InvalidOperation:  # An item is a signalling NaN.
        return False


class PlaceholderReplacer:
    def __init__(self, layout: RowLayout) -> None:
        self._column_cells = layout.list_value_cells()
        # These cells are often unhashable, or slow to hash.
        self._complex_cells = sorted(layout.list_value_cells("json", "decimal"))
        self._get_simple_cells = build_cell_getter(sorted(self._column_cells.difference(self._complex_cells)))

    def replace_placeholders(self, cells: Cells) -> Cells:
        """Return `cells` with UNCHANGED for each placeholder. Usually that is the same object."""
        try:
            if _SCALARS.isdisjoint(self._get_simple_cells(cells)):
                for index in self._complex_cells:
                    if is_unavailable(cells[index]):
                        break
                else:
                    return cells
        except TypeError:  # A cell is unhashable.
            if not any(map(is_unavailable, cells)):
                return cells
        return tuple(
            UNCHANGED if index in self._column_cells and is_unavailable(cell) else cell
            for index, cell in enumerate(cells)
        )


def has_real_values(before: Record, key_fields: list[str], *, may_be_partial: bool) -> bool:
    """Return whether `before` identifies its row. `may_be_partial` says that unlogged columns hold defaults."""
    defaults = [is_type_default(value) for field, value in before.items() if field not in key_fields]
    return not (all(defaults) or (may_be_partial and any(defaults)))


def has_real_key(before: Record, key: MessageKey | None, key_fields: list[str]) -> bool:
    """Return False if `before` is real only in the primary key, and the business key is not within that.

    Nothing marks such a row. Its other fields hold null, the zero of their type, or the column's default.
    """
    if key is None:
        return True
    is_default = {field: is_type_default(value) for field, value in before.items() if field not in key.fields}
    key_defaults = [is_default[field] for field in key_fields if field in is_default]
    return not (key_defaults and all(key_defaults) and 2 * sum(is_default.values()) > len(is_default))
