"""Limits on an expression and on the values that it computes."""

from typing import Final

from scd_stream.transforms.errors import EvaluationError

MAX_EXPRESSION_LENGTH: Final = 65_536
MAX_NODE_COUNT: Final = 10_000
MAX_NESTING: Final = 20
"""Parentheses and `case` blocks. The parser needs about 30 stack frames for each level."""
MAX_DEPTH: Final = 100
MAX_PARSER_STEPS: Final = 200_000
"""Bounds the parser's backtracking, which is exponential for nested calls named like a type, such as `date`."""
MAX_STRING_LENGTH: Final = 1 << 20
MAX_PATTERN_LENGTH: Final = 1000
MAX_DIGITS: Final = 1000


def check_string_length(length: int) -> None:
    if length > MAX_STRING_LENGTH:
        raise EvaluationError(f"a string result exceeds {MAX_STRING_LENGTH} characters")


def check_pattern_length(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise EvaluationError(f"a pattern exceeds {MAX_PATTERN_LENGTH} characters")
