"""A restored dimension issues no published key, and its `apply` takes the predecessor's table over."""

import duckdb
import pytest

from scd_stream.backup.next_key import compute_clock_key
from scd_stream.sinks.base import MAX_SURROGATE_KEY
from scd_stream.sinks.sql.key_range import find_max_key
from tests.backup.helpers import build_target, execute_sql, forbid_row_changes, index_rows
from tests.support import DEFAULTS, make_row

NOW = 1_800_000_000_000_000
SECOND = 1_000_000


def load_new_members(project, ids):
    """Return the keys that they get."""
    project.load(*(make_row(id, "A", 1) for id in ids))
    return {row["surrogate_key"] for row in project.export() if row["id"] in ids}


def test_restores_of_one_old_backup_issue_no_published_key(make_project, tmp_path):
    project = make_project()
    published_keys = load_new_members(project, range(10))
    project.run("backup", tmp_path / "old.backup")
    for first_id in (100, 200, 300):
        keys = load_new_members(project, range(first_id, first_id + 50))
        assert not keys & published_keys
        published_keys |= keys
        project.run("drop", "--yes")
        project.run("restore", tmp_path / "old.backup")
    assert max(published_keys) < 2**53


@pytest.mark.parametrize("unused_key", [-(2**62), 1, 32_774_399_000_000, 10**15, 2**62])
def test_clock_key_exceeds_a_million_keys_a_second_since_the_backup(unused_key):
    keys = [compute_clock_key(unused_key, NOW, NOW + seconds * SECOND) for seconds in (0, 1, 3600)]
    assert unused_key <= keys[0] < unused_key + 10**15
    assert [key - keys[0] for key in keys] == [0, 10**6, 3600 * 10**6]


@pytest.mark.parametrize(
    ("engine", "sql_type", "expected"),
    [
        ("postgres", "integer", 2**31 - 1),
        ("postgres", "numeric(10,0)", 10**10 - 1),
        ("postgres", "numeric", MAX_SURROGATE_KEY),
        ("postgres", "character varying(8)", 10**8 - 1),
        ("mysql", "int(10) unsigned", 2**32 - 1),
        ("mysql", "bigint", MAX_SURROGATE_KEY),
        ("mssql", "smallint", 2**15 - 1),
        ("mssql", "decimal(38,0)", MAX_SURROGATE_KEY),
        ("sqlite", "integer", MAX_SURROGATE_KEY),
    ],
)
def test_find_max_key_by_sql_type(engine, sql_type, expected):
    assert find_max_key(engine, sql_type) == expected


def test_restore_with_narrow_key_column_stays_within_it(make_project, tmp_path):
    archive, target = tmp_path / "dim.backup", {"url": f"duckdb:///{tmp_path}/target.duckdb", "table": "dim"}
    with duckdb.connect(tmp_path / "target.duckdb") as database:
        for table, key_type in (("dim", "integer"), ("tiny", "smallint")):
            database.execute(
                f"CREATE TABLE {table} (surrogate_key {key_type}, id bigint, city text, valid_from timestamptz, "
                "valid_to timestamptz, is_current boolean)"
            )
    original = make_project(target=target)
    keys = load_new_members(original, range(5))
    original.run("backup", archive)
    for first_id in (100, 200):
        copy = make_project(target=target)
        assert "only up to 2,147,483,647" in copy.run("restore", archive).stderr
        new_keys = load_new_members(copy, range(first_id, first_id + 5))
        assert max(keys) + 10**8 < min(new_keys) < 2**30
        keys = new_keys
        copy.run("verify", "--mend")

    copy = make_project(target=target | {"table": "tiny"})
    assert "pass --next-key" in copy.run("restore", archive, code=3).stderr
    assert "first unused" in copy.run("restore", archive, "--next-key", 2, code=2).stderr
    copy.run("restore", archive, "--next-key", 1000)
    assert load_new_members(copy, [9]) < {1000, 1001, 1002}


def test_apply_takes_table_over_without_rewriting_it(make_project, tmp_path):
    archive, target = tmp_path / "dim.backup", build_target(tmp_path)
    original = make_project(target=target)
    load_new_members(original, range(10))
    original.run("apply")
    load_new_members(original, [10])  # The table is behind the backup.
    original.run("backup", archive)
    forbid_row_changes(tmp_path)
    first, second = (make_project(target=target, shards=shards) for shards in (30, 2))
    for copy in (first, second):
        copy.run("restore", archive)
        copy.run("check")
        copy.run("apply")
        copy.run("verify")
    load_new_members(second, [11])
    second.run("apply")
    assert execute_sql(tmp_path, "SELECT surrogate_key FROM dim ORDER BY 1") == sorted(zip(index_rows(second.export())))
    for predecessor in (original, first):
        assert "written by another dimension" in predecessor.run("apply", code=3).stderr


@pytest.mark.parametrize("later_event", [make_row(2, "A", 2), make_row(1, "B", 2)], ids=["new key", "overwrite"])
def test_apply_of_older_backup_keeps_newer_table(make_project, tmp_path, later_event):
    settings = {"target": build_target(tmp_path), "columns": DEFAULTS["columns"] | {"city": {"scd": 1}}}
    original, copy = make_project(**settings), make_project(**settings)
    original.load(make_row(1, "A", 1))
    original.run("backup", tmp_path / "old.backup")
    original.load(later_event)
    original.run("apply")
    table = execute_sql(tmp_path, "SELECT * FROM dim")
    copy.run("restore", tmp_path / "old.backup")
    assert "has changes from after the backup: 1 of" in copy.run("apply", code=3).stderr
    assert execute_sql(tmp_path, "SELECT * FROM dim") == table
    copy.load(later_event)
    copy.run("verify", "--mend")
    copy.run("apply")
    copy.run("verify")
