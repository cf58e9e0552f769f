"""Times `apply` on an Iceberg and a Delta table on local files, and a commit against PyIceberg's own `upsert`.

Each round loads one default commit interval of events at 2,000 events/s. They change members at random, which is the
worst case for both formats. Each `apply` is a new process, so its time includes its start and an empty key index.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import load_catalog

from benchmarks import table
from benchmarks.embedded import Dimension
from benchmarks.generator import DAY, START, RowGenerator
from benchmarks.options import add_count, add_selection
from benchmarks.usage import sum_file_sizes
from scd_stream.config import load_config
from scd_stream.outputs.arrow_columns import to_arrow_table
from scd_stream.sinks.base import RowReplacement, SinkCheckpoint
from scd_stream.sinks.change_stream import open_change_stream
from scd_stream.sinks.lakehouse.table_schema import build_table_schema
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.runner import build_batch

_CONFIG = table.format_config("customer", table.CUSTOMER) + '[source]\ntime = "at"\n'
_CATALOG = 'catalog = { name = "lake", uri = "sqlite:///catalog.db", warehouse = "iceberg" }\n'
_TARGETS = {
    "iceberg": f'[target]\nformat = "iceberg"\ntable = "dw.dim_customer"\n{_CATALOG}',
    "delta": '[target]\nformat = "delta"\nurl = "delta/dim_customer"\n',
}


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_count(parser, "--members", 1_000_000, "the rows of the table before the first round")
    add_count(parser, "--events", 120_000, "in each round")
    add_count(parser, "--rounds", 3)
    add_selection(parser, "--formats", _TARGETS)
    parser.add_argument(
        "--no-upsert", action="store_true", help="skip the comparison, whose memory grows with --members"
    )


def run(options: Namespace, directory: Path) -> None:
    print(f"{options.members:,} members, {options.rounds} rounds of {options.events:,} events")
    random = Random(1)
    generator = RowGenerator(table.CUSTOMER, random)
    keys_by_round = [random.choices(range(options.members), k=options.events) for _ in range(options.rounds)]
    changed_rows: dict[int, Any] = {key: None for keys in keys_by_round for key in keys}
    dimension = Dimension(directory / "dimension", _CONFIG)

    def iter_initial_rows() -> Iterator[tuple[Any, ...]]:
        for key in range(options.members):
            row = generator.create_row(key)
            if key in changed_rows:
                changed_rows[key] = row
            yield *row, table.format_timestamp(START)

    def iter_changed_rows(round_index: int) -> Iterator[tuple[Any, ...]]:
        for index, key in enumerate(keys_by_round[round_index]):
            changed_rows[key] = generator.change_row(changed_rows[key], scd=1 + index % 2)
            yield *changed_rows[key], table.format_timestamp(START + (round_index + 1) * DAY + index)

    def load_and_apply(label: str, rows: Iterator[tuple[Any, ...]], count: int, unit: str) -> None:
        table.write_csv(dimension.directory / "input.csv", [*(column.name for column in table.CUSTOMER), "at"], rows)
        dimension.run("load", "input.csv")
        for table_format in options.formats:
            _select_target(dimension, _TARGETS[table_format])
            result = dimension.run("apply")
            size = sum_file_sizes(dimension.directory / table_format, "**/dim_customer/**/*") / 1e6
            result.report(f"{table_format}, {label}", count, unit, f"{size:,.0f} MB stored")

    load_and_apply("first load", iter_initial_rows(), options.members, "row")
    with ExitStack() as stack:
        has_comparison = "iceberg" in options.formats and not options.no_upsert
        comparison = _UpsertComparison(dimension, stack) if has_comparison else None
        for round_index in range(options.rounds):
            load_and_apply(f"round {round_index + 1}", iter_changed_rows(round_index), options.events, "event")
            if comparison:
                comparison.measure_round()
        if comparison:
            comparison.report()
    for table_format in options.formats:
        _select_target(dimension, _TARGETS[table_format])
        dimension.run("verify").report(f"{table_format}, verify")  # It exits 1 on a difference.


def _select_target(dimension: Dimension, target: str) -> Path:
    path = dimension.directory / "dimension.toml"
    path.write_text(_CONFIG + target)
    return path


class _UpsertComparison:
    """Writes the same batches to two copies of the table, in this process. Both times include conversion to Arrow."""

    def __init__(self, dimension: Dimension, stack: ExitStack) -> None:
        self._config = load_config(_select_target(dimension, _TARGETS["iceberg"].replace("dim_customer", "sink")))
        catalog = load_catalog(
            **{name: value.get_secret_value() for name, value in self._config.target.catalog.items()}
        )
        with open_change_stream(self._config, "benchmark") as stream, stream.open_state_snapshot() as snapshot:
            self._checkpoint, schemas = SinkCheckpoint(snapshot.position, snapshot.schema.version), stream.schemas
        self._schema = build_table_schema(schemas[-1])
        self._tables = {name: catalog.create_table(f"dw.{name}", self._schema) for name in ("sink", "upsert")}
        for batch in catalog.load_table("dw.dim_customer").scan().to_arrow().combine_chunks().to_batches(1_000_000):
            for copy in self._tables.values():
                copy.append(pa.table(batch))
        self._sink = stack.enter_context(open_sink(self._config, "write"))
        self._sink.ensure_schema(schemas)
        self._sink.replace_rows(lambda scan: RowReplacement([], self._checkpoint))
        self._sink_seconds = self._upsert_seconds = 0.0

    def measure_round(self) -> None:
        with open_change_stream(self._config, "benchmark", json_as_text=True) as stream:
            stream.seek(self._checkpoint.position)
            messages = []
            while not stream.has_reached_end():
                messages += stream.read(0)
            stream.refresh_schemas()
            checkpoint = SinkCheckpoint(stream.position, self._checkpoint.schema_version)
        batch = build_batch(self._sink.layout, messages)
        start = time.process_time()
        table.require_equal("write_batch", self._sink.write_batch(batch, self._checkpoint, checkpoint), True)
        middle = time.process_time()
        self._tables["upsert"].upsert(to_arrow_table(batch.rows, self._schema), ["surrogate_key"])
        self._sink_seconds += middle - start
        self._upsert_seconds += time.process_time() - middle
        self._checkpoint = checkpoint

    def report(self) -> None:
        ours, theirs = (copy.refresh().scan().to_arrow().sort_by("surrogate_key") for copy in self._tables.values())
        table.require_equal("the two copies are equal", ours.cast(self._schema) == theirs.cast(self._schema), True)
        print(
            f"CPU of the commits: {self._sink_seconds:.1f} s, and {self._upsert_seconds:.1f} s with PyIceberg's upsert "
            f"({self._sink_seconds / self._upsert_seconds:.3f} of it)"
        )
