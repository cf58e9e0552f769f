"""The sources of the snapshot benchmark. `select` makes an extract the one that the next snapshot reads."""

import psycopg

from benchmarks.snapshot_input import Extract, SnapshotInput
from testbed import Postgres


class FileSource:
    def __init__(self, snapshot_input: SnapshotInput, extension: str) -> None:
        self.input, self.name = snapshot_input, extension

    def select(self, extract: Extract) -> None:
        self.path = self.input.get_file(extract, self.name)


class PostgresSource:
    """The view `customers`."""

    name = "postgres"

    def __init__(self, snapshot_input: SnapshotInput, postgres: Postgres) -> None:
        self.input, self.postgres = snapshot_input, postgres
        self._tables: set[str] = set()
        with self.connect() as connection:
            # With the default of 4 MB, dbt's joins would spill to disk.
            connection.execute(f"alter role {postgres.user} set work_mem = '512MB'")

    def connect(self) -> psycopg.Connection:
        return psycopg.connect(self.postgres.url(), autocommit=True)

    def select(self, extract: Extract) -> None:
        with self.connect() as connection:
            if extract.name not in self._tables:
                self._tables.add(extract.name)
                columns = ", ".join(map(" ".join, self.input.source_types.items()))
                connection.execute(f"create unlogged table {extract.name} ({columns})")
                with connection.cursor().copy(f"copy {extract.name} from stdin (format csv, header)") as copy:
                    copy.write(self.input.get_file(extract, "csv").read_bytes())
            connection.execute(f"create or replace view customers as select * from {extract.name}")
            connection.execute("vacuum analyze")  # as autovacuum would between two daily runs


Source = FileSource | PostgresSource
