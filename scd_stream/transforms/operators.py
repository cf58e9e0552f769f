"""Operators and functions that are polymorphic, short-circuiting or not strict in null."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from scd_stream.transforms.casts import cast_term
from scd_stream.transforms.errors import ExpressionError
from scd_stream.transforms.intervals import get_comparison_key
from scd_stream.transforms.limits import check_string_length
from scd_stream.transforms.overloads import find_common_type
from scd_stream.transforms.strings import compile_like_pattern, concatenate_strings
from scd_stream.transforms.terms import Function, Row, Term, build_constant, build_strict_call, build_term

_COMPARISONS: dict[str, Function] = {
    "=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
# In Postgres, NaN equals itself and is greater than any other float.
_COMPARISON_KEYS: dict[str, Function] = {
    "float": lambda value: (False, value) if value == value else (True, 0.0),
    "interval": get_comparison_key,
}


def require_type(name: str, term: Term, expected: str) -> Term:
    if term.type not in (expected, "unknown"):
        raise ExpressionError(f"`{name}` expects {expected}, not {term.type}. Cast it, or declare the field's type")
    return cast_term(term, expected)


def _unify_types(name: str, terms: list[Term]) -> list[Term]:
    common_type = find_common_type(name, [term.type for term in terms])
    return [cast_term(term, common_type) for term in terms]


def _build_comparison_keys(name: str, terms: list[Term]) -> list[Term]:
    terms = _unify_types(name, terms)
    if terms[0].type == "json" and name in ("<", "<=", ">", ">="):
        raise ExpressionError(f"`{name}` does not accept json. Extract a value with `->>` and cast it")
    key = _COMPARISON_KEYS.get(terms[0].type)
    return [build_strict_call(term.type, key, term) for term in terms] if key else terms


def _build_comparison(name: str, terms: list[Term]) -> Term:
    return build_strict_call("bool", _COMPARISONS[name], *_build_comparison_keys(name, terms))


def _build_not_distinct(name: str, terms: list[Term]) -> Term:
    left, right = (term.evaluate for term in _build_comparison_keys(name, terms))
    return build_term("bool", lambda row: left(row) == right(row), *terms)


def _build_is(name: str, terms: list[Term]) -> Term:
    expected = {"is null": None, "is true": True, "is false": False}[name]
    evaluate = (terms[0] if expected is None else require_type(name, terms[0], "bool")).evaluate
    return build_term("bool", lambda row: evaluate(row) is expected, *terms)


def _build_not(name: str, terms: list[Term]) -> Term:
    return build_strict_call("bool", operator.not_, require_type(name, terms[0], "bool"))


def _build_connective(name: str, terms: list[Term]) -> Term:
    terms = [require_type(name, term, "bool") for term in terms]
    decisive = name == "or"
    if any(term.is_constant and term.value is decisive for term in terms):
        return build_constant("bool", decisive)
    evaluators = [term.evaluate for term in terms]

    def evaluate_connective(row: Row) -> bool | None:
        result: bool | None = not decisive
        for evaluate in evaluators:
            if (value := evaluate(row)) is None:
                result = None
            elif value == decisive:
                return decisive
        return result

    return terms[0] if len(terms) == 1 else build_term("bool", evaluate_connective, *terms)


def _build_in(name: str, terms: list[Term]) -> Term:
    operand, *items = _build_comparison_keys(name, terms)
    if all(item.is_constant for item in items):
        values = {item.value for item in items}
        default = None if None in values else False
        return build_strict_call("bool", lambda value: value in values or default, operand)
    evaluate_operand, evaluators = operand.evaluate, [item.evaluate for item in items]

    def evaluate_in(row: Row) -> bool | None:
        value = evaluate_operand(row)
        result: bool | None = None if value is None else False
        for evaluate in evaluators:
            if (item := evaluate(row)) is None:
                result = None
            elif item == value:
                return True
        return result

    return Term("bool", evaluate_in)


def _build_case(name: str, terms: list[Term]) -> Term:
    """`terms` alternates conditions and results, and ends with the default."""
    *results, default = _unify_types(name, [*terms[1::2], terms[-1]])
    conditions = [require_type("when", term, "bool") for term in terms[:-1:2]]
    branches = [(condition.evaluate, result.evaluate) for condition, result in zip(conditions, results, strict=True)]
    evaluate_default = default.evaluate

    def evaluate_case(row: Row) -> Any:
        for evaluate_condition, evaluate_result in branches:
            if evaluate_condition(row):
                return evaluate_result(row)
        return evaluate_default(row)

    return build_term(default.type, evaluate_case, *terms)


def _build_coalesce(name: str, terms: list[Term]) -> Term:
    terms = _unify_types(name, terms)
    evaluators = [term.evaluate for term in terms]

    def evaluate_coalesce(row: Row) -> Any:
        for evaluate in evaluators:
            if (value := evaluate(row)) is not None:
                return value
        return None

    return build_term(terms[0].type, evaluate_coalesce, *terms)


def _build_nullif(name: str, terms: list[Term]) -> Term:
    first, second = _unify_types(name, terms)
    if first.is_constant and first.value is None:
        return first
    # Postgres compares dates and timestamps without a cast, so the result keeps the first argument's type.
    result_type = terms[0].type if terms[0].type in ("date", "local timestamp") else first.type
    key = _COMPARISON_KEYS.get(first.type)
    evaluate_first, evaluate_second = first.evaluate, second.evaluate

    def evaluate_nullif(row: Row) -> Any:
        value, other = evaluate_first(row), evaluate_second(row)
        if value is None or other is None:
            return value
        return None if (key(value) == key(other) if key else value == other) else value

    return cast_term(build_term(first.type, evaluate_nullif, *terms), result_type)


def _build_extremum(name: str, terms: list[Term]) -> Term:
    terms = _unify_types(name, terms)
    if terms[0].type == "json":
        raise ExpressionError(f"`{name}` does not accept json. Extract a value with `->>` and cast it")
    select: Function = max if name == "greatest" else min
    key, evaluators = _COMPARISON_KEYS.get(terms[0].type), [term.evaluate for term in terms]

    def evaluate_extremum(row: Row) -> Any:
        return select((value for evaluate in evaluators if (value := evaluate(row)) is not None), key=key, default=None)

    return build_term(terms[0].type, evaluate_extremum, *terms)


def _build_concatenation(name: str, terms: list[Term]) -> Term:
    types = {term.type for term in terms}
    if not types & {"string", "unknown"} or (types & {"json", "bytes"} and "string" not in types):
        raise ExpressionError(f"`||` does not accept ({terms[0].type}, {terms[1].type}). Cast an operand to text")
    return build_strict_call("string", concatenate_strings, *(cast_term(term, "string") for term in terms))


def _build_concat(name: str, terms: list[Term]) -> Term:
    separator, *parts = terms if name == "concat_ws" else [build_constant("string", ""), *terms]
    evaluate_separator = require_type(name, separator, "string").evaluate
    # Unlike a cast, these functions write a bool as t or f.
    parts = [build_strict_call("string", "ft".__getitem__, part) if part.type == "bool" else part for part in parts]
    evaluators = [cast_term(part, "string").evaluate for part in parts]

    def evaluate_concat(row: Row) -> str | None:
        delimiter: str | None = evaluate_separator(row)
        texts, length = [], 0
        for evaluate in evaluators:
            if (text := evaluate(row)) is not None and delimiter is not None:
                check_string_length(length := length + len(text))
                length += len(delimiter)
                texts.append(text)
        return None if delimiter is None else delimiter.join(texts)

    return build_term("string", evaluate_concat, *terms)


def _build_like(name: str, terms: list[Term]) -> Term:
    operand, *pattern = (require_type(name, term, "string") for term in terms)
    compile_pattern = partial(compile_like_pattern, ignore_case=name == "ilike")
    # A constant pattern folds into its matcher.
    matcher = build_strict_call("pattern", compile_pattern, *pattern)
    if matcher.is_constant and matcher.value:
        return build_strict_call("bool", matcher.value, operand)
    return build_strict_call("bool", operator.call, matcher, operand)


# The builder, and the minimum and maximum argument count.
SPECIAL_FORMS: dict[str, tuple[Callable[[str, list[Term]], Term], int, int | None]] = {
    **dict.fromkeys(_COMPARISONS, (_build_comparison, 2, 2)),
    **dict.fromkeys(("is null", "is true", "is false"), (_build_is, 1, 1)),
    **dict.fromkeys(("and", "or"), (_build_connective, 1, None)),
    **dict.fromkeys(("greatest", "least"), (_build_extremum, 1, None)),
    **dict.fromkeys(("like", "ilike"), (_build_like, 2, 3)),
    "is not distinct from": (_build_not_distinct, 2, 2),
    "not": (_build_not, 1, 1),
    "in": (_build_in, 2, None),
    "case": (_build_case, 3, None),
    "coalesce": (_build_coalesce, 1, None),
    "nullif": (_build_nullif, 2, 2),
    "||": (_build_concatenation, 2, 2),
    "concat": (_build_concat, 1, None),
    "concat_ws": (_build_concat, 2, None),
}
