"""The working tree against another git revision. A ratio above 1 means that the working tree needs less.

The embedded commands each start on an empty dimension, and are compared by CPU time. The case `kafka` runs the
stream, and compares its time, the bytes of changelog and state, and the time of a restore.
"""

import shlex
import shutil
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import stream, table
from benchmarks.cache import ensure_directory
from benchmarks.embedded import Dimension
from benchmarks.generator import Workload
from benchmarks.options import add_count, add_prepare, add_selection
from benchmarks.programs import ensure_environment, find_scd_stream
from benchmarks.ratios import alternate, print_ratios
from benchmarks.restore import measure_restore
from benchmarks.shapes import COMMANDS, ShapeInput, build_shapes
from benchmarks.stream_input import StreamInput
from benchmarks.usage import sum_file_sizes
from testbed.java import CACHE
from testbed.process import run_command

#: Takes a label and an executable, and returns costs by name.
_Measure = Callable[[str, Path], dict[str, float]]


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    parser.add_argument("--revision", default="017bc24", help="default: %(default)s")
    add_selection(parser, "--cases", (*COMMANDS, "kafka"))
    add_selection(parser, "--shapes", build_shapes(1), ("plain", "wide", "narrow", "numeric"))
    add_count(parser, "--size", 200_000, "events of each shape, on a quarter as many members")
    add_count(parser, "--events", 1_000_000, "events through Kafka, on a quarter as many members")
    add_count(parser, "--workers", 2)
    add_count(parser, "--rounds", 3)
    add_prepare(parser)


def run(options: Namespace, directory: Path) -> None:
    executables = {"working tree": find_scd_stream(), options.revision: install_revision(options.revision)}
    ratios: dict[str, list[float]] = defaultdict(list)
    for case, measure in _generate_cases(options, directory):
        for round_index in range(options.rounds):
            costs = {
                name: measure(f"{case}, {name}", executables[name]) for name in alternate(executables, round_index)
            }
            for quantity, cost in costs["working tree"].items():
                ratios[f"{case}, {quantity}"].append(costs[options.revision][quantity] / cost)
    if ratios:
        print_ratios(ratios)


def install_revision(revision: str) -> Path:
    """Install `revision` in its own environment, and return its executable."""
    repository = Path(__file__).resolve().parent.parent
    commit = run_command(["git", "rev-parse", "--short=12", f"{revision}^{{commit}}"], cwd=repository).strip()

    def extract(directory: Path) -> None:
        run_command(["git", "archive", "--output", directory / "tree.tar", commit], cwd=repository)
        shutil.unpack_archive(directory / "tree.tar", directory)

    source = ensure_directory(CACHE / "revisions" / commit, extract)
    bin_directory = ensure_environment("revision", f"{source.resolve()}[all]")
    # With PYTHONPATH, the revision's executable could import the working tree.
    launcher = bin_directory / "scd-stream-isolated"
    launcher.write_text(f'#!/bin/sh\nexec env -u PYTHONPATH {shlex.quote(str(bin_directory / "scd-stream"))} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def _generate_cases(options: Namespace, directory: Path) -> Iterator[tuple[str, _Measure]]:
    commands = [case for case in options.cases if case in COMMANDS]
    for shape in options.shapes if commands else ():
        shape_input = ShapeInput(shape, options.size)
        for command in () if options.prepare else commands:
            yield f"{command} {shape}", partial(_measure_embedded, directory / shape, shape_input, command)
    if "kafka" in options.cases:
        workload = Workload(table.CUSTOMER, options.events, max(options.events // 4, 1))
        stream_input = StreamInput(workload, max(options.events // 10, 1))
        if not options.prepare:
            with stream.start_benchmark(directory, stream_input, options.workers) as benchmark:
                yield "kafka", partial(_measure_kafka, benchmark)


def _measure_embedded(
    directory: Path, shape_input: ShapeInput, command: str, label: str, executable: Path
) -> dict[str, float]:
    result, row_count = shape_input.run(Dimension(directory, shape_input.config, executable), command)
    shutil.rmtree(directory)
    result.report(label, row_count, "row")
    return {"CPU": result.cpu_seconds}


def _measure_kafka(benchmark: stream.StreamBenchmark, label: str, executable: Path) -> dict[str, float]:
    with benchmark.create_job("scd-stream", executable=executable) as job:
        stream_result, topic = benchmark.measure(job), f"{job.name}.state"
        records = benchmark.broker.read_messages(topic)
        sizes = {
            "changelog bytes": sum(len(record.key()) + len(record.value() or b"") for record in records),
            "changelog bytes on the broker": sum_file_sizes(job.directory.parent, f"kafka-0/{topic}-*/*.log"),
            "state bytes": sum_file_sizes(job.directory / "state"),
        }
        restore_result = measure_restore(benchmark, job)
    stream_result.report(label, benchmark.input.timed_count, "event")
    restore_result.report("  restore", benchmark.input.member_count, "member")
    for name, size in sizes.items():
        print(f"  {name}: {size / benchmark.input.event_count:,.0f} per event")
    return {"stream time": stream_result.seconds, "restore time": restore_result.seconds} | sizes
