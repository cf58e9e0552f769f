"""Runs the stream, and then times what follows it: `apply`, a restore from its changelog, and a snapshot.

Each time includes the start of the process.
"""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from random import Random

import psycopg
from msgspec import to_builtins

from benchmarks import stream, table, warehouse
from benchmarks.options import add_count, add_workload, build_workload
from benchmarks.programs import find_scd_stream
from benchmarks.ratios import print_ratios
from benchmarks.restore import measure_restore
from benchmarks.stream_implementations import Job, write_config
from benchmarks.stream_input import StreamInput
from benchmarks.usage import Result, measure_process, sum_file_sizes
from benchmarks.workers import start_workers
from testbed import Postgres

_LABELS = {
    "apply": "apply over the daemon's output",
    "restore": "members restored over the stream's events",
    "reconcile": "snapshot rows over the stream's events",
}


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_workload(parser, 2_000_000, "a quarter of the events, or half with restore or reconcile")
    add_count(parser, "--rounds", 1)
    add_count(parser, "--workers", 2, "for the stream and for the restore")
    add_count(parser, "--warm-up", 20_000, "untimed events")


def run(options: Namespace, directory: Path) -> None:
    workload = build_workload(options, options.events // 2 if options.names != ["apply"] else 0)
    ratios: dict[str, list[float]] = {_LABELS[name]: [] for name in options.names}
    with ExitStack() as servers:
        postgres = servers.enter_context(Postgres(directory)) if "apply" in options.names else None
        stream_input = StreamInput(workload, options.warm_up)
        benchmark = servers.enter_context(stream.start_benchmark(directory, stream_input, options.workers))
        settings = warehouse.format_target(postgres, "dim_customer") if postgres else ""
        for _ in range(options.rounds):
            with benchmark.create_job("scd-stream", settings) as job:
                applier = _Applier(benchmark, job, postgres) if postgres else None
                stream_result = benchmark.measure(job, applier.initialize) if applier else benchmark.measure(job)
                benchmark.check(job)
                stream_result.report("stream", workload.events, "event")
                stream_rate = workload.events / stream_result.seconds
                if applier:
                    ratios[_LABELS["apply"]].append(applier.measure_backlog(stream_result))
                # The restore is last, since its check changes members.
                for name, measure_rate in (("reconcile", _measure_snapshot), ("restore", _measure_restore)):
                    if name in options.names:
                        ratios[_LABELS[name]].append(measure_rate(benchmark, job) / stream_rate)
    print_ratios(ratios)


class _Applier:
    def __init__(self, benchmark: stream.StreamBenchmark, job: Job, postgres: Postgres) -> None:
        self._benchmark, self._job, self._postgres = benchmark, job, postgres
        self._command = [find_scd_stream(), "apply", write_config(job), "--drain"]
        self._topic = f"{job.name}.changes"

    def initialize(self) -> None:
        """Initialize the table. An empty table would be loaded from the state instead of from the backlog."""
        measure_process(self._command, self._job.directory)
        self._applied = self._benchmark.broker.count_messages(self._topic)

    def measure_backlog(self, stream_result: Result) -> float:
        job, messages = self._job, self._benchmark.broker.count_messages(self._topic) - self._applied
        result = measure_process(self._command, job.directory)
        log_line = job.directory.with_suffix(".log").read_text().splitlines()[-1]
        table.require_equal("apply", log_line, f"Applied {messages:,} messages, and 0 rows from the state.")
        warehouse.check_table(self._postgres, "dim_customer", job.columns, self._benchmark.input.repaired_rows)
        with psycopg.connect(self._postgres.url()) as connection:
            connection.execute("drop table dim_customer, scd_stream_positions")
        stream_result.report("the daemon's output", messages, "message")
        result.report("apply", messages, "message", "(CPU and memory without Postgres)")
        return stream_result.seconds / result.seconds


def _measure_snapshot(benchmark: stream.StreamBenchmark, job: Job) -> float:
    """Return rows per second."""
    current = [row[:-3] for row in benchmark.input.repaired_rows if row[-1]]
    Random(1).shuffle(current)
    formatted_rows = ([to_builtins(cell) for cell in row] for row in current)
    table.write_csv(job.directory / "source.csv", [column.name for column in job.columns], formatted_rows)
    with start_workers(benchmark.broker, job):
        command = [find_scd_stream(), "snapshot", write_config(job), "source.csv", "--as-of", "2025-01-01"]
        result = measure_process(command, job.directory)
    log_line = job.directory.with_suffix(".log").read_text().splitlines()[-3]
    table.require_equal("snapshot", log_line.split(), ["outcomes:", f"{len(current):,}", "unchanged"])
    result.report("snapshot", len(current), "row", "(CPU and memory without the workers)")
    return len(current) / result.seconds


def _measure_restore(benchmark: stream.StreamBenchmark, job: Job) -> float:
    """Return members per second."""
    topic, member_count = f"{job.name}.state", benchmark.input.member_count
    size = sum_file_sizes(job.directory.parent, f"kafka-0/{topic}-*/*.log")
    note = f"from {benchmark.broker.sum_end_offsets(topic):,} offsets, {size / 1e6:,.1f} MB on the broker"
    result = measure_restore(benchmark, job)
    result.report("restore", member_count, "member", note)
    return member_count / result.seconds
