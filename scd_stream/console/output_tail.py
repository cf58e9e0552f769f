"""Follows the topics of some outputs, or in embedded mode their files."""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from scd_stream.backends.topic_client import TopicClient, TopicTail
from scd_stream.config import Config

ALL_MESSAGES = 2**60


def open_output_tail(
    config: Config, topics: TopicClient | None, message_counts: dict[str, int]
) -> AbstractContextManager[TopicTail]:
    """Start at the latest `message_counts[output]` messages of each output that is enabled."""
    backlogs: dict[str, int] = {}
    for output, message_count in message_counts.items():
        if config.outputs[output].enabled:
            topic = config.get_output_topic(output)
            backlogs[topic] = backlogs.get(topic, 0) + message_count
    if topics and backlogs:
        return topics.open_tail(backlogs)
    return nullcontext(
        _FileTails([FileTail(config.get_output_file(topic), count) for topic, count in backlogs.items()])
    )


class _FileTails:
    """Implements `TopicTail`."""

    def __init__(self, tails: list[FileTail]) -> None:
        self._tails = tails

    def read_new_messages(self, timeout: float) -> Iterator[bytes]:
        deadline = time.monotonic() + timeout
        for tail in self._tails:
            for line in tail.iter_new_lines():
                yield line
                if time.monotonic() > deadline:
                    return


class FileTail:
    def __init__(self, path: Path, initial_line_count: int) -> None:
        self._path, self._initial_line_count = path, initial_line_count
        self._inode: int | None = None
        self._offset = 0

    def iter_new_lines(self) -> Iterator[bytes]:
        """Yield the complete lines added since the last call. Restart at the tail of a rotated or truncated file."""
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            stat = os.fstat(file.fileno())
            if stat.st_ino != self._inode or stat.st_size < self._offset:
                self._inode, self._offset = stat.st_ino, self._find_tail_offset(file.fileno()) if stat.st_size else 0
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                yield line

    def _find_tail_offset(self, descriptor: int) -> int:
        if self._initial_line_count == ALL_MESSAGES:
            return 0
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
            end = len(content)
            for _ in range(self._initial_line_count + 1):
                if (end := content.rfind(b"\n", 0, end)) < 0:
                    break
            return end + 1
