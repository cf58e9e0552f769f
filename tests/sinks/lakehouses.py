"""Empty lakehouses, and a client for each that uses the library's own reader and writer."""

import uuid

import duckdb
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog import load_catalog


class Lakehouse:
    def run(self, statement):
        """Run a SELECT on the table `dim`, or a DELETE with a simple predicate."""
        if statement.startswith("DELETE"):
            self.load_table().delete(statement.partition(" WHERE ")[2])
            return []
        with duckdb.connect(config={"threads": 1}) as connection:
            return connection.register("dim", self.read_table()).execute(statement).fetchall()


class DeltaLakehouse(Lakehouse):
    engine = "delta"

    def __init__(self, s3, directory):
        self.url = f"s3://{s3.bucket}/{uuid.uuid4().hex}" if s3 else str(directory / "lake")
        self.storage = s3.delta_storage if s3 else {}
        self.target = {"format": "delta", "url": self.url, "storage": self.storage}

    def load_table(self):
        return DeltaTable(self.url, storage_options=self.storage)

    def read_table(self):
        return pa.table(self.load_table().scan().read_all())

    def append(self, rows):
        write_deltalake(self.url, rows, mode="append", storage_options=self.storage)

    def compact_and_expire(self):
        table = self.load_table()
        table.optimize.z_order(["id"])
        table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
        table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
        table.create_checkpoint()
        table.cleanup_metadata()

    def get_version(self):
        return self.load_table().version()

    def roll_back(self, version):
        self.load_table().restore(version)

    def list_live_files(self):
        return set(self.load_table().file_uris())


class IcebergLakehouse(Lakehouse):
    engine = "iceberg"

    def __init__(self, s3, directory):
        local_catalog = {"name": "lake", "uri": f"sqlite:///{directory}/catalog.db", "warehouse": f"{directory}/lake"}
        self.target = {
            "format": "iceberg",
            "table": f"dw{uuid.uuid4().hex}.dim",
            "catalog": s3.iceberg_catalog if s3 else local_catalog,
        }
        self._catalog = None

    @property
    def catalog(self):
        self._catalog = self._catalog or load_catalog(**self.target["catalog"])
        return self._catalog

    def load_table(self):
        return self.catalog.load_table(self.target["table"])

    def read_table(self):
        return self.load_table().scan().to_arrow()

    def append(self, rows):
        self.catalog.create_namespace_if_not_exists(self.target["table"].partition(".")[0])
        self.catalog.create_table_if_not_exists(self.target["table"], rows.schema).append(rows)

    def compact_and_expire(self):
        table = self.load_table()
        table.overwrite(table.scan().to_arrow().sort_by([("id", "descending")]))
        expired_ids = [snapshot.snapshot_id for snapshot in table.snapshots() if snapshot != table.current_snapshot()]
        table.maintenance.expire_snapshots().by_ids(expired_ids).commit()

    def get_version(self):
        return self.load_table().current_snapshot().snapshot_id

    def roll_back(self, version):
        self.load_table().manage_snapshots().rollback_to_snapshot(version).commit()

    def list_live_files(self):
        return {task.file.file_path for task in self.load_table().scan().plan_files()}


def create_lakehouse(table_format, s3, directory):
    """`s3` is a running SeaweedFS, or None for local files."""
    return {"delta": DeltaLakehouse, "iceberg": IcebergLakehouse}[table_format](s3, directory)
