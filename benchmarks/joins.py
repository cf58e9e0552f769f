"""CPU of an embedded stream with two joins over the same stream without, and a change that every member refers to."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from benchmarks import debezium, generator, model, table
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.options import add_count
from benchmarks.usage import Result

_JOINED_COLUMNS = (table.Column("segment_name", "string", 2), table.Column("street", "string", 2))
_JOINS = """segment_name = { join = "segment", from = "name" }
street = { join = "address" }
[joins.segment]
on = { id = "segment" }
[joins.address]
on = { customer_id = "id" }
primary_key = "customer_id"
"""
_SEGMENT = (table.Column("id", "int", None), table.Column("name", "string", 2))
_ADDRESS = (table.Column("customer_id", "int", None), table.Column("street", "string", 2))
_SEGMENT_INDEX = [column.name for column in table.CUSTOMER].index("segment")
_COLUMN_COUNT = len(table.CUSTOMER)


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--events", 400_000, "events of the stream, of a quarter as many members")
    add_count(parser, "--rounds", 3, "alternating runs of the two streams, of which the fastest counts")
    add_count(parser, "--members", 1_000_000, "members that refer to the renamed row, at the larger size")


def run(options: Namespace, directory: Path) -> None:
    changes = list(generator.generate_changes(generator.Workload(table.CUSTOMER, options.events, options.events // 4)))
    plain_config, results = table.format_config("customer", table.CUSTOMER) + debezium.SOURCE, []
    for number in range(options.rounds):
        plain = Dimension(directory / f"plain-{number}", plain_config)
        dimension = _create_joined_dimension(directory / f"joined-{number}", changes)
        results.append([_load_changes(each, table.CUSTOMER, changes) for each in (plain, dimension)])
    baseline, joined = (min(column, key=lambda result: result.cpu_seconds) for column in zip(*results, strict=True))
    expected = {
        (*row[:_COLUMN_COUNT], f"segment {row[_SEGMENT_INDEX]}", f"street {row[0]}", *row[_COLUMN_COUNT:]): count
        for row, count in model.compute_rows(table.CUSTOMER, changes).items()
    }
    dimension.export(table.CUSTOMER + _JOINED_COLUMNS, Counter(expected))
    baseline.report("no join", options.events, "event")
    joined.report("two joins", options.events, "event", f"x{joined.cpu_seconds / baseline.cpu_seconds:.2f} CPU")

    reporter = ScalingReporter()
    for size in (max(options.members // 10, 1), options.members):
        result = _measure_rename(directory / f"rename-{size}", size)
        ratio = baseline.cpu_seconds / options.events / (result.cpu_seconds / size)
        reporter.report("rename", result, size, "member", f"x{ratio:.2f} the stream's rate")


def _measure_rename(directory: Path, member_count: int) -> Result:
    changes = [
        change._replace(values=(*change.values[:_SEGMENT_INDEX], 1, *change.values[_SEGMENT_INDEX + 1 :]))
        for change in generator.generate_changes(generator.Workload(table.CUSTOMER, member_count, member_count))
    ]
    dimension = _create_joined_dimension(directory, changes)
    _load_changes(dimension, table.CUSTOMER, changes)
    rename = generator.Change(changes[-1].time + generator.DAY, "u", (1, "renamed"))
    result = _load_changes(dimension, _SEGMENT, [rename], "--join", "segment")
    outputs = {"expired_scd2": member_count, "new_scd2": member_count}
    table.require_equal("the outputs of the rename", dimension.read_statistics()["outputs"], outputs)
    return result


def _create_joined_dimension(directory: Path, changes: list[generator.Change]) -> Dimension:
    """Create a dimension whose joined tables have a row for each key in `changes`."""
    dimension = Dimension(directory, table.format_config("customer", table.CUSTOMER) + _JOINS + debezium.SOURCE)
    tables = ("segment", _SEGMENT, _SEGMENT_INDEX, "segment"), ("address", _ADDRESS, 0, "street")
    for join, columns, key_index, label in tables:
        keys = dict.fromkeys(change.values[key_index] for change in changes)
        rows = [generator.Change(generator.START, "c", (key, f"{label} {key}")) for key in keys]
        _load_changes(dimension, columns, rows, "--join", join)
    return dimension


def _load_changes(
    dimension: Dimension, columns: tuple[table.Column, ...], changes: list[generator.Change], *flags: str
) -> Result:
    path = dimension.directory / "events.jsonl"
    debezium.write_json_lines(path, columns, changes)
    return dimension.run("load", path, *flags)
