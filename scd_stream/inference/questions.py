"""What `init` cannot infer: it prompts on a terminal, and otherwise fails with the options to pass."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from scd_stream.errors import UsageError


class Question(NamedTuple):
    problem: str
    option: str
    """The command-line option that supplies the answer."""
    choices: list[str]
    value_prefix: str = ""
    """Precedes the answer in the option's value, as `price=` does in `--type price=decimal`."""


Prompt = Callable[[list[Question]], list[str]]
"""Returns one answer for each question, or raises UsageError."""


def reject_questions(questions: list[Question]) -> list[str]:
    raise UsageError("\n".join(map(_format_refusal, questions)))


def _format_refusal(question: Question) -> str:
    choices = " or ".join(shlex.quote(question.value_prefix + choice) for choice in question.choices)
    return f"{question.problem} Pass {question.option} {choices:.500}."
