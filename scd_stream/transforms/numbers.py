"""Integer, float and decimal arithmetic. A Decimal's exponent is the negative of Postgres's display scale."""

import decimal
import math
import operator
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal
from functools import lru_cache, partial

from scd_stream.transforms.errors import EvaluationError
from scd_stream.transforms.limits import MAX_DIGITS
from scd_stream.transforms.overloads import Registry
from scd_stream.transforms.terms import Function

# The precision holds the exact product of any two values. The exponent limits trap before a value grows further.
EXACT = Context(
    prec=4 * MAX_DIGITS + 10,
    rounding=ROUND_HALF_UP,
    Emax=MAX_DIGITS - 1,
    Emin=-2 * MAX_DIGITS,
    traps=[decimal.Overflow, decimal.Subnormal, decimal.InvalidOperation, decimal.DivisionByZero],
)
_UNBOUNDED = Context(prec=decimal.MAX_PREC)
_MIN_SIGNIFICANT_DIGITS = 16
_INT_OVERFLOW = "an int result exceeds 64 bits"


def check_int(value: int) -> int:
    if -(2**63) <= value < 2**63:
        return value
    raise EvaluationError(_INT_OVERFLOW)


def _divide_ints(dividend: int, divisor: int) -> int:
    return check_int(dividend // divisor if (dividend < 0) == (divisor < 0) else -(-dividend // divisor))


def _compute_int_remainder(dividend: int, divisor: int) -> int:
    return dividend % abs(divisor) if dividend >= 0 else -(-dividend % abs(divisor))


def _check_float_range(function: Function, can_underflow: bool = False) -> Function:
    def compute_checked(left: float, right: float) -> float:
        result: float = function(left, right)
        overflows = math.isinf(result) or (can_underflow and not result and left and right)
        if overflows and math.isfinite(left) and math.isfinite(right):
            raise OverflowError
        return result

    return compute_checked


def _round_float(function: Function, value: float) -> float:
    return math.copysign(function(value), value) if math.isfinite(value) else value


def _exponentiate_float(value: float) -> float:
    if not (result := math.exp(value)) and math.isfinite(value):
        raise OverflowError
    return result


def _get_scale(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


@lru_cache(maxsize=256)
def _get_quantum(scale: int) -> Decimal:
    return Decimal((0, (1,), -max(-MAX_DIGITS - 1, min(scale, MAX_DIGITS))))


def round_decimal(value: Decimal, scale: int = 0, rounding: str = ROUND_HALF_UP) -> Decimal:
    rounded = value.quantize(_get_quantum(scale), rounding, _UNBOUNDED)
    return rounded if scale >= 0 else rounded.quantize(1, context=EXACT)


def _get_leading_group(value: Decimal) -> tuple[int, int]:
    """Returns the weight and the value of the first digit in base 10,000, which is how Postgres stores a numeric."""
    if not value:
        return 0, 0
    weight = value.adjusted() // 4
    return weight, abs(int(value.scaleb(-4 * weight, _UNBOUNDED)))


def _divide_decimals(dividend: Decimal, divisor: Decimal) -> Decimal:
    (left_weight, left_digit), (right_weight, right_digit) = _get_leading_group(dividend), _get_leading_group(divisor)
    weight = left_weight - right_weight - (left_digit <= right_digit)
    scale = min(max(_MIN_SIGNIFICANT_DIGITS - 4 * weight, _get_scale(dividend), _get_scale(divisor)), MAX_DIGITS)
    # One truncated extra digit decides the rounding exactly.
    quotient = _divide_truncating(dividend.scaleb(scale + 1, _UNBOUNDED), divisor)
    return round_decimal(quotient.scaleb(-scale - 1, EXACT), scale)


def _divide_truncating(dividend: Decimal, divisor: Decimal) -> Decimal:
    if not divisor:
        raise ZeroDivisionError
    return _UNBOUNDED.divide_int(dividend, divisor)


def _compute_decimal_remainder(dividend: Decimal, divisor: Decimal) -> Decimal:
    if not divisor:
        raise ZeroDivisionError
    return EXACT.remainder(dividend, divisor)


def _approximate_decimal(function: Function, *operands: Decimal) -> Decimal:
    """Rounds `function` to 16 significant digits, or to the largest scale of the `operands` if that keeps more."""
    context = EXACT.copy()
    context.prec = 20
    magnitude = function(context, *operands).adjusted()  # An overflow is detected here, at low precision.
    scale = min(max(_MIN_SIGNIFICANT_DIGITS - magnitude, *map(_get_scale, operands)), MAX_DIGITS)
    context.prec = max(magnitude + scale, 0) + 10
    result = function(context, *operands)
    if not result.is_finite():
        raise OverflowError
    return round_decimal(result, scale)


def _raise_decimal(context: Context, base: Decimal, exponent: Decimal) -> Decimal:
    return context.power(base, exponent) if exponent else Decimal(1)


def _compute_logarithm(context: Context, base: Decimal, value: Decimal) -> Decimal:
    if base <= 0:
        raise ValueError
    return context.divide(context.ln(value), context.ln(base))


FUNCTIONS = Registry()
_add = FUNCTIONS.add
_add("+", "int, int -> int", lambda left, right: check_int(left + right))
_add("-", "int, int -> int", lambda left, right: check_int(left - right))
_add("*", "int, int -> int", lambda left, right: check_int(left * right))
_add("/", "int, int -> int", _divide_ints)
_add("% mod", "int, int -> int", _compute_int_remainder)
_add("-", "int -> int", lambda value: check_int(-value))
_add("abs", "int -> int", lambda value: check_int(abs(value)))

_add("+", "decimal, decimal -> decimal", EXACT.add)
_add("-", "decimal, decimal -> decimal", EXACT.subtract)
_add("*", "decimal, decimal -> decimal", EXACT.multiply)
_add("/", "decimal, decimal -> decimal", _divide_decimals)
_add("% mod", "decimal, decimal -> decimal", _compute_decimal_remainder)
_add("div", "decimal, decimal -> decimal", lambda left, right: EXACT.plus(_divide_truncating(left, right)))
_add("-", "decimal -> decimal", EXACT.minus)
_add("abs", "decimal -> decimal", EXACT.abs)
_add("sign", "decimal -> decimal", lambda value: Decimal((value > 0) - (value < 0)))
_add("round", "decimal, int? -> decimal", round_decimal)
_add("trunc", "decimal, int? -> decimal", partial(round_decimal, rounding=ROUND_DOWN))
_add("floor", "decimal -> decimal", partial(round_decimal, rounding=ROUND_FLOOR))
_add("ceil ceiling", "decimal -> decimal", partial(round_decimal, rounding=ROUND_CEILING))
_add("^ power pow", "decimal, decimal -> decimal", partial(_approximate_decimal, _raise_decimal))
_add("sqrt", "decimal -> decimal", partial(_approximate_decimal, Context.sqrt))
_add("exp", "decimal -> decimal", partial(_approximate_decimal, Context.exp))
_add("ln", "decimal -> decimal", partial(_approximate_decimal, Context.ln))
_add("log log10", "decimal -> decimal", partial(_approximate_decimal, Context.log10))
_add("log", "decimal, decimal -> decimal", partial(_approximate_decimal, _compute_logarithm))

_add("+", "float, float -> float", _check_float_range(operator.add))
_add("-", "float, float -> float", _check_float_range(operator.sub))
_add("*", "float, float -> float", _check_float_range(operator.mul, can_underflow=True))
_add("/", "float, float -> float", _check_float_range(lambda a, b: a if a != a else a / b, can_underflow=True))
_add("^ power pow", "float, float -> float", _check_float_range(math.pow, can_underflow=True))
_add("-", "float -> float", operator.neg)
_add("abs", "float -> float", abs)
_add("sign", "float -> float", lambda value: float((value > 0) - (value < 0)))
_add("round", "float -> float", partial(_round_float, round))
_add("trunc", "float -> float", partial(_round_float, math.trunc))
_add("floor", "float -> float", partial(_round_float, math.floor))
_add("ceil ceiling", "float -> float", partial(_round_float, math.ceil))
_add("sqrt", "float -> float", math.sqrt)
_add("exp", "float -> float", _exponentiate_float)
_add("ln", "float -> float", math.log)
_add("log log10", "float -> float", math.log10)
