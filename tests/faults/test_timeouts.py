"""A command that waits without progress ends with an error, and a daemon logs the cause."""

import signal

import pytest
from confluent_kafka import Producer

from scd_stream.backends import timeouts
from scd_stream.backends.kafka import blocked_partitions, watchdog
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.timeouts import NoProgressError
from scd_stream.backends.topic_client import OffsetBound, format_partition
from scd_stream.config import load_config
from scd_stream.jobs.replay import replay_topics
from scd_stream.jobs.session import open_dimension
from tests.faults import fault_helpers
from tests.support import SHORT_TIMEOUTS, make_row, make_timestamp, wait_until


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(timeouts, "TIMEOUT_MARGIN_SECONDS", 2 - SHORT_TIMEOUTS["transaction.timeout.ms"] / 1000)
    monkeypatch.setattr(watchdog, "PROBE_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "NO_WORKER_TIMEOUT_SECONDS", 0.5)


@pytest.mark.parametrize("kind", ["control", "state", "source"])
def test_read_times_out_behind_an_open_transaction(make_project, kafka, request, kind):
    project = make_project(kafka, shards=1)
    topic = project.source_topic if kind == "source" else f"{project.name}.{kind}"
    with open_dimension(load_config(project.path), write=True) as backend:
        producer = Producer(kafka.client_settings | {"transactional.id": project.name})
        producer.init_transactions(30)
        producer.begin_transaction()
        producer.produce(topic, b"{}", b"key", 0)
        assert producer.flush(30) == 0
        request.getfixturevalue("short_timeouts")
        with pytest.raises(NoProgressError, match=f"reading {topic}.* made no progress for 2 s"):
            if kind == "source":
                replay_topics(backend, OffsetBound(), OffsetBound())
            with backend.open_state_reader():
                pass
        producer.abort_transaction(30)


def test_monitor_logs_only_the_partition_behind_an_open_transaction(make_project, kafka, monkeypatch, caplog):
    project = make_project(kafka)
    monkeypatch.setattr(blocked_partitions, "get_broker_timeout", lambda config: 0)
    monitor = blocked_partitions.BlockedPartitionMonitor(KafkaAdmin(load_config(project.path)))
    partitions = [(project.source_topic, number) for number in range(2)]
    project.produce([b"committed"], partition=0)
    producer = Producer(kafka.client_settings | {"transactional.id": project.name})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(project.source_topic, b"open", partition=1)
    assert producer.flush(30) == 0
    monitor.check_if_due(partitions)
    assert "is blocked" not in caplog.text
    monitor.check_if_due(partitions)
    producer.abort_transaction(30)
    [message] = [message for message in caplog.messages if "is blocked" in message]
    assert message.startswith(f"{format_partition(partitions[1])} is blocked at offset 0")


def test_wait_times_out_without_a_worker(make_project, kafka, request):
    project = make_project(kafka, shards=1)
    project.produce([make_row(1, "A", 1)])
    with open_dimension(load_config(project.path), write=True) as backend:
        request.getfixturevalue("short_timeouts")
        with pytest.raises(NoProgressError, match=r"No worker of .* Start one with `scd-stream run`"):
            backend.wait_for_source_end()


@pytest.mark.slow
def test_commands_end_and_the_worker_retries_when_the_broker_dies(make_project, kafka):
    project, waiting = make_project(kafka, shards=1), make_project(kafka, shards=1)
    worker, load = project.start("run"), waiting.start("load", waiting.write_input([make_row(1, "A", 1)]))
    wait_until(lambda: "took over" in worker.log.read_text() and "Waiting for a worker" in load.log.read_text())
    # Its own dimension: the broker may drop this transaction's abort marker, which blocks that `.shards` partition.
    interrupted = make_project(kafka, shards=1)
    rows = interrupted.write_input([{"id": n, "city": "A"} for n in range(100)])
    snapshot = fault_helpers.start(
        interrupted, "snapshot", rows, "--as-of", make_timestamp(1), failpoint=("job.produced", 2, fault_helpers.STOP)
    )
    fault_helpers.wait_for_failpoint(snapshot)
    kafka.stop(kill=True)
    try:
        snapshot.send_signal(signal.SIGCONT)
        drain = waiting.start("run", "--drain")
        for process in (snapshot, load, drain):
            assert "the brokers" in fault_helpers.wait_for_exit_log(process).splitlines()[-1]
        assert worker.poll() is None and "Trying again" in worker.log.read_text()
    finally:
        kafka.start()
    project.produce([make_row(1, "B", 2)])
    wait_until(lambda: any(message["city"] == "B" for message in project.messages("changes")), 120)


def test_deleted_changes_topic_stops_the_worker_and_apply_logs_it(make_project, kafka, admin):
    project = make_project(kafka, shards=1, target={"url": "sqlite:///warehouse.db", "table": "dim"})
    # With these timeouts, a worker that relied on its transaction's failure would outlast the test.
    project.configure(kafka=kafka.client_settings | {"transaction.timeout.ms": 600_000})
    project.produce([make_row(1, "A", 1)])
    worker, apply = project.start("run"), project.start("apply")
    wait_until(lambda: "took over" in worker.log.read_text() and project.messages("changes"))
    admin.delete_topic(f"{project.name}.changes")
    project.produce([make_row(2, "A", 1)])
    assert f"The topic {project.name}.changes was deleted" in fault_helpers.wait_for_exit_log(worker, timeout=60)
    wait_until(lambda: f"{project.name}.changes" in apply.log.read_text())
    assert apply.poll() is None
    project.run("run", "--drain")
    project.run("apply", "--drain")
    project.run("verify")
