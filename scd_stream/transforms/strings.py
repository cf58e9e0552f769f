"""String functions and `like`. A function that can lengthen a string checks the length before it allocates."""

import hashlib
import re
from collections.abc import Callable
from functools import lru_cache

from scd_stream.transforms.errors import EvaluationError
from scd_stream.transforms.limits import check_pattern_length, check_string_length
from scd_stream.transforms.overloads import Registry

_WORD = re.compile(r"[^\W_]+")


def convert_to_lower(text: str) -> str:
    """Maps one character to one character, without regard to context, as Postgres does with libc."""
    return text.lower() if text.isascii() else text.replace("\u0130", "i").replace("\u03a3", "\u03c3").lower()


def _convert_to_upper(text: str) -> str:
    if len(result := text.upper()) == len(text):
        return result
    return "".join(upper if len(upper := character.upper()) == 1 else character for character in text)


def _capitalize_words(text: str) -> str:
    return _WORD.sub(lambda word: _convert_to_upper(word[0][0]) + convert_to_lower(word[0][1:]), text)


def concatenate_strings(left: str, right: str) -> str:
    check_string_length(len(left) + len(right))
    return left + right


def _get_substring(text: str, start: int, length: int | None = None) -> str:
    if length is None:
        return text[max(start - 1, 0) :]
    if length < 0:
        raise EvaluationError("the length of a substring is negative")
    return text[max(start - 1, 0) : max(start - 1 + length, 0)]


def _replace_substring(text: str, old: str, new: str) -> str:
    if not old:
        return text
    if len(new) > len(old):
        check_string_length(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


def _get_part(text: str, delimiter: str, position: int) -> str:
    if not position:
        raise EvaluationError("the position in split_part is zero")
    parts = text.split(delimiter) if delimiter else [text]
    return parts[position - (position > 0)] if abs(position) <= len(parts) else ""


def _build_padding(text: str, length: int, fill: str) -> str:
    if not fill or (count := length - len(text)) <= 0:
        return ""
    check_string_length(length)
    return (fill * (count // len(fill) + 1))[:count]


def _repeat_string(text: str, count: int) -> str:
    check_string_length(len(text) * count)
    return text * count


def _translate_characters(text: str, source: str, target: str) -> str:
    # Reversed, because the first occurrence in `source` applies.
    return text.translate({ord(source[index]): target[index : index + 1] for index in reversed(range(len(source)))})


def _get_character(code_point: int) -> str:
    if not code_point or 0xD800 <= code_point <= 0xDFFF:
        raise ValueError
    return chr(code_point)


def _check_trim_characters(characters: str) -> str:
    check_pattern_length(characters)  # `str.strip` scans them for every character that it removes.
    return characters


def _compute_md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


@lru_cache(maxsize=1024)
def compile_like_pattern(pattern: str, escape: str = "\\", ignore_case: bool = False) -> Callable[[str], bool]:
    """Each segment between two `%` matches atomically at its first occurrence, so matching never backtracks."""
    check_pattern_length(pattern)
    if len(escape) > 1:
        raise EvaluationError("the escape string of a pattern is longer than one character")
    segments = [""]
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            if not (character := next(characters, "")):
                raise EvaluationError("a pattern ends with its escape character")
        elif character == "%":
            segments.append("")
            continue
        elif character == "_":
            segments[-1] += "."
            continue
        segments[-1] += re.escape(convert_to_lower(character) if ignore_case else character)
    first, *others = segments
    middle = "".join(f"(?>.*?{segment})" for segment in others[:-1] if segment)
    match = re.compile(first + middle + (f".*{others[-1]}" if others else ""), re.DOTALL).fullmatch
    if ignore_case:
        return lambda text: match(convert_to_lower(text)) is not None
    return lambda text: match(text) is not None


FUNCTIONS = Registry()
_add = FUNCTIONS.add
_add("lower", "string -> string", convert_to_lower)
_add("upper", "string -> string", _convert_to_upper)
_add("initcap", "string -> string", _capitalize_words)
_add("btrim", "string, string? -> string", lambda text, chars=" ": text.strip(_check_trim_characters(chars)))
_add("ltrim", "string, string? -> string", lambda text, chars=" ": text.lstrip(_check_trim_characters(chars)))
_add("rtrim", "string, string? -> string", lambda text, chars=" ": text.rstrip(_check_trim_characters(chars)))
_add("length char_length character_length", "string -> int", len)
_add("octet_length", "string -> int", lambda text: len(text.encode()))
_add("length octet_length", "bytes -> int", len)
_add("substring substr", "string, int, int? -> string", _get_substring)
_add("left", "string, int -> string", lambda text, count: text[:count])
_add("right", "string, int -> string", lambda text, count: text[-count:] if count else "")
_add("replace", "string, string, string -> string", _replace_substring)
_add("translate", "string, string, string -> string", _translate_characters)
_add("split_part", "string, string, int -> string", _get_part)
_add("strpos", "string, string -> int", lambda text, substring: text.find(substring) + 1)
_add("starts_with", "string, string -> bool", str.startswith)
_add("lpad", "string, int, string? -> string", lambda s, n, fill=" ": _build_padding(s, n, fill) + s[: max(n, 0)])
_add("rpad", "string, int, string? -> string", lambda s, n, fill=" ": s[: max(n, 0)] + _build_padding(s, n, fill))
_add("repeat", "string, int -> string", _repeat_string)
_add("reverse", "string -> string", lambda text: text[::-1])
_add("ascii", "string -> int", lambda text: ord(text[0]) if text else 0)
_add("chr", "int -> string", _get_character)
_add("md5", "string -> string", lambda text: _compute_md5(text.encode()))
_add("md5", "bytes -> string", _compute_md5)
