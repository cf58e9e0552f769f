"""Packing observations as they are routed does not change the shard records."""

from scd_stream.engine.partitioner import Partitioner
from scd_stream.model.observation import DELETE, UPSERT, Observation
from scd_stream.model.shard_records import EventBatch, decode_record, encode_record
from tests.sources.builders import make_dimension


def route_events(*, packs_items):
    config, _ = make_dimension(shards=1)
    messages = []
    partitioner = Partitioner(config, EventBatch(""), lambda _, record: messages.extend(encode_record(record)))
    partitioner.packs_items = packs_items
    large_events = [Observation(b"a", UPSERT, time, (1, "x" * 500_000), unchanged_mask=1 << 70) for time in (1, 2)]
    key_change = Observation(b"a", DELETE, 3), Observation(b"b", UPSERT, 3, (2, None), unchanged_mask=1 << 70)
    partitioner.route([*large_events, key_change, None])
    return list(map(decode_record, messages))


def test_partitioner_with_packed_items_sends_same_records():
    records = route_events(packs_items=True)
    assert records == route_events(packs_items=False)
    assert [len(record.items) for record in records] == [1, 1, 2]
