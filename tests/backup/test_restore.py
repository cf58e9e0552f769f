"""Backups and restores of embedded dimensions."""

import tarfile

import pytest

from scd_stream.backends.embedded.transaction import EmbeddedTransaction
from scd_stream.backup import create, restore
from scd_stream.backup.restore import restore_backup
from scd_stream.config import load_config
from scd_stream.errors import OutageError
from scd_stream.jobs.session import open_dimension
from scd_stream.subscribe import PositionLost, subscribe
from tests.backup import helpers
from tests.backup.helpers import SETTINGS, assert_same_history, index_rows
from tests.compatibility import scenarios
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history


class KilledError(Exception):
    pass


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "dim.backup"


def test_restore_to_other_shard_counts_keeps_rows_keys_and_repairs(make_project, archive):
    original = make_project(**SETTINGS)
    helpers.fill_dimension(original)
    rows, totals, source = original.export(), helpers.sum_totals(original), original
    copies = [make_project(**SETTINGS | {"shards": shards}) for shards in (30, 1)]
    for copy in copies:
        source.run("backup", archive)
        copy.run("restore", archive)
        assert index_rows(copy.export()) == index_rows(rows)
        assert helpers.sum_totals(copy) == totals
        source = copy

    for project in (original, *copies):
        helpers.send_late_input(project)
    expected_rows = original.export()
    assert {(5, "Late", 20, 25), (98, "Late", 0, 2), (7, "Old", 25, 30)} < set(summarize_history(expected_rows))
    for copy in copies:
        assert_same_history(copy.export(), expected_rows, rows)


def test_restore_rebuilds_member_index_of_several_pages(make_project, archive):
    original, copy = make_project(shards=7), make_project(shards=2)
    original.load(*(make_row(id, "A", 1) for id in range(700)))
    original.run("backup", archive)
    copy.run("restore", archive)
    copy.load(make_row(700, "A", 2))
    copy.snapshot(5, [{"id": id, "city": "A"} for id in range(701) if id % 10])
    assert [id for id, _, _, end in summarize_history(copy.export()) if end] == list(range(0, 701, 10))


def test_restore_routes_pages_of_composite_business_keys(make_project, archive):
    columns = {"id": {"type": "int"}, "code": {}, "weight": {"type": "float"}, "city": {}}
    settings = {"business_key": ["id", "code", "weight"], "columns": columns}
    original, copy = make_project(**settings), make_project(**settings, shards=8)
    keys = [(-5, "a"), (200, "é" * 40), (70_000, "b" * 300), (-(2**40), "c")]
    original.load(
        *(make_row(id, f"city {hour}", hour, code=code, weight=0.5) for id, code in keys for hour in range(80))
    )
    original.run("backup", archive)
    copy.run("restore", archive)
    assert index_rows(copy.export()) == index_rows(original.export())


@pytest.mark.parametrize("commit_number", [1, 2, 5])
def test_restore_killed_at_commit_resumes(make_project, archive, monkeypatch, commit_number):
    original, copy = make_project(), make_project(shards=2)
    original.load(*(make_row(id, "A", 1) for id in range(400)))
    monkeypatch.setattr(create, "_CHUNK_RECORDS", 50)
    with open_dimension(load_config(original.path)) as backend:
        create.create_backup(backend, archive)
    monkeypatch.setattr(restore, "_COMMIT_BYTES", 1)
    commit, commit_count = EmbeddedTransaction.commit, 0

    def commit_and_die(transaction):
        nonlocal commit_count
        commit(transaction)
        commit_count += 1
        if commit_count == commit_number:
            raise KilledError

    monkeypatch.setattr(EmbeddedTransaction, "commit", commit_and_die)
    with pytest.raises(KilledError):
        restore_backup(load_config(copy.path), archive)
    assert "is unfinished" in copy.load(make_row(1, "B", 2), code=2).stderr
    copy.configure(shards=3)
    assert "another archive or shard count" in copy.run("restore", archive, code=2).stderr
    copy.configure(shards=2)
    copy.run("restore", archive)
    assert index_rows(copy.export()) == index_rows(original.export())
    copy.load({"op": "T", "at": make_timestamp(3)})
    assert {end for _, _, _, end in summarize_history(copy.export())} == {3}


def test_restore_retries_after_outage(make_project, archive, monkeypatch):
    original, copy = make_project(), make_project()
    original.load(make_row(1, "A", 1))
    original.run("backup", archive)

    def fail_once(*_):
        monkeypatch.undo()
        raise OutageError("A transaction was aborted.")

    monkeypatch.setattr(EmbeddedTransaction, "write_state", fail_once)
    restore_backup(load_config(copy.path), archive)
    assert copy.export() == original.export()


def test_backup_of_killed_truncate_finishes_it_in_a_copy(make_project, archive, monkeypatch, command):
    original, copy = make_project(), make_project(shards=2)
    original.load(*(make_row(id, "A", 1) for id in range(20)))
    events = original.write_input([{"op": "T", "at": make_timestamp(2)}, make_row(1, "B", 3)])
    process_pending = EmbeddedTransaction._process_pending

    def die_if_busy(transaction):
        if any(shard.is_busy for shard in transaction.open_shards()):
            raise KilledError
        process_pending(transaction)

    monkeypatch.setattr(EmbeddedTransaction, "_process_pending", die_if_busy)
    with pytest.raises(KilledError):
        command("load", original.path, events)
    original.run("backup", archive)
    assert len(original.messages("changes")) == 20
    copy.run("restore", archive)
    copy.run("load", events)  # It continues after the rows that the backup includes.
    assert copy.messages("changes") == []
    assert copy.messages("statistics")[-1]["source_rows"] == 0
    assert index_rows(copy.export()) == index_rows(original.export())


def test_backup_of_halted_dimension_is_refused(make_project, archive):
    project = make_project(columns={"id": {"type": "int"}, "city": {"scd": 0, "on_change": "halt"}})
    project.load(make_row(1, "A", 1), make_row(1, "B", 2), code=3)
    assert "behind a halt" in project.run("backup", archive, code=3).stderr
    assert not archive.exists()


def test_restore_into_existing_dimension_or_unfit_config_is_refused(make_project, archive):
    original = make_project()
    original.load(make_row(1, "A", 1))
    original.run("backup", archive)
    assert "is not an scd-stream backup" in original.run("backup", original.path, code=2).stderr
    assert "exists already" in original.run("restore", archive, code=2).stderr
    copy = make_project(business_key=["city"])
    assert "business_key" in copy.run("restore", archive, code=2).stderr
    assert list(copy.directory.iterdir()) == [copy.path]

    copy.configure(business_key=["id"], columns=DEFAULTS["columns"] | {"zip": {}})
    assert "columns.zip. Run `scd-stream migrate`" in copy.run("restore", archive).stderr
    copy.run("migrate")
    assert copy.export() == [row | {"zip": None} for row in original.export()]


def test_backup_of_format_1_state_restores(make_project, archive):
    original = make_project(**scenarios.EMBEDDED_SETTINGS)
    with tarfile.open(scenarios.GOLDEN_DIRECTORY / "format-1" / "embedded.tar.xz") as golden:
        golden.extractall(original.directory)
    original.run("backup", archive)
    copy = make_project(**scenarios.EMBEDDED_SETTINGS | {"name": "copy", "shards": 5})
    copy.run("restore", archive)
    rows = original.export()
    assert rows and index_rows(copy.export()) == index_rows(rows)
    for project in (original, copy):
        project.load(make_row(1, "Late", 0.5), {"op": "T", "at": make_timestamp(5000)})
    assert_same_history(copy.export(), original.export(), rows)


def test_new_subscriber_of_restored_dimension_must_read_rows_first(make_project, archive):
    original, copy = make_project(), make_project()
    original.load(make_row(1, "A", 1))
    original.run("backup", archive)
    copy.run("restore", archive)
    with subscribe(copy.path, "reader") as subscription:
        with pytest.raises(PositionLost):
            list(subscription)
        assert list(subscription.rows()) == original.export()
        subscription.commit()
    copy.load(make_row(2, "B", 2))
    with subscribe(copy.path, "reader") as subscription:
        assert [change.messages[0].row["id"] for change in subscription] == [2]
