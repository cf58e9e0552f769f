"""The snapshot benchmark: a dimension's first snapshot, and then snapshots in which 1% of the rows have changed.

All implementations read the same source, and the whole command is timed. dbt runs on DuckDB for a file, and inside
Postgres for a query. pygrametl reads only CSV. CPU and memory include scd-stream's workers, but no server.
"""

import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks import stream
from benchmarks.broker import Broker
from benchmarks.generator import Workload
from benchmarks.options import add_count, add_prepare, add_selection, build_columns
from benchmarks.ratios import alternate, compute_median, compute_speedups, print_ratios
from benchmarks.snapshot_implementations import PEERS_BY_NAME, Implementation, ScdStream, ScdStreamOnKafka
from benchmarks.snapshot_input import Extract, SnapshotInput
from benchmarks.snapshot_sources import FileSource, PostgresSource, Source
from benchmarks.usage import Result
from testbed import Postgres

_FIRST = "first snapshot"
_CASES = {"constant": "1% changed", "changing": "1% and the unread column changed"}


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 1_000_000)
    add_count(parser, "--columns", 12)
    add_count(parser, "--rounds", 3, "snapshots after the first, for each value of --unread-column")
    add_count(parser, "--workers", 2, "with Kafka")
    add_selection(parser, "--sources", ("csv", "parquet", "postgres"), ("csv",))
    add_selection(parser, "--backends", ("embedded", "kafka"), ("embedded",))
    add_selection(parser, "--unread-column", _CASES, ("constant",))
    parser.add_argument("--seed", type=int, default=1)
    add_prepare(parser)


def run(options: Namespace, directory: Path) -> None:
    if options.names == ["pygrametl"] and options.sources != ["csv"]:
        raise ArgumentTypeError("pygrametl reads only CSV, so --sources must be csv")
    snapshot_input = SnapshotInput(Workload(build_columns(options), 0, options.members, options.seed))
    print(f"{options.members:,} members, {options.columns} columns")
    if options.prepare:
        return
    ratios = {}
    with ExitStack() as servers:
        if "kafka" in options.backends:
            kafka = servers.enter_context(stream.start_kafka(directory))
            broker = Broker(kafka.client_settings)
        for source_name in options.sources:
            source: Source = FileSource(snapshot_input, source_name)
            if source_name == "postgres":
                source = PostgresSource(snapshot_input, servers.enter_context(Postgres(directory)))
            peers = [name for name in options.names if name != "pygrametl" or source_name == "csv"]
            root = directory / f"from-{source_name}"
            root.mkdir()
            with ExitStack() as stack:
                implementations: dict[str, Implementation] = {}
                if "embedded" in options.backends:
                    implementations["embedded"] = ScdStream(root / "embedded", source)
                if "kafka" in options.backends:
                    implementations["kafka"] = ScdStreamOnKafka(root / "kafka", source, broker, options.workers, stack)
                implementations |= {name: PEERS_BY_NAME[name](root / name, source) for name in peers}
                results = _measure_source(source, implementations, options)
            shutil.rmtree(root)
            for case, by_name in results.items():
                print(f"{source_name}, {case}")
                for name, each in by_name.items():
                    compute_median(each).report(f"  {name}", options.members, "row")
                for backend in options.backends:
                    for peer in peers:
                        speedups = compute_speedups(by_name[backend], by_name[peer])
                        ratios[f"{source_name}, {case}, {backend} over {peer}"] = speedups
    print_ratios(ratios)


def _measure_source(
    source: Source, implementations: dict[str, Implementation], options: Namespace
) -> dict[str, dict[str, list[Result]]]:
    """Return results by case and implementation. The history keeps every snapshot's effect, so one check covers all."""
    schedule = [(_FIRST, Extract(0, 0), 0)]
    for round_index in range(options.rounds):
        for case in options.unread_column:
            previous = schedule[-1][1]
            extract = Extract(previous.day + 1, previous.unread_value ^ (case == "changing"))
            schedule.append((_CASES[case], extract, round_index))
    results: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for case, extract, round_index in schedule:
        source.select(extract)
        for name in alternate(implementations, round_index):
            results[case][name].append(implementations[name].run_snapshot(extract))
    for name, implementation in implementations.items():
        source.input.check(name, implementation.export_rows(), len(schedule), isinstance(source, PostgresSource))
        print(f"  {name} agrees with the model after {len(schedule)} snapshots")
    results[_FIRST] = results.pop(_FIRST)  # the summary starts with a repeated snapshot
    return results
