"""Locates the executables. Each Python peer has its own environment, since their version pins conflict."""

import hashlib
import sys
from pathlib import Path

from testbed.java import CACHE
from testbed.process import find_program, run_command

PEERS = Path(__file__).resolve().parent / "peers"


def find_scd_stream() -> Path:
    return find_program("scd-stream", Path(sys.executable).parent)


def ensure_environment(name: str, *requirements: str) -> Path:
    """Return the `bin` directory of a virtual environment with these requirements."""
    digest = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:8]
    directory = CACHE.resolve() / "venvs" / f"{name}-{digest}"
    if not (directory / "complete").exists():
        print(f"installing {', '.join(requirements)}", flush=True)
        run_command([sys.executable, "-m", "venv", "--clear", directory])
        run_command([directory / "bin" / "pip", "install", "--quiet", *requirements])
        (directory / "complete").touch()
    return directory / "bin"
