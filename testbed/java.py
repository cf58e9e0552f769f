"""Fetch jars with Maven, once, and build the commands that run them."""

import fcntl
import hashlib
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from testbed.process import ServerUnavailableError, find_program, run_command

CACHE = Path(__file__).resolve().parent.parent / ".cache"
KAFKA_VERSION = "4.4.0"
RELEASE = 25
# A test server runs for about a minute, too briefly for the optimizing compiler to pay off.
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms256m", "-Xmx1g")
# Named directly so that the API and its binding match, whatever the other jars ask for.
_LOGGING = ("org.slf4j:slf4j-api:2.0.20", "org.slf4j:slf4j-simple:2.0.20")

_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>testbed</groupId><artifactId>jars</artifactId><version>1</version><packaging>pom</packaging>
  <dependencies>{}</dependencies>
</project>"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def classpath(*artifacts: str) -> str:
    """Return the class path of `artifacts` (`group:artifact:version`) and their dependencies."""
    java()
    pom = _POM.format("".join(_DEPENDENCY.format(*item.split(":")) for item in (*_LOGGING, *artifacts)))
    directory = CACHE / "jars" / f"{artifacts[0].split(':')[1]}-{hashlib.sha256(pom.encode()).hexdigest()[:8]}"
    if not directory.exists():
        _fetch(pom, directory, ["dependency:copy-dependencies", "-DincludeScope=runtime"])
    return f"{directory}/*"


def unpack_archive(artifact: str) -> Path:
    """Return the directory that holds the unpacked `group:artifact:version:packaging:classifier`."""
    java()
    directory = CACHE / "jars" / "-".join(artifact.split(":")[1:3])
    if not directory.exists():
        _fetch(_POM.format(""), directory, ["dependency:unpack", f"-Dartifact={artifact}"])
    return directory


def _fetch(pom: str, directory: Path, goal: Sequence[str]) -> None:
    maven = find_program("mvn")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (directory.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if directory.exists():
            return
        download_directory = directory.parent / "partial"
        shutil.rmtree(download_directory, ignore_errors=True)
        download_directory.mkdir()
        (download_directory / "pom.xml").write_text(pom)
        run_command([maven, "--batch-mode", "--quiet", *goal, "-DoutputDirectory=."], cwd=download_directory)
        download_directory.rename(directory)


@cache
def java() -> Path:
    java_path = find_program("java")
    try:
        version = re.search(r'version "(\d+)', run_command([java_path, "-version"]))
    except RuntimeError as error:  # macOS has a `java` that only offers to install one
        raise ServerUnavailableError(str(error)) from error
    if version and int(version[1]) < RELEASE:
        raise ServerUnavailableError(f"The test servers need Java {RELEASE} or newer, and {java_path} is older")
    return java_path


def command(jars: str, *arguments: str | Path, options: Sequence[str] = QUICK_START) -> list[str | Path]:
    logging = ("defaultLogLevel=warn", "showDateTime=true", "dateTimeFormat=HH:mm:ss.SSS")
    logging_options = [f"-Dorg.slf4j.simpleLogger.{item}" for item in logging]
    return [java(), *logging_options, "-XX:-UsePerfData", *options, "-cp", jars, *arguments]


def write_properties(path: Path, settings: Mapping[str, object]) -> Path:
    def format_value(value: object) -> str:
        return str(value).lower() if isinstance(value, bool) else str(value).replace("\\", "\\\\").replace("\n", "\\n")

    path.write_text("".join(f"{name}={format_value(value)}\n" for name, value in settings.items()))
    return path
