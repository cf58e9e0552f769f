"""32-bit floats, which drivers and decoders widen: 0.1 arrives as 0.10000000149011612."""

from struct import Struct

_FLOAT32 = Struct("<f")


def round_to_float32(value: float) -> float | None:
    """Return the nearest 32-bit float, or None if `value` is out of range."""
    try:
        rounded: float = _FLOAT32.unpack(_FLOAT32.pack(value))[0]
    except OverflowError:
        return None
    return rounded


def shorten_float32(value: float) -> float:
    """Return the shortest decimal with the same 32 bits, as Debezium and Postgres do. Other doubles are unchanged."""
    from numpy import float32  # Slow to import.

    return float(str(float32(value))) if round_to_float32(value) == value else value
