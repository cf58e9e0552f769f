"""Limits of the Kafka clients, and what a broker refuses."""

import json
import os
import resource
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer

from scd_stream.backends.kafka import changelog_reader, clients, topics
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.config import load_config
from scd_stream.errors import OutageError, ScdError
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.support import COMMAND, create_topic, make_row, wait_until

PADDING = {"padding": "x" * 900_000}


def limit_descriptors(option, count):
    return ["sh", "-c", f'ulimit {option} {count} && exec "$@"', "sh", *COMMAND]


def test_oversized_batch_stops_every_reader_until_the_limit_is_raised(kafka, make_project):
    project = make_project(kafka)
    project.produce([make_row(1, "Oslo", 1)], partition=1)
    batching = {"compression.type": "zstd", "message.max.bytes": 200_000_000, "batch.size": 200_000_000}
    producer = Producer(kafka.client_settings | batching | {"linger.ms": 30_000})
    for hour in range(100):
        producer.produce(project.source_topic, json.dumps(make_row(2, "Rome", hour, **PADDING)), partition=1)
    assert producer.flush(60) == 0

    for arguments in (["run", "--drain"], ["replay", "--from-offset", "0"], ["check"]):
        process = project.start(*arguments)
        assert process.wait(90) != 0
        output = process.log.read_text()
        assert f"offset 1 of {project.source_topic}/1" in output and "receive.message.max.bytes" in output, output

    project.settings["kafka"]["receive.message.max.bytes"] = 300_000_000
    project.configure()
    project.run("run", "--drain")
    assert sorted(each["city"] for each in project.export()) == ["Oslo", "Rome"]


def test_worker_raises_its_soft_limit_and_keeps_no_idle_clients(kafka, make_project):
    projects = [make_project(kafka) for _ in range(3)]
    for project in projects:
        project.produce([make_row(1, "Oslo", 1)])
    worker = projects[0].start("run", *(each.path for each in projects[1:]), command=limit_descriptors("-Sn", 64))
    wait_until(lambda: worker.log.read_text().count("took over") == 3, description="all dimensions")
    wait_until(lambda: all(project.messages("changes") for project in projects), description="the changes")
    assert resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)[0] > 64

    def count_clients():
        tasks = f"/proc/{worker.pid}/task"
        return os.popen(f"cat {tasks}/*/comm").read().split().count("rdk:main")

    # For each dimension: two group members, two transactional producers and three readers. One shared admin client.
    wait_until(lambda: count_clients() == 3 * 7 + 1, description="idle clients to close")


@pytest.mark.parametrize("limit", [40, 64, 80])
def test_low_hard_limit_is_named_as_the_cause(kafka, make_project, limit):
    worker = make_project(kafka).start("run", command=limit_descriptors("-n", limit))
    assert worker.wait(30) == 1
    output = worker.log.read_text()
    assert "Too many open files" in output and "ulimit -Hn" in output and "disk space" not in output


def test_consumers_pin_the_classic_group_protocol(kafka, make_project, monkeypatch):
    monkeypatch.setattr(clients, "Consumer", dict)
    assert clients.create_reader(load_config(make_project(kafka).path))["group.protocol"] == "classic"


def test_refused_topic_is_not_an_outage(kafka, make_project):
    project = make_project(kafka)
    create_topic(kafka, f"{project.name}_control")  # Kafka refuses a name that differs only in "." and "_".
    config = load_config(project.path)
    with pytest.raises(ScdError, match=f"refused to create the topic {project.name}.control.*collides") as raised:
        topics.ensure_topics(KafkaAdmin(config), topics.build_control_topic_spec(config))
    assert not isinstance(raised.value, OutageError)


@pytest.mark.parametrize(
    ("setting", "expected_code"),
    [
        ({"session.timeout.ms": 600}, "INVALID_SESSION_TIMEOUT"),
        ({"transaction.timeout.ms": 3_600_000}, "INVALID_TRANSACTION_TIMEOUT"),
    ],
)
def test_refused_client_setting_stops_the_worker(kafka, make_project, setting, expected_code):
    project = make_project(kafka)
    project.settings["kafka"] |= setting
    project.configure()
    assert expected_code in project.run("run", code=1).stderr


@pytest.mark.parametrize(("retention_ms", "is_kept"), [("-1", True), ("86400000", False)])
def test_old_store_is_kept_only_while_tombstones_are_retained(tmp_path, retention_ms, is_kept):
    checkpoint = changelog_reader.ChangelogCheckpoint("topic-id", 5, time.time() - 30 * 86_400)
    retention = topics.get_tombstone_retention_seconds({"delete.retention.ms": retention_ms})
    with closing(RocksDBStore(tmp_path)) as database:
        database.write([checkpoint.to_store_entry(0)])
        assert (
            changelog_reader._load_valid_checkpoint(database, 0, "topic-id", range(10), retention) == checkpoint
        ) == is_kept
