"""What is particular to Iceberg and Delta tables: types, other writers, and the lifetime of files."""

import os
import time
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from scd_stream.errors import OutageError, UsageError
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.base import RowRejectedError, RowReplacement, SinkBatch
from scd_stream.sinks.lakehouse.committer import Committer
from scd_stream.sinks.lakehouse.compaction import choose_files_to_rewrite
from scd_stream.sinks.lakehouse.table import DataFile, FileLimits
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.runner import build_batch, run_sink
from tests.sinks.dimensions import make_event
from tests.sinks.sink_helpers import (
    make_checkpoint,
    make_config,
    make_row,
    open_initialized_sink,
    open_test_sink,
    read_rows,
    write_messages,
)

on_both_formats = pytest.mark.parametrize("database", ["delta", "iceberg"], indirect=True)
on_both_stores = pytest.mark.parametrize(
    "database",
    ["delta", "iceberg", *(pytest.param(name, marks=pytest.mark.slow) for name in ("delta-s3", "iceberg-s3"))],
    indirect=True,
)
TYPES = {
    "string": (pa.string(), ["", "a\0\U0001f600"]),
    "int": (pa.int64(), [-(2**63), 2**63 - 1]),
    "float": (pa.float64(), [0.1, "NaN", "-Infinity"]),
    "decimal": (pa.decimal128(38, 12), ["-0.000000000001", "9" * 26]),
    "bool": (pa.bool_(), [True, False]),
    "date": (pa.date32(), ["0001-01-01", "9999-12-31"]),
    "timestamp": (pa.timestamp("us", "UTC"), ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"]),
    "uuid": (pa.string(), ["123e4567-e89b-12d3-a456-426614174000"]),
    "bytes": (pa.binary(), ["", "AP8="]),
    "json": (pa.string(), ['{"a":[1,null]}']),
}


def list_stored_values(directory, column):
    files = [path for path in (directory / "lake").rglob("*.parquet") if "_delta_log" not in path.parts]
    tables = map(parquet.read_table, files)
    return {value for table in tables if column in table.column_names for value in table[column].to_pylist()}


def advance_clock(monkeypatch, seconds):
    get_time, get_monotonic_time = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: get_time() + seconds)
    monkeypatch.setattr(time, "monotonic", lambda: get_monotonic_time() + seconds)


@on_both_stores
def test_write_batch_extreme_values_round_trip_in_real_types(database):
    with open_test_sink(database, {f"a {name}.": name for name in TYPES}) as sink:
        rows = [
            make_row(key, **{f"a {name}.": [*values, None, None, None][key] for name, (_, values) in TYPES.items()})
            for key in range(4)
        ]
        write_messages(sink, *rows)
        write_messages(sink, rows[0])
        assert read_rows(sink) == rows
        with pytest.raises(RowRejectedError, match=r"'a decimal.' \(decimal\(38,12\)\) .* surrogate key 1\."):
            write_messages(sink, rows[1] | {"a decimal.": "0.0000000000001"})
        assert read_rows(sink) == rows
    table = database.read_table()
    for name, (arrow_type, _) in TYPES.items():
        assert str(arrow_type) in str(table[f"a {name}."].type)  # A reader may choose `large_string` for `string`.
    assert set(table["a decimal."].to_pylist()) == {Decimal("-1e-12"), Decimal("9" * 26), None}


@on_both_stores
def test_write_batch_compaction_before_or_during_commit_keeps_position(database, monkeypatch):
    with open_test_sink(database, {"name": "string"}) as sink:
        write_messages(sink, *(make_row(key, name="a") for key in range(10)))
        write_messages(sink, make_row(1, name="b"))
        database.compact_and_expire()
        write_messages(sink, make_row(2, name="c"))
        commit = sink._table.commit

        def compact_and_commit(*arguments):
            monkeypatch.undo()
            database.compact_and_expire() if database.engine == "iceberg" else database.load_table().optimize.compact()
            commit(*arguments)

        monkeypatch.setattr(sink._table, "commit", compact_and_commit)
        write_messages(sink, make_row(3, name="d"))
    assert database.run("SELECT id, name FROM dim ORDER BY id") == list(enumerate("abcdaaaaaa"))


@on_both_stores
def test_write_batch_stale_commit_is_refused_by_the_table(database, monkeypatch):
    with open_test_sink(database, {}) as first, open_test_sink(database, {}) as second:
        batch, commit = build_batch(first.layout, [make_row(1)]), first._table.commit

        def commit_second(*arguments):
            assert second.write_batch(batch, make_checkpoint(0), make_checkpoint(1))
            commit(*arguments)

        monkeypatch.setattr(first._table, "commit", commit_second)
        assert not first.write_batch(batch, make_checkpoint(0), make_checkpoint(1))
    assert database.run("SELECT id FROM dim") == [(1,)]


@on_both_formats
def test_write_batch_conflict_with_own_commit_writes_once(database, monkeypatch):
    with open_test_sink(database, {}) as sink:
        commit = sink._table.commit

        def commit_twice(*arguments):
            table = sink._table._table
            commit(*arguments)
            sink._table._table = table
            commit(*arguments)

        monkeypatch.setattr(sink._table, "commit", commit_twice)
        write_messages(sink, make_row(1))
    assert database.run("SELECT id FROM dim") == [(1,)]


@on_both_formats
def test_replace_rows_after_conflict_locks_out_other_writers(database):
    with open_test_sink(database, {}) as sink, open_test_sink(database, {}) as other:
        scanned_checkpoints = []

        def plan_replacement(scan):
            scanned_checkpoints.append(scan.checkpoint)
            if len(scanned_checkpoints) == 1:
                assert other.write_batch(SinkBatch(), make_checkpoint(0), make_checkpoint(1))
            else:
                with pytest.raises(OutageError, match="another process is reloading"):
                    other.write_batch(SinkBatch(), make_checkpoint(1), make_checkpoint(2))
            return RowReplacement([build_batch(sink.layout, [make_row(1)])], make_checkpoint(5))

        sink.replace_rows(plan_replacement)
        assert scanned_checkpoints == [make_checkpoint(0), make_checkpoint(1)]
        assert other.write_batch(SinkBatch(), make_checkpoint(5), make_checkpoint(6))
    assert database.run("SELECT id FROM dim") == [(1,)]


@on_both_formats
def test_apply_after_rollback_by_another_engine_resyncs(dimension):
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    version = dimension.database.get_version()
    dimension.load([make_event(1, 1, "b")])
    run_sink(dimension.config)
    dimension.database.roll_back(version)
    assert run_sink(dimension.config).reloaded_rows == 2
    dimension.assert_table_equals_state()


@on_both_formats
def test_write_batch_foreign_table_deletes_repeated_and_null_keys(database):
    keys = pa.array([7, None, 3, 7, 5], pa.int32())
    database.append(pa.table({"id": pa.array(range(5), pa.int32()), "surrogate_key": keys}))
    with open_test_sink(database, {}) as sink:
        assert sink.write_batch(SinkBatch(deleted_keys=[None]), make_checkpoint(0), make_checkpoint(0))
        write_messages(sink, make_row(7))
        assert sink.describe_table([sink.layout.schema]).max_key == 2**31 - 1
        with pytest.raises(RowRejectedError, match=r"'id' \(int32\)"):
            write_messages(sink, make_row(8, id=2**31))
    assert database.run("SELECT surrogate_key, id FROM dim ORDER BY 1") == [(3, 2), (5, 4), (7, 7)]


@on_both_formats
@pytest.mark.parametrize(
    ("columns", "message"),
    [({"note": ["mine"]}, "has the column 'note', which the dimension lacks"), ({"id": ["1"]}, "has the type string")],
)
def test_ensure_schema_incompatible_table_raises_usage_error(database, columns, message):
    database.append(pa.table({"surrogate_key": [1]} | columns))
    with pytest.raises(UsageError, match=message), open_test_sink(database, {}):
        pass


@on_both_formats
def test_check_compatibility_missing_table_creates_nothing(database, tmp_path):
    config = make_config(database, {"price": "decimal"})
    schemas = [build_schema(config)]
    with open_sink(config, "check") as sink:
        assert sink.check_compatibility(schemas, {"price": ["1.5"]})[0].startswith("price will be decimal(38,12)")
        with pytest.raises(UsageError, match="'price'"):
            sink.check_compatibility(schemas, {"price": ["1" * 27]})
        assert sink.is_empty()
    assert not list(tmp_path.iterdir())


@on_both_formats
def test_write_batch_small_change_leaves_other_files(database, monkeypatch):
    with open_test_sink(database, {"name": "string"}) as sink:
        monkeypatch.setattr(sink._table, "file_limits", FileLimits(10, 1 << 20))
        write_messages(sink, *(make_row(key, name="a") for key in range(50)))
        files = database.list_live_files()
        write_messages(sink, make_row(25, name="b"))
    assert (len(files), len(files - database.list_live_files())) == (5, {"delta": 1, "iceberg": 0}[database.engine])


@on_both_stores
def test_write_batch_many_commits_keep_file_count_bounded(database):
    database.target["retention"] = "0s"
    with open_test_sink(database, {}) as sink:
        for key in range(12):
            write_messages(sink, make_row(key + 1), make_row(0, id=key))
        storage = sink._table.storage
        paths = [path for path in storage.list_files(storage.data_directory) if "_delta_log" not in path]
    assert database.run("SELECT count(*), sum(id) FROM dim") == [(13, 89)]
    assert len(database.list_live_files()) <= 8
    assert len(paths) <= 12
    assert database.engine == "delta" or len(database.load_table().snapshots()) == 1


def test_choose_files_to_rewrite_many_commits_bounds_files_and_writes():
    files, rewritten_row_count, max_file_count = [], 0, 0
    for _ in range(5000):
        chosen = choose_files_to_rewrite(files, FileLimits(1_000_000, 1 << 30), purge=False)
        row_count = sum(file.row_count for file in chosen)
        files = [file for file in files if file not in chosen]
        files += [DataFile("", 0, count, None) for count in (row_count, 10) if count]
        rewritten_row_count, max_file_count = rewritten_row_count + row_count, max(max_file_count, len(files))
    assert max_file_count <= 32
    assert rewritten_row_count <= 4 * 50_000


@pytest.mark.parametrize("database", ["iceberg"], indirect=True)
def test_on_idle_default_settings_delete_old_values_on_schedule(database, tmp_path, monkeypatch):
    with open_test_sink(database, {"name": "string"}) as sink:
        write_messages(sink, make_row(0, name="secret"), *(make_row(key, name="a") for key in range(1, 10)))
        write_messages(sink, make_row(0, name=None))
        for hours, is_stored in ((23, True), (1.1, True), (1.1, False)):
            advance_clock(monkeypatch, hours * 3600)
            sink.on_idle()
            assert ("secret" in list_stored_values(tmp_path, "name")) == is_stored
    assert database.run("SELECT count(*), count(name) FROM dim") == [(10, 9)]


@on_both_formats
def test_scan_superseded_rows_yields_selected_and_removed_rows(database):
    with open_test_sink(database, {"name": "string"}) as sink:
        write_messages(sink, *(make_row(key, name="old") for key in range(20)))
        write_messages(sink, make_row(1, name="new"), make_row(2, name="new"), make_row(3, _removed=True))
        assert sorted(row[:3] for row in sink.scan_superseded_rows({1})) == [(1, 1, "old"), (3, 3, "old")]


@on_both_formats
def test_on_idle_deletes_only_its_own_old_orphan_files(database, tmp_path, monkeypatch):
    def leave_orphan(name):
        with monkeypatch.context() as patch, pytest.raises(OutageError):
            patch.setattr(Committer, "commit_rows", lambda *_: open(tmp_path / "missing"))  # noqa: SIM115
            write_messages(sink, make_row(2, name=name))

    config = make_config(database, {"name": "string"})
    with open_initialized_sink(config) as sink:
        write_messages(sink, make_row(1, name="live"))
        leave_orphan("old orphan")
        [directory] = {path.parent for path in tmp_path.rglob("scd-*.parquet")}
        parquet.write_table(pa.table({"name": ["foreign"]}), directory / "part-0.parquet")  # Older than the table.
        for path in directory.glob("*.parquet"):
            os.utime(path, (0, time.time() - 25 * 3600))
        leave_orphan("recent orphan")
    if database.engine == "iceberg":  # The same directory, spelled differently from the live file's path.
        database.load_table().transaction().set_properties(
            {"write.data.path": f"file://{directory}"}
        ).commit_transaction()
    with open_initialized_sink(config) as sink:
        sink.on_idle()
    assert list_stored_values(tmp_path, "name") == {"live", "foreign", "recent orphan"}


@pytest.mark.slow
@pytest.mark.parametrize("database", ["delta-s3", "iceberg-s3"], indirect=True)
def test_write_batch_wrong_secret_key_raises_usage_error_without_secret(database):
    section, name = {"delta": ("storage", "AWS_SECRET_ACCESS_KEY"), "iceberg": ("catalog", "s3.secret-access-key")}[
        database.engine
    ]
    database.target[section] = database.target[section] | {name: "hunter2"}
    with pytest.raises(UsageError, match=r"(?i)forbidden|signature") as error, open_test_sink(database, {}):
        pass
    assert "hunter2" not in str(error.value)
    assert "\x1b" not in str(error.value)
