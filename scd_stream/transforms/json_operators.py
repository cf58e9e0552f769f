"""`->` and `->>`. A member of canonical JSON text is itself canonical, so it is extracted without re-encoding."""

from msgspec import Raw
from msgspec.json import Decoder

from scd_stream.transforms.overloads import Registry

_decode_object = Decoder(dict[str, Raw]).decode
_decode_array = Decoder(list[Raw]).decode
_decode_string = Decoder(str).decode


def _get_member(document: str, key: str) -> str | None:
    member = _decode_object(document).get(key) if document[0] == "{" else None
    return None if member is None else str(member, "utf-8")


def _get_element(document: str, index: int) -> str | None:
    elements = _decode_array(document) if document[0] == "[" else []
    return str(elements[index], "utf-8") if -len(elements) <= index < len(elements) else None


def _unquote_json(document: str | None) -> str | None:
    if document is None or document == "null":
        return None
    return _decode_string(document) if document[0] == '"' else document


FUNCTIONS = Registry()
FUNCTIONS.add("->", "json, string -> json", _get_member)
FUNCTIONS.add("->", "json, int -> json", _get_element)
FUNCTIONS.add("->>", "json, string -> string", lambda document, key: _unquote_json(_get_member(document, key)))
FUNCTIONS.add("->>", "json, int -> string", lambda document, index: _unquote_json(_get_element(document, index)))
