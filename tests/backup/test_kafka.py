"""Backups, restores and drops on real brokers."""

import sys
import threading
from collections import Counter
from itertools import count

import pytest
from confluent_kafka.admin import AdminClient

import testbed
from scd_stream.backends.control_store import ControlRecords
from scd_stream.backends.kafka import intake_pause
from scd_stream.backends.kafka.consistent_state import ConsistentStateBuilder
from scd_stream.backends.kafka.producer import TransactionalProducer
from scd_stream.backup.create import create_backup
from scd_stream.common.serde import pack
from scd_stream.config import load_config
from scd_stream.jobs.session import open_dimension
from scd_stream.model.observation import UPSERT, Observation
from scd_stream.model.shard_records import EventBatch, encode_record
from tests.backup import helpers
from tests.backup.helpers import SETTINGS, assert_same_history, index_rows
from tests.support import DEFAULTS, create_topic, make_row, summarize_history, wait_until


def start_worker(project, **options):
    worker = project.start("run", **options)
    wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")
    return worker


def stop_worker(worker):
    worker.terminate()
    assert worker.wait(60) == 0


def count_stream_inputs(project):
    records = [record for record in project.messages("statistics") if record["shard"] is not None]
    return sum((Counter(record["outcomes"]) for record in records), Counter())


def list_own_resources(project):
    admin = AdminClient(project.kafka.client_settings)
    groups = [group.group_id for group in admin.list_consumer_groups().result().valid]
    return {name for name in [*admin.list_topics(timeout=30).topics, *groups] if name.startswith(project.name)}


def test_move_from_embedded_to_kafka_then_reshard_in_place(make_project, kafka, tmp_path):
    archive, project = tmp_path / "dim.backup", make_project(target=helpers.build_target(tmp_path))
    project.load(make_row(1, "A", 1), make_row(2, "A", 1))
    project.run("apply")
    project.run("backup", archive)
    create_topic(kafka, project.source_topic, 2)
    project.kafka = kafka
    project.configure(kafka=kafka.client_settings, shards=2, outputs={"audit": {"topic": f"{project.name}-audit"}})
    assert "reads it from its start" in project.run("restore", archive).stderr
    project.produce([make_row(3, "A", 2)])
    worker = start_worker(project)
    wait_until(lambda: project.messages("changes"))
    assert "Stop them first" in project.run("drop", "--yes", code=3).stderr
    stop_worker(worker)
    rows = project.export()
    # No worker has processed this job's records, so the backup does.
    load = project.start("load", project.write_input([make_row(4, "A", 3)]))
    wait_until(lambda: "ended" in project.run("status", "--json").stdout)
    load.kill()
    assert "no worker has processed" in project.run("backup", archive).stderr

    project.run("drop", "--yes")
    wait_until(lambda: list_own_resources(project) == {project.source_topic, f"{project.name}-audit"})
    assert [path.name for path in (project.directory / "state").iterdir()] == [project.name]
    project.configure(shards=4)
    project.run("restore", archive)
    project.produce([make_row(5, "A", 4)])
    project.run("run", "--drain")
    assert count_stream_inputs(project) == {"new": 1}
    restored_rows = project.export()
    assert [line[0] for line in summarize_history(restored_rows)] == [1, 2, 3, 4, 5]
    assert index_rows(rows).items() < index_rows(restored_rows).items()
    helpers.forbid_row_changes(tmp_path)
    project.run("apply", "--drain")
    project.run("verify")


@pytest.mark.slow
def test_backup_during_stream_of_two_workers_has_each_event_once(make_project, kafka, tmp_path, monkeypatch):
    original, event_count, is_done = make_project(kafka, shards=12), 0, threading.Event()
    workers = [start_worker(original, state=str(tmp_path / f"state-{index}")) for index in range(2)]

    def produce_events():
        nonlocal event_count
        while not is_done.wait(0.02):
            numbers = range(event_count, event_count + 20)
            original.produce([make_row(number % 500, f"city {number}", number) for number in numbers])
            event_count += 20

    producer = threading.Thread(target=produce_events)
    producer.start()
    archives = [tmp_path / f"{index}.backup" for index in range(2)]
    try:
        wait_until(lambda: original.messages("changes"))
        original.run("backup", archives[0])
        # The second backup rejects its first cut, and so pauses intake.
        is_prefix, call_counter = ConsistentStateBuilder._is_prefix, count()
        monkeypatch.setattr(ConsistentStateBuilder, "_is_prefix", lambda *args: next(call_counter) and is_prefix(*args))
        with open_dimension(load_config(original.path)) as backend:
            create_backup(backend, archives[1])
        published_count = len(original.messages("changes"))
        wait_until(lambda: len(original.messages("changes")) > published_count, description="intake to resume")
    finally:
        is_done.set()
        producer.join()
    for worker in workers:
        stop_worker(worker)
    original.run("run", "--drain")
    expected_rows = original.export()
    assert len(expected_rows) == event_count

    for archive in archives:
        copy = make_project(kafka, shards=30, source=original.settings["source"])
        copy.run("restore", archive)
        backed_up_rows = copy.export()
        assert 0 < len(backed_up_rows) < event_count
        copy.run("run", "--drain")
        inputs = count_stream_inputs(copy)
        assert inputs.keys() <= {"new", "new_scd2"} and inputs.total() == event_count - len(backed_up_rows)
        assert_same_history(copy.export(), expected_rows, backed_up_rows)


@pytest.mark.slow
def test_restore_chain_of_shards_modes_and_clusters_keeps_history_and_table(make_project, kafka, tmp_path):
    archive, settings = tmp_path / "dim.backup", SETTINGS | {"target": helpers.build_target(tmp_path)}
    original = make_project(kafka, **settings)
    events = [make_row(id, city, hour) for id in range(200, 220) for city, hour in (("A", 40), ("B", 41))]
    original.produce(events)
    worker = start_worker(original)
    helpers.fill_dimension(original)
    wait_until(lambda: sum(row["id"] >= 200 for row in original.export()) == len(events))
    original.run("apply", "--drain")
    original.run("backup", archive)
    rows = original.export()
    helpers.send_late_input(original)
    stop_worker(worker)
    expected_rows = original.export()
    helpers.forbid_row_changes(tmp_path)

    with testbed.Kafka(tmp_path / "second-cluster") as second_cluster:
        create_topic(second_cluster, original.source_topic, 3)
        for cluster, shards in ((kafka, 30), (None, 4), (kafka, 12), (second_cluster, 5)):
            source = original.settings["source"] if cluster else DEFAULTS["source"]
            copy = make_project(cluster, **settings | {"shards": shards, "source": source})
            copy.run("restore", archive)
            if cluster is second_cluster:
                copy.produce(events, topic=original.source_topic)  # As a mirror would.
            if cluster:
                copy.run("run", "--drain")
                assert copy.messages("changes") == []
                assert cluster is second_cluster or not count_stream_inputs(copy)
            assert index_rows(copy.export()) == index_rows(rows)
            copy.run("apply", "--drain")
            copy.run("verify")
            copy.run("backup", archive)
            worker = start_worker(copy) if cluster else None
            helpers.send_late_input(copy)
            assert_same_history(copy.export(), expected_rows, rows)
            if worker:
                stop_worker(worker)


@pytest.mark.slow
def test_restore_on_kafka_killed_midway_resumes(make_project, kafka, tmp_path):
    archive, original, copy = tmp_path / "dim.backup", make_project(shards=12), make_project(kafka)
    original.load(*(make_row(id, f"{id:0200}", 1) for id in range(5000)))
    original.run("backup", archive)
    script = (
        "import os; from scd_stream import cli; from scd_stream.backup import restore;"
        "from scd_stream.backends.kafka.producer import TransactionalProducer as P;"
        "restore._COMMIT_BYTES = 200_000; commit, counter = P.commit, iter(range(99));"
        "P.commit = lambda self: commit(self) if next(counter) < 4 else (self._producer.flush(), os._exit(9));"
        "cli.main()"
    )
    assert copy.start("restore", archive, command=[sys.executable, "-c", script]).wait(120) == 9
    assert "is unfinished" in copy.run("run", "--drain", code=2).stderr
    copy.run("restore", archive)
    assert index_rows(copy.export()) == index_rows(original.export())


def test_backup_during_overlapping_transactions_has_the_keys_of_the_workers(make_project, kafka, tmp_path, monkeypatch):
    """The first record in the partition commits after the second, and after the backup's first cut."""
    original, copy = make_project(kafka, shards=1), make_project()
    config, read_tails = load_config(original.path), ConsistentStateBuilder._read_tails
    with open_dimension(config, write=True) as backend:
        producers = [TransactionalProducer(config, name, threading.Event()) for name in ("first", "second")]
        for id, producer in enumerate(producers):
            batch = EventBatch("", [Observation(pack(id), UPSERT, 0, (id, "A"))])
            producer.produce(f"{original.name}.shards", 0, [(None, value) for value in encode_record(batch)])
            producer._producer.flush(30)
        producers[1].commit()

        def commit_first_and_read_tails(*arguments):
            producers[0].commit()
            read_tails(*arguments)

        monkeypatch.setattr(ConsistentStateBuilder, "_read_tails", commit_first_and_read_tails)
        create_backup(backend, tmp_path / "dim.backup")
        assert backend.control.get_intake_pause() is None
        for producer in producers:
            producer.close()
    copy.run("restore", tmp_path / "dim.backup")
    original.produce([make_row(7, "A", 1)])
    original.run("run", "--drain", env={"SCD_STREAM_SOURCE__TOPICS": "[]"})
    assert len(copy.export()) == 2
    assert index_rows(copy.export()) == index_rows(original.export())


def test_intake_pause_ends_when_withdrawn_or_expired(monkeypatch):
    records = {}
    pause = intake_pause.IntakePause(ControlRecords(records))
    monkeypatch.setattr(intake_pause, "_MAX_PAUSE_SECONDS", 3600)
    records["intake-pause"] = b'"first"'
    assert pause.is_active()
    records.clear()
    assert not pause.is_active()
    monkeypatch.setattr(intake_pause, "_MAX_PAUSE_SECONDS", 0)
    records["intake-pause"] = b'"second"'
    assert not pause.is_active()
