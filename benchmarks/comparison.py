"""Runs scd-stream and its peers alternately on a stream, checks each against one model, and prints the speed ratios.

With `restart`, the warm-up inserts all members and only their updates are timed.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from benchmarks import stream
from benchmarks.options import add_count, add_prepare, add_workload, build_workload
from benchmarks.ratios import alternate, compute_median, compute_speedups, print_ratios
from benchmarks.stream_implementations import PEER_COMMANDS, VARIANTS
from benchmarks.stream_input import StreamInput
from benchmarks.usage import Result


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_workload(parser, 2_000_000, "a quarter of the events, or half with restart")
    add_count(parser, "--rounds", 3)
    add_count(parser, "--workers", 2, "processes, stream threads or parallel subtasks of each side")
    add_count(parser, "--warm-up", None, "untimed events; default: half of --events. A JVM needs about 1,000,000")
    add_count(parser, "--cache-mb", None, "scd-stream's state.cache_mb")
    parser.add_argument("--subject", default="scd-stream", choices=PEER_COMMANDS, help="run instead of scd-stream")
    parser.add_argument("--schemas", action="store_true", help="embed the schema in each event")
    add_prepare(parser)


def run(options: Namespace, directory: Path) -> None:
    names = options.names
    if options.subject in names:
        raise ArgumentTypeError(f"--subject {options.subject} cannot be compared with itself")
    if options.schemas and {"plain-json", "avro"} & set(names):
        raise ArgumentTypeError("plain-json and avro choose their own input, so leave --schemas out")
    workload = build_workload(options, options.events // 2 if "restart" in names else 0)
    if "restart" in names and workload.members == workload.events:
        raise ArgumentTypeError("restart times the updates, so --events must exceed --members")
    stream_input = StreamInput(
        workload, None if "restart" in names else options.warm_up or max(workload.events // 2, 1)
    )
    count = stream_input.timed_count
    print(f"{options.workers} workers, {stream_input.event_count - count:,} events of warm-up")
    if options.prepare:
        return
    pairs = [(VARIANTS[name], "scd-stream") if name in VARIANTS else (options.subject, name) for name in names]
    results: dict[str, list[Result]] = {name: [] for pair in pairs for name in pair}
    settings = f"[state]\ncache_mb = {options.cache_mb}\n" if options.cache_mb else ""
    with stream.start_benchmark(directory, stream_input, options.workers, options.schemas) as benchmark:
        for round_index in range(options.rounds):
            for name in alternate(results, round_index):
                with benchmark.create_job(name, settings) as job:
                    results[name].append(benchmark.measure(job))
                    benchmark.check(job)
                results[name][-1].report(f"round {round_index + 1} {name}", count, "event")
    for name, each in results.items():
        compute_median(each).report(f"median {name}", count, "event")
    print_ratios({f"{one} over {other}": compute_speedups(results[one], results[other]) for one, other in pairs})
