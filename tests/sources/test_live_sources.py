"""A real Debezium on real databases: a row must be the same by stream and by query."""

import time
from datetime import UTC, datetime
from uuid import uuid4

import psycopg
import pymysql
import pytest
from confluent_kafka import Consumer, TopicPartition
from pydantic import SecretStr

from scd_stream.model.observation import LOG_DELETE, LOG_READ, LOG_UPSERT, TOMBSTONE, TRUNCATE, Observation
from scd_stream.sources.database import read_query
from scd_stream.sources.decoder import EventDecoder
from scd_stream.sources.record_reader import RecordReader
from testbed import Debezium
from tests.sources.builders import make_dimension

GUID = "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'"
TIMESTAMP = "'2024-03-01 09:00:00.123456'"
# The SQL type, a value, the column's type, and the options that it needs without a schema (None: it needs one).
POSTGRES = [
    ("text", "repeat('x', 3000)", "string", {}),
    ("bytea", "repeat('x', 3000)::bytea", "bytes", {}),
    ("jsonb", "to_jsonb(repeat('1', 3000))", "json", {}),
    ("int[]", "array_fill(1, '{900}')", "json", {}),
    ("uuid[]", f"array_fill({GUID}::uuid, '{{200}}')", "json", {}),
    ("bigint", "9223372036854775807", "int", {}),
    ("real", "0.1", "float", {}),
    ("float8", "'NaN'", "float", {}),
    ("numeric(40,5)", "-12345678901234567890123456789012345.12340", "decimal", {"scale": 5}),
    ("numeric(7,2)", "-26588.24", "decimal", {"scale": 2}),  # In base64 it is 1234.
    ("numeric", "1.2300", "decimal", {}),
    ("boolean", "true", "bool", {}),
    ("char(4)", "'ü'", "string", {}),
    ("date", "'1024-03-01'", "date", {}),
    ("date", "'infinity'", "date", {}),
    ("timestamp", TIMESTAMP, "timestamp", {"unit": "us"}),
    ("timestamp(3)", TIMESTAMP, "timestamp", {"unit": "ms"}),
    ("timestamp", "'-infinity'", "timestamp", {"unit": "us"}),
    ("timestamptz", "'2024-03-01 09:00:00.5+02'", "timestamp", {}),
    ("timestamptz", "'infinity'", "timestamp", {}),
    ("time", "'10:11:12.5'", "string", {"unit": "us"}),
    ("timetz", "'10:11:12+02'", "string", {}),
    ("interval", "'3 days 04:05:06'", "string", {"unit": "us"}),
    ("interval", "'1 year 2 mons 3 days'", "string", {"unit": "us"}),
    ("money", "-1234.50", "decimal", {"scale": 2}),
    ("int4range", "'[1,5]'", "string", {}),
    ("daterange", "'[2024-03-01,)'", "string", {}),
    ("tsrange", f"tsrange({TIMESTAMP}, null)", "string", {}),
    ("tstzrange", f"tstzrange({TIMESTAMP}, null)", "string", {}),
    ("hstore", "'b=>1, a=>NULL'", "json", {}),
    ("uuid", GUID, "uuid", {}),
    ("json", """'{"b": 1.50, "a": [1e3, 0.12345678901234567890123]}'""", "json", {}),
    ("inet", "'10.0.0.1/24'", "string", {}),
    ("xml", "'<a/>'", "string", {}),
    ("text[]", "'{a,NULL}'", "json", {}),
    ("bit(10)", "'0100000011'", "string", None),
    ("numeric(5,2)[]", "'{1.50}'", "json", None),
    ("date[]", "'{2024-03-01}'", "json", None),
    ("timestamptz[]", f"array[{TIMESTAMP}::timestamptz]", "json", None),
]
TOASTED_COLUMN_COUNT = 5
MARIADB = [
    ("boolean", "true", "bool"),
    ("bit(1)", "1", "bool"),
    ("bit(10)", "515", "int"),
    ("int unsigned", "4294967295", "int"),
    ("float", "0.1", "float"),
    ("double", "0.1", "float"),
    ("decimal(12,2)", "-12.5", "decimal"),
    ("char(4)", "'ü'", "string"),
    ("date", "'2024-03-01'", "date"),
    ("date", "'0000-00-00'", "date"),
    ("datetime", TIMESTAMP, "timestamp"),
    ("datetime(6)", TIMESTAMP, "timestamp"),
    ("timestamp(3) null", TIMESTAMP, "timestamp"),
    ("time(6)", "'-30:11:12.5'", "string"),
    ("year", "2024", "int"),
    ("binary(4)", "'ab'", "bytes"),
    ("json", """'{"b": 1.50, "a": 1}'""", "json"),
    ("enum('a','b')", "'b'", "string"),
    ("set('a','b')", "'a,b'", "string"),
]
# The stream and a dump represent each of these differently.
MYSQL = [
    ("boolean", "2", "bool"),
    ("tinyint(1)", "-1", "int"),
    ("float", "1.2345678", "float"),
    ("float", "3.4028234e38", "float"),
    ("float(7,3)", "1.1", "float"),
    ("float(10,6)", "122.419418", "float"),
    ("date", "'2024-03-00'", "date"),
    ("date not null", "'0000-00-00'", "date"),
    ("datetime not null", "'0000-00-00'", "timestamp"),
    ("datetime(6) not null", "'2024-03-00 10:00:00'", "timestamp"),
    ("timestamp not null default '0000-00-00'", "'0000-00-00'", "timestamp"),
    ("time(6)", "'-30:11:12.5'", "string"),
    ("time(3)", "'08:30:00'", "string"),
]
FLATTEN = {
    "transforms": "flat",
    "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.flat.delete.tombstone.handling.mode": "rewrite-with-tombstone",
    "transforms.flat.add.fields": "op,source.ts_us,lsn",
}


def create_table(execute, types):
    """Create a table with the row 1. Return its name, and the statement that inserts the row 2."""
    table = f"types_{uuid4().hex[:8]}"
    execute(f"create table {table} (id int primary key, {', '.join(f'c{n} {t[0]}' for n, t in enumerate(types))})")
    first, second = (f"insert into {table} values ({key}, {', '.join(t[1] for t in types)})" for key in (1, 2))
    execute(first)
    return table, second


def consume_messages(kafka, topic, count):
    consumer = Consumer(kafka.client_settings | {"group.id": topic, "topic.metadata.refresh.interval.ms": 200})
    consumer.assign([TopicPartition(topic, 0, 0)])
    messages, deadline = [], time.monotonic() + 60
    while len(messages) < count and time.monotonic() < deadline:
        messages += [message for message in consumer.consume(count, 0.1) if not message.error()]
    consumer.close()
    return messages


def decode_topic(kafka, topic, count, decoder):
    actual = [decoder.decode(message, topic) for message in consume_messages(kafka, topic, count)]
    assert [item for item in actual if not isinstance(item, Observation)] == []
    return actual


def query_row(url, table, settings):
    reader = RecordReader(*settings, as_of=0)
    with read_query(SecretStr(url), f"select * from {table} where id = 1") as result:
        (cells,) = result.rows
        row = reader.read_snapshot_row(dict(zip(result.columns, cells, strict=True)), table, 1)
    assert isinstance(row, Observation), row
    return row.values


@pytest.mark.parametrize(
    ("is_schemaless", "time_mode"), [(False, "adaptive"), (True, "adaptive"), (False, "structured")]
)
def test_postgres_stream_equals_query(tmp_path, kafka, postgres, is_schemaless, time_mode):
    """Schemaless events are also flattened."""
    types = [item for item in POSTGRES if not is_schemaless or item[3] is not None]
    columns = {
        f"c{n}": {"type": kind} | (options if is_schemaless else {}) for n, (_, _, kind, options) in enumerate(types)
    }
    settings = make_dimension(columns, source={"format": "debezium", "timezone": "Asia/Tokyo"})
    kinds = [LOG_READ, LOG_UPSERT, LOG_UPSERT, LOG_DELETE, TOMBSTONE, LOG_UPSERT] + [TRUNCATE] * (not is_schemaless)
    with psycopg.connect(postgres.url(), autocommit=True) as database:
        database.execute("create extension if not exists hstore")
        table, insert = create_table(database.execute, types)
        for number in range(TOASTED_COLUMN_COUNT):
            database.execute(f"alter table {table} alter c{number} set storage external")
        expected = query_row(postgres.url(), table, settings)
        connector = {"skipped.operations": "none", "time.precision.mode": time_mode} | (
            FLATTEN if is_schemaless else {}
        )
        with Debezium(tmp_path, kafka, postgres, [table], table, not is_schemaless, connector) as debezium:
            database.execute(insert)
            database.execute(f"update {table} set c{TOASTED_COLUMN_COUNT} = 0 where id = 2")
            database.execute(f"update {table} set id = 3 where id = 2")
            database.execute(f"truncate {table}")
            actual = decode_topic(kafka, debezium.topics[0], len(kinds), EventDecoder(*settings, from_log=True))
    assert [item.kind for item in actual] == kinds
    read, inserted, updated, deleted, tombstone, moved = actual[:6]
    assert read.values == expected
    assert inserted.values[1:] == expected[1:]
    assert updated.unchanged_mask == (1 << TOASTED_COLUMN_COUNT) - 1 << 1
    assert (deleted.business_key, tombstone.business_key, moved.business_key) == (b"\x02", b"\x02", b"\x03")
    assert inserted.position < updated.position < deleted.position == moved.position


def test_mariadb_stream_equals_query(tmp_path, kafka, mariadb):
    settings = make_dimension({f"c{n}": item[2] for n, item in enumerate(MARIADB)}, source={"format": "debezium"})
    address = {"host": "127.0.0.1", "port": mariadb.port, "user": mariadb.user, "database": mariadb.database}
    with pymysql.connect(**address, autocommit=True) as database:
        execute = database.cursor().execute
        table, insert = create_table(execute, MARIADB)
        expected = query_row(mariadb.url(), table, settings)
        with Debezium(tmp_path, kafka, mariadb, [table], table, schemas=True) as debezium:
            execute(insert)
            execute(f"delete from {table}")
            actual = decode_topic(kafka, debezium.topics[0], 6, EventDecoder(*settings, from_log=True))
    assert [item.kind for item in actual] == [LOG_READ, LOG_UPSERT, LOG_DELETE, TOMBSTONE, LOG_DELETE, TOMBSTONE]
    assert actual[0].values == expected
    assert actual[1].values[1:] == expected[1:]
    assert actual[1].position < actual[2].position < actual[4].position


def test_mysql_events_dumps_and_queries_make_one_version(tmp_path, kafka, mysql, make_project):
    address = {"host": "127.0.0.1", "port": mysql.port, "user": mysql.user, "database": mysql.database}
    # Without converters, the driver returns the server's text, as mysqldump writes it.
    with pymysql.connect(**address, autocommit=True, sql_mode="NO_ENGINE_SUBSTITUTION", conv={}) as database:
        cursor = database.cursor()
        table, insert = create_table(cursor.execute, [*MYSQL, ("int", "0")])
        with Debezium(tmp_path, kafka, mysql, [table], table, schemas=True) as debezium:
            cursor.execute(insert)
            cursor.execute(f"update {table} set c{len(MYSQL)} = 1")
            events = [message.value().decode() for message in consume_messages(kafka, debezium.topics[0], 4)]
        cursor.execute(f"select * from {table}")
        dump = "".join(",".join(row) + "\n" for row in [[item[0] for item in cursor.description], *cursor.fetchall()])
    settings = {
        "columns": {"id": {"type": "int"}} | {f"c{index}": {"type": item[2]} for index, item in enumerate(MYSQL)},
        "source": {"format": "debezium", "timezone": "Asia/Tokyo"},
        "snapshot": {"url": mysql.url(), "query": f"select * from {table}", "margin": "0s"},
    }
    assert len(events) == 4
    stream_first, dump_first = make_project(**settings), make_project(**settings)
    dump_first.run("snapshot", dump_first.write_input(dump, "dump.csv"), "--as-of", "2024-01-01")
    for project, inputs in ((stream_first, events), (dump_first, events[:1] + events[2:])):
        project.run("load", project.write_input("\n".join(inputs)))
        project.run("snapshot", project.write_input(dump, "dump.csv"), "--as-of", datetime.now(UTC).isoformat())
        project.run("snapshot")
        assert sorted(row["id"] for row in project.export()) == [1, 2]
        assert project.messages("invalid") == []
