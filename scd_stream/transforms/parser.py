"""Parses text with sqlglot into a syntax tree. Imported on first use, because sqlglot is slow to import."""

from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ErrorLevel, ParseError, TokenError
from sqlglot.parsers.postgres import PostgresParser
from sqlglot.tokenizer_core import Token, TokenType

from scd_stream.transforms.errors import ExpressionError
from scd_stream.transforms.limits import MAX_DEPTH, MAX_EXPRESSION_LENGTH, MAX_NESTING, MAX_PARSER_STEPS
from scd_stream.transforms.syntax import TOO_DEEP_MESSAGE, Node

_BINARY_OPERATORS: dict[type, str] = {
    exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%", exp.Pow: "^", exp.DPipe: "||",
    exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">=",
    exp.NullSafeEQ: "is not distinct from",
}  # fmt: skip
_TYPES = {
    "TEXT": "string", "VARCHAR": "string", "SMALLINT": "int", "INT": "int", "BIGINT": "int", "DOUBLE": "float",
    "DECIMAL": "decimal", "BOOLEAN": "bool", "DATE": "date", "TIMESTAMPTZ": "timestamp", "UUID": "uuid",
    "TIMESTAMP": "local timestamp", "VARBINARY": "bytes", "JSON": "json", "JSONB": "json", "INTERVAL": "interval",
}  # fmt: skip
_MAX_MODIFIER_COUNTS = {"VARCHAR": 1, "DECIMAL": 2}


class _Tokenizer(Postgres.Tokenizer):
    COMMANDS: ClassVar = set()  # Otherwise a leading field named `show` or `fetch` starts a statement.


class _Parser(PostgresParser):
    """Keeps calls as written: sqlglot would rewrite their names, arguments and formats for transpilation."""

    FUNCTIONS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {
        name: PostgresParser.FUNCTION_PARSERS[name] for name in ("CAST", "EXTRACT", "POSITION", "SUBSTRING", "TRIM")
    }
    NO_PAREN_FUNCTION_PARSERS: ClassVar = {"CASE": PostgresParser.NO_PAREN_FUNCTION_PARSERS["CASE"]}
    step_count = 0

    def _advance(self, times: int = 1) -> None:
        self.step_count += 1
        if self.step_count > MAX_PARSER_STEPS:
            raise ExpressionError(f"The expression needs more than {MAX_PARSER_STEPS} parser steps. Simplify it.")
        super()._advance(times)


def parse_expression(text: str) -> Node:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ExpressionError(f"The expression has {len(text)} characters. The limit is {MAX_EXPRESSION_LENGTH}.")
    dialect = Postgres()
    try:
        tokens = _Tokenizer(dialect).tokenize(text)
        _check_tokens(tokens)
        trees = _Parser(dialect=dialect).parse_into(exp.Condition, tokens, text)
        if len(trees) != 1 or trees[0] is None:
            raise ExpressionError("Expected exactly one SQL expression, such as `price > 0`.")
        return _convert_tree(trees[0], 0)
    except TokenError:
        raise ExpressionError("The expression has an unterminated quote or comment, or an invalid literal.") from None
    except ParseError as error:
        if isinstance(error.__cause__, RecursionError):
            raise ExpressionError(TOO_DEEP_MESSAGE) from None
        detail = error.errors[0] if error.errors else {}
        raise ExpressionError(
            f"Syntax error near `{detail.get('highlight', '')}` at line {detail.get('line', 1)}, column "
            f"{detail.get('col', 1)}. Put a field name that is an SQL keyword in double quotes."
        ) from None
    except RecursionError:
        raise ExpressionError(TOO_DEEP_MESSAGE) from None


def _check_tokens(tokens: list[Token]) -> None:
    if not tokens:
        raise ExpressionError("The expression is empty.")
    nesting = 0
    for token in tokens:
        nesting += token.token_type in (TokenType.L_PAREN, TokenType.CASE)
        nesting -= token.token_type in (TokenType.R_PAREN, TokenType.END)
        if nesting > MAX_NESTING:
            raise ExpressionError(f"The expression nests parentheses and `case` more than {MAX_NESTING} levels deep.")


def _convert_tree(tree: Any, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise ExpressionError(TOO_DEEP_MESSAGE)
    node = _convert_leaf(tree) or _convert_operation(tree, depth + 1)
    if node is None:
        raise ExpressionError(
            f"`{tree.sql('postgres', unsupported_level=ErrorLevel.IGNORE)[:200]}` is not supported. An expression "
            "reads only its row, never the clock or the session. See docs/expressions.md for the supported syntax."
        )
    return Node("not", node) if tree.args.get("negate") else node


def _convert_leaf(tree: Any) -> Node | None:
    match tree:
        case exp.Null():
            return Node("$text")
        case exp.Boolean():
            return Node("$bool", value=tree.this)
        case exp.Literal():
            return Node("$text" if tree.is_string else "$number", value=tree.this)
        case exp.ByteString() | exp.RawString():  # E'...' and $$...$$
            return Node("$text", value=tree.this)
        case exp.Neg(this=exp.Literal(is_string=False)):
            return Node("$number", value=f"-{tree.this.this}")
        case exp.Column() | exp.Dot() if all(
            type(part) in (exp.Column, exp.Dot, exp.Identifier) for part in tree.walk()
        ):
            return Node("$field", value=".".join(part.name for part in tree.parts))
        case exp.Interval(this=exp.Literal()) if isinstance(tree.unit, exp.Var | None):
            text = f"{tree.this.this} {tree.text('unit')}"
            return Node("$cast", Node("$text", value=text), value=("interval", ()))
    return None


def _convert_operation(tree: Any, depth: int) -> Node | None:
    def convert(*children: Any) -> list[Node]:
        return [_convert_tree(child, depth) for child in children if child is not None]

    get = tree.args.get
    if operator := _BINARY_OPERATORS.get(type(tree)):
        return Node(operator, *convert(tree.this, tree.expression))
    match tree:
        case exp.Paren():
            return convert(tree.this)[0]
        case exp.And() | exp.Or():
            return Node(tree.key, *convert(*tree.flatten(unnest=False)))
        case exp.Not():
            return Node("not", *convert(tree.this))
        case exp.Neg():
            return Node("-", *convert(tree.this))
        case exp.NullSafeNEQ():
            return Node("not", Node("is not distinct from", *convert(tree.this, tree.expression)))
        case exp.Is(expression=exp.Null()):
            return Node("is null", *convert(tree.this))
        case exp.Is(expression=exp.Boolean()):
            return Node("is true" if tree.expression.this else "is false", *convert(tree.this))
        case exp.In() if tree.expressions:
            return Node("in", *convert(tree.this, *tree.expressions))
        case exp.Between():
            operand, low, high = convert(tree.this, get("low"), get("high"))
            bounds = [(low, high), (high, low)] if get("symmetric") else [(low, high)]
            return Node("or", *(Node("and", Node(">=", operand, a), Node("<=", operand, b)) for a, b in bounds))
        case exp.Like() | exp.ILike():
            return Node(tree.key, *convert(tree.this, tree.expression))
        case exp.Escape(this=exp.Like() | exp.ILike()):
            node = Node(tree.this.key, *convert(tree.this.this, tree.this.expression, tree.expression))
            return Node("not", node) if tree.this.args.get("negate") else node
        case exp.Case() if get("ifs"):
            operands, arguments = convert(tree.this), []
            for branch in get("ifs"):
                condition, result = convert(branch.this, branch.args["true"])
                arguments += [Node("=", *operands, condition) if operands else condition, result]
            return Node("case", *arguments, *convert(get("default") or exp.Null()))
        case exp.Cast() if not (get("format") or get("default")) and (target := _convert_type(tree.to)):
            return Node("$cast", *convert(tree.this), value=target)
        case exp.Anonymous():
            return Node(tree.name.lower().lstrip("$"), *convert(*tree.expressions))
        case exp.Extract():
            return Node("extract", Node("$text", value=tree.this.name), *convert(tree.expression))
        case exp.AtTimeZone():
            return Node("timezone", *convert(get("zone"), tree.this))
        case exp.StrPosition():
            return Node("strpos", *convert(tree.this, get("substr"), get("position")))
        case exp.Substring():
            return Node("substring", *convert(tree.this, get("start"), get("length")))
        case exp.Trim() if not get("collation"):
            name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(get("position"), "btrim")
            return Node(name, *convert(tree.this, tree.expression))
        case exp.JSONExtract() | exp.JSONExtractScalar():
            key = tree.expression
            if isinstance(key, exp.JSONPath):
                step = key.expressions[-1]
                key = exp.Literal(this=str(step.this), is_string=isinstance(step, exp.JSONPathKey))
            return Node("->" if isinstance(tree, exp.JSONExtract) else "->>", *convert(tree.this, key))
    return None


def _convert_type(data_type: Any) -> tuple[str, tuple[int, ...]] | None:
    """Returns the type and its modifiers, such as a precision and a scale."""
    name = getattr(data_type.this, "name", "")
    modifiers = [modifier.name for modifier in data_type.expressions]
    if name not in _TYPES or len(modifiers) > _MAX_MODIFIER_COUNTS.get(name, 0):
        return None
    if not all(modifier.isdecimal() and len(modifier) < 8 for modifier in modifiers):
        return None
    return _TYPES[name], tuple(map(int, modifiers))
