"""What `drop` removes: a dimension's topics, consumer groups and files."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from scd_stream.errors import ScdError

_STORE_ENTRIES = ("db", "outbox", "*erasure-journal*", "worker", "memo-*", "wait-lock", "lock")


@dataclass
class DropPlan:
    """Every step is idempotent, and a later plan finds what an interrupted one left."""

    removed: list[str] = field(default_factory=list)
    """A description of each resource that `execute` removes."""
    kept: list[str] = field(default_factory=list)
    """A description of each resource that may belong to another dimension too."""
    _steps: list[Callable[[], None]] = field(default_factory=list)

    def add_step(self, descriptions: Iterable[str], step: Callable[[], None]) -> None:
        self.removed += descriptions
        self._steps.append(step)

    def add_directory(self, directory: Path, paths: list[Path]) -> None:
        """Remove `paths` in order, and then `directory` if it is empty. It may also hold the user's files."""
        is_whole = set(directory.iterdir()) <= set(paths)
        descriptions = [f"directory {directory}"] if is_whole else [f"file {path}" for path in paths]
        self.add_step(descriptions, lambda: _remove_paths(directory, paths))

    def add_store(self, directory: Path) -> None:
        self.add_directory(directory, [path for pattern in _STORE_ENTRIES for path in directory.glob(pattern)])

    def execute(self) -> None:
        for step in self._steps:
            step()


def _remove_paths(directory: Path, paths: list[Path]) -> None:
    for path in paths:
        try:
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        except OSError as error:
            raise ScdError(f"Cannot remove {path}: {error.strerror}. Fix that, and run `drop` again.") from None
    with suppress(OSError):
        directory.rmdir()
