"""What one observation reads and writes must not grow with what is already stored."""

from random import Random

import pytest

from scd_stream.config import parse_config
from scd_stream.engine.output_collector import build_encoder_factory
from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.history.member_history import MemberHistory
from scd_stream.model.observation import SNAPSHOT_ROW, UPSERT, Observation
from scd_stream.model.shard_records import (
    CommitSnapshot,
    EventBatch,
    FinishJob,
    PrepareSnapshot,
    RegisterSchema,
    SnapshotRowBatch,
)
from scd_stream.model.table_event import TableEvent
from scd_stream.schema.versions import build_schema
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.history.test_any_order import AUDIT
from tests.history.test_log_order import DEBEZIUM, event
from tests.support import DEFAULTS, make_row, summarize_history

HOUR = 3_600_000_000


class MeasuredShard:
    """A shard whose methods return the sizes of the changelog records that they write."""

    def __init__(self, directory, **settings):
        self.config = parse_config(DEFAULTS | {"name": "dim", "shards": 1} | settings)
        self.database = RocksDBStore(directory)
        self.process_records(RegisterSchema("", build_schema(self.config).to_json()))

    def process_records(self, *records):
        shard, writes = ShardProcessor(0, self.database, self.config, build_encoder_factory(self.config)), []
        for record in records:
            shard.process(record)
        while shard.commit_needed or shard.is_busy:
            if not shard.commit_needed:
                shard.process_pending()
            commit = shard.prepare_commit()
            self.database.write(commit.writes)
            shard.post_commit()
            writes += [len(key) + len(value or b"") for key, value in commit.writes]
        return writes

    def apply_events(self, hours, city=str):
        return self.process_records(
            EventBatch("", [Observation(b"\1", UPSERT, int(h * HOUR), (1, city(h))) for h in hours])
        )

    def apply_snapshot(self, hour, count):
        table_event, job_id = TableEvent(SNAPSHOT_ROW, hour * HOUR, 1, "file"), f"job{hour}"
        rows = [Observation(b"%d;" % n, SNAPSHOT_ROW, table_event.time, (n, "A")) for n in range(count)]
        return self.process_records(
            SnapshotRowBatch(job_id, rows, table_event=table_event),
            PrepareSnapshot(job_id, table_event, count),
            CommitSnapshot(job_id, table_event),
            FinishJob(job_id),
        )

    def get_stored_bytes(self):
        return sum(len(key) + len(value) for key, value in self.database.scan(b""))


@pytest.fixture
def make_shard(tmp_path):
    return lambda **settings: MeasuredShard(tmp_path, **settings)


def test_event_on_long_history_writes_bounded_bytes(make_shard):
    shard = make_shard()
    assert max(shard.apply_events(range(30_000))) < 40_000
    assert sum(shard.apply_events([30_000])) < 40_000
    shard.apply_events([0.5])  # The first repair writes the index.
    assert sum(shard.apply_events([15_000.5])) < 80_000


def test_snapshot_without_changes_writes_no_member_records(make_shard):
    shard = make_shard()
    shard.apply_snapshot(10, 5000)
    before = shard.get_stored_bytes()
    assert sum(shard.apply_snapshot(20, 5000)) < 8000  # One page of the bitmap, and the shard itself.
    assert shard.get_stored_bytes() - before < 100


def test_repair_window_compacts_unchanged_events(make_shard):
    shard = make_shard(history={"repair_window": "10h"})
    shard.apply_events(range(5000), lambda _: "A")
    assert shard.get_stored_bytes() < 10_000


def test_large_values_are_split_below_kafka_message_size(make_shard):
    shard = make_shard()
    assert max(shard.apply_events(range(5), lambda hour: str(hour) * 900_000)) < 600_000
    assert max(shard.apply_events([1.5], lambda _: "late" * 200_000)) < 600_000
    shard.apply_events(range(5, 9), lambda hour: str(hour))
    assert 12 * 800_000 < shard.get_stored_bytes() < 40 * 900_000


EVENT_INDEXES = range(1500)
ID = {"id": {"type": "int"}}
SEQUENCED = DEFAULTS["source"] | {"sequence": "n"}


@pytest.fixture
def assert_bounded_reads(monkeypatch):
    """Runs a command on one member's events. Reading half of its log for each would unpack 750 an event."""
    sizes, unpack = [], MemberHistory.decode_entries

    def count_entries(member, segment, start=0):
        sizes.append(len(segment.log[start:]))
        return unpack(member, segment, start)

    monkeypatch.setattr(MemberHistory, "decode_entries", count_entries)

    def run(command, events):
        sizes.clear()
        command(events)
        assert sum(sizes) < 250 * len(events)

    return run


@pytest.mark.parametrize("table", [{}, AUDIT], ids=["plain", "audited"])
@pytest.mark.parametrize("before", [{"city": {}}, {"city": {}, "tier": {"scd": 1}}], ids=["added", "was type 1"])
def test_replay_of_added_column_reads_linear_entry_count(simulate, assert_bounded_reads, before, table):
    dimension, events = (
        simulate(columns=ID | before, table=table),
        [make_row(1, "A", n, tier=str(n // 3)) for n in EVENT_INDEXES],
    )
    dimension.load(events)
    dimension.migrate(DEFAULTS | {"name": "dim", "columns": ID | {"city": {}, "tier": {}}, "table": table})
    assert_bounded_reads(dimension.replay, events)
    assert [line[1:3] for line in summarize_history(dimension.rows(), "tier")] == [
        (str(n // 3), n) for n in EVENT_INDEXES[::3]
    ]


@pytest.mark.parametrize("table", [{}, AUDIT], ids=["plain", "audited"])
def test_unchanged_events_in_reverse_order_read_linear_entry_count(simulate, assert_bounded_reads, table):
    dimension = simulate(table=table)
    assert_bounded_reads(dimension.load, [make_row(1, "A", n) for n in reversed(EVENT_INDEXES)])
    assert summarize_history(dimension.rows()) == [(1, "A", 0, None)]


def test_changes_in_reverse_order_create_few_pages(make_shard):
    shard = make_shard()
    assert len(shard.apply_events(reversed(EVENT_INDEXES))) < len(EVENT_INDEXES) / 5


@pytest.mark.parametrize(
    ("source", "make", "order"),
    [
        (DEFAULTS["source"], lambda n, hour: make_row(1, str(n), hour), EVENT_INDEXES),
        (
            SEQUENCED,
            lambda n, hour: make_row(1, str(n), hour, n=n),
            Random(0).sample(EVENT_INDEXES, len(EVENT_INDEXES)),
        ),
        (DEBEZIUM, lambda n, hour: event("u", n + 1, hour, str(n)), EVENT_INDEXES),
    ],
    ids=["by arrival", "by sequence", "by log position"],
)
def test_tie_in_large_instant_reads_bounded_entry_count(simulate, assert_bounded_reads, source, make, order):
    dimension, ties = simulate(source=source), [make(n, 5) for n in order]
    dimension.load([make(9999, 9)])
    assert_bounded_reads(dimension.load, ties)
    assert_bounded_reads(dimension.replay, ties)
    assert summarize_history(dimension.rows()) == [(1, str(EVENT_INDEXES[-1]), 5, 9), (1, "9999", 9, None)]
