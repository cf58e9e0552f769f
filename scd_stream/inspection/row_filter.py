"""The look-ups that `explain`, `export` and the console share. A look-up selects rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_normalizer
from scd_stream.inspection.key_parser import parse_business_key, parse_column_value
from scd_stream.model.member_state import Row
from scd_stream.outputs.row_bounds import build_bounds_getter
from scd_stream.sources.masking import bind_hash_key

RowPredicate = Callable[[Row], bool]


class Condition(NamedTuple):
    column: str | None
    """None means any column."""
    text: str
    is_substring: bool = False


class RowQuery(NamedTuple):
    """A row must satisfy every part that is given."""

    conditions: Sequence[Condition] = ()
    surrogate_key: int | None = None
    as_of: int | None = None


def parse_condition(columns: Sequence[str], argument: str) -> Condition:
    """Parse `COLUMN=VALUE` or `COLUMN~TEXT`. The longest column name wins, since a name may contain an operator."""
    for column in sorted(columns, key=len, reverse=True):
        if argument.startswith((f"{column}=", f"{column}~")):
            return Condition(column, argument[len(column) + 1 :], argument[len(column)] == "~")
    raise UsageError(
        f"--where: {argument!r:.100} names no column. Write COLUMN=VALUE or COLUMN~TEXT, with one of "
        f"{', '.join(columns)}."
    )


class RowFilter:
    def __init__(self, config: Config, schema: DimensionSchema, query: RowQuery) -> None:
        """Raises UsageError if a column does not exist, or cannot hold its value."""
        self.query, self._schema = query, bind_hash_key(config, schema)
        key_conditions = {
            condition.column: condition
            for condition in query.conditions
            if condition.column in schema.business_key and not condition.is_substring
        }
        key_texts = {name or "": condition.text for name, condition in key_conditions.items()}
        is_complete_key = len(key_texts) == len(schema.business_key)
        self.business_key = parse_business_key(config, schema, key_texts) if is_complete_key else None
        """The only member that can match, if the conditions determine it."""
        self.is_key_only = is_complete_key and len(query.conditions) == len(key_texts) and query.surrogate_key is None
        self._predicates = [self._build_predicate(condition) for condition in query.conditions]
        if query.surrogate_key is not None:
            self._predicates.insert(0, lambda row: row.surrogate_key == query.surrogate_key)
        if query.as_of is not None:
            self._predicates.append(_build_validity_predicate(schema, query.as_of))

    def matches_row(self, row: Row) -> bool:
        for predicate in self._predicates:  # noqa: SIM110 - `all` takes twice as long, in a scan of every row.
            if not predicate(row):
                return False
        return True

    def _build_predicate(self, condition: Condition) -> RowPredicate:
        schema = self._schema
        if condition.column is None:
            predicates = []
            for name in schema.column_indexes:
                with suppress(UsageError):  # A column whose type cannot hold the value does not match.
                    predicates.append(self._build_predicate(condition._replace(column=name)))
            return lambda row: any(predicate(row) for predicate in predicates)
        if (index := schema.column_indexes.get(condition.column)) is None:
            raise UsageError(f"There is no column {condition.column}. Choose from {', '.join(schema.column_indexes)}.")
        if condition.is_substring:
            substring = condition.text.casefold()
            return lambda row: row.values[index] is not None and substring in str(row.values[index]).casefold()
        expected: Any = parse_column_value(schema, condition.column, condition.text)
        if normalize := build_normalizer(schema.columns[index].column):
            expected = normalize(expected)
            return lambda row: bool(normalize(row.values[index]) == expected)
        return lambda row: bool(row.values[index] == expected)


def _build_validity_predicate(schema: DimensionSchema, time: int) -> RowPredicate:
    """The start is the published one, with `history.first_start`. The end is exclusive under every convention."""
    get_bounds = build_bounds_getter(schema.history)
    return lambda row: (row.end is None or time < row.end) and get_bounds(row)[0] <= time
