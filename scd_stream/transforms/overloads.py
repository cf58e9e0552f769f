"""The registry of strict functions and operators, and Postgres's rules for choosing an overload."""

from collections.abc import Sequence
from typing import NamedTuple

from scd_stream.transforms.errors import ExpressionError
from scd_stream.transforms.terms import Function

_IMPLICIT_CASTS = {
    ("int", "decimal"), ("int", "float"), ("decimal", "float"),
    ("date", "local timestamp"), ("date", "timestamp"), ("local timestamp", "timestamp"),
}  # fmt: skip
_PREFERRED_TYPES = {"string", "float", "timestamp"}


class Overload(NamedTuple):
    parameter_types: tuple[str, ...]
    result_type: str
    function: Function
    validate: Function | None
    """Receives the value of each constant argument, and None for the others, at compile time."""


class Registry(dict[str, list[Overload]]):
    def add(self, names: str, signature: str, function: Function, validate: Function | None = None) -> None:
        """`names` is separated by spaces. In `signature`, as in "string, int? -> string", `?` marks an option."""
        parameters, result_type = signature.split(" -> ")
        types = tuple(parameters.replace("?", "").split(", "))
        for name in names.split():
            for count in range(len(types) - parameters.count("?"), len(types) + 1):
                self.setdefault(name, []).append(Overload(types[:count], result_type, function, validate))


def resolve_overload(name: str, overloads: Sequence[Overload], types: Sequence[str]) -> Overload:
    def accepts_arguments(overload: Overload) -> bool:
        return len(overload.parameter_types) == len(types) and all(
            pair[0] in (pair[1], "unknown") or pair in _IMPLICIT_CASTS
            for pair in zip(types, overload.parameter_types, strict=True)
        )

    def rank_overload(overload: Overload) -> tuple[bool, int, int]:
        pairs = list(zip(types, overload.parameter_types, strict=True))
        return (
            # An operator's untyped operand takes the type of the other operand, if that overload exists.
            not name[0].isalpha() and set(overload.parameter_types) == set(types) - {"unknown"},
            sum(actual == expected for actual, expected in pairs),
            sum(actual != expected and expected in _PREFERRED_TYPES for actual, expected in pairs),
        )

    if candidates := list(filter(accepts_arguments, overloads)):
        return max(candidates, key=rank_overload)
    expected = ", ".join(f"({', '.join(overload.parameter_types)})" for overload in overloads[:6])
    raise ExpressionError(
        f"`{name}` does not accept ({', '.join(types)}). It accepts {expected}{', ...' * (len(overloads) > 6)}. "
        "Cast an argument, or declare the field's type"
    )


def find_common_type(name: str, types: Sequence[str]) -> str:
    common = "unknown"
    for current in types:
        if common == "unknown" or (common, current) in _IMPLICIT_CASTS:
            common = current
        elif current not in (common, "unknown") and (current, common) not in _IMPLICIT_CASTS:
            raise ExpressionError(
                f"`{name}` cannot combine {common} and {current}. Cast an argument, or declare the field's type"
            )
    return "string" if common == "unknown" else common
