"""Escapes text that a spreadsheet would evaluate as a formula (CSV injection).

Text that already has apostrophes before the formula's first character gets one more, so the escape is reversible.
"""

import re
from collections.abc import Sequence
from typing import Any

_match_formula = re.compile(r"'*(?:[\t\r\n]|\s*[=+@\uff1d\uff0b\uff0d\uff20-])").match


def escape_formula(text: str) -> str:
    return "'" + text if _match_formula(text) else text


def unescape_formulas(texts: Sequence[Any]) -> list[Any]:
    return [text[1:] if text and text[0] == "'" and _match_formula(text) else text for text in texts]
