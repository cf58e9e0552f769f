"""Files that hold row values are private to the user, whatever the caller's umask."""

import os
import stat

import pytest

from scd_stream.state.rocksdb_store import RocksDBStore
from tests.support import make_row


@pytest.fixture(autouse=True)
def set_default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("engine", ["sqlite", "duckdb"])
def test_state_outputs_exports_and_targets_are_private(make_project, engine):
    project = make_project(target={"url": f"{engine}:///warehouse.db", "table": "dim"})
    events = project.write_input([make_row(1, "Oslo", 1)])
    project.run("load", events)
    project.run("export", "--output", "rows.csv")
    project.run("apply")
    created = set(project.directory.rglob("*")) - {project.path, events}
    assert {"warehouse.db", "rows.csv", "changes.jsonl", "CURRENT"} <= {path.name for path in created}
    assert [path for path in created if get_mode(path) & 0o077] == []


def test_export_keeps_the_mode_of_the_file_that_it_replaces(make_project):
    project = make_project()
    project.load(make_row(1, "Oslo", 1))
    path = project.write_input("", "rows.csv")
    project.run("export", "--output", path)
    assert "Oslo" in path.read_text() and get_mode(path) == 0o644


def test_schemas_follow_the_callers_umask(make_project):
    project = make_project()
    project.run("schema", "postgres.sql", "--dir", "schemas")
    assert get_mode(project.directory / "schemas" / "postgres.sql") == 0o644


def test_state_directory_created_by_the_library_is_private(tmp_path):
    RocksDBStore(tmp_path / "state").close()
    assert get_mode(tmp_path / "state") == 0o700
