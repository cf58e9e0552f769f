"""Kafka Connect, standalone, with one Debezium connector."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed import java
from testbed.kafka import Kafka
from testbed.mariadb import MariaDB
from testbed.mongodb import MongoDB
from testbed.mysql import MySQL
from testbed.postgres import Postgres
from testbed.process import HOST, Process, Server, allocate_port

VERSION = "3.7.1.Final"
# Connect reports a task as running long before it reads the log, so readiness is read from the connector's log.
_STREAMING_PATTERN = re.compile(
    rb"Processing messages|Searching for WAL resume position|Connected to binlog at|Reading change stream"
)
_FAILURE_MESSAGE = b"Task threw an uncaught and unrecoverable exception"
_CONNECTORS = {
    Postgres: ("postgres", "postgresql.PostgresConnector"),
    MariaDB: ("mariadb", "mariadb.MariaDbConnector"),
    MySQL: ("mysql", "mysql.MySqlConnector"),
    MongoDB: ("mongodb", "mongodb.MongoDbConnector"),
}


def connector_jars(connector: str) -> str:
    return java.classpath(
        f"io.debezium:debezium-connector-{connector}:{VERSION}",
        f"org.apache.kafka:connect-runtime:{java.KAFKA_VERSION}",
        f"org.apache.kafka:connect-json:{java.KAFKA_VERSION}",
    )


class Debezium(Server):
    """Sends the changes of `tables` to the topics `<prefix>.<table>`, and is streaming once entered.

    Tables are named `public.customers` on Postgres and `shop.customers` on the others; a bare name means
    those. `settings` are connector properties, such as `database.dbname`.
    """

    def __init__(
        self,
        directory: Path,
        kafka: Kafka,
        database: Postgres | MariaDB | MySQL | MongoDB,
        tables: Sequence[str],
        prefix: str = "shop",
        schemas: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.directory = Path(directory).resolve() / f"debezium-{prefix}"
        self._kafka = kafka
        self._database = database
        self._connector_name, self._connector_class = _CONNECTORS[type(database)]
        default_schema = "public" if isinstance(database, Postgres) else database.database
        self._tables = [table if "." in table else f"{default_schema}.{table}" for table in tables]
        self.topics = [f"{prefix}.{table}" for table in self._tables]
        self._prefix = prefix
        self._schemas = schemas
        self._settings = dict(settings or {})
        self._process: Process | None = None

    def restart(self, kill: bool = True) -> None:
        """After a kill the connector sends again all that followed its last offset flush."""
        self._stop(kill)
        self._start()

    def _open(self) -> None:
        self._jars = connector_jars(self._connector_name)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._files = [
            java.write_properties(self.directory / "worker.properties", self._build_worker_settings()),
            java.write_properties(self.directory / "connector.properties", self._build_connector_settings()),
        ]
        self._start()

    def _close(self) -> None:
        self._stop(kill=True)

    def _build_worker_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {
            "bootstrap.servers": self._kafka.plain_bootstrap,
            "listeners": f"http://{HOST}:{allocate_port()}",
            "plugin.discovery": "service_load",
            "offset.storage.file.filename": self.directory / "offsets",
            "offset.flush.interval.ms": 5000,
        }
        for part in ("key", "value"):
            settings[f"{part}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
            settings[f"{part}.converter.schemas.enable"] = self._schemas
            settings[f"{part}.converter.replace.null.with.default"] = False
        return settings

    def _build_connector_settings(self) -> dict[str, object]:
        common: dict[str, object] = {
            "name": self._prefix,
            "connector.class": f"io.debezium.connector.{self._connector_class}",
            "topic.prefix": self._prefix,
            "topic.creation.default.partitions": 1,
            "topic.creation.default.replication.factor": -1,
            "poll.interval.ms": 20,
            "retriable.restart.connector.wait.ms": 500,
        }
        if isinstance(self._database, MongoDB):
            common["mongodb.connection.string"] = self._database.url
            return common | {"collection.include.list": ",".join(self._tables)} | self._settings
        common |= {
            "table.include.list": ",".join(self._tables),
            "database.hostname": HOST,
            "database.port": self._database.port,
            "database.user": self._database.user,
        }
        if isinstance(self._database, Postgres):
            slot = re.sub(r"\W", "_", self._prefix.lower())
            specific = {
                "database.dbname": "postgres",
                "plugin.name": "pgoutput",
                "slot.name": slot,
                "slot.retry.delay.ms": 500,
                "publication.name": slot,
                # A publication of all tables would forbid updates to any other table that has no primary key.
                "publication.autocreate.mode": "filtered",
            }
        else:
            specific = {
                "database.server.id": allocate_port(),  # any number that no other replica has
                "include.schema.changes": False,
                "schema.history.internal.kafka.bootstrap.servers": self._kafka.plain_bootstrap,
                "schema.history.internal.kafka.topic": f"{self._prefix}.schema-history",
            }
        return common | specific | self._settings

    def _start(self) -> None:
        log = self.directory / "connect.log"
        log_start_offset = log.stat().st_size if log.exists() else 0
        options = (*java.QUICK_START, "-Dorg.slf4j.simpleLogger.log.io.debezium=info")
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        process = self._process = Process(java.command(self._jars, main, *self._files, options=options), log)

        def is_streaming() -> bool:
            log_content = log.read_bytes()[log_start_offset:]
            if _FAILURE_MESSAGE in log_content:
                raise process.build_error("failed")
            return bool(_STREAMING_PATTERN.search(log_content))

        process.wait_until(is_streaming)

    def _stop(self, kill: bool) -> None:
        if self._process:
            self._process.stop(kill)
            self._process = None
