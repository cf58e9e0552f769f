"""The compile-time and the per-row failure of an expression."""

from scd_stream.errors import ScdError, UsageError


class ExpressionError(UsageError):
    """An expression cannot be compiled. The caller prefixes the message with the setting's name."""


class EvaluationError(ScdError):
    """An expression failed on one row. Neither the message nor a chained exception holds an operand value."""


def describe_failure(error: Exception) -> str:
    """Returns a message without operand values, which the standard library's messages contain."""
    if isinstance(error, EvaluationError):
        return str(error)
    if isinstance(error, ZeroDivisionError):
        return "division by zero"
    return "a value is out of range for its type or function"
