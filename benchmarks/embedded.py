"""An embedded dimension in a directory, driven through the command line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from benchmarks import table
from benchmarks.programs import find_scd_stream
from benchmarks.usage import Result, measure_process


class Dimension:
    def __init__(self, directory: Path, config: str, executable: Path | None = None) -> None:
        self._executable = executable or find_scd_stream()
        self.directory = directory
        directory.mkdir()
        (directory / "dimension.toml").write_text(config)

    def run(self, subcommand: str, *arguments: str | Path) -> Result:
        # The shell separates standard output from the log, and `exec` leaves only the command to measure.
        redirect = ["sh", "-c", 'exec "$@" > stdout', "sh"]
        return measure_process([*redirect, self._executable, subcommand, "dimension.toml", *arguments], self.directory)

    def read_stdout(self) -> Iterator[dict[str, Any]]:
        """Parse the last command's standard output as JSON Lines."""
        return _read_json_lines(self.directory / "stdout")

    def read_statistics(self) -> dict[str, Any]:
        """Return the statistics record of the last job."""
        return list(_read_json_lines(self.directory / "out" / "statistics.jsonl"))[-1]

    def require_outcomes(self, description: str, **outcomes: int) -> None:
        table.require_equal(f"the outcomes of {description}", self.read_statistics()["outcomes"], outcomes)

    def export(self, columns: Sequence[table.Column], expected: Counter[table.Row]) -> Result:
        result = self.run("export")
        table.check_rows("export", table.normalize_rows(columns, self.read_stdout()), expected)
        return result


class ScalingReporter:
    """Prints each result, and its time relative to the first result with the same name."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[float, int]] = {}

    def report(self, name: str, result: Result, count: int, unit: str, note: str = "") -> None:
        if name in self._first:
            seconds, first_count = self._first[name]
            growth = f" for x{count / first_count:.1f} {unit}s" if count else ""
            note = f"x{result.seconds / seconds:.1f} time{growth}  {note}"
        self._first.setdefault(name, (result.seconds, count))
        result.report(f"{name} {count:,}" if count else name, count, unit, note)


def _read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from map(msgspec.json.decode, file)
