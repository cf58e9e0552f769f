"""Daily full copies of one source table, and the check of the history that they must produce.

The table alternates between two contents that differ in 1% of the rows, so any number of days needs the same files.
Every column is of type 2, the only type that a dbt snapshot has.
"""

import pickle
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

import duckdb
import msgspec

from benchmarks import model, table
from benchmarks.cache import ensure_input
from benchmarks.generator import DAY, START, Change, RowGenerator, Workload

#: The source has this column, and no implementation reads it.
UNREAD_COLUMN = table.Column("exported_at", "timestamp", None)
_SQL_TYPES = {
    "string": "varchar",
    "int": "bigint",
    "float": "float8",
    "decimal": "decimal(12,2)",
    "timestamp": "timestamptz",
}


class Extract(NamedTuple):
    """The source on one day. `unread_value` is 0 or 1, and selects the value of `UNREAD_COLUMN`."""

    day: int
    unread_value: int

    @property
    def name(self) -> str:
        return f"customers_{self.day % 2}_{self.unread_value}"

    @property
    def time(self) -> str:
        return table.format_timestamp(START + self.day * DAY)


def get_sql_types(columns: Sequence[table.Column]) -> dict[str, str]:
    """Return type names that both DuckDB and Postgres accept."""
    return {column.name: _SQL_TYPES.get(column.type, column.type) for column in columns}


class SnapshotInput:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.columns = [workload.columns[0], *(column._replace(scd=2) for column in workload.columns[1:])]
        self.source_types = get_sql_types([*self.columns, UNREAD_COLUMN])
        self._directory = ensure_input("snapshot", (self.columns, workload.members, workload.seed), self._generate)

    def get_file(self, extract: Extract, extension: str) -> Path:
        return self._directory / f"{extract.name}.{extension}"

    def check(self, name: str, rows_file: Path, day_count: int, uses_clock: bool) -> None:
        """Check the JSON Lines in `rows_file`. With `uses_clock`, only the order of the snapshot times is checked.

        The members that change are compared with the model. Each other member must have its first row and no
        other, which DuckDB compares much faster than Python would.
        """
        changed = pickle.loads((self._directory / "changed.pickle").read_bytes())
        types = get_sql_types(self.columns)
        names = ", ".join(types)
        types |= {"valid_from": "timestamptz", "valid_to": "timestamptz", "is_current": "bool"}
        with _connect() as database:
            database.execute(f"create table actual as from read_json(?, columns = {types})", [str(rows_file)])
            database.execute("create table changed as select unnest(?::json::bigint[]) id", [str(list(changed))])
            day_time = f"make_timestamptz({START} + {DAY} * (row_number() over (order by time) - 1))"
            database.execute(
                f"""create table times as select time, {day_time if uses_clock else "time"} as day_time
                from (select valid_from as time from actual union select valid_to from actual) where time is not null;
                create view dated as select {names}, since.day_time valid_from, until.day_time valid_to, is_current
                from actual left join times since on since.time = actual.valid_from
                left join times until on until.time = actual.valid_to"""
            )
            first = Extract(0, 0)
            [counts] = database.execute(
                f"""with expected as (select {names}, ?::timestamptz, null::timestamptz, true from read_parquet(?)
                    anti join changed using (id)), found as (from dated anti join changed using (id))
                select (select count(*) from (from expected except all from found)),
                    (select count(*) from found) - (select count(*) from expected)""",
                [first.time, str(self.get_file(first, "parquet"))],
            ).fetchall()
            table.require_equal(f"the missing and surplus rows of unchanged members in {name}", counts, (0, 0))
            rows = database.sql("select to_json(dated) from dated semi join changed using (id)").fetchall()
        changes = [
            Change(START + day * DAY, "u" if contents[day % 2] else "d", contents[day % 2] or (key,))
            for day in range(day_count)
            for key, contents in changed.items()
            if day or contents[0]
        ]
        actual = table.normalize_rows(self.columns, (msgspec.json.decode(row) for (row,) in rows))
        table.check_rows(name, actual, model.compute_rows(self.columns, changes))

    def _generate(self, directory: Path) -> None:
        """Of the rows that differ, a tenth are deleted and a tenth are new."""
        member_count, random = self._workload.members, Random(self._workload.seed)
        generator = RowGenerator(self.columns, random)
        first = {key: generator.create_row(key) for key in range(1, member_count + 1)}
        second, keys = dict(first), []
        for index, key in enumerate(random.sample(list(first), member_count // 100)):
            if index % 10 == 0:
                del second[key]
            elif index % 10 == 1:
                key += member_count
                second[key] = generator.create_row(key)
            else:
                second[key] = generator.change_row(first[key], 2)
            keys.append(key)
        (directory / "changed.pickle").write_bytes(
            pickle.dumps({key: (first.get(key), second.get(key)) for key in keys})
        )
        contents = [random.sample(list(rows.values()), len(rows)) for rows in (first, second)]
        for day, unread_value in product((0, 1), repeat=2):
            path = directory / f"{Extract(day, unread_value).name}.csv"
            exported_at = table.format_timestamp(START + unread_value * DAY)
            table.write_csv(path, self.source_types, ((*row, exported_at) for row in contents[day]))
            with _connect() as database:
                rows = database.read_csv(str(path), header=True, columns=self.source_types)
                rows.write_parquet(str(path.with_suffix(".parquet")))


def _connect() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("set timezone = 'UTC'; set enable_progress_bar = false")
    return database
