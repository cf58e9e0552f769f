"""Kafka can commit an aborted transaction in some of its partitions. These tests write what readers then see."""

import json
from contextlib import closing

import msgspec
import pytest
from confluent_kafka import Producer

from scd_stream.backends.kafka import commit_log, producer
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.kafka.changelog_frames import FrameHeader
from scd_stream.common.serde import pack
from scd_stream.config import load_config
from scd_stream.model import shard_records
from scd_stream.model.observation import TRUNCATE
from scd_stream.model.table_event import TableEvent
from tests.faults import fault_helpers
from tests.support import make_row, read_topic, summarize_history, wait_until

HEADER_KEY, METADATA_KEY = b"\0\0t", b"\0\0s"


def commit_messages(project, topic, messages):
    """Each is a consumed message, or a tuple of key, value and headers."""
    producer = Producer(project.kafka.client_settings | {"transactional.id": f"{project.name}.exposed"})
    producer.init_transactions(60)
    producer.begin_transaction()
    for message in messages:
        key, value, headers = message if type(message) is tuple else (message.key(), message.value(), message.headers())
        producer.produce(f"{project.name}.{topic}", value, key, 0, headers=headers)
    producer.commit_transaction(60)


def read_messages(project, topic):
    return read_topic(project.kafka, f"{project.name}.{topic}")


def drain_events(project, *events, state="state"):
    project.produce(events, partition=0)
    return project.run("run", "--drain", env={"SCD_STREAM_STATE__DIR": state})


def count_inputs(project):
    return sum(record["source_rows"] for record in project.messages("statistics") if record["kind"] == "interval")


def read_frames(project):
    frames = []
    for message in read_messages(project, "state"):
        if message.key() == HEADER_KEY:
            frames.append([])
        frames[-1].append((message.key(), message.value(), None))
    return frames


def build_partial_frame(frames):
    """The next transaction without its end. It damages every member, and adds one."""
    member_keys = {key for frame in frames for key, _, _ in frame if key.startswith(b"\0\0h")} | {b"\0\0haborted"}
    header = FrameHeader(len(frames) + 1, len(member_keys) + 1, b"")
    return [(HEADER_KEY, pack(header), None), *((key, b"aborted", None) for key in member_keys)]


def compact_topic(project, admin, topic, trigger_key):
    """The cleaner skips the active segment, so tombstones of an unused key roll it."""
    before = read_messages(project, topic)
    offsets = {message.key(): message.offset() for message in before}
    superseded = {message.offset() for message in before} - set(offsets.values())
    admin.configure_topic(f"{project.name}.{topic}", {"segment.ms": "100", "min.cleanable.dirty.ratio": "0.0"})

    def is_compacted():
        commit_messages(project, topic, [(trigger_key, None, None)])
        return not superseded & {message.offset() for message in read_messages(project, topic)}

    wait_until(is_compacted, description="the log cleaner")


def open_backend(project):
    return closing(KafkaBackend(load_config(project.path)))


def frame_control_records(session, records, previous=None):
    return list(session.frame_control_records(records, (previous or {}).get))


@pytest.fixture
def project(make_project, kafka):
    return make_project(kafka, shards=1)


def test_shard_skips_repeated_and_aborted_records_and_stops_at_missing_records(project):
    drain_events(project, make_row(1, "A", 1))
    project.produce([make_row(2, "A", 2), b"invalid"], partition=0)
    # The record is trimmed once it is consumed, so it is read before any shard has committed it.
    assert fault_helpers.run_until_killed(project, "run", at=("shards.read", 1))
    original = read_messages(project, "shards")[-1]
    drain_events(project)
    truncate = shard_records.Truncate("", TableEvent(TRUNCATE, 2**51, 1, "aborted"))
    aborted = None, shard_records.encode_record(truncate)[0], commit_log.Session().tag_record(0)
    commit_messages(project, "shards", [original, aborted])
    assert "skipping an aborted transaction" in drain_events(project, make_row(3, "A", 3), state="new").stderr
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, None), (2, "A", 2, None), (3, "A", 3, None)]
    assert (count_inputs(project), len(project.messages("invalid"))) == (4, 1)

    session = commit_log.Session()
    session.tag_record(0)
    commit_messages(project, "control", frame_control_records(session, {}))
    assert "lacks records 0 to 0" in project.run("run", "--drain", code=1).stderr
    project.run("run", "--drain", "--skip-lost")


def test_shard_with_stale_end_offset_checks_again_and_reports_no_loss(project):
    drain_events(project, make_row(1, "A", 1))
    project.produce([make_row(2, "A", 2)], partition=0)
    assert fault_helpers.run_until_killed(project, "run", at=("shards.read", 1))
    worker = fault_helpers.start(project, "run", "--drain", env={"STALE_LEADER": "1"})
    assert "checking again whether shard 0 lacks" in fault_helpers.wait_for_exit_log(worker, code=0)
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, None), (2, "A", 2, None)]


def test_shard_with_format_1_record_processes_it(project):
    drain_events(project, make_row(1, "A", 1))
    commit_messages(project, "shards", [(None, b"\1" + pack(shard_records.EventBatch("", ignored_count=2)), None)])
    drain_events(project)
    assert count_inputs(project) == 3


def test_changelog_with_repeated_and_partial_frames_is_repaired(project, admin):
    drain_events(project, make_row(1, "A", 1), make_row(2, "A", 1))
    drain_events(project, make_row(1, "B", 2))
    rows, frames = project.export(), read_frames(project)
    stale_frame = next(frame for frame in frames if any(key.startswith(b"\0\0h") for key, _, _ in frame))
    commit_messages(project, "state", [*stale_frame, *frames[-1], *build_partial_frame(frames)])
    assert project.export() == rows
    drain_events(project, make_row(3, "A", 3), state="new")
    expected = [(1, "A", 1, 2), (1, "B", 2, None), (2, "A", 1, None), (3, "A", 3, None)]
    assert summarize_history(project.export()) == expected
    compact_topic(project, admin, "state", b"\0\0z")
    assert summarize_history(project.export_checked_rows()) == expected


def test_restore_of_compacted_partial_frame_fails_until_repaired(project, admin):
    drain_events(project, make_row(1, "A", 1))
    commit_messages(project, "state", build_partial_frame(read_frames(project)))
    compact_topic(project, admin, "state", b"\0\0z")
    assert "is partial, and compaction has applied it" in project.run("export", code=1).stderr
    drain_events(project)
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, None)]

    last_header = next(
        message.value() for message in reversed(read_messages(project, "state")) if message.key() == HEADER_KEY
    )
    number = msgspec.msgpack.decode(last_header)[0]
    admin.configure_topic(f"{project.name}.state", {"min.compaction.lag.ms": "600000"})
    commit_messages(
        project, "state", [(HEADER_KEY, pack(FrameHeader(number + 2, 1, b"")), None), (METADATA_KEY, b"x", None)]
    )
    assert f"transaction {number + 1} is missing" in project.run("export", code=1).stderr


def test_control_store_ignores_repeated_and_partial_transactions(project, admin):
    project.run("run", "--drain")
    session, other_session = commit_log.Session(), commit_log.Session()
    first = frame_control_records(session, {"test/a": b"1", "test/b": b"1"})
    second = frame_control_records(session, {"test/a": b"2"})
    partial = frame_control_records(
        session, {"test/a": b"3", "test/b": None, "test/c": b"3"}, {"test/a": b"2", "test/b": b"1"}
    )
    concurrent = frame_control_records(other_session, {"test/d": b"4"})
    commit_messages(project, "control", [*first, *second, *first, *partial[:2], *concurrent, *partial[2:-1]])
    expected = {"test/a": b"2", "test/b": b"1", "test/d": b"4"}
    with open_backend(project) as backend:
        assert backend.control.read_records("test/") == expected
    compact_topic(project, admin, "control", b"unused")
    with open_backend(project) as backend:
        assert backend.control.read_records("test/") == expected


def test_worker_deletes_expired_commit_records(project):
    record = json.dumps({"number": 1, "time": 0}).encode()
    project.run("run", "--drain")
    commit_messages(project, "control", [(b"commit/old", record, None)])
    project.start("run")
    with open_backend(project) as backend:
        wait_until(lambda: backend.get_dimension() and not backend.control.cache.get_commit("old"))
        assert backend.control.cache.copy_commits()


def test_job_after_commit_timeout_replaces_producer(project, monkeypatch):
    project.run("run", "--drain")

    def commit_record(transaction, value, timeout=5):
        monkeypatch.setattr(producer, "_REQUEST_TIMEOUT_SECONDS", timeout)
        transaction.write_control_record("job/test", value)
        transaction.commit()
        monkeypatch.undo()

    with open_backend(project) as backend, open_backend(project) as successor:
        transaction = backend.open_transaction("job.test")
        first_producer = transaction._producer
        commit_record(transaction, b"1", timeout=0.001)
        commit_record(transaction, b"2")
        assert first_producer.needs_reinitialization and transaction._producer is not first_producer
        transaction._producer.needs_reinitialization = True
        commit_record(successor.open_transaction("job.test"), b"3")
        with pytest.raises(producer.OutageError, match="taken this job over"):
            commit_record(transaction, b"4")
        assert successor.control.read_records("job/") == {"job/test": b"3"}
