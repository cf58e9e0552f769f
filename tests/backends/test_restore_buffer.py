"""A restore that buffers and sorts its writes stores the same state as one that applies each record."""

import random
from contextlib import closing

import pytest
from confluent_kafka import Producer

from scd_stream.backends.kafka import changelog_reader
from scd_stream.backends.kafka.admin import KafkaAdmin
from scd_stream.backends.kafka.changelog_frames import build_frame, get_header_key
from scd_stream.backends.kafka.restore_buffer import RestoreBuffer
from scd_stream.config import load_config
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import LOCAL_PREFIX, METADATA_PREFIX, get_shard_prefix
from tests.support import create_topic

SHARDS = range(2)


def read_shards(database):
    return [database.scan(get_shard_prefix(shard)) for shard in SHARDS]


def test_restore_buffer_flush_writes_header_and_checkpoint_last(tmp_path, monkeypatch):
    batches, header, checkpoint = [], (get_header_key(0), b"2"), (LOCAL_PREFIX, b"offset")
    with closing(RocksDBStore(tmp_path)) as database:
        monkeypatch.setattr(database, "write", lambda writes: batches.append(list(writes)))
        buffer = RestoreBuffer(database, 0)
        buffer.add([(get_header_key(0), b"1"), (b"\0\0x", b"old"), (b"\0\0h", b"old")])
        buffer.add([header, (b"\0\0x", b"new"), (b"\0\0h", None)])
        buffer.flush(checkpoint)
    assert batches == [[(b"\0\0h", None), (b"\0\0x", b"new")], [header, checkpoint]]


@pytest.mark.parametrize("max_buffered_bytes", [50_000, 64 << 20])
def test_restore_interrupted_and_resumed_equals_committed_state(
    make_project, kafka, tmp_path, monkeypatch, max_buffered_bytes
):
    monkeypatch.setattr(changelog_reader, "_MAX_BUFFERED_BYTES", max_buffered_bytes)
    admin = KafkaAdmin(load_config(make_project(kafka).path))
    topic, producer, generator = (
        admin.config.get_internal_topic("state"),
        Producer(kafka.client_settings),
        random.Random(1),
    )
    create_topic(kafka, topic, len(SHARDS))
    with closing(RocksDBStore(tmp_path / "owner")) as owner, closing(RocksDBStore(tmp_path / "copy")) as copy:
        for number in range(80):
            shard = number % len(SHARDS)
            prefix = get_shard_prefix(shard)
            writes = [
                (prefix + b"h%d" % key, generator.choice([None, b"%d" % number]))
                for key in generator.sample(range(600), 150)
            ]
            frame = build_frame(owner, shard, [*writes, (prefix + METADATA_PREFIX, b"%d" % number)])
            owner.write(frame)
            for key, value in frame:
                producer.produce(topic, value, key, shard)
        assert producer.flush(60) == 0
        topic_id = admin.describe_topics([topic])[topic].id
        with closing(changelog_reader.restore_shards(admin, copy, SHARDS, topic_id)) as steps:
            next(progress for progress in steps if progress and progress.remaining < 8000)
        assert read_shards(copy) != read_shards(owner)
        admin.wait(changelog_reader.restore_shards(admin, copy, SHARDS, topic_id))
        assert read_shards(copy) == read_shards(owner)
