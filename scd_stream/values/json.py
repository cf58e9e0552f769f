"""JSON whose numbers keep every digit."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from typing import Any, Final

import msgspec

from scd_stream.common.limits import MAX_JSON_DEPTH, MAX_MESSAGE_BYTES
from scd_stream.values.scalars import BINARY, ConversionError, to_base64, to_decimal, to_float, truncate_repr
from scd_stream.values.temporal import format_temporal

JSON_ERRORS: Final = (msgspec.DecodeError, UnicodeError, RecursionError, ArithmeticError)
"""The errors of parsing. ArithmeticError is for an exponent beyond the range of Decimal."""

parse_json = msgspec.json.Decoder(float_hook=Decimal).decode
NOT_FINITE: Final = re.compile(rb"(?<=[\s:,\[])(?:NaN|-?Infinity)(?=[\s,\]}])")
_EXACT_CONTEXT = Context(prec=MAX_PREC)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_encode_unsorted = msgspec.json.Encoder().encode


def build_typed_parser(struct_type: type[msgspec.Struct]) -> Callable[[bytes], Any]:
    """Build a parser that checks the types of `struct_type`. It raises one of JSON_ERRORS."""
    return msgspec.json.Decoder(struct_type, float_hook=Decimal).decode


def parse_record(raw: bytes) -> Any:
    """Parse JSON, and accept the bare NaN and Infinity that Python's and JavaScript's tools write for floats."""
    try:
        return parse_json(raw)
    except msgspec.DecodeError:
        parse_json(NOT_FINITE.sub(b"0", raw))  # Rejects other syntax errors, some of which `json` accepts.
        return json.loads(raw, parse_float=Decimal, parse_constant=Decimal)


def to_json(value: Any) -> str | None:
    """Return the canonical text of a `json` value. Text is read as JSON; a bare word is a JSON string."""
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except JSON_ERRORS as error:
            if value.lstrip()[:1] in ("{", "[", '"'):
                raise ConversionError(
                    f'{truncate_repr(value)} is not JSON ({error}). Fix it, or give the column type = "string".'
                ) from None
    return None if value is None else format_canonical_json(value)


def format_canonical_json(value: Any) -> str:
    """Return the canonical text of a parsed value."""
    try:
        text = _encode_sorted(_to_json_compatible(value, 0, canonical=True))
    except UnicodeError:
        raise ConversionError(f"{truncate_repr(value)} is not Unicode. Check the source's encoding.") from None
    if len(text) > MAX_MESSAGE_BYTES:
        raise ConversionError(
            f"the value is {len(text):,} bytes of JSON, over {MAX_MESSAGE_BYTES:,}. Leave the column out."
        )
    return text.decode()


def encode_record_json(record: Any) -> bytes:
    """Encode Python objects as JSON, preserving the order of fields and the digits of numbers."""
    return _encode_unsorted(_to_json_compatible(record, 0, canonical=False))


def _to_json_compatible(value: Any, depth: int, canonical: bool) -> Any:
    if value is None or isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 64):
        return value
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value) if isinstance(value, float) else value)
        if not number.is_finite():
            return to_float(value)
        return msgspec.Raw(_format_number(number) if canonical else str(number))
    if isinstance(value, Mapping | list | tuple):
        if depth >= MAX_JSON_DEPTH:
            raise ConversionError(
                f'the value nests over {MAX_JSON_DEPTH} deep. Send it as text to a type = "string" column.'
            )
        if isinstance(value, Mapping):
            return {str(name): _to_json_compatible(item, depth + 1, canonical) for name, item in value.items()}
        return [_to_json_compatible(item, depth + 1, canonical) for item in value]
    if isinstance(value, date | time | timedelta):
        return format_temporal(value)
    return to_base64(value) if isinstance(value, BINARY) else str(value)


def _format_number(number: Decimal) -> str:
    text = to_decimal(number)
    # Without exponents, a short list of numbers such as 1e999 would take megabytes.
    return text if abs(number.adjusted()) < 40 or not number else f"{number.normalize(_EXACT_CONTEXT):e}"
