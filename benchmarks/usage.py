"""Resource usage of a run. CPU and memory come from Linux's /proc, and read as zero elsewhere."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from testbed.process import Process


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """The peak resident memory of the largest process."""

    def report(self, label: str, count: int = 0, unit: str = "", note: str = "") -> None:
        line = f"{label:30}{self.seconds:7.2f} s"
        if count:
            line += f" {count / self.seconds:10,.0f} {unit}s/s {self.cpu_seconds / count * 1e6:6.1f} µs CPU/{unit}"
        print(f"{line} {self.peak_megabytes:6,.0f} MB peak  {note}".rstrip())


class Usage:
    """Samples processes and their descendants. A process that has exited keeps its last sample."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._roots = list(pids)
        self._ticks: dict[int, int] = {}
        self._kilobytes: dict[int, int] = {}

    @property
    def cpu_seconds(self) -> float:
        return sum(self._ticks.values()) / os.sysconf("SC_CLK_TCK")

    @property
    def peak_megabytes(self) -> float:
        # Not getrusage: a child's peak there starts from the size of the parent that forked it.
        return max(self._kilobytes.values(), default=0) / 1024

    @property
    def resident_megabytes(self) -> float:
        return sum(_read_kilobytes(pid, "VmRSS") for pid in _walk_process_trees(self._roots)) / 1024

    def sample(self) -> None:
        for pid in _walk_process_trees(self._roots):
            if stat := _read_proc_file(Path(f"/proc/{pid}/stat")):
                user, system = stat.rpartition(")")[2].split()[11:13]
                self._ticks[pid] = int(user) + int(system)
            if peak := _read_kilobytes(pid, "VmHWM"):
                self._kilobytes[pid] = peak


def measure_process(command: Sequence[str | Path], directory: Path) -> Result:
    """Run `command` in `directory` and return its resource usage."""
    os.sync()  # or the first fsync would pay for the set-up's writes
    start = time.monotonic()
    process = Process(command, directory.with_suffix(".log"), cwd=directory)
    usage = Usage([process.pid])
    try:
        while (code := process.exit_code()) is None:
            usage.sample()
            time.sleep(0.005 if time.monotonic() - start < 1 else 0.02)
        seconds = time.monotonic() - start
    finally:
        process.stop(kill=True)
    if code:
        raise process.build_error(f"exited with code {code}")
    return Result(seconds, usage.cpu_seconds, usage.peak_megabytes)


def sum_file_sizes(directory: Path, pattern: str = "**/*") -> int:
    return sum(path.stat().st_size for path in directory.glob(pattern) if path.is_file())


def _read_kilobytes(pid: int, field: str) -> int:
    value_text = _read_proc_file(Path(f"/proc/{pid}/status")).partition(f"{field}:")[2]
    return int(value_text.split()[0]) if value_text else 0


def _walk_process_trees(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        yield pid
        try:
            threads = list(Path(f"/proc/{pid}/task").iterdir())
        except OSError:
            continue
        for thread in threads:
            yield from _walk_process_trees(map(int, _read_proc_file(thread / "children").split()))


def _read_proc_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
