"""The rules on Quix Streams, exactly once. Late events are dropped.

It bypasses the documented operators: it uses the checkpoint's store transaction and producer directly, which
also gives it counters per partition, and msgspec in place of the JSON serializers.
"""

import gc
import json
import struct
import sys
from datetime import UTC, date, datetime, timedelta
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
from quixstreams import Application, message_context
from quixstreams.state.rocksdb import RocksDBOptions

JOB = json.loads(Path(sys.argv[1]).read_text())
KEY = JOB["columns"][0][0]
TYPE0, TYPE1, TYPE2 = ([name for name, _, scd in JOB["columns"] if scd == kind] for kind in (0, 1, 2))
DATES = [name for name, kind, _ in JOB["columns"] if kind == "date"]
OUTPUTS = ("new", "new_scd2", "expired_scd2", "updated_scd1", "deleted", "changes")
TOPICS = {output: f"{JOB['name']}.{output}" for output in OUTPUTS}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
COUNTERS = struct.Struct("qq")
#: Closed rows move out of the member's record in chunks of this size, so that it stays small.
CHUNK_SIZE = 32

WIRE_TYPES = {"int": int, "date": int, "float": float, "bool": bool}
After = msgspec.defstruct(
    "After", [(name, WIRE_TYPES.get(kind, str) | None) for name, kind, _ in JOB["columns"]], gc=False
)
METADATA_COLUMNS = ["valid_from", "valid_to", "is_current", "is_inferred"]
MESSAGE_FIELDS = ["_output", "_reason", "_changed", "_shard", "_seq", "_last"]
Message = msgspec.defstruct(
    "Message", ["surrogate_key", KEY, *TYPE0, *TYPE1, *TYPE2, *METADATA_COLUMNS, *MESSAGE_FIELDS], gc=False
)


class Source(msgspec.Struct, gc=False):
    ts_us: int


class Event(msgspec.Struct, gc=False):
    op: str
    source: Source
    after: After | None


class SchemaEnvelope(msgspec.Struct, gc=False):
    payload: Event


class Version(msgspec.Struct, array_like=True, gc=False):
    surrogate_key: int
    type2: tuple
    valid_from: str
    valid_to: str | None = None


class Member(msgspec.Struct, array_like=True, gc=False):
    key: int
    time: int
    type0: tuple
    type1: tuple
    versions: list[Version]
    chunks: int = 0


def build_getter(names: list[str]) -> Any:
    get = attrgetter(*names)
    return get if len(names) > 1 else lambda row: (get(row),)


get_type0, get_type1, get_type2 = map(build_getter, (TYPE0, TYPE1, TYPE2))
decode_event = msgspec.json.Decoder(SchemaEnvelope if JOB["schemas"] else Event).decode
decode_member = msgspec.msgpack.Decoder(Member).decode
decode_chunk = msgspec.msgpack.Decoder(list[Version]).decode
encode_state = msgspec.msgpack.Encoder().encode
encode_json = msgspec.json.Encoder().encode


@cache
def format_date(number: int | None) -> str | None:
    return None if number is None else str(date(1970, 1, 1) + timedelta(number))


def format_timestamp(microseconds: int) -> str:
    return msgspec.to_builtins(EPOCH + timedelta(0, 0, microseconds))


def find_changed_columns(names: list[str], old: tuple, new: tuple) -> list[str]:
    return [] if old == new else [name for name, a, b in zip(names, old, new, strict=True) if a != b]


class Shard:
    """One source partition, for the length of one checkpoint."""

    def __init__(self, number: int, store: Any) -> None:
        self.number = number
        self.store = store
        self.keys, self.seq = COUNTERS.unpack(store.get_bytes("n", b"counters") or bytes(COUNTERS.size))

    def handle(self, value: bytes | None, key: bytes, timestamp: int) -> None:
        if value is None:
            row, time = None, timestamp * 1000
        else:
            event = decode_event(value).payload if JOB["schemas"] else decode_event(value)
            row, time = event.after, event.source.ts_us
        if JOB["schemas"]:
            key = key[key.rindex(b'"payload"') :]
        stored = self.store.get_bytes("m", key)
        member = decode_member(stored) if stored else None
        if member and time < member.time:
            return
        if row is not None:
            for name in DATES:
                setattr(row, name, format_date(getattr(row, name)))
            member = member or Member(getattr(row, KEY), time, get_type0(row), get_type1(row), [])
            rows = self.upsert(member, key, row, time)
        elif member and member.versions[-1].valid_to is None:
            member.versions[-1].valid_to = format_timestamp(time)
            rows = [("deleted", "delete", member.versions[-1], [])]
        else:
            return
        member.time = time
        if len(member.versions) > CHUNK_SIZE:
            self.store.set_bytes(member.chunks, encode_state(member.versions[:CHUNK_SIZE]), key)
            member.versions, member.chunks = member.versions[CHUNK_SIZE:], member.chunks + 1
        self.store.set_bytes("m", encode_state(member), key)
        if rows:
            self.publish(member, rows)

    def upsert(self, member: Member, key: bytes, row: Any, time: int) -> list[tuple]:
        type1, type2 = get_type1(row), get_type2(row)
        overwritten = find_changed_columns(TYPE1, member.type1, type1)
        member.type1 = type1
        if None in member.type0:
            filled = tuple(new if old is None else old for old, new in zip(member.type0, get_type0(row), strict=True))
            overwritten += find_changed_columns(TYPE0, member.type0, filled)
            member.type0 = filled
        versions = member.versions
        has_current = bool(versions) and versions[-1].valid_to is None
        changed = find_changed_columns(TYPE2, versions[-1].type2, type2) if has_current else []
        rows = []
        if overwritten:
            older = [each for n in range(member.chunks) for each in decode_chunk(self.store.get_bytes(n, key))]
            older += versions[:-1] if changed else versions
            rows = [("updated_scd1", "scd1", each, overwritten) for each in older]
        if changed or not has_current:
            now = format_timestamp(time)
            version = Version(1 + self.keys * JOB["partitions"] + self.number, type2, now)
            self.keys += 1
            if has_current:
                versions[-1].valid_to = now
                rows += [("expired_scd2", "scd2", versions[-1], changed), ("new_scd2", "scd2", version, changed)]
            else:
                rows.append(("new", "insert", version, []))
            versions.append(version)
        return rows

    def publish(self, member: Member, rows: list[tuple]) -> None:
        shared = (member.key, *member.type0, *member.type1)
        last = self.seq + len(rows)
        for output, reason, row, changed in rows:
            self.seq = seq = self.seq + 1
            interval = (row.valid_from, row.valid_to, row.valid_to is None, False)
            message_fields = (output, reason, changed, self.number, seq, seq == last)
            value = encode_json(Message(row.surrogate_key, *shared, *row.type2, *interval, *message_fields))
            key = b"%d" % row.surrogate_key
            produce(TOPICS[output], value, key)
            produce(TOPICS["changes"], value, key, partition=self.number)
        self.store.set_bytes("n", COUNTERS.pack(self.keys, self.seq), b"counters")


def process(value: bytes | None, key: bytes, timestamp: int, _headers: object) -> None:
    number = message_context().partition
    store = context.checkpoint.get_store_transaction(stream_id, number)
    shard = shards.get(number)
    if shard is None or shard.store is not store:
        shard = shards[number] = Shard(number, store)
    shard.handle(value, key, timestamp)


app = Application(
    broker_address=JOB["bootstrap"],
    consumer_group=JOB["name"],
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=1.0,
    consumer_poll_timeout=0.05,
    state_dir=Path(JOB["directory"], f"state-{sys.argv[2]}"),
    rocksdb_options=RocksDBOptions(use_fsync=False),
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
    producer_extra_config={
        "compression.type": "lz4",
        "linger.ms": 50,
        "queue.buffering.max.messages": 1_000_000,
        "retry.backoff.ms": 10,
    },
    broker_availability_timeout=0,
    loglevel="WARNING",
)
frame = app.dataframe(app.topic(JOB["source"], value_deserializer="bytes", key_deserializer="bytes"))
frame.register_store()
frame.update(process, metadata=True)
context, stream_id = frame.processing_context, frame.stream_id
produce = context.producer.produce
shards: dict[int, Shard] = {}
gc.freeze()
gc.set_threshold(100_000)
app.run()
