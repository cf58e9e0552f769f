"""What `Sink` requires of every implementation, and what `apply` and `verify` then do on each."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from scd_stream.cli import app
from scd_stream.config import load_config
from scd_stream.inspection.erasure_check import find_remnants
from scd_stream.inspection.erasure_preview import read_business_keys
from scd_stream.jobs.session import open_dimension
from scd_stream.sinks import batch_buffer, change_stream
from scd_stream.sinks.base import RowReplacement, SinkBatch
from scd_stream.sinks.registry import open_sink
from scd_stream.sinks.runner import build_batch, run_sink
from scd_stream.sinks.verify import verify_sink
from tests.sinks.crashes import run_apply_until_step
from tests.sinks.databases import ENGINES
from tests.sinks.dimensions import COLUMNS, Dimension, make_event, make_random_events
from tests.sinks.sink_helpers import make_checkpoint, make_row, open_test_sink, read_rows, write_messages

SINKS = [*ENGINES, "delta", "iceberg", "delta-s3", "iceberg-s3"]


def on_every_sink(*quick_sinks, exclude=()):
    """`make test-slow` runs the sinks that are not in `quick_sinks`."""
    sinks = [
        name if name in quick_sinks else pytest.param(name, marks=pytest.mark.slow)
        for name in SINKS
        if name not in exclude
    ]
    return pytest.mark.parametrize("database", sinks, indirect=True)


on_each_kind = on_every_sink("sqlite", "delta", "iceberg")
on_local_sinks = on_every_sink(*ENGINES, "delta", "iceberg")


def migrate(dimension, **settings):
    dimension.configure(**settings)
    app(["migrate", str(dimension.path)], standalone_mode=False)


def count_changes(dimension):
    return len(dimension.messages("changes"))


@pytest.fixture
def sink(database):
    with open_test_sink(database, {}) as sink:
        write_messages(sink, make_row(1))
        yield sink


@on_local_sinks
def test_write_batch_stale_checkpoint_writes_nothing(sink):
    assert sink.write_batch(SinkBatch(), make_checkpoint(0), make_checkpoint(1))
    batch = build_batch(sink.layout, [make_row(1, _removed=True), make_row(2)])
    assert not sink.write_batch(batch, make_checkpoint(0), make_checkpoint(2))
    assert (sink.read_checkpoint(), read_rows(sink)) == (make_checkpoint(1), [make_row(1)])
    assert sink.write_batch(batch, make_checkpoint(1), make_checkpoint(2))
    assert (sink.read_checkpoint(), read_rows(sink)) == (make_checkpoint(2), [make_row(2)])


@on_local_sinks
def test_replace_rows_commits_all_batches_or_none(sink):
    def iter_batches(keys, fails):
        yield SinkBatch(deleted_keys=keys)
        yield build_batch(sink.layout, [make_row(2)])
        if fails:
            raise InterruptedError

    def replace_rows(fails):
        sink.replace_rows(
            lambda scan: RowReplacement(iter_batches([row[0] for row in scan.rows], fails), make_checkpoint(1))
        )

    with pytest.raises(InterruptedError):
        replace_rows(fails=True)
    assert (sink.read_checkpoint(), read_rows(sink)) == (make_checkpoint(0), [make_row(1)])
    replace_rows(fails=False)
    assert (sink.read_checkpoint(), read_rows(sink)) == (make_checkpoint(1), [make_row(2)])


@on_each_kind
def test_apply_removed_rows_and_expired_position_converge(database, tmp_path, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 37)
    dimension = Dimension(tmp_path, database, history={"on_delete": "remove"})
    dimension.load(make_random_events(1, 60, deletes=0))
    run_sink(dimension.config)
    keys, message_count = set(dimension.export_rows()), count_changes(dimension)
    dimension.load(make_random_events(2, 80, start=300, deletes=0.3))
    metrics = run_sink(dimension.config)
    assert (metrics.messages, metrics.reloaded_rows) == (count_changes(dimension) - message_count, 0)
    assert keys - set(dimension.export_rows())
    dimension.assert_table_equals_state()

    dimension.load(make_random_events(3, 40, start=600, deletes=0.3))
    dimension.config.get_output_file("changes").unlink()
    assert run_sink(dimension.config).reloaded_rows
    dimension.assert_table_equals_state()


@on_each_kind
def test_apply_added_renamed_and_widened_columns_keep_values(database, tmp_path):
    dimension = Dimension(tmp_path, database, columns=COLUMNS | {"size": {"type": "int"}})
    dimension.load([make_event(1, 0, size=7), make_event(2, 0, size=8)])
    run_sink(dimension.config)
    migrate(dimension, columns=dimension.settings["columns"] | {"tag": {"scd": 1}})
    dimension.load([make_event(1, 1, size=7, tag="t")])
    assert run_sink(dimension.config).reloaded_rows == 0
    assert database.run("SELECT id, size, tag FROM dim ORDER BY id") == [(1, 7, "t"), (2, 8, None)]

    alterations = {
        "mysql": "MODIFY size decimal(9,2)",
        **dict.fromkeys(("postgres", "duckdb"), "ALTER size TYPE decimal(9,2)"),
    }
    if database.engine in alterations:
        database.run(f"ALTER TABLE dim {alterations[database.engine]}")
    size = {"type": "decimal", "precision": 9, "scale": 2}
    migrate(dimension, columns=dimension.settings["columns"] | {"size": size}, table={"surrogate_key": "sk"})
    dimension.load([make_event(2, 2, size="8.25", tag=None)])
    run_sink(dimension.config)
    assert database.run("SELECT id, size FROM dim ORDER BY id, sk") == [(1, 7), (2, 8), (2, Decimal("8.25"))]
    assert verify_sink(dimension.config).is_consistent


@on_each_kind
def test_verify_mend_restores_rows_that_another_writer_deleted(dimension):
    dimension.load(make_random_events(1, 60))
    run_sink(dimension.config)
    dimension.load([make_event(0, 500, "z")])
    run_sink(dimension.config)
    assert verify_sink(dimension.config).is_consistent
    dimension.database.run("DELETE FROM dim WHERE id < 5")
    missing_count = sum(row["id"] < 5 for row in dimension.export_rows().values())
    report = verify_sink(dimension.config, mend=True)
    assert (report.counts, report.mended) == ({"missing": missing_count}, missing_count)
    dimension.assert_table_equals_state()


@on_each_kind
@pytest.mark.parametrize("is_resync", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["changes", "resync"])
def test_apply_erasure_leaves_no_value_in_table_or_files(dimension, command, is_resync):
    is_lakehouse = "format" in dimension.database.target
    dimension.load([make_event(1, 0, "secret"), *(make_event(id, 0) for id in range(2, 20))])
    run_sink(dimension.config)
    dimension.load([make_event(1, 1, "other secret")])
    run_sink(dimension.config)
    assert ("hours" in command("erase", dimension.path, 1, "--yes").output) == is_lakehouse
    if is_resync:
        dimension.config.get_output_file("changes").unlink()
    assert bool(run_sink(dimension.config).reloaded_rows) == is_resync
    assert dimension.database.run("SELECT name, city FROM dim WHERE id = 1") == [(None, None)] * 2
    if is_lakehouse:
        with open_dimension(dimension.config) as backend:
            keys = read_business_keys(dimension.config, backend.get_schemas()[-1], ["1"], None)
            [remnant] = find_remnants(backend, keys)
        assert (remnant.count, remnant.description[:15]) == (3, "superseded rows")
        purge_setting = {"purge_interval": "0s"} if dimension.database.engine == "iceberg" else {}
        dimension.configure(target=dimension.database.target | {"retention": "0s"} | purge_setting)
        run_sink(dimension.config)
    assert "No erased value is left" in command("erase", dimension.path, 1, "--verify").output
    dimension.assert_table_equals_state()


@on_every_sink("delta", "iceberg")
def test_import_from_target_keeps_rows_and_keys(database, tmp_path, command):
    columns = COLUMNS | {"tags": {"type": "json"}, "photo": {"type": "bytes"}, "price": {"type": "decimal"}}
    first, second = (Dimension(tmp_path, database, columns=columns) for _ in range(2))
    first.load([make_event(1, minute, f"c{minute}", tags={"a": [1]}, photo="AP8=", price="1.5") for minute in (0, 1)])
    run_sink(first.config)
    command("import", second.path)
    assert second.export_rows() == first.export_rows()
    assert verify_sink(second.config, mend=True).mended == 0


@on_every_sink("delta", "iceberg")
def test_apply_restored_dimension_takes_table_over_without_rewriting(dimension, tmp_path, command):
    dimension.load(make_random_events(1, 40))
    run_sink(dimension.config)
    command("backup", dimension.path, tmp_path / "backup")
    restored = Dimension(tmp_path, dimension.database, shards=5)
    command("restore", restored.path, tmp_path / "backup")
    assert run_sink(restored.config).reloaded_rows == 0
    restored.load(make_random_events(2, 40, start=40))
    assert run_sink(restored.config).messages
    restored.assert_table_equals_state()


@on_every_sink("delta", "iceberg", exclude=["duckdb"])  # DuckDB admits one process.
def test_apply_two_racing_copies_write_each_message_once(dimension, tmp_path, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 40)
    monkeypatch.setattr(batch_buffer, "MAX_BUFFER_BYTES", 1)

    def apply_concurrently(copy_name):
        shutil.copytree(dimension.directory, tmp_path / copy_name)  # One state directory admits one command.
        configs = [dimension.config, load_config(tmp_path / copy_name / dimension.path.name)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(run_sink, configs))

    dimension.load(make_random_events(1, 50))
    apply_concurrently("second")
    dimension.assert_table_equals_state()
    message_count = count_changes(dimension)
    dimension.load(make_random_events(2, 60, start=50))
    assert sum(metrics.messages for metrics in apply_concurrently("third")) == count_changes(dimension) - message_count
    dimension.assert_table_equals_state()


@on_every_sink()
@pytest.mark.parametrize("is_resync", [False, True], ids=["changes", "resync"])
def test_apply_sigkill_at_each_step_commits_all_or_nothing(dimension, is_resync):
    def read_table():
        with open_sink(dimension.config, "write") as sink:
            checkpoint = sink.read_checkpoint()
        return checkpoint, sorted(dimension.database.run("SELECT surrogate_key, name, city, is_current FROM dim"))

    dimension.load(make_random_events(0, 40))
    run_sink(dimension.config)
    outcomes = set()
    for step in range(1, 200):
        old_checkpoint, old_rows = read_table()
        dimension.load([make_event(1, 100 + step, f"city {step}"), make_event(100 + step, 0)])
        if is_resync:
            dimension.config.get_output_file("changes").unlink()
        was_killed = run_apply_until_step(dimension.path, step)
        checkpoint, rows = read_table()
        if checkpoint == old_checkpoint:
            assert rows == old_rows
        else:
            dimension.assert_table_equals_state()
        if not was_killed:
            break
        outcomes.add(checkpoint == old_checkpoint)
        run_sink(dimension.config)
        dimension.assert_table_equals_state()
    assert not was_killed
    assert outcomes == {False, True}
