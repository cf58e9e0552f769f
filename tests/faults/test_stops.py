"""An unrecoverable fault stops a worker, with an error that names the cause and the remedy."""

import json
import random
import sys
import time
from contextlib import closing

import pytest
from confluent_kafka import Producer

import testbed
from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.faults import fault_helpers
from tests.support import create_topic, make_row, read_topic, summarize_history, wait_until


@pytest.fixture
def project(make_project, kafka):
    """A dimension that has taken one event, with no worker running."""
    project = make_project(kafka, shards=1)
    project.produce([make_row(1, "A", 1)])
    project.run("run", "--drain")
    return project


def test_lost_offsets_stop_every_worker_until_they_are_skipped(project, admin):
    project.produce([make_row(n, "lost", 2) for n in range(9)])
    admin.delete_records(project.source_topic)
    project.produce([make_row(1, "B", 3)])
    log_text = fault_helpers.wait_for_exit_log(project.start("run", "--workers", 2))
    assert "no longer has offset" in log_text and "run --skip-lost" in log_text
    project.run("run", "--workers", 2, "--skip-lost", "--drain")
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, 3), (1, "B", 3, None)]


def test_worker_with_expired_group_offsets_reprocesses_nothing(project, admin):
    for group in ("intake", "shards"):
        admin.expire_offsets(f"{project.name}.{group}")
    fault_helpers.wait_for_exit_log(project.start("run", "--drain", state="new"), code=0)
    assert sum(record["source_rows"] for record in project.messages("statistics")) == 1


def test_worker_with_wrong_cleanup_policy_or_truncated_changelog_stops(project, admin):
    changelog = f"{project.name}.state"
    admin.configure_topic(changelog, {"cleanup.policy": "delete"})
    assert "cleanup.policy=delete, which would lose data. Set it to compact" in project.run("run", code=1).stderr
    admin.delete_records(changelog, admin.get_offset_range(changelog)[1] - 2)
    admin.configure_topic(changelog, {"cleanup.policy": "compact"})
    log_text = fault_helpers.wait_for_exit_log(project.start("run", state="new"))
    assert f"Internal topic {changelog} was truncated: partition 0 starts at offset" in log_text


@pytest.mark.parametrize(
    ("topic", "expected_error"), [("state", "is missing: expected topic ID"), ("new", "Start again")]
)
def test_worker_with_deleted_topic_stops(project, admin, topic, expected_error):
    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text())
    admin.delete_topic(f"{project.name}.{topic}")
    project.produce([make_row(2, "A", 1)])
    assert expected_error in fault_helpers.wait_for_exit_log(worker)
    if topic == "state":
        assert expected_error in project.run("run", code=1).stderr
        create_topic(project.kafka, f"{project.name}.state", 1)
        assert "was recreated: expected topic ID" in project.run("run", code=1).stderr
    else:
        project.run("run", "--drain")
        assert [message["id"] for message in project.messages("new")] == [2]


def test_worker_with_recreated_source_topic_stops(project, admin, kafka):
    admin.delete_topic(project.source_topic)
    create_topic(kafka, project.source_topic, 2)
    project.produce([make_row(1, "B", 2), make_row(1, "C", 3)])
    assert "run --skip-lost" in project.run("run", code=1).stderr
    project.run("run", "--skip-lost", "--drain")
    assert len(project.messages("new_scd2")) == 2


def test_worker_with_newer_format_version_stops(project, kafka):
    producer = Producer(kafka.client_settings)
    version = FORMAT_VERSION + 1
    project.produce([bytes([version])], f"{project.name}.shards")
    assert f"A shard record has format {version}" in project.run("run", code=1).stderr
    newer = {
        "state": (b"\0\0s", b"\x81\xa6format%c" % version),
        "control": (b"dimension", b'{"format":%d,"identity":""}' % version),
    }
    for topic, subject in [("state", "state"), ("control", project.name)]:
        producer.produce(f"{project.name}.{topic}", key=newer[topic][0], value=newer[topic][1])
        assert producer.flush(30) == 0
        log_text = project.run("run", code=1).stderr
        assert f"{subject} has format {version}" in log_text and "upgrade this one" in log_text


def test_worker_with_full_disk_stops_without_loss(project):
    with fault_helpers.mount_small_disk(project.directory / "small") as fill:
        worker = project.start("run", state="small")
        project.load(*(make_row(n, f"B{n}", 2) for n in range(2000)))
        fill(worker)
        fault_helpers.stop_gracefully(worker)
        worker = project.start("run", state="small")
        fill(worker)
        assert "Free disk space" in fault_helpers.wait_for_exit_log(worker)
    project.produce([make_row(1, "C", 3)])
    fault_helpers.wait_for_exit_log(project.start("run", "--drain", state="small"), code=0)
    assert len(project.export_checked_rows()) == 2002


def test_corrupt_store_is_restored(project):
    [database] = project.directory.glob("state/*/db")
    for hour, pattern in enumerate(["*.sst", "MANIFEST-*", "*.json"], 2):
        assert list(database.glob(pattern))
        for path in database.glob(pattern):
            path.write_bytes(random.Random(hour).randbytes(path.stat().st_size))
        project.produce([make_row(1, f"B{hour}", hour)])
        assert "panicked" not in project.run("run", "--drain").stderr
    assert [line[1] for line in summarize_history(project.export_checked_rows())] == ["A", "B2", "B3", "B4"]


def test_store_older_than_tombstone_retention_is_wiped(project, admin):
    [directory], deleted = project.directory.glob("state/*"), b"\0\0?deleted meanwhile"
    with closing(RocksDBStore(directory)) as database:
        database.write([(deleted, b"value")])
    for retention, kept in [("86400000", b"value"), ("1000", None)]:
        admin.configure_topic(f"{project.name}.state", {"delete.retention.ms": retention})
        project.run("run", "--drain")
        with closing(RocksDBStore(directory)) as database:
            assert database.get(deleted) == kept


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_worker_locks_state_directory_and_stops_cleanly(project, admin):
    worker = project.start("run")
    project.produce([make_row(1, "B", 2)])
    wait_until(lambda: project.messages("new_scd2"))
    before, since = fault_helpers.read_cpu_seconds(worker), time.monotonic()
    assert "Another scd-stream process is using" in project.run("run", code=2).stderr
    time.sleep(2)
    assert (fault_helpers.read_cpu_seconds(worker) - before) / (time.monotonic() - since) < 0.05
    fault_helpers.stop_gracefully(worker)
    assert admin.get_assignment_sizes(f"{project.name}.shards") == []
    assert [record["source_rows"] for record in project.messages("statistics")] == [1, 1]


def test_logs_and_control_topic_with_sasl_tls_contain_no_secret(make_project, tmp_path):
    with testbed.Kafka(tmp_path / "kafka", sasl_tls=True) as kafka:
        password, wrong, database_password = kafka.client_settings["sasl.password"], "wrong-s3cret", "database-s3cret"
        # Nothing listens on a port that the testbed holds back, so the scheduled snapshot fails and says so.
        url = f"postgresql://reader:{database_password}@127.0.0.1:{testbed.process.allocate_port()}/shop"
        project = make_project(kafka, snapshot={"url": url, "query": "SELECT 1", "every": "1h"})
        project.produce([make_row(1, "private-value", 1), make_row("private-value", "A", 1)])
        worker = project.start("run")
        wait_until(
            lambda: "snapshot" in worker.log.read_text() and project.messages("invalid") and project.messages("new")
        )
        fault_helpers.stop_gracefully(worker)
        log_text = worker.log.read_text()
        for verb in ("run", "export"):
            error_text = project.run(verb, code=1, env={"SCD_STREAM_KAFKA__SASL_PASSWORD": wrong}).stderr
            assert "Check the credentials" in error_text
            log_text += error_text
        control_values = [message.value() for message in read_topic(kafka, f"{project.name}.control")]
        assert any(json.loads(value) is True for value in control_values if value)
        for secret in (password, wrong, database_password, "private-value"):
            assert secret not in log_text + repr(control_values)
