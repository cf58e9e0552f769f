"""Copies a dimension's internal topics to JSON, and back into a broker."""

import json

from confluent_kafka import Consumer, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support import create_topic, read_topic

INTERNAL_TOPICS = {
    "control": {"cleanup.policy": "compact"},
    "state": {"cleanup.policy": "compact"},
    "shards": {"retention.ms": "-1", "retention.bytes": "-1"},
}


def get_topic_ids(kafka, topics):
    admin = AdminClient(kafka.client_settings)
    futures = admin.describe_topics(TopicCollection(topics))
    return {topic: str(future.result().topic_id) for topic, future in futures.items()}


def dump_topics(project):
    """Of `.shards`, only the records that wait. The dimension has one shard."""
    kafka, name = project.kafka, project.name
    consumer = Consumer(kafka.client_settings | {"group.id": f"{name}.shards"})
    [committed] = consumer.committed([TopicPartition(f"{name}.shards", 0)], 30)
    consumer.close()
    records = {
        topic: [
            [None if part is None else part.hex() for part in (message.key(), message.value())]
            for message in read_topic(kafka, f"{name}.{topic}")
            if topic != "shards" or message.offset() >= committed.offset
        ]
        for topic in INTERNAL_TOPICS
    }
    topics = [project.source_topic, *(f"{name}.{topic}" for topic in INTERNAL_TOPICS)]
    return {"topic_ids": get_topic_ids(kafka, topics), "shard_offset": committed.offset, "records": records}


def restore_topics(project, dump):
    """A broker assigns topic IDs itself, so those in the control topic are replaced."""
    kafka, name = project.kafka, project.name
    for topic, settings in INTERNAL_TOPICS.items():
        create_topic(kafka, f"{name}.{topic}", 1, **settings)
    topic_ids = get_topic_ids(kafka, list(dump["topic_ids"]))
    producer = Producer(kafka.client_settings)
    for _ in range(dump["shard_offset"]):  # The shard's stored offset lies after these.
        producer.produce(f"{name}.shards", b"consumed")
    for topic, records in dump["records"].items():
        for record in records:
            key, value = (None if part is None else bytes.fromhex(part) for part in record)
            for topic_name, old_id in dump["topic_ids"].items() if topic == "control" and value else ():
                value = value.replace(json.dumps(old_id).encode(), json.dumps(topic_ids[topic_name]).encode())
            producer.produce(f"{name}.{topic}", value, key)
    assert producer.flush(60) == 0
