"""Wall time and peak memory of each whole embedded command, at two sizes a factor of ten apart."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from benchmarks import debezium, generator, model, table
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.options import add_count
from benchmarks.programs import find_scd_stream
from benchmarks.usage import Result, measure_process
from benchmarks.warehouse import read_sqlite_rows

_DEMO = Path(__file__).resolve().parent.parent / "examples" / "customer"
_SETTINGS = """[facts.orders]
key = { id = "customer_id" }
time = "ordered_at"
[target]
url = "sqlite:///warehouse.db"
table = "dim_customer"
"""


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--size", 200_000, "events at the larger size, of a quarter as many members")


def run(options: Namespace, directory: Path) -> None:
    for name, measure_command in (("--help", _measure_help), ("the demo's load", _measure_demo)):
        sorted(measure_command(directory / f"{measure_command.__name__}-{number}") for number in range(5))[2].report(
            name, note="median of 5"
        )
    reporter = ScalingReporter()
    for size in (options.size // 10, options.size):
        workload = generator.Workload(table.CUSTOMER, max(size, 1), max(size // 4, 1))
        for measurement in _measure_commands(directory / str(size), workload):
            reporter.report(*measurement)


def _measure_help(directory: Path) -> Result:
    directory.mkdir()
    result = measure_process([find_scd_stream(), "--help"], directory)
    table.require_equal("--help", directory.with_suffix(".log").read_text().split()[:2], ["Usage:", "scd-stream"])
    return result


def _measure_demo(directory: Path) -> Result:
    dimension, events = Dimension(directory, (_DEMO / "customer.toml").read_text()), _DEMO / "events.jsonl"
    result, counts = dimension.run("load", events), dimension.read_statistics()
    table.require_equal(
        "the demo", (counts["source_rows"], counts["invalid"]), (len(events.read_text().splitlines()), {})
    )
    return result


def _measure_commands(directory: Path, workload: generator.Workload) -> Iterator[tuple[str, Result, int, str]]:
    columns, changes = workload.columns, list(generator.generate_changes(workload))
    expected = model.compute_rows(columns, changes)
    config = table.format_config("customer", columns) + debezium.SOURCE + _SETTINGS
    dimension = Dimension(directory, config)
    events = directory / "events.jsonl"
    debezium.write_json_lines(events, columns, changes)

    loaded, exported = dimension.run("load", events), dimension.export(columns, expected)
    rows = list(dimension.read_stdout())
    yield "load", loaded, workload.events, "event"
    yield "export", exported, len(rows), "row"

    imported = Dimension(directory / "imported", config)
    result = imported.run("import", (directory / "stdout").rename(directory / "rows.jsonl"))
    imported.export(columns, expected)
    yield "import", result, len(rows), "row"

    names = [column.name for column in columns]
    table.write_csv(
        directory / "source.csv", names, ([row[name] for name in names] for row in rows if row["is_current"])
    )
    result = dimension.run(
        "snapshot", "source.csv", "--as-of", table.format_timestamp(changes[-1].time + generator.DAY)
    )
    dimension.require_outcomes("snapshot", unchanged=workload.members)
    yield "snapshot", result, workload.members, "row"

    result = dimension.run("replay", events)
    dimension.require_outcomes("replay", duplicate=workload.events)
    yield "replay", result, workload.events, "event"

    yield (
        "resolve",
        _measure_resolve(dimension, Random(workload.seed).choices(rows, k=workload.events)),
        workload.events,
        "fact",
    )

    result = dimension.run("explain", "1", "--json")
    table.require_equal("explain", next(dimension.read_stdout())["row_count"], sum(row["id"] == 1 for row in rows))
    yield "explain", result, 0, ""

    result = dimension.run("apply")
    applied = read_sqlite_rows(directory / "warehouse.db", "select * from dim_customer")
    table.check_rows("apply", table.normalize_rows(columns, applied), expected)
    yield "apply", result, len(rows), "row"

    result = dimension.run("verify", "--json")  # it exits with 1 on a difference
    table.require_equal("verify", next(dimension.read_stdout())["table_rows"], len(rows))
    yield "verify", result, len(rows), "row"


def _measure_resolve(dimension: Dimension, rows: list[dict[str, Any]]) -> Result:
    """Resolve one fact at the `valid_from` of each row."""
    facts = ((row["id"], row["valid_from"]) for row in rows)
    table.write_csv(dimension.directory / "orders.csv", ("customer_id", "ordered_at"), facts)
    result = dimension.run("resolve", "orders", "orders.csv")
    keys = [fact["surrogate_key"] for fact in dimension.read_stdout()]
    table.require_equal("resolve", keys, [row["surrogate_key"] for row in rows])
    return result
