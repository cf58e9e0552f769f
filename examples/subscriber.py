"""Keeps a copy of a dimension from its separate topics, with nothing but a Kafka client.

Usage: python subscriber.py localhost:9092 customer copy.db
"""

import json
import sqlite3
import sys

from confluent_kafka import Consumer, KafkaException

servers, name, path = sys.argv[1:]
outputs = ("new", "new_scd2", "expired_scd2", "updated_scd1", "inferred_update", "deleted", "corrected")
settings = {"isolation.level": "read_committed", "auto.offset.reset": "earliest", "enable.auto.commit": False}
consumer = Consumer({"bootstrap.servers": servers, "group.id": f"{name}.example", **settings})
consumer.subscribe([f"{name}.{output}" for output in outputs])

database = sqlite3.connect(path)
database.execute("CREATE TABLE IF NOT EXISTS copy (key INTEGER PRIMARY KEY, seq INTEGER, removed INTEGER, row TEXT)")
# Kafka does not order messages across topics, and redelivers them after a crash. The highest _seq wins.
# A removed row stays as a tombstone, so that an older message cannot restore it.
UPSERT = """INSERT INTO copy VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET seq = excluded.seq, removed = excluded.removed, row = excluded.row WHERE excluded.seq >= seq"""

while True:
    if messages := consumer.consume(1000, timeout=0.2):
        with database:
            for message in messages:
                if message.error():
                    raise KafkaException(message.error())
                row = json.loads(message.value())
                database.execute(UPSERT, (int(message.key()), row["_seq"], "_removed" in row, message.value().decode()))
        consumer.commit(asynchronous=False)
