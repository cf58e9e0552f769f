"""Real servers on loopback, for tests, demos and benchmarks. Each is a context manager over a working directory."""

from testbed.apicurio import Apicurio
from testbed.debezium import Debezium
from testbed.kafka import Kafka
from testbed.mariadb import MariaDB
from testbed.mongodb import MongoDB
from testbed.mysql import MySQL
from testbed.postgres import Postgres
from testbed.process import ServerUnavailableError
from testbed.seaweedfs import SeaweedFS

__all__ = [
    "Apicurio",
    "Debezium",
    "Kafka",
    "MariaDB",
    "MongoDB",
    "MySQL",
    "Postgres",
    "SeaweedFS",
    "ServerUnavailableError",
]
