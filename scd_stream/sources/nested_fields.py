"""Looks up a path such as `address.city` in a record that has no field of exactly that name."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final

from scd_stream.values.json import JSON_ERRORS, parse_json

_MAX_PATH_SEGMENTS: Final = 32


def list_parent_fields(path: str) -> list[str]:
    """Return the fields that may contain `path`, longest first: `a.b` and `a` for `a.b.c`."""
    segments = path.split(".", _MAX_PATH_SEGMENTS)
    return [".".join(segments[:count]) for count in range(len(segments) - 1, 0, -1)]


def build_path_reader(
    path: str, missing: object, is_placeholder: Callable[[Any], bool]
) -> Callable[[Mapping[str, Any]], Any]:
    """Build a reader that returns `missing` for an absent field, and the parent if that is null or a placeholder."""
    parents = list_parent_fields(path)

    def read_path(record: Mapping[str, Any]) -> Any:
        if path in record:
            return record[path]
        for parent_field in parents:
            if parent_field in record:
                parent = record[parent_field]
                if is_placeholder(parent):
                    return parent
                if isinstance(parent, str):  # Debezium, a query and a CSV file all have a JSON column as text.
                    parent = _parse_parent(parent)
                if isinstance(parent, dict):
                    return get_child_reader(parent_field)(parent)
                return None if parent is None else missing
        return missing

    @lru_cache(_MAX_PATH_SEGMENTS)
    def get_child_reader(parent_field: str) -> Callable[[Mapping[str, Any]], Any]:
        return build_path_reader(path[len(parent_field) + 1 :], missing, is_placeholder)

    return read_path


@lru_cache(maxsize=4)
def _parse_parent(text: str) -> Any:
    try:
        return parse_json(text) if text else None
    except JSON_ERRORS:
        return text
