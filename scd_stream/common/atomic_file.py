"""Replaces a file atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Write a temporary file, which replaces `path` if the block succeeds. An existing file keeps its mode.

    A symbolic link is followed. A device or a named pipe is written directly.
    """
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    file = temporary_path.open("wb")
    try:
        with file:
            if path.is_file():
                temporary_path.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
