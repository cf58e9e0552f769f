"""How each implementation in the snapshot benchmark takes a snapshot and exports its rows."""

import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec

from benchmarks import stream, table
from benchmarks.broker import Broker
from benchmarks.embedded import Dimension
from benchmarks.programs import PEERS, ensure_environment
from benchmarks.snapshot_input import UNREAD_COLUMN, Extract
from benchmarks.snapshot_sources import FileSource, PostgresSource, Source
from benchmarks.stream_implementations import Job
from benchmarks.usage import Result, measure_process
from benchmarks.warehouse import read_sqlite_rows
from benchmarks.workers import start_workers
from testbed.process import run_command

_DBT_ROWS = "select *, dbt_valid_from valid_from, dbt_valid_to valid_to, dbt_valid_to is null is_current from customer"


class Implementation(Protocol):
    def run_snapshot(self, extract: Extract) -> Result: ...

    def export_rows(self) -> Path:
        """Write all rows to a JSON Lines file, and return its path."""


def _format_query(source: Source) -> str:
    if isinstance(source, FileSource):
        return ""
    return f'[snapshot]\nurl = "{source.postgres.url()}"\nquery = "select * from customers"\n'


class ScdStream:
    def __init__(self, directory: Path, source: Source) -> None:
        self._source = source
        config = table.format_config("customer", source.input.columns) + '[source]\nformat = "rows"\n'
        self._dimension = Dimension(directory, config + _format_query(source))

    def run_snapshot(self, extract: Extract) -> Result:
        if isinstance(self._source, FileSource):
            return self._dimension.run("snapshot", self._source.path, "--as-of", extract.time)
        return self._dimension.run("snapshot")

    def export_rows(self) -> Path:
        self._dimension.run("export")
        return self._dimension.directory / "stdout"


class ScdStreamWithoutCache(ScdStream):
    """Rebuilds the dimension with `import` before each snapshot, so that no row is in the snapshot cache."""

    def run_snapshot(self, extract: Extract) -> Result:
        if extract.day:
            directory = self._dimension.directory
            rows_file = self.export_rows().rename(directory / "rows.jsonl")
            for name in ("state", "out"):
                shutil.rmtree(directory / name)
            self._dimension.run("import", rows_file)
        return super().run_snapshot(extract)


class ScdStreamOnKafka(ScdStream):
    """Its workers also consume a source topic, which stays empty. They run until `stack` closes."""

    def __init__(self, directory: Path, source: Source, broker: Broker, worker_count: int, stack: ExitStack) -> None:
        super().__init__(directory, source)
        name, columns = f"customer_{source.name}", tuple(source.input.columns)
        job = Job(name, broker.bootstrap, f"shop.{name}", stream.PARTITIONS, worker_count, False, columns, directory)
        broker.create_topics([job.source], job.partitions)
        stack.callback(broker.delete_topics)
        self._workers = stack.enter_context(start_workers(broker, replace(job, settings=_format_query(source))))

    def run_snapshot(self, extract: Extract) -> Result:
        self._workers.wait_for_stable_groups()
        usage = self._workers.usage
        usage.sample()
        cpu_before = usage.cpu_seconds
        seconds, cpu_seconds, peak_megabytes = super().run_snapshot(extract)
        usage.sample()
        return Result(seconds, cpu_seconds + usage.cpu_seconds - cpu_before, max(peak_megabytes, usage.peak_megabytes))


class Dbt:
    def __init__(self, directory: Path, source: Source) -> None:
        self._directory, self._source = directory, source
        adapter = "postgres" if isinstance(source, PostgresSource) else "duckdb"
        # Built from source, that parser downloads a binary from outside the package index.
        requirements = ("dbt-core==1.12.*", f"dbt-{adapter}", "--only-binary=dbt-core-experimental-parser")
        self._bin = ensure_environment("dbt" if adapter == "duckdb" else "dbt-postgres", *requirements)
        shutil.copytree(PEERS / "dbt", directory)
        # DuckDB parses a timestamp faster without a time zone.
        types = {name: each.removesuffix("tz") for name, each in source.input.source_types.items()}
        relation = {
            "csv": f"read_csv('source', header = true, auto_detect = false, columns = {types})",
            "parquet": "read_parquet('source')",
            "postgres": "customers",
        }[source.name]
        variables = {"columns": [column.name for column in source.input.columns], "relation": relation}
        with (directory / "dbt_project.yml").open("a") as project:
            project.write(f"vars: {json.dumps(variables)}\n")
        if isinstance(source, PostgresSource):
            with (directory / "profiles.yml").open("a") as profiles:
                profiles.write(f"      port: {source.postgres.port}\n")
        self._arguments = ("--target", adapter, "--quiet", "--no-write-json", "--no-populate-cache")
        run_command(
            [self._bin / "dbt", "parse", *self._arguments], cwd=directory
        )  # or the first snapshot would include it

    def run_snapshot(self, extract: Extract) -> Result:
        if isinstance(self._source, FileSource):
            # Not --vars or the environment: a change in either makes dbt parse the project again.
            (self._directory / "as_of.txt").write_text(extract.time)
            (self._directory / "source").unlink(missing_ok=True)
            (self._directory / "source").symlink_to(self._source.path)
        return measure_process([self._bin / "dbt", "snapshot", *self._arguments], self._directory)

    def export_rows(self) -> Path:
        path = self._directory / "rows.json"
        if isinstance(self._source, FileSource):
            script = f"import duckdb; duckdb.connect('warehouse.duckdb').sql(\"copy ({_DBT_ROWS}) to '{path.name}'\")"
            run_command([self._bin / "python", "-c", script], cwd=self._directory)
        else:
            with self._source.connect() as connection, path.open("w", encoding="utf-8") as file:
                rows = connection.execute(f"select row_to_json(exported)::text from ({_DBT_ROWS}) exported")
                file.writelines(f"{row}\n" for (row,) in rows)
        return path


class Pygrametl:
    def __init__(self, directory: Path, source: FileSource) -> None:
        directory.mkdir()
        self._python = ensure_environment("pygrametl", "pygrametl==2.9.*") / "python"
        self._database, self._source = directory / "warehouse.db", source

    def run_snapshot(self, extract: Extract) -> Result:
        arguments = (self._database, self._source.path, extract.time, UNREAD_COLUMN.name)
        return measure_process([self._python, PEERS / "pygrametl_load.py", *arguments], self._database.parent)

    def export_rows(self) -> Path:
        rows = read_sqlite_rows(self._database, "select *, valid_to is null as is_current from customer")
        path = self._database.with_suffix(".json")
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
        return path


PEERS_BY_NAME: dict[str, Callable[..., Implementation]] = {
    "dbt": Dbt,
    "pygrametl": Pygrametl,
    "no-cache": ScdStreamWithoutCache,
}
