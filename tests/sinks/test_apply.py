"""`apply` on an embedded dimension."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from scd_stream.cli import app
from scd_stream.config import load_config
from scd_stream.errors import GuardError, UsageError
from scd_stream.sinks import change_stream
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.runner import run_sink
from scd_stream.sinks.verify import verify_sink
from tests.sinks.dimensions import COLUMNS, Dimension, make_event, make_random_events

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def get_changes_file(dimension):
    return dimension.config.get_output_file(dimension.config.get_output_topic("changes"))


def migrate(dimension, **settings):
    dimension.configure(**settings)
    app(["migrate", str(dimension.path)], standalone_mode=False)


@pytest.mark.parametrize("on_delete", ["expire", "remove"])
def test_apply_small_batches_writes_each_message_once(database, tmp_path, monkeypatch, on_delete):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 97)  # So that batches end inside changes.
    dimension = Dimension(tmp_path, database, history={"on_delete": on_delete})
    dimension.load(make_random_events(1, 100))
    assert run_sink(dimension.config).reloaded_rows == len(dimension.export_rows())
    before = len(get_changes_file(dimension).read_bytes().splitlines())
    dimension.load(make_random_events(2, 300, start=100))
    metrics = run_sink(dimension.config)
    assert (metrics.messages, metrics.reloaded_rows) == (
        len(get_changes_file(dimension).read_bytes().splitlines()) - before,
        0,
    )
    assert run_sink(dimension.config).messages == 0
    dimension.assert_table_equals_state()
    assert verify_sink(dimension.config).is_consistent


@on_sqlite
@pytest.mark.parametrize("damage", ["gap", "junk", "deleted", "cut", "table emptied", "table dropped"])
def test_apply_damaged_changes_or_table_resyncs(dimension, damage, caplog):
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    dimension.load([make_event(1, 1, "b"), make_event(1, 2, "c")])
    file = get_changes_file(dimension)
    lines = file.read_bytes().splitlines(keepends=True)
    if damage.startswith("table"):
        dimension.database.run("DELETE FROM dim" if damage == "table emptied" else "DROP TABLE dim")
    elif damage == "deleted":
        file.unlink()
    else:
        kept_lines = {"gap": lines[:1] + lines[3:], "junk": [lines[0], b"{oops\n", *lines[1:]], "cut": lines[:3]}
        file.write_bytes(b"".join(kept_lines[damage]))
    assert run_sink(dimension.config).reloaded_rows
    assert damage.startswith("table") or "Reloading the table" in caplog.text
    dimension.assert_table_equals_state()


@on_sqlite
def test_apply_partial_last_line_is_ignored(dimension):
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    dimension.load([make_event(1, 1, "b")])
    with get_changes_file(dimension).open("ab") as file:
        file.write(b'{"surrogate_key": 9')
    metrics = run_sink(dimension.config)
    assert (metrics.messages, metrics.reloaded_rows) == (2, 0)


def test_apply_after_migration_adds_drops_and_renames_columns(dimension):
    dimension.load([make_event(1, 0), make_event(2, 0)])
    run_sink(dimension.config)
    dimension.load([make_event(1, 1, "b")])
    columns = {"id": COLUMNS["id"], "city": {}, "tags": {"type": "json"}}
    migrate(dimension, columns=columns, table={"surrogate_key": "sk", "is_current": "live"})
    dimension.load([make_event(2, 2, tags={"x": 1})])
    assert run_sink(dimension.config).reloaded_rows == 0
    rows = dimension.database.run("SELECT id, city, name, tags IS NULL FROM dim WHERE live ORDER BY id")
    assert rows == [(1, "b", None, True), (2, "a", "n", False)]
    assert verify_sink(dimension.config).is_consistent

    migrate(dimension, columns=columns | {"name": {}})
    run_sink(dimension.config)
    assert dimension.database.run("SELECT count(name) FROM dim") == [(0,)]


def test_apply_existing_table_requires_known_keys(database, tmp_path):
    database.run(
        "CREATE TABLE dim (surrogate_key int, id int, name text, city text, valid_from timestamp(6) NULL, "
        "valid_to timestamp(6) NULL, is_current boolean, note text)",
        "INSERT INTO dim VALUES (70, 1, 'n', 'a', '2023-01-01 00:00:00', NULL, true, 'mine')",
    )
    unrelated = Dimension(tmp_path, database)
    unrelated.load([make_event(1, 0)])
    with pytest.raises(GuardError, match="1 of the 1 rows"):
        run_sink(unrelated.config)
    assert len(database.run("SELECT * FROM dim")[0]) == 8

    importing = Dimension(tmp_path, database)
    row = (
        '{"surrogate_key":70,"id":1,"name":"n","city":"a","valid_from":"2023-01-01","valid_to":null,"is_current":true}'
    )
    (tmp_path / "rows.jsonl").write_text(row)
    app(["import", str(importing.path), str(tmp_path / "rows.jsonl")], standalone_mode=False)
    importing.load([make_event(1, 0, "b")])
    run_sink(importing.config)
    importing.assert_table_equals_state()
    assert database.run("SELECT note FROM dim ORDER BY surrogate_key") == [("mine",), (None,)]


@on_sqlite
def test_apply_table_of_earlier_dimension_raises_guard_error(dimension):
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    shutil.rmtree(dimension.config.state.dir)
    shutil.rmtree(dimension.config.outputs.dir)
    dimension.load([make_event(2, 0)])
    with pytest.raises(GuardError, match="verify --mend"):
        run_sink(dimension.config)
    assert verify_sink(dimension.config, mend=True).problems
    assert run_sink(dimension.config).reloaded_rows == 0
    dimension.assert_table_equals_state()


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_apply_after_widening_rejected_column_resumes(dimension):
    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    dimension.database.run("ALTER TABLE dim ALTER city TYPE varchar(2)")
    dimension.load([make_event(1, 1, "Zurich")])
    with pytest.raises(RowRejectedError, match=r"'city' \(character varying\(2\)\)"):
        run_sink(dimension.config)
    assert dimension.database.run("SELECT is_current FROM dim") == [(True,)]
    dimension.database.run("ALTER TABLE dim ALTER city TYPE text")
    assert run_sink(dimension.config).messages == 2
    dimension.assert_table_equals_state()


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb", "sqlite"], indirect=True)
def test_apply_concurrent_processes_write_each_message_once(database, tmp_path, monkeypatch):
    monkeypatch.setattr(change_stream, "BATCH_MESSAGES", 20)
    first = Dimension(tmp_path, database)

    def apply_concurrently(copy):
        shutil.copytree(first.directory, tmp_path / copy)  # One state directory admits one command.
        with ThreadPoolExecutor() as pool:
            return list(pool.map(run_sink, [first.config, load_config(tmp_path / copy / first.path.name)]))

    first.load(make_random_events(1, 50))
    assert sum(metrics.reloaded_rows for metrics in apply_concurrently("second")) == len(first.export_rows())
    before = len(get_changes_file(first).read_bytes().splitlines())
    first.load(make_random_events(2, 300, start=50))
    assert (
        sum(metrics.messages for metrics in apply_concurrently("third"))
        == len(get_changes_file(first).read_bytes().splitlines()) - before
    )
    first.assert_table_equals_state()


@on_sqlite
def test_apply_without_dimension_or_target_raises_usage_error(dimension):
    with pytest.raises(UsageError, match="does not exist yet"):
        run_sink(dimension.config)
    with pytest.raises(UsageError, match=r"Add \[target\]"):
        run_sink(dimension.config.model_copy(update={"target": None}))
