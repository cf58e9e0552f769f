"""Conversion between canonical values and the representations that `terms` lists."""

import base64
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter

import msgspec

from scd_stream.transforms.terms import Function, Term, build_strict_call
from scd_stream.values.json import to_json
from scd_stream.values.scalars import to_decimal, to_float

_DECODERS: dict[str, Function] = {
    "float": float,
    "decimal": Decimal,
    "date": date.fromisoformat,
    "timestamp": lambda text: datetime.fromisoformat(text[:-1]),
    "bytes": base64.b64decode,
}
_ENCODERS: dict[str, Function] = {
    "float": to_float,
    "decimal": to_decimal,
    "date": date.isoformat,
    "timestamp": lambda value: f"{value.isoformat()}Z",
    "bytes": lambda value: base64.b64encode(value).decode(),
    "json": lambda text: None if text == "null" else text,
}


def build_field_term(field_type: str, index: int) -> Term:
    term = Term(field_type, itemgetter(index), field_index=index)
    return build_strict_call(field_type, _DECODERS[field_type], term) if field_type in _DECODERS else term


def build_output_term(term: Term) -> Term:
    return build_strict_call(term.type, _ENCODERS[term.type], term) if term.type in _ENCODERS else term


def parse_json(text: str) -> str:
    """Unlike a json column, a cast refuses text that is not JSON."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except RecursionError:
        raise ValueError from None
    return to_json(text) or "null"
