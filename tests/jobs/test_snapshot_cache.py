"""The snapshot cache skips unchanged rows, and changes no result."""

import csv
import io
import json
import os
import random
from contextlib import ExitStack, closing
from datetime import datetime
from unittest import mock

import fastavro
import pyarrow
import pytest
from pyarrow import parquet

from scd_stream.backends.embedded.backend import EmbeddedBackend
from scd_stream.backends.embedded.outbox import MemoryOutbox
from scd_stream.common.timestamps import to_micros
from scd_stream.config import parse_config
from scd_stream.engine import snapshot_cache
from scd_stream.engine.handlers import cached_rows, member_scan, snapshot_rows
from scd_stream.errors import GuardError
from scd_stream.jobs import cache_lookup, snapshot
from scd_stream.jobs.cache_lookup import RemoteCacheFilter
from scd_stream.jobs.load import load_files
from scd_stream.jobs.migrate import migrate_schema
from scd_stream.jobs.session import ensure_schema
from scd_stream.jobs.snapshot import snapshot_file
from scd_stream.model.shard_records import decode_record, encode_record
from scd_stream.sources import timestamp_extractor
from scd_stream.sources.files import arrow_chunks, field_reader, lines, row_hashing, tabular_file, typed_files
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import LOCAL_PREFIX
from tests.support import DEFAULTS, make_timestamp

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:25").split(":")))
COLUMNS = {"id": {"type": "int"}, "city": {}, "name": {"scd": 1}, "born": {"type": "int", "scd": 0}}
EXTENSIONS = ["csv", "jsonl", "parquet", "avro"]
CITIES = ["A", "B", "C", "a, b", 'say "C"', "é", None]


def make_micros(hour):
    return to_micros(datetime.fromisoformat(make_timestamp(hour)))


class Dimension:
    """Each step reopens it, as a command does.

    With `mode` "remote" the job asks the shards about its rows in encoded records, as through Kafka. With
    "unfiltered" it sends every row. "uncached" has no cache.
    """

    def __init__(self, directory, mode, **settings):
        self.directory, self.mode = directory, mode
        self.settings = DEFAULTS | {"name": "d", "columns": COLUMNS} | settings
        self.database, self.outbox = RocksDBStore(directory, cache_mb=8), MemoryOutbox(keep=True)

    def open(self, migrating=False):
        backend = EmbeddedBackend(parse_config(self.settings), self.database, self.outbox)
        if self.mode != "embedded":
            send = backend._transaction.send
            backend._transaction.send = lambda shard, record: [
                send(shard, decode_record(message)) for message in encode_record(record)
            ]
        ensure_schema(backend, write=True, migrating=migrating)
        return backend

    def snapshot(self, hour, text, name="rows.csv", force=False):
        (self.directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.run_job(snapshot_file, self.directory / name, make_micros(hour), force=force)

    def run_job(self, job_function, *arguments, **options):
        open_filter = {"embedded": snapshot._open_filter, "remote": lambda *args: RemoteCacheFilter(args[-1])}
        with (
            mock.patch.object(cached_rows, "MIN_MEMBER_COUNT", 2**62 if self.mode == "uncached" else 0),
            mock.patch.object(snapshot, "_open_filter", open_filter.get(self.mode, lambda *_: None)),
        ):
            summary = job_function(self.open(), *arguments, **options)
        return summary.audit.result, summary.counters.to_counts()

    def load(self, events):
        (self.directory / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
        return load_files(self.open(), [self.directory / "events.jsonl"]).counters.to_counts()

    def read_results(self):
        with self.open().open_state_reader() as state_reader:
            stored = [
                (member.business_key, member.read_rows(), list(member.iter_observations()))
                for member in state_reader.iter_members()
            ]
        return stored, sorted(line.partition(b'"rejected_at"')[0] for line in self.outbox.lines["d.invalid"])

    def close(self):
        self.database.close()


@pytest.fixture
def make_dimension(tmp_path, monkeypatch):
    for module, name, value in [
        (lines, "BLOCK_SIZE", 100),
        (field_reader, "SAMPLED_BLOCKS", 1),
        (typed_files, "BATCH_ROWS", 5),
        (tabular_file, "BATCH_ROWS", 5),
        (arrow_chunks, "_BLOCK_BYTES", 100),
        (snapshot_cache, "_PAGES_PER_STEP", 1),
        (cached_rows, "_ENTRIES_PER_ROW", 2**20),
        (row_hashing, "_BLOCKS_AT_ONCE", 3),
        (cache_lookup, "_WINDOW_ROWS", 20),
        (cache_lookup, "_MAX_HASHES_PER_RECORD", 7),
    ]:
        monkeypatch.setattr(module, name, value)
    with ExitStack() as stack:
        yield lambda name="d", mode="embedded", **settings: stack.enter_context(
            closing(Dimension(tmp_path / name, mode, **settings))
        )


@pytest.fixture
def processed_lines(monkeypatch):
    """The lines whose rows reach the rules."""
    line_numbers, reconcile_rows = [], snapshot_rows.reconcile_rows

    def spy(context, batch, table_event):
        line_numbers.extend(row.offset for row in batch.items)
        return reconcile_rows(context, batch, table_event)

    monkeypatch.setattr(snapshot_rows, "reconcile_rows", spy)
    return line_numbers


def format_csv(rows, header=("id", "city", "name", "born", "at")):
    text = io.StringIO()
    csv.writer(text).writerows([header, *([row.get(name) for name in header] for row in rows)])
    return text.getvalue()


def format_rows(rows, extension, header):
    if extension == "csv":
        return format_csv(rows, header)
    if extension == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    records = [{name: None if row.get(name) is None else str(row[name]) for name in header} for row in rows]
    records = [record | {"id": int(record["id"])} for record in records]
    file = io.BytesIO()
    if extension == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), file)
    else:
        fields = [{"name": name, "type": ["null", "long", "string"]} for name in header]
        fastavro.writer(file, {"type": "record", "name": "row", "fields": fields}, records)
    return file.getvalue()


def make_rows(count):
    return [{"id": n, "city": "A", "name": "N", "born": 1} for n in range(count)]


def get_current_cities(dimension):
    return {
        rows[-1].values[0]: rows[-1].values[1]
        for _, rows, _ in dimension.read_results()[0]
        if rows and rows[-1].end is None
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_cache_random_snapshots_and_events_match_uncached_result(make_dimension, monkeypatch, seed):
    for module in (snapshot_rows, member_scan) if seed % 3 == 0 else ():
        monkeypatch.setattr(module, "MAX_COMMIT_BYTES", 6000)
    draw = random.Random(seed)
    columns = COLUMNS | {"born": COLUMNS["born"] | {"on_change": draw.choice(["ignore", "report", "reject"])}}
    settings = {
        "columns": columns | {"name": {"scd": draw.choice([1, 3]), "on_null": draw.choice(["null", "keep"])}},
        "history": {"on_delete": draw.choice(["expire", "remove", "ignore"])}
        | draw.choice([{}, {"repair_window": "3h"}]),
        "snapshot": {"margin": draw.choice(["60s", "90m"])},
        "special": draw.choice([[], [{"surrogate_key": -1, "values": {"id": 3}}]]),
    }
    dimensions = [make_dimension(mode, mode, **settings) for mode in ("embedded", "remote", "unfiltered", "uncached")]
    source, extension = {row["id"]: row for row in make_rows(40)}, [*EXTENSIONS, "csv"][seed % 5]
    header = ["id", "city", "name", "born", "at"]
    header.insert(draw.randrange(6), "unread")

    def assert_all_equal(step, *arguments):
        embedded, remote, unfiltered, uncached = (step(dimension, *arguments) for dimension in dimensions)
        assert embedded == uncached
        assert remote == uncached
        assert unfiltered == uncached

    def changed(hour):
        row = make_rows(50)[draw.randrange(50)] | {"city": draw.choice(CITIES), "name": draw.choice(["N", "M", None])}
        return row | {
            "born": draw.choice([1, 1, 1, 2]),
            "at": draw.choice([None, make_timestamp(hour + draw.uniform(-3, 2))]),
        }

    for hour in range(10, 24):
        source |= {row["id"]: row for row in (changed(hour) for _ in range(draw.randrange(3)))}
        source.pop(draw.randrange(100), None)
        rows = list(source.values())
        oddities = [changed(hour), draw.choice(rows), changed(hour) | {"born": "x"}, changed(hour) | {"city": "a\nb"}]
        rows += [row for row in oddities if draw.random() < 0.25]
        draw.shuffle(rows)
        rows = rows[: draw.choice([99] * 7 + [20])]
        text = format_rows([row | {"unread": draw.choice([hour] * 9 + CITIES)} for row in rows], extension, header)
        if extension == "csv" and draw.random() < 0.2:
            cut = draw.choice([n + 1 for n, char in enumerate(text) if char == "\n"])
            text = text[:cut] + draw.choice(['7,"open,N,1,\n', "\n", "8,A\n", ",".join(header) + "\n"]) + text[cut:]
        assert_all_equal(Dimension.snapshot, hour - draw.choice([0] * 6 + [1, 2.5]), text, f"rows.{extension}")
        if draw.random() < 0.5:
            op = draw.choice(["U"] * 10 + ["D"] * 4 + ["T"])
            events = [changed(hour) | {"at": make_timestamp(hour + draw.uniform(-2, 2)), "op": op} for _ in range(2)]
            assert_all_equal(Dimension.load, events)
        if draw.random() < 0.1:
            for dimension in dimensions:
                dimension.settings["columns"] = dimension.settings["columns"] | {"city": {"scd": 1 + hour % 2}}
                migrate_schema(dimension.open(migrating=True))
    assert_all_equal(Dimension.read_results)


@pytest.mark.parametrize("mode", ["embedded", "remote", "unfiltered"])
@pytest.mark.parametrize("extension", EXTENSIONS)
def test_cache_passes_only_changed_rows_and_modified_members(make_dimension, processed_lines, mode, extension):
    dimension, rows, header = make_dimension(mode=mode), make_rows(100), ["id", "unread", "city", "name", "born", "end"]

    def run_snapshot(hour, rows):
        text = format_rows([row | {"unread": hour, "end": hour} for row in rows], extension, header)
        return dimension.snapshot(hour, text, f"rows.{extension}")[1]

    run_snapshot(10, rows)
    dimension.load([rows[60] | {"city": "B", "at": make_timestamp(15)}])
    rows[80]["city"] = "C"
    processed_lines.clear()
    assert run_snapshot(20, rows[:-1])["outcomes"] == {"unchanged": 97, "new_scd2": 2}
    assert {line - (extension == "csv") for line in processed_lines} == {61, 81}
    assert get_current_cities(dimension) == dict.fromkeys(range(99), "A") | {80: "C"}
    processed_lines.clear()
    assert run_snapshot(30, rows[:-1])["outcomes"] == {"unchanged": 99}
    assert not processed_lines


@pytest.mark.parametrize("cell", ['"open', "a,b", '"a"b'])
@pytest.mark.parametrize("unread_index", [1, 4])
def test_cache_malformed_unread_cell_makes_row_invalid(make_dimension, cell, unread_index):
    dimension, header = make_dimension(), ["id", "city", "name", "born"]
    header.insert(unread_index, "unread")
    text = format_csv([row | {"unread": f"x{row['id']}"} for row in make_rows(100)], header)
    dimension.snapshot(10, text)
    assert dimension.snapshot(20, text.replace("x80", cell))[1]["outcomes"] == {"unchanged": 99, "invalid": 1}


def test_cache_ignores_unread_last_column_whether_or_not_rows_share_its_value(make_dimension, processed_lines):
    dimension, rows = make_dimension(), make_rows(100)
    header = ["id", "city", "name", "born", "unread"]
    dimension.snapshot(10, format_csv([row | {"unread": "aaa"} for row in rows], header))
    processed_lines.clear()
    text = format_csv([row | {"unread": f"{row['id']:03}"} for row in rows], header)
    assert dimension.snapshot(20, text)[1]["outcomes"] == {"unchanged": 100}
    assert not processed_lines


def test_cache_of_several_pages_is_saved_in_steps(make_dimension, processed_lines):
    dimension, text = make_dimension(mode="remote", shards=1), format_csv(make_rows(1100))
    dimension.snapshot(10, text)
    processed_lines.clear()
    assert dimension.snapshot(20, text)[1]["outcomes"] == {"unchanged": 1100}
    assert not processed_lines


def test_cache_with_stricter_change_policy_misses(make_dimension):
    dimension = make_dimension(columns=COLUMNS | {"born": COLUMNS["born"] | {"on_change": "ignore"}})
    rows = make_rows(100)
    dimension.snapshot(10, format_csv(rows))
    rows[50]["born"] = 2
    dimension.snapshot(20, format_csv(rows))
    dimension.settings["columns"] = COLUMNS | {"born": COLUMNS["born"] | {"on_change": "reject"}}
    assert dimension.snapshot(30, format_csv(rows))[1]["outcomes"] == {"unchanged": 99, "invalid": 1}


def test_cache_with_changed_header_misses(make_dimension):
    dimension, text = make_dimension(), format_csv(make_rows(100))
    dimension.snapshot(10, text)
    dimension.snapshot(20, text.replace("city,name", "name,city"))
    assert get_current_cities(dimension) == dict.fromkeys(range(100), "N")


def test_cache_with_changed_file_settings_misses(make_dimension):
    dimension, text = make_dimension(), format_csv(make_rows(100))
    dimension.snapshot(10, text)
    dimension.settings["files"] = {"null": ["A"]}
    dimension.snapshot(20, text)
    assert get_current_cities(dimension) == dict.fromkeys(range(100))


def test_cache_hits_between_invalid_rows_count_toward_max_invalid_window(make_dimension):
    dimension = make_dimension(source=DEFAULTS["source"] | {"max_invalid": 0.002})
    rows = [row | ({"born": "x"} if row["id"] % 600 == 50 else {}) for row in make_rows(2000)]
    assert [dimension.snapshot(hour, format_csv(rows))[0] for hour in (10, 20)] == ["done", "done"]
    rows[700]["born"] = "x"
    assert dimension.snapshot(30, format_csv(rows))[0] == "stopped"


def test_cache_of_earlier_release_is_deleted(make_dimension):
    dimension, keys = make_dimension(), [LOCAL_PREFIX + b"m", LOCAL_PREFIX + b"e" + bytes(4)]
    (dimension.directory / "memo-0123").write_bytes(bytes(16))
    dimension.database.write([(key, b"\x00") for key in keys])
    dimension.open()
    assert not list(dimension.directory.glob("memo-*"))
    assert dimension.database.get_many(keys) == [None, None]


def test_cache_hits_on_halted_shard_are_queued(make_dimension):
    dimension = make_dimension(columns=COLUMNS | {"born": COLUMNS["born"] | {"on_change": "halt"}})
    rows = make_rows(100)
    dimension.snapshot(10, format_csv(rows))
    rows[50]["born"] = 2
    with pytest.raises(GuardError):
        dimension.snapshot(20, format_csv(rows[:-1]))
    dimension.settings["columns"] = COLUMNS
    dimension.open()
    assert get_current_cities(dimension) == dict.fromkeys(range(99), "A")


def test_cache_row_with_unchanged_value_misses_in_table_without_that_column(make_dimension):
    dimension = make_dimension(columns={"id": {"type": "int"}, "city": {"on_missing": "keep"}})
    dimension.load([{"id": 1, "city": "A", "at": make_timestamp(1)}])
    parquet.write_table(pyarrow.table({"id": [1]}), file := dimension.directory / "rows.parquet")
    snapshot_file(dimension.open(), file, make_micros(10))
    dimension.snapshot(20, '{"id": 1}\n', "rows.jsonl")
    dimension.load([{"id": 1, "city": "B", "at": make_timestamp(15)}])
    assert get_current_cities(dimension) == {1: "B"}


def test_cache_future_source_time_dates_change_once_reached(make_dimension, monkeypatch):
    dimension, rows = make_dimension(), make_rows(100)
    text = format_csv(row | {"at": make_timestamp(50)} for row in rows)
    with monkeypatch.context() as earlier:
        earlier.setattr(timestamp_extractor, "get_current_micros", lambda: make_micros(10))
        dimension.snapshot(10, text)
    dimension.snapshot(60, text)
    dimension.load([rows[80] | {"city": "B", "at": make_timestamp(30)}])
    [versions] = [actual for _, actual, _ in dimension.read_results()[0] if actual[0].values[0] == 80]
    assert [(row.values[1], row.start) for row in versions] == [
        ("A", make_micros(10)),
        ("B", make_micros(30)),
        ("A", make_micros(50)),
    ]


def test_cache_hits_before_invalid_ratio_error_are_counted(make_dimension):
    dimension, rows = make_dimension(source=DEFAULTS["source"] | {"max_invalid": 0.001}), make_rows(100)
    dimension.snapshot(10, format_csv(rows))
    rows[60]["born"] = rows[62]["born"] = "x"
    result, counts = dimension.snapshot(20, format_csv(rows))
    assert (result, counts["outcomes"]) == ("stopped", {"unchanged": 61, "invalid": 2})


def test_cached_line_is_read_again_under_another_date_order(make_dimension):
    dimension = make_dimension(columns={"id": {"type": "int"}, "joined": {"type": "date"}})
    text = "id,joined\n" + "".join(f"{number},02/11/2023\n" for number in range(1, 60))
    for hour, last_date in enumerate(["15/03/2024"] * 3 + ["03/15/2024"], 1):
        dimension.snapshot(hour, f"{text}60,{last_date}\n")
    assert {rows[-1].values[1] for _, rows, _ in dimension.read_results()[0]} == {"2023-02-11", "2024-03-15"}
