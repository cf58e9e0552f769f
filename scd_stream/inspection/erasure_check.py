"""`erase --verify`: lists where erased values still are. It reads the state, the outputs and the target in full."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any

from msgspec import Struct

from scd_stream.backends.base import Backend
from scd_stream.backends.embedded.output_eraser import iter_line_batches, list_output_files
from scd_stream.backends.topic_client import OffsetBound, TopicClient
from scd_stream.config import Config, DimensionSchema
from scd_stream.config.outputs import OUTPUTS
from scd_stream.engine.erasures import ERASED_MESSAGE, InputEraser, build_table_eraser
from scd_stream.engine.key_search import KeySearch
from scd_stream.engine.message_owners import Message, MessageOwners
from scd_stream.engine.state_reader import StateReader, group_by_shard
from scd_stream.history.comparison import build_key_encoder, get_shard
from scd_stream.history.eraser import Eraser, EraserFactory
from scd_stream.history.member_history import MemberHistory
from scd_stream.model.shard_records import decode_record, encode_record
from scd_stream.serializers.message import SourceMessage
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.target_layout import ComparableRow
from scd_stream.state.shard_store import ERASURE_PREFIX, METADATA_PREFIX

_BATCH_SIZE = 2000


class Remnant(Struct):
    location: str
    count: int
    description: str


class _Erasers(dict[bytes, Eraser]):
    def find_erasers(self, business_keys: Iterable[bytes]) -> dict[bytes, Eraser]:
        return {key: self[key] for key in business_keys if key in self}


def find_remnants(backend: Backend, business_keys: Sequence[bytes]) -> list[Remnant]:
    config = backend.config
    with backend.open_state_reader({get_shard(key, config.shards) for key in business_keys}) as state_reader:
        erasers, schemas = _Erasers(state_reader.find_erasers(business_keys)), state_reader.schemas
        remnants = [
            Remnant("state", len(business_keys) - len(erasers), "keys are not erased"),
            Remnant("state", _count_stored_values(state_reader, erasers), "rows and observations hold values"),
            Remnant("state.dir", backend.control.count_unpurged_shards(config.shards), "shards are not purged yet"),
        ]
    owners = MessageOwners(config, schemas, erasers.find_erasers)
    for location, batches in _iter_outputs(backend):
        matches = chain.from_iterable(map(owners.find_erased, batches))
        count = sum(_holds_values(message, eraser) for _, message, eraser in matches)
        remnants.append(Remnant(location, count, "messages hold values"))
    if backend.topics:
        remnants.append(_check_repartition_topic(config, backend.topics, erasers))
        remnants.append(_check_changelog(config, backend.topics, erasers))
    if config.target:
        remnants += find_target_remnants(config, schemas, erasers)
    return [remnant for remnant in remnants if remnant.count]


def find_target_remnants(config: Config, schemas: list[DimensionSchema], erasers: dict[bytes, Eraser]) -> list[Remnant]:
    encode_key, column_names = build_key_encoder(schemas[-1]), [column.name for column in schemas[-1].columns]
    surrogate_keys: set[int] = set()

    def holds_values(row: ComparableRow) -> bool:
        layout = sink.layout
        values = dict(zip(layout.names, row, strict=True))
        if not (eraser := erasers.get(encode_key(tuple(map(values.get, column_names))))):
            return False
        surrogate_keys.add(row[0])
        replacements = _get_replacements(eraser)
        [expected] = layout.to_comparable_rows([values | replacements])
        pairs = zip(layout.names, row, expected, strict=True)
        return any(name in replacements and value not in (None, other) for name, value, other in pairs)

    with open_sink(config, "read") as sink:
        if not sink.describe_table(schemas).exists:
            return []
        with sink.scan_rows() as scan:
            live_count = sum(map(holds_values, scan.rows))
        superseded_count = sum(map(holds_values, sink.scan_superseded_rows(frozenset(surrogate_keys))))
        return [
            Remnant(sink.name, live_count, "rows hold values. Run `scd-stream apply`"),
            Remnant(sink.name, superseded_count, "superseded rows hold values, until `apply` deletes their files"),
        ]


def _get_replacements(eraser: Eraser) -> dict[str, Any]:
    return {schema_column.name: value for schema_column, value in eraser.list_replacements()}


def _holds_values(message: Message, eraser: Eraser) -> bool:
    if message["_output"] == "invalid":
        return bool(message["message"] != ERASED_MESSAGE)
    return any(message.get(name) not in (None, value) for name, value in _get_replacements(eraser).items())


def _count_stored_values(state_reader: StateReader, erasers: _Erasers) -> int:
    count = 0
    for keys in batched(erasers, _BATCH_SIZE, strict=False):
        for key, member in state_reader.get_members(keys).items():
            count += _count_history_values(member, erasers[key])
    for shard, shard_keys in group_by_shard(erasers, state_reader.schema.shards).items():
        readers = state_reader.open_joined_tables(shard)[1].readers
        for join, reader in zip(state_reader.schema.joins.values(), readers, strict=True):
            factory = EraserFactory(reader.plans)
            for history in filter(None, map(reader.read_history, shard_keys if join.is_child else ())):
                count += _count_history_values(
                    history, build_table_eraser(erasers[history.business_key], join, factory)
                )
    return count


def _count_history_values(history: MemberHistory, eraser: Eraser) -> int:
    row_values, replacements = (row.values for row in history.iter_rows()), (None, *eraser.replacements)
    return sum(
        any(eraser.mask >> index & 1 and value not in replacements for index, value in enumerate(values))
        for values in chain(row_values, (observation.values for observation in history.iter_observations()))
    )


def _iter_outputs(backend: Backend) -> Iterator[tuple[str, Iterator[list[bytes]]]]:
    config, topics = backend.config, backend.topics
    if topics is None:
        yield from ((str(path), iter_line_batches(path)) for path in list_output_files(config))
        return
    names = dict.fromkeys(map(config.get_output_topic, ("changes", *OUTPUTS)))
    for topic in filter(topics.find_existing_topics(names).__contains__, names):
        yield topic, ([message.value() or b"" for message in batch] for batch in _read_topic(topics, topic))


def _read_topic(topics: TopicClient, topic: str) -> Iterator[Sequence[SourceMessage]]:
    for batches in topics.read_ranges(topics.resolve_ranges([topic], OffsetBound(), OffsetBound()), _BATCH_SIZE):
        yield from (messages for _, messages, _ in batches)


def _check_repartition_topic(config: Config, topics: TopicClient, erasers: _Erasers) -> Remnant:
    topic, count = config.get_internal_topic("shards"), 0
    input_eraser = InputEraser(KeySearch(config), erasers.find_erasers, erasers.find_erasers)
    for message in chain.from_iterable(_read_topic(topics, topic)):
        record = decode_record(message.value() or b"")
        encoded = encode_record(record)
        input_eraser.erase_record(record)
        count += encode_record(record) != encoded
    return Remnant(topic, count, "batches hold values. A worker deletes them once they are applied")


def _check_changelog(config: Config, topics: TopicClient, erasers: _Erasers) -> Remnant:
    """Each transaction ends with its shard's metadata. Compaction removes that once it has covered a later one."""
    topic = config.get_internal_topic("state")
    transaction_counts: Counter[bytes] = Counter()
    earlier_counts: dict[bytes, int] = {}
    for message in chain.from_iterable(_read_topic(topics, topic)):
        key = message.key() or b""
        shard_prefix, prefix, business_key = key[:2], key[2:3], key[3:]
        if prefix == METADATA_PREFIX:
            transaction_counts[shard_prefix] += 1
        elif prefix == ERASURE_PREFIX and business_key in erasers:
            earlier_counts[shard_prefix] = transaction_counts[shard_prefix]
    return Remnant(topic, sum(earlier_counts.values()), "transactions from before the erasure are not compacted yet")
