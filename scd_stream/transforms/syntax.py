"""The syntax tree, which is independent of sqlglot."""

from typing import Any

from scd_stream.transforms.errors import ExpressionError
from scd_stream.transforms.limits import MAX_DEPTH, MAX_NODE_COUNT

TOO_DEEP_MESSAGE = f"The expression is more than {MAX_DEPTH} operations deep. Use `in`, `case` or `concat` for a chain."


class Node:
    """An operator or function call, or one of the special forms such as `$field`, whose names start with `$`."""

    def __init__(self, name: str, *arguments: Node, value: Any = None) -> None:
        self.name = name
        self.arguments = arguments
        self.value = value
        # A shared subtree counts once for each use, so `node_count` bounds the evaluation time.
        self.node_count: int = 1 + sum(argument.node_count for argument in arguments)
        if self.node_count > MAX_NODE_COUNT:
            raise ExpressionError(f"The expression has more than {MAX_NODE_COUNT} operations and operands. Shorten it.")

    def list_fields(self) -> list[str]:
        """Returns the referenced field names in order of first use."""
        if self.name == "$field":
            return [self.value]
        return list(dict.fromkeys(field for argument in self.arguments for field in argument.list_fields()))
