"""Generated inputs and other revisions, built once and kept under `.cache`."""

import hashlib
import inspect
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks import debezium, generator, model, table
from testbed.java import CACHE


def ensure_input(name: str, parameters: object, build: Callable[[Path], None]) -> Path:
    """Return the directory that `build` filled. A change of `parameters` or of the generating code builds a new one."""
    sources = [Path(inspect.getfile(each)).read_text() for each in (build, debezium, generator, model, table)]
    digest = hashlib.sha256(repr((parameters, sources)).encode()).hexdigest()[:8]
    return ensure_directory(CACHE / "inputs" / f"{name}-{digest}", build)


def ensure_directory(directory: Path, build: Callable[[Path], None]) -> Path:
    if not directory.exists():
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(directory)
    return directory
