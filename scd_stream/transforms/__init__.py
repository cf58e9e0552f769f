"""Compiles SQL scalar expressions with Postgres semantics into functions over canonical values."""

from scd_stream.transforms.compiler import Expression, compile_expression, list_expression_fields
from scd_stream.transforms.errors import EvaluationError, ExpressionError

__all__ = ["EvaluationError", "Expression", "ExpressionError", "compile_expression", "list_expression_fields"]
