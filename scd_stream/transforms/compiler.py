"""Type-checks a syntax tree and composes its closures."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from scd_stream.transforms import date_formats, dates, intervals, json_operators, numbers, strings
from scd_stream.transforms.canonical import build_field_term, build_output_term
from scd_stream.transforms.casts import apply_type_modifiers, cast_term
from scd_stream.transforms.errors import EvaluationError, ExpressionError, describe_failure
from scd_stream.transforms.operators import SPECIAL_FORMS
from scd_stream.transforms.overloads import Overload, resolve_overload
from scd_stream.transforms.syntax import Node
from scd_stream.transforms.terms import Evaluator, Row, Term, build_constant, build_strict_call

_FAILURES = (EvaluationError, ArithmeticError, ValueError)
_VOLATILE_FUNCTIONS = {
    "now", "age", "clock_timestamp", "statement_timestamp", "transaction_timestamp", "timeofday", "current_timestamp",
    "current_date", "random", "random_normal", "gen_random_uuid", "uuidv4", "uuidv7", "nextval",
}  # fmt: skip
_FUNCTIONS: dict[str, list[Overload]] = {}
for _module in (numbers, strings, intervals, dates, date_formats, json_operators):
    for _name, _overloads in _module.FUNCTIONS.items():
        _FUNCTIONS.setdefault(_name, []).extend(_overloads)


@dataclass(frozen=True, slots=True)
class Expression:
    result_type: str
    """A column type."""
    fields: tuple[str, ...]
    """The referenced fields in order of first use. A nested path is joined with dots."""
    evaluate: Evaluator
    """Maps a tuple of canonical values, one for each of `fields`, to a canonical value. Raises EvaluationError."""


def list_expression_fields(text: str) -> tuple[str, ...]:
    """Returns `Expression.fields` without a type check. Raises ExpressionError."""
    from scd_stream.transforms.parser import parse_expression

    return tuple(dict.fromkeys(parse_expression(text).list_fields()))


def compile_expression(
    text: str, field_types: Mapping[str, str], result_type: str | None = None, *, is_condition: bool = False
) -> Expression:
    """Compiles `text`, or raises ExpressionError. A field that is not in `field_types` is a string.

    The result is cast to `result_type` if that is given. With `is_condition`, the result must be a bool without a cast.
    """
    from scd_stream.transforms.parser import parse_expression

    tree = parse_expression(text)
    types = {field: field_types.get(field, "string") for field in tree.list_fields()}
    compiler = _Compiler(types)
    term = compiler.compile_node(Node("$result", tree, value=(result_type, is_condition)))
    evaluate = term.evaluate

    def evaluate_row(row: Row) -> object:
        try:
            return evaluate(row)
        except _FAILURES as error:
            message = describe_failure(error)
        raise EvaluationError(message)  # Outside the handler, so that no chained exception holds an operand.

    return Expression(term.type, tuple(types), evaluate_row)


class _Compiler:
    def __init__(self, field_types: dict[str, str]) -> None:
        self._field_types = field_types
        self._fields = {name: build_field_term(field_types[name], index) for index, name in enumerate(field_types)}

    def compile_node(self, node: Node) -> Term:
        arguments = [self.compile_node(argument) for argument in node.arguments]
        try:
            return self._build_node(node, arguments)
        except ExpressionError as error:
            message = str(error)
        except _FAILURES as error:
            construct = "A cast or literal" if node.name.startswith("$") else f"`{node.name}`"
            message = f"{construct} fails on its constant arguments: {describe_failure(error)}"
        fields = ", ".join(f"`{name}` ({self._field_types[name]})" for name in node.list_fields()[:10])
        raise ExpressionError(f"{message}. Fields: {fields}." if fields else f"{message}.")

    def _build_node(self, node: Node, arguments: list[Term]) -> Term:
        match node.name:
            case "$field":
                return self._fields[node.value]
            case "$text":
                return build_constant("unknown", node.value)
            case "$bool":
                return build_constant("bool", node.value)
            case "$number":
                literal = build_constant("unknown", node.value)
                number = cast_term(literal, "decimal")
                is_int = node.value.lstrip("-").isdigit() and -(2**63) <= number.value < 2**63
                return cast_term(literal, "int") if is_int else number
            case "$cast":
                return apply_type_modifiers(cast_term(arguments[0], node.value[0]), node.value[1])
            case "$result":
                return _build_result(arguments[0], *node.value)
        return _build_call(node.name, arguments)


def _build_result(term: Term, result_type: str | None, is_condition: bool) -> Term:
    if is_condition and term.type not in ("bool", "unknown"):
        raise ExpressionError(f"A condition must be a bool, not {term.type}. Compare it, or declare the field's type")
    if term.type == "interval":
        raise ExpressionError("An interval is not a column type. Use `extract(epoch from ...)` for its seconds")
    inferred_type = {"unknown": "string", "local timestamp": "timestamp"}.get(term.type, term.type)
    return build_output_term(cast_term(term, "bool" if is_condition else result_type or inferred_type))


def _build_call(name: str, arguments: list[Term]) -> Term:
    if name in SPECIAL_FORMS:
        build, minimum, maximum = SPECIAL_FORMS[name]
        if not minimum <= len(arguments) <= (maximum or len(arguments)):
            expected = minimum if minimum == maximum else f"at least {minimum}"
            raise ExpressionError(f"`{name}` expects {expected} arguments, not {len(arguments)}")
        return build(name, arguments)
    if name in _VOLATILE_FUNCTIONS:
        raise ExpressionError(f"`{name}` can read the clock or is random, so a replay would differ. Use a source field")
    if name not in _FUNCTIONS:
        suggestions = get_close_matches(name, [*_FUNCTIONS, *SPECIAL_FORMS], n=1, cutoff=0.75)
        remedy = f"The closest name is `{suggestions[0]}`" if suggestions else "See docs/expressions.md"
        raise ExpressionError(f"The function `{name}` is not supported. {remedy}")
    if name == "substring" and len(arguments) > 1 and arguments[1].type == "unknown" and arguments[1].value:
        raise ExpressionError("`substring` with a regular expression is not supported. Use `split_part` or `position`")
    overload = resolve_overload(name, _FUNCTIONS[name], [argument.type for argument in arguments])
    arguments = [cast_term(*pair) for pair in zip(arguments, overload.parameter_types, strict=True)]
    if overload.validate:
        overload.validate(*(argument.value if argument.is_constant else None for argument in arguments))
    return build_strict_call(overload.result_type, overload.function, *arguments)
