"""An input topic that is recreated or compacted may have lost events, and a worker must not skip them silently."""

import json
import signal
import time
from contextlib import closing

import pytest

from scd_stream.backends.kafka import lag, position_tracker
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.kafka.lost_offsets import CleanupPolicy, InputState, find_lost_offsets, parse_cleanup_policy
from scd_stream.config import load_config
from scd_stream.config.base import SECOND
from scd_stream.inspection.check import run_checks
from scd_stream.jobs.session import open_dimension
from tests.faults import fault_helpers
from tests.support import create_topic, make_row, summarize_history, wait_until

RETENTION_SECONDS = 3
COMPACTED = {"cleanup.policy": "compact", "delete.retention.ms": str(RETENTION_SECONDS * 1000)}


def get_positions(backend):
    return list(backend.control.get_source_offsets().values())


@pytest.mark.parametrize("kind", ["source", "fact"])
def test_worker_commits_no_event_of_a_recreated_topic(make_project, kafka, admin, kind):
    project = make_project(kafka, shards=1)
    topic = project.source_topic
    if kind == "fact":
        topic = f"{project.name}-facts"
        create_topic(kafka, topic, 2)
        project.configure(facts={"sales": {"topic": topic, "key": {"id": "id"}, "time": "at"}})
    project.produce([make_row(n, "old", 1) for n in range(100)], topic, partition=0)
    # The worker keeps its partitions while it is frozen, so only the topic id tells it of the change.
    worker = project.start("run", env={"SCD_STREAM_KAFKA__SESSION_TIMEOUT_MS": "60000"})
    wait_until(lambda: "took over" in worker.log.read_text() and count_new_members(project) == 100)
    worker.send_signal(fault_helpers.STOP)
    admin.delete_topic(topic)
    create_topic(kafka, topic, 2)
    project.produce([make_row(n, "new", 2) for n in range(100, 400)], topic, partition=0)
    worker.send_signal(signal.SIGCONT)
    assert f"The topic {topic} was deleted and recreated" in fault_helpers.wait_for_exit_log(worker)
    with closing(KafkaBackend(load_config(project.path))) as backend:
        assert max(position.offset for position in get_positions(backend)) == 100
    if kind == "source":
        inputs = json.loads(project.run("status", "--json", code=1).stdout)["inputs"]
        assert [each["lost"] for each in inputs] == [True, True]
        project.run("run", "--skip-lost", "--drain")
        assert count_new_members(project) == 400


def test_lag_of_records_deleted_during_the_measurement_is_no_error(make_project, kafka, admin, monkeypatch):
    project = make_project(kafka, shards=1)
    for partition in (0, 1):
        project.produce([make_row(partition, "A", 1)], partition=partition)
    collect_messages = lag.collect_messages

    def delete_then_collect(*arguments, **options):
        admin.delete_records(project.source_topic, numbers=[0])
        return collect_messages(*arguments, **options)

    monkeypatch.setattr(lag, "collect_messages", delete_then_collect)
    with open_dimension(load_config(project.path), write=True) as backend:
        deleted, kept, _ = backend.topics.measure_lags()
    assert not deleted.seconds and kept.seconds > 0


def count_new_members(project):
    return len(project.messages("changes"))


def test_compacted_topic_is_lost_only_after_an_absence_with_unread_events(make_project, kafka, admin):
    project = make_project(kafka, shards=1)
    admin.configure_topic(project.source_topic, COMPACTED)
    config = load_config(project.path)
    [finding] = [finding for finding in run_checks(config, [], 1) if finding.subject == "compaction"]
    assert finding.result == "warning" and "can drop versions and tombstones" in finding.message
    project.produce([make_row(1, "A", 1)], partition=0)
    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text())
    with closing(KafkaBackend(config)) as backend:
        first_time = min(position.caught_up_at for position in wait_until(lambda: get_positions(backend)))
        idle_until = first_time + position_tracker.MIN_RETENTION_MICROS + SECOND
        wait_until(lambda: min(position.caught_up_at for position in get_positions(backend)) > idle_until)
        project.produce([make_row(1, "B", 2)], partition=0)
        wait_until(lambda: project.messages("new_scd2"))
        fault_helpers.stop_gracefully(worker)
        time.sleep(RETENTION_SECONDS + 0.1)
        assert find_lost_offsets(backend.admin, backend.control.cache) == {}
        project.produce([make_row(1, "C", 3)], partition=0)
        assert list(find_lost_offsets(backend.admin, backend.control.cache)) == [(project.source_topic, 0)]
        error = project.run("run", code=1).stderr
        assert "exceeds delete.retention.ms=3000" in error and "run --skip-lost" in error
        project.run("run", "--skip-lost", "--drain")
        assert [line[1] for line in summarize_history(project.export_checked_rows())] == ["A", "B", "C"]
        assert sum(record["source_rows"] for record in project.messages("statistics")) == 3
        admin.delete_topic(project.source_topic)
        assert set(find_lost_offsets(backend.admin, backend.control.cache).values()) == {
            f"The topic {project.source_topic} was deleted"
        }


@pytest.mark.parametrize(("lag_seconds", "expected"), [(20, False), (200, True)])
def test_busy_partition_expires_only_when_lag_exceeds_retention(monkeypatch, lag_seconds, expected):
    """One event is appended each second, and intake never reaches the end."""

    def create_state(second):
        return InputState(("topic", 0), None, "id", 0, second, 100 * SECOND, second * SECOND)

    tracked, results = position_tracker._TrackedPartition(create_state(1)), []
    for second in range(25, 1000, 25):
        monkeypatch.setattr(position_tracker, "get_current_micros", lambda second=second: second * SECOND)
        tracked.add_sample(create_state(second))
        offset = max(second - lag_seconds, 0)
        results.append(tracked.has_expired(offset))
        tracked.advance(offset)
    assert any(results) == expected


@pytest.mark.parametrize(
    ("policy", "retention", "expected"),
    [("delete", "1", (False, None)), ("compact,delete", "0", (True, 0)), ("compact", "-1", (True, None))],
)
def test_cleanup_policy_gives_tombstone_retention(policy, retention, expected):
    assert parse_cleanup_policy({"cleanup.policy": policy, "delete.retention.ms": retention}) == CleanupPolicy(
        *expected
    )
