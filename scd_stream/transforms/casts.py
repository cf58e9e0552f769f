"""Casts between types, with Postgres's input and output formats."""

import math
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from scd_stream.transforms.canonical import parse_json
from scd_stream.transforms.errors import EvaluationError, ExpressionError
from scd_stream.transforms.intervals import convert_to_midnight, parse_interval
from scd_stream.transforms.limits import MAX_DIGITS, check_string_length
from scd_stream.transforms.numbers import EXACT, check_int, round_decimal
from scd_stream.transforms.terms import Function, Term, build_constant, build_strict_call

_WHITESPACE = " \t\n\r\f\v"
_NUMBER = r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d{1,9})?"
_TIMESTAMP = re.compile(
    r"(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d)(\.\d++)?)? ?(?:Z|UTC|([+-])(\d\d?)(?::?([0-5]\d))?)?)?"
    r"|(\d{4})(\d\d)(\d\d)",
    re.ASCII | re.IGNORECASE,
)
_BOOLEANS = {
    word[:length]: value
    for value, words in ((True, ("true", "yes", "on", "1")), (False, ("false", "no", "off", "0")))
    for word in words
    for length in range(2 if word[0] == "o" else 1, len(word) + 1)
}


def _require_syntax(pattern: str, parse: Function) -> Function:
    """Python's own parsers also accept underscores and non-ASCII digits."""
    match = re.compile(pattern, re.ASCII | re.IGNORECASE).fullmatch

    def parse_checked(text: str) -> Any:
        if not match(text := text.strip(_WHITESPACE)):
            raise ValueError
        return parse(text)

    return parse_checked


def _parse_decimal(text: str) -> Decimal:
    value = EXACT.create_decimal(text)
    exponent = int(value.as_tuple().exponent)
    if exponent < -MAX_DIGITS:
        raise OverflowError
    return round_decimal(value) if exponent > 0 else value


def _convert_to_float(value: str | Decimal) -> float:
    result = float(value)
    if (math.isinf(result) or not result) and (exact := Decimal(value)).is_finite() and exact:
        raise OverflowError
    return result


def _split_timestamp(text: str) -> tuple[datetime, timedelta]:
    """Returns the local time and the UTC offset of ISO 8601 text."""
    if not (match := _TIMESTAMP.fullmatch(text.strip(_WHITESPACE))):
        raise ValueError
    if match[11]:
        return datetime(int(match[11]), int(match[12]), int(match[13])), timedelta()
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    local = datetime(year, month, day, hour, minute, second) + timedelta(seconds=float(match[7] or 0))
    offset = timedelta(hours=int(match[9] or 0), minutes=int(match[10] or 0))
    return local, -offset if match[8] == "-" else offset


def _parse_timestamp(text: str) -> datetime:
    local, offset = _split_timestamp(text)
    return local - offset


def _parse_bytes(text: str) -> bytes:
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    if "\\" in text:
        raise ValueError
    return text.encode()


def _format_bytes(value: bytes) -> str:
    check_string_length(2 * len(value) + 2)
    return f"\\x{value.hex()}"


def _format_decimal(value: Decimal) -> str:
    return f"{value if value else value.copy_abs():f}"


def _format_float(value: float) -> str:
    if not math.isfinite(value):
        return str(Decimal(value))
    if 1e15 <= abs(value) < 1e16:  # Python switches to an exponent one digit later than Postgres.
        return f"{Decimal(repr(value)).normalize(EXACT):e}"
    return repr(value).removesuffix(".0")


def _format_timestamp(value: datetime) -> str:
    return value.isoformat(" ").rstrip("0") if value.microsecond else value.isoformat(" ")


def _convert_decimal_to_int(value: Decimal) -> int:
    return check_int(int(round_decimal(value)))


def _apply_precision(value: Decimal, precision: int, scale: int) -> Decimal:
    if (rounded := round_decimal(value, scale)) and rounded.adjusted() >= precision - scale:
        raise EvaluationError(f"a value does not fit numeric({precision}, {scale})")
    return rounded


_PARSERS: dict[str, Function] = {
    "int": _require_syntax(r"[+-]?\d++", lambda text: check_int(int(text))),
    "decimal": _require_syntax(_NUMBER, _parse_decimal),
    "float": _require_syntax(rf"{_NUMBER}|[+-]?(?:nan|inf|infinity)", _convert_to_float),
    "bool": lambda text: _BOOLEANS[text.strip(_WHITESPACE).lower()],
    "date": lambda text: _split_timestamp(text)[0].date(),
    "timestamp": _parse_timestamp,
    "local timestamp": lambda text: _split_timestamp(text)[0],
    "interval": parse_interval,
    "uuid": _require_syntax(r"\{?[0-9a-f]{4}(?:-?[0-9a-f]{4}){7}\}?", lambda text: str(UUID(text))),
    "bytes": _parse_bytes,
    "json": parse_json,
}
# None marks a cast that keeps the representation.
_CASTS: dict[tuple[str, str], Function | None] = {
    ("int", "decimal"): Decimal,
    ("int", "float"): float,
    ("int", "bool"): bool,
    ("bool", "int"): int,
    ("decimal", "int"): _convert_decimal_to_int,
    ("decimal", "float"): lambda value: _convert_to_float(value) + 0.0,
    ("float", "int"): lambda value: check_int(round(value)),
    ("float", "decimal"): lambda value: _PARSERS["decimal"](f"{value:.15g}"),
    ("date", "timestamp"): convert_to_midnight,
    ("date", "local timestamp"): convert_to_midnight,
    ("timestamp", "date"): datetime.date,
    ("local timestamp", "date"): datetime.date,
    ("timestamp", "local timestamp"): None,
    ("local timestamp", "timestamp"): None,
    ("json", "int"): lambda text: _convert_decimal_to_int(_PARSERS["decimal"](text)),
    ("json", "decimal"): _PARSERS["decimal"],
    ("json", "float"): _PARSERS["float"],
    ("json", "bool"): {"true": True, "false": False}.__getitem__,
    ("int", "string"): str,
    ("decimal", "string"): _format_decimal,
    ("float", "string"): _format_float,
    ("bool", "string"): lambda value: "true" if value else "false",
    ("date", "string"): date.isoformat,
    ("timestamp", "string"): lambda value: f"{_format_timestamp(value)}+00",
    ("local timestamp", "string"): _format_timestamp,
    ("bytes", "string"): _format_bytes,
    ("uuid", "string"): None,
    ("json", "string"): None,
    **{("string", target): parse for target, parse in _PARSERS.items()},
}


def _convert_value(convert: Function, message: str, value: Any) -> Any:
    try:
        return convert(value)
    except ValueError, ArithmeticError, KeyError:
        raise EvaluationError(message) from None


def cast_term(term: Term, target: str) -> Term:
    source = "string" if term.type == "unknown" else term.type
    if term.type == "unknown" and term.value is None:
        return build_constant(target, None)
    if source != target and (source, target) not in _CASTS:
        raise ExpressionError(f"A value of type {source} cannot be cast to {target}")
    if (convert := _CASTS.get((source, target))) is None:
        return Term(target, term.evaluate, term.is_constant, term.field_index)
    if source in ("string", "json", "float", "decimal") and target != "string":
        subject = f"the literal {term.value[:80]!r}" if term.type == "unknown" else f"a value of type {source}"
        convert = partial(_convert_value, convert, f"{subject} cannot be cast to {target}")
    return build_strict_call(target, convert, term)


def apply_type_modifiers(term: Term, modifiers: tuple[int, ...]) -> Term:
    """Applies the length of `varchar(n)`, or the precision and scale of `numeric(p, s)`."""
    if not modifiers:
        return term
    size, scale = (*modifiers, 0)[:2]
    if term.type == "string" and size:
        return build_strict_call("string", lambda text: text[:size], term)
    if not 0 < size <= MAX_DIGITS or scale > MAX_DIGITS:
        raise ExpressionError(f"The type modifiers {modifiers} are out of range")
    return build_strict_call("decimal", lambda value: _apply_precision(value, size, scale), term)
