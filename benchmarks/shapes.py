"""Embedded `load` of unusual inputs, at two sizes a factor of ten apart."""

import pickle
import shutil
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from msgspec import to_builtins

from benchmarks import debezium, model, table
from benchmarks.cache import ensure_input
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.generator import DAY, START, Workload, generate_changes
from benchmarks.options import add_count, add_selection
from benchmarks.usage import Result

#: The commands that can build a dimension from a `ShapeInput`, with their input files.
COMMANDS = {"load": "events.jsonl", "snapshot": "source.csv", "import": "dimension.csv"}
_NARROW = tuple(column for column in table.CUSTOMER if column.name in ("id", "name", "city", "joined"))
_NUMERIC = (
    table.CUSTOMER[0],
    *(
        table.Column(f"{type_name}_{index}", type_name, scd)
        for type_name in ("int", "float", "decimal", "date", "timestamp")
        for index, scd in enumerate((0, 1, 2, 2))
    ),
)


class ShapeInput:
    """One shape's events, and the resulting dimension and current rows as CSV."""

    def __init__(self, name: str, size: int) -> None:
        self.workload = build_shapes(max(size, 4))[name]
        history, self._granularity = ('[history]\ngranularity = "day"\n', DAY) if name == "day" else ("", 1)
        self.config = table.format_config("customer", self.workload.columns) + debezium.SOURCE + history
        self._directory = ensure_input(name, self.workload, self._generate)

    def run(self, dimension: Dimension, command: str) -> tuple[Result, int]:
        """Run `command` on an empty dimension and check its rows. Also return the number of input rows."""
        expected = pickle.loads((self._directory / "expected.pickle").read_bytes())
        arguments: list[str | Path] = [self._directory / COMMANDS[command]]
        if command == "snapshot":
            arguments += ["--as-of", table.format_timestamp(START)]
            start = table.EPOCH + timedelta(microseconds=START)
            expected = Counter((*row[:-3], start, None, True) for row in expected if row[-1])
        result = dimension.run(command, *arguments)
        dimension.export(self.workload.columns, expected)
        return result, self.workload.events if command == "load" else expected.total()

    def _generate(self, directory: Path) -> None:
        columns, changes = self.workload.columns, list(generate_changes(self.workload))
        expected = model.compute_rows(columns, changes, granularity=self._granularity)
        (directory / "expected.pickle").write_bytes(pickle.dumps(expected))
        debezium.write_json_lines(directory / COMMANDS["load"], columns, changes)
        names, rows = [column.name for column in columns], to_builtins(list(expected))
        table.write_csv(directory / COMMANDS["snapshot"], names, (row[:-3] for row in rows if row[-1]))
        header = ["surrogate_key", *names, "valid_from", "valid_to", "is_current"]
        table.write_csv(directory / COMMANDS["import"], header, ((key, *row) for key, row in enumerate(rows, 1)))


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--size", 200_000, "events at the larger size; one member gets half as many")
    add_selection(parser, "--shapes", build_shapes(1))


def run(options: Namespace, directory: Path) -> None:
    reporter = ScalingReporter()
    for name in options.shapes:
        for size in (options.size // 10, options.size):
            shape_input = ShapeInput(name, size)
            dimension = Dimension(directory / name, shape_input.config)
            result, event_count = shape_input.run(dimension, "load")
            message_count = sum(dimension.read_statistics()["outputs"].values())
            reporter.report(name, result, event_count, "event", f"{message_count:,} messages")
            shutil.rmtree(dimension.directory)


def build_shapes(size: int) -> dict[str, Workload]:
    plain = Workload(table.CUSTOMER, size, size // 4)
    single_member = replace(plain, events=size // 2, members=1, versions_only=True)
    return {
        "plain": plain,
        "wide": replace(plain, columns=table.build_columns(70)),
        "narrow": replace(plain, columns=_NARROW),
        "numeric": replace(plain, columns=_NUMERIC),
        "late": replace(plain, late=0.1),
        # Type 1 rewrites every version, so a steeper skew would mostly measure a hot key's quadratic output.
        "zipf": replace(plain, zipf=0.5),
        "zipf-versions": replace(plain, zipf=1, versions_only=True),
        "day": replace(plain, mean_interval=10 * DAY // size),
        "one-member": single_member,
        "one-member-late": replace(single_member, late=0.1),
    }
