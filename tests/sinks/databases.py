"""Empty databases, and a client for them that shares no code with the product."""

import sqlite3
import uuid
from contextlib import closing

import duckdb
import psycopg
import pymysql
from pydantic import SecretStr

ENGINES = ["postgres", "mysql", "mariadb", "sqlite", "duckdb"]


class TestDatabase:
    __test__ = False

    def __init__(self, engine, url, connect):
        self.engine = engine
        self.url = SecretStr(url)
        self.connect = connect
        self.target = {"url": url, "table": "dim"}

    def run(self, *statements):
        """Return the rows of the last statement. Identifiers take double quotes on every engine."""
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []


def empty_database(engine, server, directory):
    path = directory / f"warehouse.{engine}"
    if engine == "sqlite":
        return TestDatabase(engine, f"sqlite:///{path}", lambda: sqlite3.connect(path, isolation_level=None))
    if engine == "duckdb":
        return TestDatabase(engine, f"duckdb:///{path}", lambda: duckdb.connect(path))

    def connect(name):
        if engine == "postgres":
            return psycopg.connect(server.url(name or "postgres"), autocommit=True)
        address = {"host": "127.0.0.1", "port": server.port, "user": server.user, "database": name}
        return pymysql.connect(**address, autocommit=True, sql_mode="ANSI_QUOTES")

    name = f"db_{uuid.uuid4().hex}"
    with closing(connect(None)) as connection:
        connection.cursor().execute(f"CREATE DATABASE {name}")
    return TestDatabase(engine, server.url(name), lambda: connect(name))
