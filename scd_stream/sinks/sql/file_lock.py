"""Serializes a process's writers to SQLite or DuckDB, where concurrent transactions starve or fail."""

import threading
from contextlib import AbstractContextManager, nullcontext

from scd_stream.sql.connection import SqlConnection

_FILE_LOCK = threading.RLock()


def lock_database_file(connection: SqlConnection) -> AbstractContextManager[object]:
    return _FILE_LOCK if connection.dialect.engine in ("sqlite", "duckdb") else nullcontext()
