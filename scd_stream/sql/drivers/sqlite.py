"""SQLite, through the standard library."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from scd_stream.sql.connection import ClassifiedError, SqlConnection, SqlRow
from scd_stream.sql.dialects import DIALECTS
from scd_stream.sql.drivers.urls import parse_file_path

_TRANSIENT_ERRORS = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR")


class Driver(SqlConnection):
    dialect = DIALECTS["sqlite"]
    error_types = (sqlite3.Error,)

    def _connect(self, url: str, write: bool) -> Any:
        path = parse_file_path(url, self.setting_name, must_exist=not write)
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        # Not mode=ro, which cannot roll back the journal of a killed writer.
        connection.execute(f"PRAGMA query_only = {not write}")
        connection.execute("PRAGMA secure_delete = ON")  # Otherwise an erased value stays in the file's free space.
        return connection

    def _classify_error(self, error: sqlite3.Error) -> ClassifiedError:
        if getattr(error, "sqlite_errorname", "").startswith(_TRANSIENT_ERRORS):
            return "outage", str(error)
        if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError) or str(error).startswith("Could not decode"):
            return "data", str(error).partition(" with text ")[0]
        return "usage", str(error)

    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        placeholders = ", ".join("?" * len(rows[0]))
        self._connection.executemany(f"INSERT INTO {destination} VALUES ({placeholders})", rows)
