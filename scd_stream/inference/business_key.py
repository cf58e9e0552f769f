"""Infers the business key from column names and uniqueness. It cannot be migrated, so a doubtful one is a question."""

from collections.abc import Callable

from scd_stream.config.base import suggest_name
from scd_stream.errors import UsageError
from scd_stream.inference import name_patterns
from scd_stream.inference.column_types import InferredField
from scd_stream.inference.config_builder import ConfigBuilder
from scd_stream.inference.name_patterns import matches_name, select_names
from scd_stream.inference.questions import Question

_MAX_INFERRED_KEY_COLUMNS = 3


def validate_requested_key(fields: dict[str, InferredField], requested_key: list[str]) -> list[str]:
    for name in requested_key:
        if name not in fields:
            raise UsageError(f"--key: the sample has no column {name!r}. {suggest_name(name, list(fields))}")
    return list(dict.fromkeys(requested_key))


def is_unique(columns: list[InferredField], row_indexes: list[int]) -> bool:
    """Ignore the rows with a blank value, which are invalid under this key."""
    keys = [key for row in row_indexes if not any(map(_is_blank, key := tuple(c.values[row] for c in columns)))]
    return len(set(keys)) == len(keys)


def infer_business_key(
    builder: ConfigBuilder,
    fields: dict[str, InferredField],
    row_indexes: list[int],
    is_unique_key: Callable[[list[InferredField]], bool],
    *,
    keys_may_repeat: bool = False,
) -> list[str]:
    """Return the key that the names imply and the values at `row_indexes` allow, or else ask for it."""

    def is_eligible(name: str) -> bool:
        blank_count = sum(_is_blank(fields[name].values[row]) for row in row_indexes)
        return _has_key_type(fields[name]) and 2 * blank_count <= len(row_indexes)

    def is_valid(key: list[str]) -> bool:
        return all(map(is_eligible, key)) and is_unique_key([fields[name] for name in key])

    names = [name for name in fields if not matches_name(name_patterns.EVENT_ID, name)]
    entity = name_patterns.to_snake_case(builder.name).removeprefix("dim_").removesuffix("s")
    preferred = select_names(rf"id|{entity}s?_(id|key|code|number|no)", names)
    natural = select_names(name_patterns.NATURAL, names)
    # `business_id` and `source_id` are often foreign keys, so they yield to `id`.
    preferred = [name for name in natural if not matches_name(".*id", name)] or preferred or natural
    identifiers = [
        name
        for name in select_names(name_patterns.IDENTIFIER, names)
        if _has_key_type(fields[name]) and not matches_name(name_patterns.CONTACT_CODE, name)
    ]
    # A later identifier is often a foreign key that is unique by chance, so only leading columns are combined.
    leading_keys = [
        names[:size] for size in range(1, _MAX_INFERRED_KEY_COLUMNS + 1) if set(names[:size]) <= set(identifiers)
    ]
    if preferred:
        candidates = [[name] for name in preferred] + [key for key in leading_keys if preferred[0] in key]
    else:
        candidates = [identifiers] if len(identifiers) == 1 else leading_keys
    if keys_may_repeat:
        # Among events, `id` beside `customer_id` may identify the event. A repeated value proves no composite key.
        if len(sole := preferred or identifiers) == 1 and is_eligible(sole[0]) and (preferred or sole == names[:1]):
            return sole
        candidates = [key for key in candidates if len(key) == 1 and all(is_valid([name]) for name in preferred)]
    if key := next(filter(is_valid, filter(None, candidates)), None):
        return key
    problem = "No column is certain to be the business key"
    if suspects := preferred or identifiers[:1]:
        problem += f": {' or '.join(map(repr, suspects))} has duplicates or blanks, or is not the only candidate"
    question = Question(f"{problem}.", "--key", sorted(fields, key=lambda name: name not in preferred + identifiers))
    [answer] = builder.prompt([question])
    return validate_requested_key(fields, [answer] if answer in fields else list(map(str.strip, answer.split(","))))


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _has_key_type(field: InferredField) -> bool:
    if field.type == "decimal":  # Some tools save whole numbers as 1001.0, and some databases hold them as decimals.
        return not any("." in (value or "") for value in field.values)
    return field.type in ("int", "string", "uuid")
