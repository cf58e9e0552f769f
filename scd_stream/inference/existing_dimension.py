"""Detects an existing dimension table, and infers its metadata columns and date conventions."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from typing import Any

from scd_stream.errors import UsageError
from scd_stream.inference import name_patterns
from scd_stream.inference.business_key import infer_business_key, is_unique, validate_requested_key
from scd_stream.inference.column_types import InferredField
from scd_stream.inference.config_builder import ConfigBuilder
from scd_stream.inference.name_patterns import matches_name, select_names

_FLAG_VALUE_PAIRS: list[tuple[Any, Any]] = [
    (True, False), (1, 0), ("1", "0"), ("Y", "N"), ("Yes", "No"), ("T", "F"), ("True", "False"),
    ("Current", "Expired"), ("Active", "Inactive"), ("Inferred", "Real"),
]  # fmt: skip
_GRANULARITIES = {
    "day": timedelta(days=1),
    "second": timedelta(seconds=1),
    "millisecond": timedelta(milliseconds=1),
    "microsecond": timedelta(microseconds=1),
}
_AUDIT_TIME_ROLES = ("row_added", "last_changed", "scd1_updated", "scd2_changed")


def find_metadata_columns(fields: dict[str, InferredField]) -> dict[str, InferredField]:
    """Return the field that fills each role of `[table]`."""
    times = [
        name for name, field in fields.items() if field.type in ("date", "timestamp") or set(field.values) == {None}
    ]
    flags = [name for name, field in fields.items() if _infer_flag_values(field)]
    numbers = [name for name, field in fields.items() if field.type == "int" and None not in field.values]
    unique = [name for name in numbers if len(set(fields[name].values)) == len(fields[name].values)]
    starts = [name for name in select_names(name_patterns.VALID_FROM, times) if None not in fields[name].values]
    ends = select_names(name_patterns.VALID_TO, times)
    candidates_by_role = {
        "surrogate_key": select_names(name_patterns.SURROGATE, unique)
        + select_names(name_patterns.KEY, unique)
        + unique,
        "valid_from": sorted(starts, key=lambda name: matches_name(name_patterns.PLAIN_DATE, name)),
        "valid_to": sorted(ends, key=lambda name: not matches_name(r".*(valid|scd|row|eff).*", name)),
        "is_current": select_names(name_patterns.CURRENT, flags),
        "is_inferred": select_names(name_patterns.INFERRED, flags),
        "version": select_names(name_patterns.VERSION, numbers),
    } | {role: select_names(role, times) for role in _AUDIT_TIME_ROLES}
    roles = {role: fields[candidates[0]] for role, candidates in candidates_by_role.items() if candidates}
    if "is_current" not in roles and (end := roles.get("valid_to")):
        # `active` may be a business attribute, so it is the current flag only if it agrees with the end date.
        is_open = [_is_open_end(value) for value in end.values]
        for name in select_names(name_patterns.ACTIVE, flags):
            if is_open == _parse_flags(fields[name]):
                roles["is_current"] = fields[name]
    return roles


def is_dimension(roles: dict[str, InferredField]) -> bool:
    key, start = roles.get("surrogate_key"), roles.get("valid_from")
    if key is None:
        return False
    if "is_current" in roles or matches_name(name_patterns.SURROGATE, key.name):
        return True
    if start is None or "valid_to" not in roles:
        return False
    return bool(matches_name(name_patterns.KEY, key.name) or not matches_name(name_patterns.PLAIN_DATE, start.name))


def infer_existing_dimension(
    builder: ConfigBuilder, fields: dict[str, InferredField], roles: dict[str, InferredField], requested_key: list[str]
) -> None:
    if "surrogate_key" not in roles:
        raise UsageError("No column can be the surrogate key: expected unique integers. Add one, or pass --new.")
    data_fields = {name: field for name, field in fields.items() if field not in roles.values()}
    surrogate_keys = roles["surrogate_key"].values
    rows = [row for row, surrogate_key in enumerate(surrogate_keys) if surrogate_key >= 0]
    is_current = _compute_current_flags(roles)
    current_rows = [row for row in rows if is_current[row]]
    starts = [roles["valid_from"]] if "valid_from" in roles and "valid_to" not in roles else []

    def is_valid_key(columns: list[InferredField]) -> bool:
        return is_unique(columns + (starts if "is_current" not in roles else []), current_rows)

    builder.business_key = validate_requested_key(data_fields, requested_key) or infer_business_key(
        builder, data_fields, rows, is_valid_key
    )
    members: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
    for row in rows:
        members[tuple(data_fields[name].values[row] for name in builder.business_key)].append(row)
    has_history = bool(roles.keys() & {"valid_from", "valid_to", "is_current"})
    for field in data_fields.values():
        if len(members) < len(rows) and all(len({field.values[row] for row in rows}) == 1 for rows in members.values()):
            field.comment = field.comment or "never differs between a member's versions, so consider scd = 1"
        builder.add_column(field, scd=2 if has_history else 1)
    _infer_table_settings(builder, roles)
    _infer_history_settings(builder, roles, list(members.values()))
    for row, surrogate_key in enumerate(surrogate_keys):
        if surrogate_key < 0:
            values = {name: field.values[row] for name, field in data_fields.items() if field.values[row] is not None}
            builder.special_members.append({"surrogate_key": surrogate_key, "values": values})


def _infer_table_settings(builder: ConfigBuilder, roles: dict[str, InferredField]) -> None:
    table = builder.sections["table"]
    table |= {role: field.name for role, field in roles.items()}
    table |= {role: False for role in ("valid_from", "valid_to", "is_current", "is_inferred") if role not in roles}
    for role, setting in (("is_current", "current_values"), ("is_inferred", "inferred_values")):
        if role in roles and roles[role].type != "bool":
            table[setting] = _infer_flag_values(roles[role])


def _infer_history_settings(builder: ConfigBuilder, roles: dict[str, InferredField], members: list[list[int]]) -> None:
    history = builder.sections["history"]
    starts, ends = (roles[role].values if role in roles else [] for role in ("valid_from", "valid_to"))
    if (open_ends := Counter(filter(_is_open_end, ends))) and (open_end := open_ends.most_common(1)[0][0]):
        history["open_end"] = _parse_timestamp(open_end)
    if not (starts and members):
        return
    first_start, count = Counter(
        min(map(_parse_timestamp, (starts[row] for row in rows))) for rows in members
    ).most_common(1)[0]
    if first_start.year <= 1970 and 2 * count > len(members):
        history["first_start"] = first_start
    midnight = datetime(2000, 1, 1, tzinfo=UTC)
    offsets = {_parse_timestamp(value) - midnight for value in (*starts, *ends) if not _is_open_end(value)}
    # Timestamps may all be at midnight by chance, so only a `date` column implies the granularity "day".
    units = [unit for unit in _GRANULARITIES if unit != "day" or roles["valid_from"].type == "date"]
    unit = next(unit for unit in units if not any(offset % _GRANULARITIES[unit] for offset in offsets))
    gaps = Counter(
        _parse_timestamp(starts[later]) - _parse_timestamp(ends[earlier])
        for rows in (members if ends else ())
        for earlier, later in pairwise(sorted(rows, key=lambda row: _parse_timestamp(starts[row])))
        if ends[earlier]
    )
    most_common_gap = gaps.most_common(1)[0][0] if gaps else None
    if inclusive := next((name for name, length in _GRANULARITIES.items() if length == most_common_gap), None):
        history["end"], unit = "inclusive", inclusive
    if unit != "microsecond":
        history["granularity"] = unit


def _infer_flag_values(field: InferredField) -> list[Any]:
    """Return the field's own values for true and false, or an empty list if it is not a flag."""
    value_by_text = {str(value).strip().casefold(): value for value in set(field.values) if value is not None}
    if not 0 < len(value_by_text) <= 2:
        return []
    for true_value, false_value in _FLAG_VALUE_PAIRS:
        if type(true_value) is type(next(iter(value_by_text.values()))):
            other_values = [value for text, value in value_by_text.items() if text != str(true_value).casefold()]
            # If one value is "Current", any other value means closed.
            if value_by_text.keys() <= {str(true_value).casefold(), str(false_value).casefold()} or (
                true_value == "Current" and "current" in value_by_text
            ):
                return [
                    value_by_text.get(str(true_value).casefold(), true_value),
                    other_values[0] if other_values else false_value,
                ]
    return []


def _compute_current_flags(roles: dict[str, InferredField]) -> list[bool]:
    """Return for each row whether it is its member's current row."""
    if end := roles.get("valid_to"):
        return list(map(_is_open_end, end.values))
    if flag := roles.get("is_current"):
        return _parse_flags(flag)
    return [True] * len(roles["surrogate_key"].values)


def _parse_flags(flag: InferredField) -> list[bool]:
    true_value = _infer_flag_values(flag)[0]
    return [value == true_value for value in flag.values]


def _is_open_end(end: str | None) -> bool:
    return not end or _parse_timestamp(end).year > date.today().year + 1


def _parse_timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)
