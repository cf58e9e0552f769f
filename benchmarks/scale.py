"""Embedded commands on far more members than the cache holds, after the same on a hundredth as many.

A member's values are derived from its key, so nothing is held in memory. Each step is checked by its exact counts, and
by the history of a few members.
"""

import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from random import Random

from benchmarks import table
from benchmarks.embedded import Dimension, ScalingReporter
from benchmarks.generator import DAY, START
from benchmarks.options import add_count, add_selection
from benchmarks.usage import Result, sum_file_sizes

_COLUMNS = (table.Column("id", "int", None), table.Column("name", "string", 1), table.Column("city", "string", 2))
_CONFIG = table.format_config("customer", _COLUMNS) + '[source]\nformat = "rows"\ntime = "at"\n'
_FIRST = table.format_timestamp(START)


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 20_000_000)
    add_count(parser, "--updates", 200_000, "type 2 changes of random members")
    add_selection(parser, "--commands", _STEPS, ("load", "update"))


def run(options: Namespace, directory: Path) -> None:
    if len({"load", "import"} & set(options.commands)) != 1:
        raise ArgumentTypeError("--commands needs either load or import, to make the members")
    reporter = ScalingReporter()
    for members in (max(options.members // 100, 1), options.members):
        dimension = Dimension(directory / "dimension", _CONFIG)
        for name in options.commands:
            count = options.updates if name == "update" else members
            result = _STEPS[name](dimension, members, count)
            note = f"{members:,} members, {sum_file_sizes(dimension.directory / 'state') / 1e6:,.0f} MB of state"
            reporter.report(name, result, count, "row", note)
        shutil.rmtree(dimension.directory)


def _measure_load(dimension: Dimension, members: int, count: int) -> Result:
    result = _run_with_input(
        dimension,
        "load",
        "input.jsonl",
        (_format_event(key, _get_city(key), _FIRST) for key in _generate_keys(members)),
    )
    dimension.require_outcomes("load", new=count)
    _require_cities(dimension, members, [_get_city(members)])
    return result


def _measure_import(dimension: Dimension, members: int, count: int) -> Result:
    rows = (f"{key},{_format_cells(key)},{_FIRST},,true\n" for key in _generate_keys(members))
    result = _run_with_input(
        dimension, "import", "input.csv", rows, "surrogate_key,id,name,city,valid_from,valid_to,is_current\n"
    )
    dimension.require_outcomes("import", new=count)
    _require_cities(dimension, members, [_get_city(members)])
    return result


def _measure_snapshot(dimension: Dimension, members: int, count: int, time: int = START + DAY) -> Result:
    rows = (f"{_format_cells(key)}\n" for key in _generate_keys(members))
    result = _run_with_input(
        dimension, "snapshot", "input.csv", rows, "id,name,city\n", "--as-of", table.format_timestamp(time)
    )
    dimension.require_outcomes("snapshot", unchanged=count)
    return result


def _measure_update(dimension: Dimension, members: int, count: int) -> Result:
    keys = Random(1).choices(range(1, members + 1), k=count)
    events = (
        _format_event(key, f"moved {n}", table.format_timestamp(START + 2 * DAY + n)) for n, key in enumerate(keys)
    )
    result = _run_with_input(dimension, "load", "input.jsonl", events)
    dimension.require_outcomes("the updates", new_scd2=count)
    for member in (keys[0], keys[-1]):
        moves = [f"moved {n}" for n, key in enumerate(keys) if key == member]
        _require_cities(dimension, member, [_get_city(member), *moves])
    return result


_STEPS = {
    "load": _measure_load,
    "import": _measure_import,
    "snapshot": _measure_snapshot,
    "snapshot-again": partial(_measure_snapshot, time=START + DAY * 3 // 2),
    "update": _measure_update,
}


def _run_with_input(
    dimension: Dimension, subcommand: str, name: str, lines: Iterable[str], header: str = "", *arguments: str
) -> Result:
    """Pass `lines` in a file, since writing to a pipe would take CPU from the command."""
    path = dimension.directory / name
    with path.open("w") as file:
        file.write(header)
        file.writelines(lines)
    result = dimension.run(subcommand, path, *arguments)
    path.unlink()
    return result


def _require_cities(dimension: Dimension, key: int, cities: list[str]) -> None:
    dimension.run("explain", str(key), "--all", "--json")
    table.require_equal(
        f"member {key}", [row["values"]["city"] for row in next(dimension.read_stdout())["rows"]], cities
    )


def _generate_keys(members: int) -> Iterator[int]:
    """Yield each key once, permuted by a prime stride: sorted keys would avoid most RocksDB compaction."""
    return (number * 2_654_435_761 % members + 1 for number in range(members))


def _get_city(key: int) -> str:
    return f"city {key * 7919 % 5003}"


def _format_cells(key: int) -> str:
    return f"{key},name {key:x},{_get_city(key)}"


def _format_event(key: int, city: str, time: str) -> str:
    return f'{{"id":{key},"name":"name {key:x}","city":"{city}","at":"{time}"}}\n'
