"""The whole chain: Postgres, Debezium, Kafka and two workers."""

import random
import shutil
import threading
import time
from contextlib import contextmanager
from itertools import pairwise
from uuid import uuid4

import psycopg

import testbed
from tests.faults import fault_helpers
from tests.support import read_topic, rebuild_table, wait_until

COLUMNS = {"id": {"type": "int"}, "city": {"scd": 2}, "name": {"scd": 1}}


class SourceTable:
    """A source table whose every write gives a value that it never had."""

    def __init__(self, database, table):
        self.database, self.table = database, table
        self._random, self._writes = random.Random(2), 0
        database.execute(f"CREATE TABLE {table} (id int PRIMARY KEY, city text, name text)")

    def write(self, count, ids=range(300)):
        for _ in range(count):
            self._writes += 1
            id, column = self._random.choice(ids), self._random.choice(["city", "city", "name", None])
            upsert = f"INSERT INTO {self.table} (id, {column}) VALUES (%s, %s) ON CONFLICT (id) DO UPDATE"
            if column:
                self.database.execute(f"{upsert} SET {column} = excluded.{column}", [id, f"v{self._writes}"])
            else:
                self.database.execute(f"DELETE FROM {self.table} WHERE id = %s", [id])

    @contextmanager
    def write_in_background(self, ids=range(300)):
        def keep_writing():
            while not done.wait(0.05):
                self.write(5, ids)

        done, thread = threading.Event(), threading.Thread(target=keep_writing)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def read_rows(self):
        return sorted(self.database.execute(f"SELECT id, city, name FROM {self.table}"))


def get_current_rows(rows):
    return sorted((r["id"], r["city"], r["name"]) for r in rows if r["is_current"])


def test_dimension_after_kills_and_drift_equals_source(make_project, kafka, postgres, admin, tmp_path):
    table = f"customers_{uuid4().hex[:6]}"
    settings = {"snapshot.mode": "no_data", "publication.autocreate.mode": "disabled"}
    with psycopg.connect(postgres.url(), autocommit=True) as database:
        source_table = SourceTable(database, table)
        database.execute(f"CREATE PUBLICATION {table} FOR TABLE {table}")
        with testbed.Debezium(tmp_path, kafka, postgres, [table], prefix=table, settings=settings) as connector:
            source = {"format": "debezium", "topics": connector.topics}
            project = make_project(kafka, columns=COLUMNS, source=source, snapshot={"margin": "1s"})
            workers = kill_and_restart_workers(project, source_table, connector, admin)
            embedded = make_project(columns=COLUMNS, source={"format": "debezium"})
            events = [message.value() for message in read_topic(kafka, connector.topics[0]) if message.value()]
            fault_helpers.stop_gracefully(*workers)
            project.run("run", "--drain")
            rows = project.export_checked_rows()
            assert get_current_rows(rows) == source_table.read_rows()
            spans = sorted((r["id"], r["valid_from"][:-1], (r["valid_to"] or "~~")[:-1]) for r in rows)
            assert all(one[0] != other[0] or one[2] <= other[1] for one, other in pairwise(spans))
            embedded.run("load", embedded.write_input(b"\n".join(events).decode()))
            assert strip_surrogate_keys(embedded.export()) == strip_surrogate_keys(rows)
            reconcile_drift(project, source_table, postgres)


def strip_surrogate_keys(rows):
    return sorted(repr(r | {"surrogate_key": None}) for r in rows)


def wait_until_caught_up(project, source_table):
    """The connector has sent everything once a last insert has come through."""
    [(last,)] = source_table.database.execute(
        f"INSERT INTO {source_table.table} SELECT greatest(max(id), 999) + 1 FROM {source_table.table} RETURNING id"
    )
    wait_until(lambda: any(message["id"] == last for message in project.messages("new")), 120)


def kill_and_restart_workers(project, source_table, connector, admin):
    workers = {state: fault_helpers.start(project, "run", state=state) for state in "ab"}
    source_table.write(1000)
    admin.wait_for_workers(project, 2)
    with source_table.write_in_background():
        for state, point in [("a", "shards.offsets"), ("b", "shards.committed")]:
            fault_helpers.enable_failpoint(workers[state], point)
            fault_helpers.wait_for_failpoint(workers[state])
            assert workers[state].wait() == -fault_helpers.KILL
            source_table.write(500)
            if state == "b":
                shutil.rmtree(project.directory / state)
            workers[state] = fault_helpers.start(project, "run", state=state)
        connector.restart(kill=True)
    source_table.write(1000)
    wait_until_caught_up(project, source_table)
    return list(workers.values())


def reconcile_drift(project, source_table, postgres):
    database, table = source_table.database, source_table.table
    idle_ids = [id for id, _, _ in source_table.read_rows() if id < 100]
    deleted_ids, updated_ids = idle_ids[:7], idle_ids[7:12]
    with database.transaction():
        database.execute(f"ALTER PUBLICATION {table} SET (publish = '')")
        database.execute(f"DELETE FROM {table} WHERE id = ANY(%s)", [deleted_ids])
        database.execute(f"UPDATE {table} SET city = 'hidden' WHERE id = ANY(%s)", [updated_ids])
        database.execute(f"ALTER PUBLICATION {table} SET (publish = 'insert, update, delete')")
    time.sleep(1)  # The margin.
    before = len(project.messages("changes"))
    query = {"url": postgres.url(), "query": f"SELECT * FROM {table}", "every": "1h"}
    project.configure(snapshot=project.settings["snapshot"] | query)
    with source_table.write_in_background(range(100, 300)):
        workers = [project.start("run", state=state) for state in "ab"]
        wait_until(lambda: project.messages("audit"))
        wait_until(lambda: all("running" in worker.log.read_text() for worker in workers))
    wait_until_caught_up(project, source_table)
    fault_helpers.stop_gracefully(*workers)
    project.run("run", "--drain")
    messages = project.messages("changes")
    assert len(messages) > before and get_current_rows(rebuild_table(messages).values()) == source_table.read_rows()
    [snapshot] = [record for record in project.messages("statistics") if record["kind"] == "snapshot"]
    assert snapshot["outputs"]["deleted"] >= len(deleted_ids)
    snapshot_changes = {(m["id"], m["_output"]) for m in messages if m["_reason"] == "snapshot" and m["id"] < 100}
    assert snapshot_changes == {(id, "deleted") for id in deleted_ids}
    assert sorted(m["id"] for m in project.messages("new_scd2") if m["city"] == "hidden") == updated_ids
    # Every write gives a new value, so one that was reverted would come twice in a member's history.
    cities = [
        (r["id"], r["city"]) for r in rebuild_table(messages).values() if r["city"] and r["valid_from"] != r["valid_to"]
    ]
    assert len(cities) == len(set(cities))
