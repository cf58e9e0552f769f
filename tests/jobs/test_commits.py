"""A commit is bounded by its bytes, whatever the rows' width or the messages that one event brings."""

import json
import time
from contextlib import closing

import pytest

from scd_stream.backends.embedded.backend import EmbeddedBackend
from scd_stream.backends.embedded.outbox import FileOutbox, MemoryOutbox
from scd_stream.backends.embedded.transaction import EmbeddedTransaction
from scd_stream.config import parse_config
from scd_stream.engine.handlers import snapshot_rows
from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.errors import GuardError
from scd_stream.jobs.job import ignore_progress
from scd_stream.jobs.load import load_files, replay_invalid_file
from scd_stream.jobs.session import ensure_schema, open_dimension
from scd_stream.model import shard_records
from scd_stream.simulate import Simulation
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.support import DEFAULTS, make_row, make_timestamp, rebuild_table

COLUMNS = {"id": {"type": "int"}, "city": {}, "notes": {"scd": 1}}


class SizeRecordingOutbox(MemoryOutbox):
    max_commit_bytes = 0

    def write_journal(self, number, lines):
        self.max_commit_bytes = max(self.max_commit_bytes, sum(map(len, lines.get("d.changes", ()))))
        return super().write_journal(number, lines)


@pytest.mark.parametrize(
    ("events", "messages"),
    [
        pytest.param(lambda: (make_row(n, "A", 1, notes="x" * 50_000) for n in range(1500)), 1500, id="wide rows"),
        pytest.param(
            lambda: (make_row(1, str(min(n, 99)), n, notes=str(max(n, 99)) * 3000) for n in range(180)),
            1 + 2 * 99 + 80 * 100,
            id="overwrites of many versions",
        ),
    ],
)
def test_load_large_input_splits_commits_and_loses_no_message(tmp_path, events, messages):
    config, outbox = parse_config(DEFAULTS | {"name": "d", "columns": COLUMNS}), SizeRecordingOutbox(keep=True)
    (file := tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events()))
    with closing(EmbeddedBackend(config, RocksDBStore(tmp_path), outbox)) as backend:
        ensure_schema(backend, write=True)
        summary = load_files(backend, [file])
    changes = outbox.lines["d.changes"]
    assert sum(map(len, changes)) > 2 * MAX_COMMIT_BYTES
    assert outbox.max_commit_bytes < 1.1 * MAX_COMMIT_BYTES
    assert (len(changes), summary.counters.input_count) == (messages, len(list(events())))
    assert {r["notes"] for r in rebuild_table(map(json.loads, changes)).values()} == {list(events())[-1]["notes"]}


def test_snapshot_split_record_keeps_invalid_row_first_of_its_key(monkeypatch):
    monkeypatch.setattr(snapshot_rows, "MAX_COMMIT_BYTES", 100)
    monkeypatch.setattr(shard_records, "_TARGET_RECORD_BYTES", 100)
    columns = {"id": {"type": "int"}, "size": {"type": "int"}}
    rows = [{"id": id, "size": size} for id, size in [(1, 1), (2, 1), (9, "x"), (9, 2), (3, 1), (3, "x")]]
    with Simulation(DEFAULTS | {"name": "d", "shards": 1, "columns": columns}) as dimension:
        assert [message["id"] for message in dimension.snapshot(rows, make_timestamp(10))] == [1, 2, 3]
        reasons = sorted(message["_reason"] for message in dimension.messages("invalid"))
        assert reasons == ["repeated_key", "wrong_type", "wrong_type"]


def test_replay_invalid_after_resume_reads_newly_dead_lettered_events(tmp_path, monkeypatch):
    def open_with_policy(on_change):
        columns = {"id": {"type": "int"}, "city": {"scd": 0, "on_change": on_change}}
        directories = {"state": {"dir": str(tmp_path / "state")}, "outputs": {"dir": str(tmp_path / "out")}}
        return open_dimension(parse_config(DEFAULTS | directories | {"name": "d", "columns": columns}), write=True)

    def flush_slowly(outbox, pending_appends, flush=FileOutbox.flush):
        time.sleep(0.1 if pending_appends else 0)
        flush(outbox, pending_appends)

    (file := tmp_path / "events.jsonl").write_text(
        f"{json.dumps(make_row(1, 'A', 1))}\n{json.dumps(make_row(1, 'B', 2))}\n"
    )
    monkeypatch.setattr(EmbeddedTransaction, "is_full", lambda _: True)
    with open_with_policy("halt") as backend, pytest.raises(GuardError):
        load_files(backend, [file])
    monkeypatch.setattr(FileOutbox, "flush", flush_slowly)
    with open_with_policy("reject") as backend:
        assert replay_invalid_file(backend, None, ignore_progress).counters.input_count == 1
