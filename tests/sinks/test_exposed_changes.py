"""`apply` and subscribers read a `changes` topic in which Kafka has exposed an aborted transaction before its redo."""

import json
from itertools import islice

import pytest
from confluent_kafka import Producer

from scd_stream.sinks import change_stream
from scd_stream.sinks.runner import run_sink
from scd_stream.subscribe import PositionLost, subscribe
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import Dimension, make_event
from tests.support import read_topic


@pytest.fixture
def dimension(kafka, tmp_path):
    dimension = Dimension(tmp_path, empty_database("sqlite", None, tmp_path), kafka, shards=1)
    dimension.produce([make_event(id, hour, f"city {hour}") for hour in range(2) for id in range(20)], partition=0)
    dimension.run("run", "--drain")
    yield dimension
    dimension.kill_all()


def publish_changes(dimension, values):
    producer = Producer(dimension.kafka.client_settings | {"transactional.id": f"{dimension.name}.exposed"})
    producer.init_transactions(60)
    producer.begin_transaction()
    for value in values:
        producer.produce(f"{dimension.name}.changes", value, partition=0)
    producer.commit_transaction(60)


def read_sequences(changes):
    return [message.sequence for change in changes for message in change.messages]


def test_change_stream_skips_equal_duplicates_and_rejects_different_ones(dimension, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 7)
    values = [message.value() for message in read_topic(dimension.kafka, f"{dimension.name}.changes")]
    run_sink(dimension.config, drain=True)
    publish_changes(dimension, [*values[10:21], *values[10:]])  # The first copy ends inside a change.
    with subscribe(dimension.config, "equal", drain=True) as subscription:
        sequences = read_sequences(islice(subscription, 25))
        subscription.commit()
    with subscribe(dimension.config, "equal", drain=True) as subscription:
        assert sequences + read_sequences(subscription) == list(range(1, 61))
        subscription.commit()
    assert run_sink(dimension.config, drain=True).messages == 0

    # The subscriber consumes an aborted attempt, stops, and only then meets its redo.
    aborted = json.loads(values[-1]) | {"city": "aborted"}
    publish_changes(dimension, [json.dumps(aborted | {"_seq": sequence}) for sequence in (61, 62)])
    dimension.produce([make_event(0, 2, "redo")], partition=0)
    dimension.run("run", "--drain")
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 1)
    with subscribe(dimension.config, "equal", drain=True) as subscription:
        assert read_sequences(islice(subscription, 1)) == [61]
        subscription.commit()
    with subscribe(dimension.config, "equal", drain=True) as subscription:
        with pytest.raises(PositionLost, match="two different messages with _seq 61"):
            list(subscription)
        assert {row["surrogate_key"]: row for row in subscription.rows()} == dimension.export_rows()
        assert list(subscription) == []
    assert run_sink(dimension.config, drain=True).reloaded_rows > 0
    dimension.assert_table_equals_state()
