"""`apply`, `verify` and subscribers on a real broker, beside a running worker."""

import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, islice
from pathlib import Path

import psycopg
import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

import testbed
from scd_stream.errors import GuardError
from scd_stream.jobs.session import open_dimension
from scd_stream.sinks import verify
from scd_stream.sinks.runner import SinkMetrics, run_sink
from scd_stream.sinks.verify import verify_sink
from scd_stream.subscribe import PositionLost, subscribe
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import COLUMNS, Dimension, make_event, make_random_events
from tests.support import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "subscriber.py"


@pytest.fixture
def make_dimension(kafka, tmp_path):
    dimensions = []

    def make(database=None, **settings):
        dimensions.append(Dimension(tmp_path, database or empty_database("sqlite", None, tmp_path), kafka, **settings))
        return dimensions[-1]

    yield make
    for dimension in dimensions:
        dimension.kill_all()


def wait_until_processed(dimension):
    """A job's records follow the stream's in every shard, so the stream is processed once the job ends."""
    with open_dimension(dimension.config) as backend:
        backend.wait_for_source_end()
    dimension.load([])


def test_apply_with_kills_and_database_crash_exposes_only_complete_changes(make_dimension, tmp_path):
    with testbed.Postgres(tmp_path) as server, ThreadPoolExecutor() as pool:
        database = empty_database("postgres", server, tmp_path)
        dimension = make_dimension(database)
        processes = [dimension.start("apply") for _ in range(2)]
        wait_until(lambda: "does not exist yet" in processes[0].log.read_text())
        dimension.start("run")
        wait_until(lambda: database.run("SELECT to_regclass('dim')") != [(None,)])
        database.run("CREATE UNIQUE INDEX ON dim (id) WHERE is_current")
        done = threading.Event()

        def produce_events():
            for step in count():
                dimension.produce(make_random_events(step, 40, members=200, start=40 * step, deletes=0))
                if done.wait(0.05):
                    return

        def poll_current_row_deficit():
            deficits = []
            while not done.wait(0.005):
                with suppress(psycopg.OperationalError):
                    deficits += database.run("SELECT count(DISTINCT id) - count(*) FILTER (WHERE is_current) FROM dim")
            return set(deficits)

        def wait_for_progress():
            before = database.run("SELECT count(*) FROM dim")
            wait_until(lambda: database.run("SELECT count(*) FROM dim") > before)

        writer, poller = pool.submit(produce_events), pool.submit(poll_current_row_deficit)
        try:
            for process_index in (0, 1, 0):
                wait_for_progress()
                assert processes[process_index].poll() is None
                processes[process_index].kill()
                processes[process_index] = dimension.start("apply")
            wait_for_progress()
            server.restart(kill=True)
            wait_for_progress()
            report = verify_sink(dimension.config, wait_seconds=60)
            assert (report.counts, report.applying) == ({}, report.behind > 0)
            database.run(
                "DELETE FROM dim WHERE surrogate_key = (SELECT min(surrogate_key) FROM dim WHERE NOT is_current)"
            )
            database.run("INSERT INTO dim (surrogate_key) VALUES (-5)")
            assert verify_sink(dimension.config, mend=True).counts["extra"] == 1
            wait_for_progress()
        finally:
            done.set()
        writer.result()
        assert poller.result() == {(0,)}
        wait_until_processed(dimension)
        assert run_sink(dimension.config, drain=True).reloaded_rows == 0
        dimension.assert_table_equals_state()
        for copy in processes:
            copy.terminate()
        assert [copy.wait(20) for copy in processes] == [0, 0]
        assert not any("Reloading" in process.log.read_text() for process in dimension.processes)


def test_verify_while_apply_catches_up_ignores_pending_rows(make_dimension, monkeypatch):
    dimension = make_dimension()
    dimension.start("run")
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config, drain=True)
    dimension.load([make_event(2, 1)])
    report = verify_sink(dimension.config, wait_seconds=0)
    assert (report.counts, report.behind, report.applying) == ({"missing": 1}, 1, False)
    wait_for_new_checkpoint = verify._wait_for_new_checkpoint

    def apply_then_wait(*arguments):
        run_sink(dimension.config, drain=True)
        return wait_for_new_checkpoint(*arguments)

    monkeypatch.setattr(verify, "_wait_for_new_checkpoint", apply_then_wait)
    report = verify_sink(dimension.config)
    assert (report.counts, report.behind, report.applying) == ({}, 1, True)


def test_apply_and_subscribe_resume_and_detect_expired_position(make_dimension, kafka):
    dimension = make_dimension()
    config = dimension.config
    dimension.start("run")
    dimension.load(make_random_events(1, 50))
    run_sink(config, drain=True)
    with subscribe(config, "s", drain=True) as subscription:
        changes = list(islice(subscription, 10))
        subscription.commit()
    with subscribe(config, "s", drain=True) as subscription:
        changes += subscription
        subscription.commit()
    read = [(change.shard, message.sequence) for change in changes for message in change.messages]
    assert sorted(read) == sorted((message["_shard"], message["_seq"]) for message in dimension.messages("changes"))

    def delete_change_records():
        admin = AdminClient(kafka.client_settings)
        ends = [TopicPartition(config.get_output_topic("changes"), shard, OFFSET_END) for shard in range(config.shards)]
        assert all(future.result().low_watermark for future in admin.delete_records(ends).values())

    dimension.load(make_random_events(2, 50, start=50))
    delete_change_records()
    assert run_sink(config, drain=True).reloaded_rows
    dimension.assert_table_equals_state()
    with subscribe(config, "s", drain=True) as subscription:
        with pytest.raises(PositionLost):
            list(subscription)
        assert {row["surrogate_key"]: row for row in subscription.rows()} == dimension.export_rows()
        assert list(subscription) == []
    dimension.load([make_event(77, 0)])
    metrics = run_sink(config, drain=True)
    assert (metrics.messages, metrics.reloaded_rows) == (1, 0)


def test_apply_unfinished_import_leaves_table_unchanged(make_dimension, caplog):
    dimension = make_dimension()
    dimension.database.run(
        "CREATE TABLE dim (surrogate_key int, id int, name text, city text, valid_from text, valid_to text, "
        "is_current int, note text)",
        "INSERT INTO dim VALUES (70, 1, 'n', 'a', '2023-01-01', NULL, 1, 'mine')",
    )
    dimension.run("import")
    with pytest.raises(GuardError, match="import is unfinished"):
        verify_sink(dimension.config, mend=True)
    stop, metrics = threading.Event(), SinkMetrics()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_sink, dimension.config, stop_event=stop, metrics=metrics)
        try:
            wait_until(lambda: "import is unfinished" in caplog.text or running.done())
            dimension.start("run")
            wait_until(lambda: metrics.current_at or running.done())
        finally:
            stop.set()
        running.result()
    assert dimension.database.run("SELECT surrogate_key, note FROM dim") == [(70, "mine")]


def test_apply_running_follows_migration_and_releases_duckdb_file(make_dimension, tmp_path):
    dimension = make_dimension(empty_database("duckdb", None, tmp_path))
    dimension.start("run")
    dimension.load([make_event(1, 0)])
    stop, metrics = threading.Event(), SinkMetrics()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_sink, dimension.config, stop_event=stop, metrics=metrics)
        try:
            wait_until(lambda: metrics.reloaded_rows or running.done())
            dimension.configure(columns=COLUMNS | {"tags": {"type": "json"}})
            dimension.run("migrate")
            dimension.load([make_event(2, 1, tags=[0.5])])
            wait_until(lambda: metrics.messages or running.done())
            wait_until(lambda: metrics.lag_messages == 0 and metrics.lag_seconds < 1)
            assert "has 2 rows" in dimension.run("verify").stdout  # From another process.
        finally:
            stop.set()
        running.result()
    assert dimension.database.run("SELECT tags FROM dim ORDER BY id") == [(None,), ("[0.5]",)]


def test_example_subscriber_converges_to_state(make_dimension, kafka, tmp_path):
    dimension = make_dimension(history={"on_delete": "remove"})
    dimension.start("run")
    dimension.load(make_random_events(3, 400))
    expected = dimension.export_rows()

    def read_copy():
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
            rows = copy.execute("SELECT key, row FROM copy WHERE NOT removed").fetchall()
            return {key: {name: v for name, v in json.loads(row).items() if name[0] != "_"} for key, row in rows}

    with subprocess.Popen([sys.executable, EXAMPLE, kafka.bootstrap, dimension.name, tmp_path / "copy.db"]) as example:
        try:
            wait_until(lambda: read_copy() == expected or example.poll() is not None)
            assert read_copy() == expected
        finally:
            example.kill()
