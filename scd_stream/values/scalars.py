"""Numbers, booleans, UUIDs and bytes in canonical form."""

import binascii
import math
import re
import reprlib
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, Final
from uuid import UUID

from scd_stream.common.limits import MAX_DECIMAL_DIGITS

MIN_INT: Final = -(2**63)
MAX_INT: Final = 2**63 - 1
BINARY: Final = (bytes, bytearray, memoryview)

is_number = re.compile(r"\s*[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,9})?\s*", re.ASCII).fullmatch
# No exponent: that is how a spreadsheet shows an id whose last digits it has dropped.
_match_integer = re.compile(r"\s*([+-]?\d{1,40})(?:\.0*)?\s*", re.ASCII).fullmatch
_is_plain_decimal = re.compile(r"-?(?:0|[1-9]\d{0,99})\.\d{1,100}", re.ASCII).fullmatch
_is_canonical_uuid = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch
_NON_FINITE_WORDS = {"nan": "NaN"} | {
    sign + word: f"{sign.strip('+')}Infinity" for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)

_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = _short_repr.maxlong = 80
_short_repr.maxlevel = 2


class ConversionError(ValueError):
    """A value that its column cannot hold. The message names the value and the remedy."""


class WrongEncodingError(ConversionError):
    """A decimal whose form contradicts `source.decimals`."""


def truncate_repr(value: Any) -> str:
    """Return a short `repr` for an error message."""
    if isinstance(value, int) and value.bit_length() > 3 * MAX_DECIMAL_DIGITS:
        return "a very long number"
    return _short_repr.repr(str(value)).strip("'") if isinstance(value, Decimal) else _short_repr.repr(value)


def build_type_error(value: Any, expected: str) -> ConversionError:
    return ConversionError(f"{truncate_repr(value)} is not {expected}. Fix the value, or change the column's `type`.")


def to_int(value: Any) -> int:
    value_type = type(value)
    if value_type is int:
        number: int = value
    elif value_type is str and (match := _match_integer(value)):
        number = int(match[1])
    elif _is_exact_integer(value):
        number = int(value)
    elif value_type is bytes and 0 < len(value) <= 8:  # MySQL's BIT(n), as its drivers give it.
        number = int.from_bytes(value)
    else:
        raise build_type_error(value, "a whole number with all its digits")
    if MIN_INT <= number <= MAX_INT:
        return number
    raise ConversionError(f'{truncate_repr(value)} does not fit 64 bits. Give the column type = "decimal".')


def _is_exact_integer(value: Any) -> bool:
    if type(value) is Decimal:
        return value.is_finite() and value.adjusted() < 40 and value == value.to_integral_value()
    return type(value) is float and value.is_integer() and abs(value) < 2**53


def to_float(value: Any) -> float | str:
    value_type = type(value)
    if value_type is float and math.isfinite(value):
        return value + 0.0  # type: ignore[no-any-return]  # The sum turns -0.0 into 0.0.
    if value_type is int or (value_type is str and is_number(value)) or (value_type is Decimal and value.is_finite()):
        number = float(Decimal(value) if value_type is int else value)
        if math.isfinite(number):
            return number + 0.0
        raise ConversionError(f'{truncate_repr(value)} is too large for a float. Give the column type = "decimal".')
    if value_type in (str, float, Decimal) and (word := _NON_FINITE_WORDS.get(str(value).strip().lower())):
        return word
    raise build_type_error(value, "a number")


def to_decimal(value: Any) -> str:
    value_type = type(value)
    text = value if value_type is str else str(value) if value_type is Decimal or value_type is float else ""
    if not _is_plain_decimal(text):
        text = _format_fixed_point(Decimal(value) if value_type is int else text, value)
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return "0" if text == "-0" else text


def _format_fixed_point(literal: str | Decimal, value: Any) -> str:
    if isinstance(literal, str) and not is_number(literal):
        raise build_type_error(value, "a finite decimal number")
    try:
        number = Decimal(literal)
    except InvalidOperation:
        raise build_type_error(value, "a finite decimal number") from None
    if number.adjusted() >= MAX_DECIMAL_DIGITS or int(number.as_tuple().exponent) < -MAX_DECIMAL_DIGITS:
        raise ConversionError(
            f'{truncate_repr(value)} has over {MAX_DECIMAL_DIGITS} digits. Send it as text to a type = "string" column.'
        )
    return f"{number:f}"


def to_bool(value: Any) -> bool:
    value_type = type(value)
    if value_type is bool or (value_type in (int, float, Decimal) and str(value) in ("0", "1", "0.0", "1.0")):
        return bool(value)
    if value_type is str and (boolean := _BOOLEAN_WORDS.get(value.strip().lower())) is not None:
        return boolean
    if value_type is bytes and value in (b"\0", b"\1"):  # MySQL's BIT(1).
        return bool(value[0])
    raise build_type_error(value, "true or false")


def convert_byte_to_bool(value: Any) -> bool:
    """Like `to_bool`, but also read MySQL's BOOLEAN, a TINYINT(1) that holds any byte and is true unless it is 0."""
    try:
        return to_bool(value)
    except ConversionError:
        with suppress(ConversionError):
            if type(value) is not bytes and -128 <= (number := to_int(value)) <= 255:
                return bool(number)
        raise


def to_uuid(value: Any) -> str:
    try:
        if isinstance(value, str):
            return value if _is_canonical_uuid(value) else str(UUID(value.strip()))
        if isinstance(value, BINARY):
            return str(UUID(bytes=bytes(value)))
    except ValueError:
        pass
    if isinstance(value, UUID):
        return str(value)
    raise build_type_error(value, "a UUID")


def to_bytes(value: Any) -> bytes:
    """Convert bytes, base64, or the hex format of Postgres."""
    if isinstance(value, BINARY):
        return bytes(value)
    try:
        if isinstance(value, str):
            return bytes.fromhex(value[2:]) if value[:2] == "\\x" else binascii.a2b_base64(value, strict_mode=True)
    except ValueError:
        pass
    raise build_type_error(value, "bytes in base64, or in hex after \\x")


def to_base64(value: Any) -> str:
    return binascii.b2a_base64(to_bytes(value), newline=False).decode()
