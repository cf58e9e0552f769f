"""Consume and produce again in transactions: the minimum cost of any Python implementation."""

import json
import sys
import time
from pathlib import Path

from confluent_kafka import Consumer, KafkaException, Producer

job = json.loads(Path(sys.argv[1]).read_text())
target = f"{job['name']}.changes"
consumer = Consumer(
    {
        "bootstrap.servers": job["bootstrap"],
        "group.id": job["name"],
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
    }
)
producer = Producer(
    {
        "bootstrap.servers": job["bootstrap"],
        "transactional.id": f"{job['name']}-{sys.argv[2]}",
        "compression.type": "lz4",
        "linger.ms": 50,
        "queue.buffering.max.messages": 2_000_000,
        "queue.buffering.max.kbytes": 2_000_000,
        "delivery.report.only.error": True,
        "retry.backoff.ms": 10,
    }
)
producer.init_transactions()
consumer.subscribe([job["source"]])

while True:
    if not (messages := consumer.consume(2000, 0.02)):
        continue
    producer.begin_transaction()
    deadline = time.monotonic() + 1
    while messages:
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
            producer.produce(target, message.value(), message.key(), message.partition())
        messages = consumer.consume(2000, 0.02) if time.monotonic() < deadline else []
    positions = [each for each in consumer.position(consumer.assignment()) if each.offset >= 0]
    producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
    producer.commit_transaction()
