"""A state that was restored from a backup must not give the keys that readers hold to other members."""

import json
import shutil

import msgspec
import pytest

import testbed
from scd_stream.backends import epochs
from scd_stream.backends.change_reader import ChangeOffset
from scd_stream.backends.embedded import backend
from scd_stream.cli import app
from scd_stream.engine import shard_processor
from scd_stream.errors import GuardError
from scd_stream.sinks.runner import run_sink
from scd_stream.sinks.verify import verify_sink
from scd_stream.subscribe import PositionLost, StateDivergedError, subscribe
from testbed import java
from testbed.process import run_command
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import Dimension, make_event

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def create_members(start, stop, minute=0):
    return [make_event(id, minute) for id in range(start, stop)]


def back_up(dimension, name):
    for directory in (dimension.config.state.dir, dimension.config.outputs.dir):
        shutil.copytree(directory, dimension.directory / name / directory.name)


def restore(dimension, name, sections=("state", "outputs")):
    for section in sections:
        directory = getattr(dimension.config, section).dir
        shutil.rmtree(directory)
        shutil.copytree(dimension.directory / name / directory.name, directory)


def read_keys(dimension):
    return dict(dimension.database.run("SELECT surrogate_key, id FROM dim"))


def apply_past_backup(dimension):
    """Backs up 20 members as "old", and 40 as "new". Returns the table's keys."""
    for name, start in (("old", 0), ("new", 20)):
        dimension.load(create_members(start, start + 20))
        run_sink(dimension.config)
        back_up(dimension, name)
    return read_keys(dimension)


def read_to_end(dimension, position=None):
    with subscribe(dimension.config, "reader", position=position, drain=True) as subscription:
        list(subscription)
        return subscription.position


def assert_table_writers_stop(dimension, match="diverged.*`scd-stream import`"):
    config, keys = dimension.config, read_keys(dimension)
    for command in (
        lambda: run_sink(config, drain=True),
        lambda: verify_sink(config),
        lambda: verify_sink(config, mend=True),
    ):
        with pytest.raises(GuardError, match=match):
            command()
    assert read_keys(dimension) == keys


def assert_subscriber_stops(dimension, position):
    with subscribe(dimension.config, "reader", position=position, drain=True) as subscription:
        stored = subscription.position
        for iterable in (subscription, subscription.rows()):
            with pytest.raises(StateDivergedError, match="diverged") as raised:
                next(iter(iterable))
        assert (raised.value.exit_code, subscription.position) == (3, stored)


def remove_epochs_from_stamp(dimension):
    [(text,)] = dimension.database.run("SELECT stamp FROM scd_stream_positions")
    stamp = json.loads(text)
    del stamp["position"]["epochs"]
    dimension.database.run(f"UPDATE scd_stream_positions SET stamp = '{json.dumps(stamp)}'")


@on_sqlite
@pytest.mark.parametrize("member_count", [0, 20, 100], ids=["behind", "about level", "past"])
def test_restored_state_stops_all_consumers(dimension, member_count):
    apply_past_backup(dimension)
    position = read_to_end(dimension)
    restore(dimension, "old")
    dimension.load(create_members(100, 100 + member_count))
    assert_table_writers_stop(dimension)
    assert_subscriber_stops(dimension, position)


def test_import_after_divergence_keeps_all_keys(dimension):
    keys = apply_past_backup(dimension)
    restore(dimension, "old")
    dimension.load(create_members(100, 200, minute=1))
    assert_table_writers_stop(dimension)
    shutil.rmtree(dimension.config.state.dir)
    shutil.rmtree(dimension.config.outputs.dir)
    app(["import", str(dimension.path)], standalone_mode=False)
    assert verify_sink(dimension.config, mend=True).mended == 0
    app(["replay", str(dimension.path), str(dimension.write_input(create_members(100, 200)))], standalone_mode=False)
    run_sink(dimension.config)
    assert keys.items() < read_keys(dimension).items()
    assert len(read_keys(dimension)) == 140
    dimension.assert_table_equals_state()


@on_sqlite
def test_restoring_newer_state_with_its_outputs_keeps_all_keys(dimension):
    keys = apply_past_backup(dimension)
    restore(dimension, "old")
    dimension.load(create_members(100, 103))  # Its `_seq` values are below those of "new".
    restore(dimension, "new", ["state"])
    assert_table_writers_stop(dimension, match="lacks the epoch")
    restore(dimension, "new")
    dimension.load(create_members(100, 103))
    assert run_sink(dimension.config).messages == 3
    assert keys.items() < read_keys(dimension).items()


@on_sqlite
def test_verify_mend_restored_state_with_same_keys_is_accepted(dimension):
    keys = apply_past_backup(dimension)
    restore(dimension, "old")
    dimension.load(create_members(20, 40))
    with pytest.raises(GuardError, match="Every surrogate key still identifies the same row"):
        run_sink(dimension.config)
    assert verify_sink(dimension.config, mend=True).mended == 0
    assert run_sink(dimension.config).reloaded_rows == 0
    assert read_keys(dimension) == keys


@on_sqlite
def test_load_state_older_than_outputs_publishes_nothing(dimension):
    apply_past_backup(dimension)
    restore(dimension, "old", ["state"])
    with pytest.raises(GuardError, match="did not publish"):
        dimension.load(create_members(100, 200))
    assert len(dimension.messages("changes")) == 40
    assert_table_writers_stop(dimension, match="did not publish")
    with pytest.raises(GuardError, match="did not publish"):
        read_to_end(dimension)


@on_sqlite
def test_apply_outputs_older_than_state_resyncs(dimension):
    keys = apply_past_backup(dimension)
    position = read_to_end(dimension)
    restore(dimension, "old", ["outputs"])
    dimension.load(create_members(100, 200))
    run_sink(dimension.config)
    assert keys.items() < read_keys(dimension).items()
    dimension.assert_table_equals_state()
    with subscribe(dimension.config, "reader", position=position) as subscription:
        with pytest.raises(PositionLost, match="Changes were lost"):
            list(subscription)
        assert len(list(subscription.rows())) == 140


@on_sqlite
def test_restore_losing_only_unread_changes_is_no_divergence(dimension):
    apply_past_backup(dimension)
    position = read_to_end(dimension)
    dimension.load(create_members(40, 60))
    restore(dimension, "new")
    dimension.load(create_members(100, 110))
    assert run_sink(dimension.config).messages == 10
    assert sum(json.loads(read_to_end(dimension, position))["sequences"]) == 50


@on_sqlite
@pytest.mark.parametrize("member_count", [0, 100], ids=["behind", "past"])
def test_apply_position_without_epochs_compares_keys(dimension, monkeypatch, member_count):
    with monkeypatch.context() as patch:
        patch.setattr(shard_processor, "start_epoch", lambda *_: {})  # As the first release stored it.
        apply_past_backup(dimension)
    remove_epochs_from_stamp(dimension)
    restore(dimension, "old")
    dimension.load(create_members(100, 100 + member_count))
    assert_table_writers_stop(dimension)
    restore(dimension, "new")
    dimension.load(create_members(100, 110))
    assert run_sink(dimension.config).messages == 10
    assert "epochs" in dimension.database.run("SELECT stamp FROM scd_stream_positions")[0][0]


@on_sqlite
def test_apply_position_older_than_retained_epochs_resumes(dimension, monkeypatch):
    monkeypatch.setattr(epochs, "MAX_EPOCHS_PER_SHARD", 2)
    apply_past_backup(dimension)
    for start in range(100, 200, 20):
        dimension.load(create_members(start, start + 20))
    assert run_sink(dimension.config).messages == 100
    opened = backend.EmbeddedBackend.open(dimension.config)
    assert sum(map(len, opened.control.get_epochs().values())) == 3 * dimension.config.shards
    opened.close()


@pytest.mark.slow
def test_restored_kafka_cluster_stops_all_consumers(tmp_path):
    broker_directory, backup_directory = tmp_path / "kafka-0", tmp_path / "broker-backup"

    def load(events):
        worker = dimension.start("run")
        dimension.load(events)
        worker.terminate()
        worker.wait()

    def copy_broker_data(source, destination):
        kafka.stop()
        shutil.rmtree(destination, ignore_errors=True)
        run_command(["cp", "-R", source, destination])  # It keeps the broker's index files sparse.
        kafka.start()

    with testbed.Kafka(tmp_path, java_options=java.QUICK_START) as kafka:
        dimension = Dimension(tmp_path, empty_database("sqlite", None, tmp_path), kafka)
        try:
            load(create_members(0, 20))
            copy_broker_data(broker_directory, backup_directory)
            load(create_members(20, 40))
            run_sink(dimension.config, drain=True)
            position = read_to_end(dimension)
            copy_broker_data(backup_directory, broker_directory)
            assert_table_writers_stop(dimension)
            assert_subscriber_stops(dimension, position)
            with subscribe(dimension.config, "reader") as subscription:
                subscription._change_stream.reader.commit(msgspec.json.decode(position, type=ChangeOffset))
            shutil.rmtree(dimension.config.state.dir)
            load(create_members(100, 200))
            assert_table_writers_stop(dimension)
            assert_subscriber_stops(dimension, None)  # The position comes from its consumer group.
        finally:
            dimension.kill_all()
