"""CPU for each stage of an event, in one process without Kafka, and the bytes that it leaves.

The `floor` benchmark measures what consuming and producing add.
"""

import time
import tomllib
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import msgspec
import pyarrow

from benchmarks import avro, debezium, generator, model, table
from benchmarks.options import add_count, add_workload, build_workload
from benchmarks.stage_timer import StageTimer
from benchmarks.usage import sum_file_sizes
from scd_stream.config import parse_config
from scd_stream.engine.member_cache import MemberCache
from scd_stream.engine.output_collector import OutputCollector, build_encoder_factory
from scd_stream.engine.partitioner import Partitioner
from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.model import shard_records
from scd_stream.schema.versions import build_schema
from scd_stream.sources.decoder import EventDecoder, InMemoryMessage
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import PrefixedStore, get_shard_prefix
from testbed.process import HOST, allocate_port

_READ_BATCH_SIZE = 3000  # events that the partitioner routes in one call
_LZ4_BLOCK = 64 << 10  # librdkafka compresses each block independently
_METHODS = {
    "decode, route and pack": (Partitioner, "route"),
    "read: RocksDB": (PrefixedStore, "get_many"),
    "rules and state codec": (ShardProcessor, "process"),  # excluding the other stages
    "message encoding": (OutputCollector, "_encode_queued_changes"),
    "buffer the state": (MemberCache, "save"),
    "prepare the commit": (ShardProcessor, "prepare_commit"),
    "RocksDB write": (RocksDBStore, "write"),
}


def add_options(parser: ArgumentParser, names: list[str]) -> None:
    add_workload(parser, 1_000_000)
    add_count(parser, "--commit", 20_000, "events in a commit")
    parser.add_argument("--avro-output", action="store_true", help="encode the messages in Avro instead of JSON")


def run(options: Namespace, directory: Path) -> None:
    workload = build_workload(options)
    changes = list(generator.generate_changes(workload))
    events = [
        InMemoryMessage(value, index, key, 1)
        for index, (key, value) in enumerate(debezium.encode_records(workload.columns, changes))
    ]
    timer, background_start = StageTimer(), _get_background_cpu()
    with ExitStack() as stack:
        for stage, (owner, name) in _METHODS.items():
            stack.enter_context(patch.object(owner, name, timer.wrap(stage, getattr(owner, name))))
        settings = ""
        if options.avro_output:
            registry = stack.enter_context(avro.AvroEvents(workload.columns))
            # The config requires [kafka] with Avro output, but the pipeline creates no Kafka client.
            settings = registry.config + avro.OUTPUTS + f'[kafka]\n"bootstrap.servers" = "{HOST}:{allocate_port()}"\n'
        database = stack.enter_context(closing(RocksDBStore(directory / "state")))
        pipeline = _Pipeline(workload, settings, database, timer)
        for start in range(0, len(events), options.commit):
            pipeline.commit(events[start : start + options.commit])
        _wait_for_compaction()
    seconds = {stage: elapsed for stage, elapsed in timer.seconds.items() if stage}
    seconds["background flush and compaction"] = _get_background_cpu() - background_start
    messages = pipeline.newest.values()
    if options.avro_output:
        messages = map(registry.convert_to_json, messages)
    rows = table.normalize_rows(workload.columns, map(msgspec.json.decode, messages))
    table.check_rows("the pipeline", rows, model.compute_rows(workload.columns, changes))

    order = ["decode, route and pack", "unpack", *_METHODS, *seconds]
    for stage, elapsed in ({stage: seconds[stage] for stage in order} | {"total": sum(seconds.values())}).items():
        print(f"{stage:34}{elapsed / workload.events * 1e6:8.2f} µs CPU/event")
    sizes = {"state on disk": sum_file_sizes(directory / "state", "**/*.sst"), **pipeline.sizes}
    with closing(RocksDBStore(directory / "state")) as database:
        for shard in pipeline.shards:
            _add_sizes(sizes, "changelog compacted", list(database.scan(get_shard_prefix(shard.shard_id))))
    for name, size in sizes.items():
        print(f"{name:34}{size / workload.members:8,.0f} bytes/member {size / workload.events:8,.0f} bytes/event")


class _Pipeline:
    def __init__(self, workload: generator.Workload, settings: str, database: RocksDBStore, timer: StageTimer) -> None:
        config = parse_config(
            tomllib.loads(table.format_config("customer", workload.columns) + debezium.SOURCE + settings)
        )
        schema, encoder_factory = build_schema(config), build_encoder_factory(config)
        self._decoder = EventDecoder(config, schema, from_log=True)
        self._unpack = timer.wrap("unpack", shard_records.decode_record)
        self._partitioner = Partitioner(config, shard_records.EventBatch(""), self._send)
        self._partitioner.packs_items = True
        self._database, self._topic = database, config.get_output_topic("changes")
        self._shard_records: list[tuple[int, bytes]] = []
        self.newest: dict[bytes | None, bytes] = {}
        self.sizes: dict[str, int] = {}
        self.shards = [ShardProcessor(number, database, config, encoder_factory) for number in range(config.shards)]
        for shard in self.shards:
            shard.process(shard_records.RegisterSchema("", schema.to_json()))

    def commit(self, events: list[InMemoryMessage]) -> None:
        for start in range(0, len(events), _READ_BATCH_SIZE):
            self._partitioner.route(self._decoder.iter_decoded(events[start : start + _READ_BATCH_SIZE], "source/0"))
        for number, message in self._shard_records:
            self.shards[number].process(self._unpack(message))
            self.newest.update(self.shards[number].take_output()[self._topic])
        self._shard_records.clear()
        commits = [shard.prepare_commit() for shard in self.shards]
        self._database.write(write for commit in commits for write in commit.writes)
        for shard, commit in zip(self.shards, commits, strict=True):
            shard.post_commit()
            _add_sizes(self.sizes, "changelog written", commit.writes)

    def _send(self, shard: int, record: shard_records.AnyShardRecord) -> None:
        self._shard_records += [(shard, message) for message in shard_records.encode_record(record)]


def _add_sizes(sizes: dict[str, int], name: str, writes: list[tuple[bytes, bytes | None]]) -> None:
    """Add the bytes of keys and values, without Kafka's framing of about ten bytes a record."""
    data = b"".join(key + (value or b"") for key, value in writes)
    compressed_size = sum(
        len(pyarrow.compress(data[index : index + _LZ4_BLOCK], "lz4")) for index in range(0, len(data), _LZ4_BLOCK)
    )
    for label, size in ((f"{name}, raw", len(data)), (f"{name}, LZ4", compressed_size)):
        sizes[label] = sizes.get(label, 0) + size


def _get_background_cpu() -> float:
    return time.process_time() - time.thread_time()


def _wait_for_compaction() -> None:
    before = float("-inf")
    while (now := _get_background_cpu()) - before > 0.01:
        before = now
        time.sleep(0.3)
