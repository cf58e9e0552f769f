"""A real Debezium on a real MongoDB."""

import time
from datetime import UTC, datetime
from uuid import UUID, uuid4

from bson import Decimal128, Int64, ObjectId
from confluent_kafka import Consumer, TopicPartition

from scd_stream.model.observation import LOG_DELETE, LOG_READ, LOG_UPSERT, TOMBSTONE, InvalidInput
from testbed import Debezium, MongoDB
from tests.sources.builders import make_decoder

ID, GUID = "0123456789abcdef01234567", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
# The column's type, the document's value, and the canonical value.
FIELDS = {
    "visits": ("int", Int64(2**53 + 1), 2**53 + 1),
    "price": ("decimal", Decimal128("1234.50"), "1234.5"),
    "score": ("float", float("inf"), "Infinity"),
    "seen": ("timestamp", datetime(1960, 3, 1, 9, 0, 0, 5000, UTC), "1960-03-01T09:00:00.005000Z"),
    "guid": ("uuid", UUID(GUID), GUID),
    "photo": ("bytes", b"\0\xff", "AP8="),
    "tags": ("json", [{"n": Int64(1)}], '[{"n":1}]'),
}


def test_mongodb_stream_decodes_reads_transactions_and_deletes(kafka, tmp_path):
    selector = {"_id": ObjectId(ID)}
    with MongoDB(tmp_path) as mongodb, mongodb.connect() as client:
        client.shop.create_collection("customers", changeStreamPreAndPostImages={"enabled": True})
        customers = client.shop.customers
        customers.insert_one(selector | {"city": "A"} | {name: value for name, (_, value, _) in FIELDS.items()})
        settings = {"capture.mode.full.update.type": "post_image"}
        with Debezium(tmp_path, kafka, mongodb, ["customers"], f"m{uuid4().hex}", True, settings) as debezium:
            with client.start_session() as session, session.start_transaction():
                for city in "BC":
                    customers.update_one(selector, {"$set": {"city": city}}, session=session)
            customers.update_one(selector, {"$unset": {"city": ""}})
            customers.delete_one(selector)
            consumer = Consumer({"bootstrap.servers": kafka.plain_bootstrap, "group.id": uuid4().hex})
            consumer.assign([TopicPartition(debezium.topics[0], 0, 0)])
            messages, deadline = [], time.monotonic() + 120
            while len(messages) < 6 and time.monotonic() < deadline:
                messages += [message for message in consumer.consume(6, 0.2) if not message.error()]
            consumer.close()
    columns = {"id": {"from": "_id"}, "city": "string"} | {name: field[0] for name, field in FIELDS.items()}
    events = make_decoder(columns, format="debezium").decode_all(messages, "t")
    assert [event.message for event in events if isinstance(event, InvalidInput)] == []
    values = [expected for _, _, expected in FIELDS.values()]
    assert [(event.kind, event.values) for event in events] == [
        (LOG_READ, (ID, "A", *values)),
        *((LOG_UPSERT, (ID, city, *values)) for city in ("B", "C", None)),
        (LOG_DELETE, ()),
        (TOMBSTONE, ()),
    ]
    assert len({event.business_key for event in events}) == 1
    assert events[1].position == events[2].position < events[3].position < events[4].position
