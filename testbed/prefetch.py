"""Fetch the servers in the order that the tests need them, so that no test has to wait for a download."""

from contextlib import suppress

from testbed.apicurio import fetch_apicurio
from testbed.debezium import connector_jars
from testbed.kafka import broker_jars
from testbed.mongodb import install_mongodb
from testbed.mysql import install_mysql
from testbed.process import ServerUnavailableError

if __name__ == "__main__":
    with suppress(ServerUnavailableError):  # The tests that need them skip, and say why.
        broker_jars()
        fetch_apicurio()
        for connector in ("postgres", "mariadb", "mysql", "mongodb"):
            connector_jars(connector)
    with suppress(ServerUnavailableError):
        install_mysql()
        install_mongodb()
