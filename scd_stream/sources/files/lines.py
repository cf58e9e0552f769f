"""Splits a text stream into lines without holding an oversized line in memory."""

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from scd_stream.common.limits import MAX_MESSAGE_BYTES, TRUNCATED_PAYLOAD_BYTES

BLOCK_SIZE = 1 << 16


class OversizedLine(NamedTuple):
    prefix: bytes
    size: int
    is_terminated: bool
    """False if the file ends before the line does."""


def split_lines(block: str) -> list[str]:
    """Return the lines with their terminators. Unlike in `str.splitlines`, only CR and LF end a line."""
    return list(io.StringIO(block, newline=""))


def read_text_blocks(text: IO[str]) -> Iterator[str | OversizedLine]:
    """Yield blocks of about BLOCK_SIZE characters that end at a line boundary."""
    while block := text.read(BLOCK_SIZE):
        last_line_start = max(block.rfind("\n"), block.rfind("\r")) + 1
        last_line = block[last_line_start:] + text.readline(MAX_MESSAGE_BYTES + 1 - (len(block) - last_line_start))
        if len(last_line) <= MAX_MESSAGE_BYTES:
            yield block[:last_line_start] + last_line
            continue
        yield block[:last_line_start]
        prefix, size = last_line[:TRUNCATED_PAYLOAD_BYTES], len(last_line)
        while last_line and not last_line.endswith(("\n", "\r")):
            size += len(last_line := text.readline(BLOCK_SIZE))
        yield OversizedLine(prefix.encode(errors="replace"), size, bool(last_line))
