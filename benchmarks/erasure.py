"""Time and peak memory of one embedded `erase --file` of a thousandth of the members, at two sizes."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks import debezium, generator, table
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.options import add_count

_CHUNK_MEMBERS = 100_000
"""The generator holds a workload's members in memory."""


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 10_000_000, "members at the larger size, with one event each")
    add_count(parser, "--stride", 1000, "one member in this many is erased")


def run(options: Namespace, directory: Path) -> None:
    reporter, config = ScalingReporter(), table.format_config("customer", table.CUSTOMER) + debezium.SOURCE
    for size in (max(options.members // 10, 1), options.members):
        events, key_file = directory / "events.jsonl", directory / "keys.csv"
        debezium.write_json_lines(events, table.CUSTOMER, _generate_inserts(size))
        keys = range(1, size + 1, options.stride)
        table.write_csv(key_file, ["id"], zip(keys))
        dimension = Dimension(directory / str(size), config)
        results = {"load": dimension.run("load", events), "erase": dimension.run("erase", "--file", key_file, "--yes")}
        dimension.require_outcomes("erase", corrected=len(keys))
        results["erase --verify"] = dimension.run("erase", "--file", key_file, "--verify")
        for name, result in results.items():
            reporter.report(name, result, size, "member")


def _generate_inserts(member_count: int) -> Iterator[generator.Change]:
    for start in range(0, member_count, _CHUNK_MEMBERS):
        count = min(_CHUNK_MEMBERS, member_count - start)
        yield from generator.generate_changes(generator.Workload(table.CUSTOMER, count, count), first_key=start + 1)
