"""Reads the tables that `apply` and the peers maintain."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import psycopg

from benchmarks import table
from testbed import Postgres


def format_target(postgres: Postgres, name: str) -> str:
    """Return the `[target]` table of scd-stream's config."""
    return f'[target]\nurl = "{postgres.url()}"\ntable = "{name}"\n'


def check_table(postgres: Postgres, name: str, columns: Sequence[table.Column], expected: Counter[table.Row]) -> None:
    with psycopg.connect(postgres.url()) as connection, connection.cursor("rows") as cursor:
        cursor.itersize = 20_000
        cursor.execute(f"select row_to_json(target_row)::text from {name} target_row")
        table.check_rows(
            "the table", table.normalize_rows(columns, (msgspec.json.decode(row) for (row,) in cursor)), expected
        )


def read_sqlite_rows(path: Path, query: str) -> Iterator[dict[str, Any]]:
    with closing(sqlite3.connect(path)) as database:
        cursor = database.execute(query)
        names = [each[0] for each in cursor.description]
        for row in cursor:
            yield {name: None if value == "" else value for name, value in zip(names, row, strict=True)}
