"""Finds the end of a MessagePack value that other bytes follow, which msgspec cannot do."""

_FIXED_SIZES = {0xCA: 5, 0xCB: 9, 0xCC: 2, 0xCD: 3, 0xCE: 5, 0xCF: 9, 0xD0: 2, 0xD1: 3, 0xD2: 5, 0xD3: 9}
"""By type byte: floats and integers."""
_LENGTH_SIZES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
"""By type byte: the size of the length field of binary data and strings."""
_ARRAY_16 = 0xDC


def find_first_element(data: bytes, start: int = 0) -> int:
    """Return the offset after the header of the array at `start`, which has fewer than 65,536 elements."""
    return start + (3 if data[start] == _ARRAY_16 else 1)


def find_value_end(data: bytes, start: int = 0) -> int:
    """Return the offset after the scalar, or the array of scalars, at `start`."""
    tag = data[start]
    if tag in _FIXED_SIZES:
        return start + _FIXED_SIZES[tag]
    if 0xA0 <= tag <= 0xBF:  # A string of up to 31 bytes.
        return start + 1 + (tag & 0x1F)
    if tag in _LENGTH_SIZES:
        end = start + 1 + _LENGTH_SIZES[tag]
        return end + int.from_bytes(data[start + 1 : end])
    if 0x90 <= tag <= 0x9F or tag == _ARRAY_16:
        end = find_first_element(data, start)
        for _ in range(int.from_bytes(data[start + 1 : end]) or tag & 0x0F):
            end = find_value_end(data, end)
        return end
    return start + 1  # Null, a Boolean or a small integer.
