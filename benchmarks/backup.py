"""Time and peak memory of `backup` and of a `restore` to 30 shards, beside the `load` of the same embedded members."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks import debezium, generator, model, table
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.options import add_count


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 1_000_000, "members at the larger size, with one event each")


def run(options: Namespace, directory: Path) -> None:
    reporter, config = ScalingReporter(), table.format_config("customer", table.CUSTOMER) + debezium.SOURCE
    for size in (max(options.members // 10, 1), options.members):
        workload = generator.Workload(table.CUSTOMER, size, size)
        events, archive = directory / "events.jsonl", directory / "customer.backup"
        debezium.write_json_lines(events, table.CUSTOMER, generator.generate_changes(workload))
        original = Dimension(directory / f"original-{size}", config)
        restored = Dimension(directory / f"restored-{size}", "shards = 30\n" + config)
        results = {"load": original.run("load", events), "backup": original.run("backup", archive)}
        results["restore"] = restored.run("restore", archive)
        restored.export(table.CUSTOMER, model.compute_rows(table.CUSTOMER, generator.generate_changes(workload)))
        for name, result in results.items():
            reporter.report(name, result, size, "member")
        ratio = (results["backup"].seconds + results["restore"].seconds) / results["load"].seconds
        print(f"backup and restore take {ratio:.2f} of the load's time; archive: {archive.stat().st_size:,} bytes")
