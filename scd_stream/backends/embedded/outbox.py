"""Appends messages to the output files exactly once, whenever the process dies.

Messages are first written to a journal under their commit's number. They are flushed only if the store reached that
number, each at the offset where its file ended, so a second flush writes the same bytes again.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import msgspec

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.config import Config
from scd_stream.errors import ScdError, UsageError

OWNER_FILE = ".dimension"
PendingAppends = dict[str, tuple[int, list[bytes]]]
"""By file name: the file's size, and the lines to append, without their terminators."""
_unpack = build_unpacker(tuple[int, dict[str, tuple[int, bytes]]])
_LINES_PER_WRITE = 2000


class Outbox(Protocol):
    def register_dimension(self, identity: str) -> None:
        """Reserve the outputs for this dimension. Raises UsageError if they belong to another."""

    def write_journal(self, commit_number: int, lines: dict[str, list[bytes]]) -> PendingAppends:
        """Durably record the messages of a commit, by topic, before the state is written."""

    def flush(self, pending_appends: PendingAppends) -> None:
        """Append a committed journal's messages to the outputs, and delete the journal. Idempotent."""

    def recover(self, last_commit_number: int) -> None:
        """Flush a leftover journal if it belongs to the last commit, and discard it otherwise."""


class MemoryOutbox:
    """For a dimension that does not outlive its process."""

    def __init__(self, *, keep: bool) -> None:
        self.lines: defaultdict[str, list[bytes]] = defaultdict(list)
        self._keep = keep

    def register_dimension(self, identity: str) -> None:
        pass

    def write_journal(self, commit_number: int, lines: dict[str, list[bytes]]) -> PendingAppends:
        for topic, values in lines.items() if self._keep else ():
            self.lines[topic] += values
        return {}

    def flush(self, pending_appends: PendingAppends) -> None:
        pass

    def recover(self, last_commit_number: int) -> None:
        pass


class FileOutbox:
    def __init__(self, config: Config, journal_path: Path) -> None:
        self._config, self._journal_path = config, journal_path
        self._directory = config.outputs.dir

    def register_dimension(self, identity: str) -> None:
        """Refuse a directory that holds another dimension's outputs, whose `_seq` would interleave with ours."""
        marker_path, owner = self._directory / OWNER_FILE, f"{self._config.name} {identity}"
        changes_path = self._config.get_output_file(self._config.get_output_topic("changes"))
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            if marker_path.exists() and marker_path.read_text() == owner:
                return
            if marker_path.exists() and changes_path.exists():
                raise UsageError(
                    f"{self._directory} holds the outputs of another dimension, or of one whose state was deleted. "
                    "Move it away, or set outputs.dir."
                )
            marker_path.write_text(owner)
        except OSError as error:
            raise UsageError(f"Cannot use {self._directory}: {error.strerror}. Set outputs.dir.") from None

    def write_journal(self, commit_number: int, lines: dict[str, list[bytes]]) -> PendingAppends:
        pending_appends: PendingAppends = {}
        for topic, values in lines.items():
            path = self._config.get_output_file(topic)
            pending_appends[path.name] = path.stat().st_size if path.exists() else 0, values
        if pending_appends:
            _write_at(self._journal_path, 0, _encode_journal(commit_number, pending_appends))
            _sync_directory(self._journal_path.parent)
        return pending_appends

    def flush(self, pending_appends: PendingAppends) -> None:
        for name, (offset, lines) in pending_appends.items():
            _write_at(self._directory / name, offset, _join_lines(lines))
        if any(offset == 0 for offset, _ in pending_appends.values()):
            _sync_directory(self._directory)
        self._journal_path.unlink(missing_ok=True)

    def recover(self, last_commit_number: int) -> None:
        if not self._journal_path.exists():
            return
        try:
            commit_number, appends = _unpack(self._journal_path.read_bytes())
        except msgspec.DecodeError:
            commit_number, appends = -1, {}  # Truncated, so its commit never happened.
        self._directory.mkdir(parents=True, exist_ok=True)
        pending_appends = {name: (offset, [data[:-1]]) for name, (offset, data) in appends.items() if data}
        self.flush(pending_appends if commit_number == last_commit_number else {})


def _encode_journal(commit_number: int, pending_appends: PendingAppends) -> Iterator[bytes]:
    """Yield the MessagePack that `_unpack` reads. Unlike `pack`, it makes no copy of a whole commit's messages."""
    yield b"\x92%b\xde%b" % (pack(commit_number), len(pending_appends).to_bytes(2))  # An array of 2, a map 16.
    for name, (offset, lines) in pending_appends.items():
        size = sum(map(len, lines)) + len(lines)
        yield b"%b\x92%b\xc6%b" % (pack(name), pack(offset), size.to_bytes(4))  # An array of 2, a bin 32.
        yield from _join_lines(lines)


def _join_lines(lines: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(lines), _LINES_PER_WRITE):
        yield b"\n".join([*lines[start : start + _LINES_PER_WRITE], b""])


def _write_at(path: Path, offset: int, blocks: Iterable[bytes]) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(min(offset, os.fstat(file.fileno()).st_size))  # The user may have rotated it.
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise ScdError(f"Cannot write {path}: {error.strerror}. Nothing is lost: fix that and run it again.") from None


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
