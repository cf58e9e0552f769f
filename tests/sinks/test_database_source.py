"""Queries on each real engine return lossless values from one snapshot."""

import socket
import sys
import time
import traceback
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import SecretStr

import testbed
from scd_stream.errors import OutageError, UsageError
from scd_stream.sources.database import read_query, read_table
from scd_stream.sql.dialects import DIALECTS, LOCK_TIMEOUT_SECONDS
from tests.sinks.databases import empty_database


def read_single_row(database, query):
    with read_query(database.url, query) as result:
        [row] = result.rows
        return row


def test_read_table_matches_any_case_and_returns_database_time(database):
    database.run('CREATE TABLE "Odd %s :name" ("Id" integer, "100%" varchar(9))')
    database.run("""INSERT INTO "Odd %s :name" VALUES (1, '%s'), (2, NULL)""")
    with read_table(database.url, "odd %S :NAME") as result:
        assert (result.columns, sorted(result.rows)) == (["Id", "100%"], [(1, "%s"), (2, None)])
        assert abs(result.time / 1e6 - time.time()) < 10
    assert read_single_row(database, "SELECT '100%', ':x ?' ;\n") == ("100%", ":x ?")


def test_read_query_invalid_sql_raises_usage_error_and_changes_nothing(database):
    database.run("CREATE TABLE t (id integer)")
    database.run("INSERT INTO t VALUES (1)")
    for query in ("SELECT nothing FROM t", "SELEC 1", "DELETE FROM t", ""):
        with pytest.raises(UsageError, match="snapshot: "), read_query(database.url, query) as result:
            list(result.rows)
    with pytest.raises(UsageError, match=r"no table .*missing"), read_table(database.url, "missing"):
        pass
    assert database.run("SELECT id FROM t") == [(1,)]


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb"], indirect=True)
def test_read_query_behind_a_table_lock_times_out(database, monkeypatch):
    database.run("CREATE TABLE t (id integer)")
    dialect = type(DIALECTS[database.engine])
    statements = [statement.replace(str(LOCK_TIMEOUT_SECONDS), "1") for statement in dialect.begin_read]
    monkeypatch.setattr(dialect, "begin_read", statements)
    with closing(database.connect()) as connection:
        connection.cursor().execute("BEGIN; LOCK t" if database.engine == "postgres" else "LOCK TABLES t WRITE")
        with pytest.raises(OutageError, match=r"(?i)lock (wait )?timeout"):
            read_single_row(database, "SELECT id FROM t")


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb"], indirect=True)
@pytest.mark.filterwarnings("error")
def test_read_query_reads_one_snapshot_and_can_close_early(database):
    database.run("CREATE TABLE t (id integer)")
    database.run(f"INSERT INTO t VALUES {', '.join(f'({n})' for n in range(12_000))}")
    with read_query(database.url, "SELECT id FROM t") as result:
        database.run("DELETE FROM t WHERE id >= 3000")
        assert sum(1 for _ in result.rows) == 12_000
    with read_query(database.url, "SELECT a.id FROM t a, t b, t c") as result:  # 27 billion rows.
        assert len(next(result.rows)) == 1


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_read_query_postgres_types_are_lossless(database):
    cases = {
        "'infinity'::date": "infinity",
        "'-infinity'::timestamptz": "-infinity",
        "'2024-03-01 10:00:00.000001+01'::timestamptz": datetime(2024, 3, 1, 9, 0, 0, 1, UTC),
        "ARRAY['2024-03-01'::date, 'infinity']": [date(2024, 3, 1), "infinity"],
        "'24:00'::time": "24:00:00",
        "0.1::float4": 0.1,
        "0.1::float8 + 0.2::float8": 0.30000000000000004,
        """'{"a": 1.00000000000000000001}'::jsonb""": '{"a": 1.00000000000000000001}',
        """'"12"'::json""": '"12"',
        "'1 year -2 mons 3 days -00:05:06.5'::interval": timedelta(days=10 * 30.4375 + 3, seconds=-306.5),
        "'5 minutes'::interval": timedelta(minutes=5),
        "(-1234.5)::money": Decimal("-1234.50"),
        "int4range(1, 5)": "[1,5)",
    }
    assert dict(zip(cases, read_single_row(database, f"SELECT {', '.join(cases)}"), strict=True)) == cases


@pytest.mark.parametrize("database", ["mysql", "mariadb"], indirect=True)
def test_read_query_mysql_types_are_lossless(database):
    database.run("CREATE TABLE t (a float, b float, c date, d timestamp(6) NULL, e datetime, f json)")
    database.run("INSERT INTO t VALUES (0.1, 1234567.5, '0000-00-00', '2024-03-01 09:00', '2024-03-01', '[1.25]')")
    expected = (0.1, 1234567.5, None, datetime(2024, 3, 1, 9, tzinfo=UTC), datetime(2024, 3, 1), "[1.25]")
    assert read_single_row(database, "WITH w AS (SELECT * FROM t) SELECT * FROM w -- all") == expected


@pytest.mark.parametrize("database", ["duckdb"], indirect=True)
def test_read_query_duckdb_types_are_lossless(database):
    database.run("SELECT 1")
    row = read_single_row(
        database, "SELECT 0.1::float, 'infinity'::date, '2024-03-01 10:00:00+01'::timestamptz, NULL::date"
    )
    assert row == (0.1, "infinity", datetime(2024, 3, 1, 9, tzinfo=UTC), None)


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "mssql"])
def test_read_query_unavailable_server_raises_outage_without_password(scheme):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = SecretStr(f"{scheme}://me:hunter2@127.0.0.1:{closed_socket.getsockname()[1]}/db")
        with pytest.raises(OutageError) as raised, read_query(url, "SELECT 1"):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("oracle://me:hunter2@127.0.0.1/db", "start the URL with"),
        ("me:hunter2@127.0.0.1", "start the URL with"),
        ("postgresql://me:x@hunter2@127.0.0.1:hunter2/db", "%40"),
        ("sqlite:///no/such.db", "does not exist"),
    ],
)
def test_read_query_invalid_url_raises_without_password(url, message):
    with pytest.raises(UsageError, match=message) as raised, read_query(SecretStr(url), "SELECT 1"):
        pass
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb"], indirect=True)
def test_read_query_rejected_login_raises_usage_error(database):
    url = SecretStr(f"{database.engine}://nobody:hunter2@{database.url.get_secret_value().partition('@')[2]}")
    with pytest.raises(UsageError, match="nobody") as raised, read_query(url, "SELECT 1"):
        pass
    assert "hunter2" not in str(raised.value)


def test_read_table_missing_driver_reports_extra(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "scd_stream.sql.drivers.duckdb", raising=False)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with (
        pytest.raises(UsageError, match=r"scd-stream\[duckdb\]"),
        read_table(SecretStr(f"duckdb:///{tmp_path}/d"), "t"),
    ):
        pass


def test_read_table_postgres_standby_returns_replay_time(tmp_path):
    with testbed.Postgres(tmp_path) as server:
        database = empty_database("postgres", server, tmp_path)
        database.run("CREATE TABLE t AS SELECT 1 AS id")
        committed = time.time()
        [(directory,)] = database.run("SHOW data_directory")
        Path(directory, "standby.signal").touch()
        server.restart(kill=True)
        with read_table(database.url, "t") as result:
            assert list(result.rows) == [(1,)]
            assert committed - 10 < result.time / 1e6 <= committed


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_read_query_stopped_mysql_replica_raises_outage(database, mariadb):
    database.run(f"CHANGE MASTER TO master_host = '127.0.0.1', master_port = {mariadb.port}")  # Never started.
    try:
        with pytest.raises(OutageError, match="not replicating"):
            read_single_row(database, "SELECT 1")
    finally:
        database.run("RESET SLAVE ALL")
