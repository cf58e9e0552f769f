"""Install a server from conda-forge with micromamba, once."""

import fcntl
import shutil
from pathlib import Path

from testbed.java import CACHE
from testbed.process import ServerUnavailableError, run_command


def install_package(name: str, package: str, version: str) -> Path:
    """Return the `bin` directory of the environment `name`, under .cache."""
    prefix = CACHE.resolve() / f"{name}-{version}"
    marker = prefix / "installed"  # A conda environment cannot be renamed into position.
    if not marker.exists():
        micromamba = shutil.which("micromamba")
        if micromamba is None:
            raise ServerUnavailableError(f"micromamba is not installed, and the testbed needs it to install {package}")
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not marker.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                source = ["--override-channels", "--channel=conda-forge", f"{package}={version}"]
                run_command([micromamba, "create", "--yes", "--quiet", f"--prefix={prefix}", *source])
                marker.touch()
    return prefix / "bin"
