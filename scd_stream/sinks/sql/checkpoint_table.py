"""The table `scd_stream_positions`. A target's row stores its checkpoint, and its row lock serializes the writers."""

import msgspec

from scd_stream.errors import UsageError
from scd_stream.sinks.sql.dialects import get_target_dialect
from scd_stream.sql.connection import SqlConnection
from scd_stream.sql.dialects import TableName

CHECKPOINT_TABLE_NAME = "scd_stream_positions"


class CheckpointTable[T]:
    def __init__(self, connection: SqlConnection, target: TableName, checkpoint_type: type[T]) -> None:
        self._checkpoint_type = checkpoint_type
        self._execute, self._dialect = connection.execute, get_target_dialect(connection.dialect)
        self._name = TableName(target.schema, CHECKPOINT_TABLE_NAME)
        self._quoted_name = self._dialect.quote_table(self._name)
        self._target_literal = self._dialect.quote_literal(target.name)
        self._where_clause = f"WHERE table_name = {self._target_literal}"
        self._is_known_to_exist = False

    def ensure_row(self) -> None:
        """Create the table and the target's row, if they are missing."""
        if not self._exists():
            sql_types = {"table_name": self._dialect.identifier_type, "stamp": self._dialect.types["string"]}
            self._execute(self._dialect.build_create_table(self._name, sql_types))
        if not self._execute(f"SELECT 1 FROM {self._quoted_name} {self._where_clause}"):
            self._execute(f"INSERT INTO {self._quoted_name} (table_name) VALUES ({self._target_literal})")

    def read(self) -> T | None:
        rows = self._execute(f"SELECT stamp FROM {self._quoted_name} {self._where_clause}") if self._exists() else []
        try:
            return msgspec.json.decode(rows[0][0], type=self._checkpoint_type) if rows and rows[0][0] else None
        except msgspec.DecodeError:
            raise UsageError(
                f"target: {self._name} has no readable position for {self._target_literal}. "
                "Delete that row, and run `scd-stream verify --mend`."
            ) from None

    def acquire_lock(self) -> None:
        """Block other writers until the transaction ends."""
        self._execute(f"UPDATE {self._quoted_name} SET stamp = stamp {self._where_clause}")

    def lock(self) -> T | None:
        """Acquire the lock, and return the stored checkpoint."""
        self.acquire_lock()
        return self.read()

    def write(self, checkpoint: T | None) -> None:
        literal = self._dialect.quote_literal(msgspec.json.encode(checkpoint).decode()) if checkpoint else "NULL"
        self._execute(f"UPDATE {self._quoted_name} SET stamp = {literal} {self._where_clause}")

    def _exists(self) -> bool:
        if not self._is_known_to_exist:
            self._is_known_to_exist = bool(self._execute(self._dialect.build_tables_query(self._name)))
        return self._is_known_to_exist
