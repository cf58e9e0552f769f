"""MessagePack serialization."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def pack(value: object) -> bytes:
    try:
        return _encode(value)
    except OverflowError:
        return _encode(_stringify_large_ints(msgspec.to_builtins(value, builtin_types=(bytes,))))


def digest_values(values: tuple[Any, ...]) -> int:
    """Return a CRC-32 that is stored, so it must not change. Trailing nulls, as of added columns, are excluded."""
    count = len(values)
    while count and values[count - 1] is None:
        count -= 1
    return crc32(_encode(values[:count]))


def build_unpacker[T](value_type: type[T]) -> Callable[[bytes], T]:
    return msgspec.msgpack.Decoder(value_type, strict=False).decode


def _stringify_large_ints(value: Any) -> Any:
    """A mask of over 64 columns overflows a MessagePack integer. A lax decoder reads it back from digits."""
    if isinstance(value, list | tuple):
        return [_stringify_large_ints(item) for item in value]
    if isinstance(value, dict):
        return {key: _stringify_large_ints(item) for key, item in value.items()}
    return str(value) if isinstance(value, int) and value >= 2**64 else value
