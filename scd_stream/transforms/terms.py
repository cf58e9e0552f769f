"""Typed closures, from which an expression is composed.

While an expression runs, null is None and each type has one Python representation:

    string, uuid, json           canonical text
    int, float, decimal, bool    int, float, Decimal, bool
    date, bytes, interval        date, bytes, Interval
    timestamp, local timestamp   naive datetime; the former is in UTC

A quoted literal or `null` has the type `unknown` until its context gives it one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type Row = tuple[Any, ...]
type Evaluator = Callable[[Row], Any]
type Function = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Term:
    type: str
    evaluate: Evaluator
    is_constant: bool = False
    field_index: int | None = None
    """Set where `evaluate(row)` is `row[field_index]`, so that a caller can save the call."""

    @property
    def value(self) -> Any:
        """The value of a constant."""
        return self.evaluate(())


def build_constant(value_type: str, value: Any) -> Term:
    return Term(value_type, lambda row: value, is_constant=True)


def build_term(result_type: str, evaluate: Evaluator, *operands: Term) -> Term:
    """Folds the term into a constant if all of its `operands` are constants."""
    if all(operand.is_constant for operand in operands):
        return build_constant(result_type, evaluate(()))
    return Term(result_type, evaluate)


def build_strict_call(result_type: str, function: Function, *operands: Term) -> Term:
    """Builds a call that returns null if any operand is null."""
    if any(operand.is_constant and operand.value is None for operand in operands):
        return build_constant(result_type, None)
    return build_term(result_type, _specialize_call(function, *operands), *operands)


def _specialize_call(function: Function, first: Term, *others: Term) -> Evaluator:
    index, evaluate_first = first.field_index, first.evaluate
    if not others:
        if index is not None:
            return lambda row: None if (value := row[index]) is None else function(value)
        return lambda row: None if (value := evaluate_first(row)) is None else function(value)
    if len(others) == 1 and others[0].is_constant:
        constant = others[0].value
        if index is not None:
            return lambda row: None if (value := row[index]) is None else function(value, constant)
        return lambda row: None if (value := evaluate_first(row)) is None else function(value, constant)
    if len(others) == 1:
        evaluate_second = others[0].evaluate

        def call_binary(row: Row) -> Any:
            left, right = evaluate_first(row), evaluate_second(row)
            return None if left is None or right is None else function(left, right)

        return call_binary
    if all(other.is_constant for other in others):
        constants = tuple(other.value for other in others)
        return lambda row: None if (value := evaluate_first(row)) is None else function(value, *constants)
    evaluators = [operand.evaluate for operand in (first, *others)]

    def call_variadic(row: Row) -> Any:
        values = [evaluate(row) for evaluate in evaluators]
        return None if None in values else function(*values)

    return call_variadic
