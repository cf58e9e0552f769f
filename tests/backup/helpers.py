"""A dimension with each kind of stored record, and the comparisons that the backup tests share."""

import sqlite3
from contextlib import closing

from scd_stream.config import load_config
from scd_stream.jobs.session import open_dimension
from tests.support import make_row, make_timestamp, summarize_history

SETTINGS = {
    "shards": 12,
    "special": [{"surrogate_key": -1, "values": {"id": -1}}],
    "facts": {"orders": {"key": {"id": "customer"}, "time": "at"}},
}
LONG_VALUE = "x" * 300_000


def fill_dimension(project):
    """Has pages, a split value, a delete, a truncate, a snapshot and an inferred member."""
    project.load(
        make_row(99, "Gone", 1),
        {"op": "T", "at": make_timestamp(2)},
        *(make_row(id, "A", 10) for id in range(1, 41)),
        *(make_row(1, f"city {step}", 11 + step / 16) for step in range(120)),
        *(make_row(2, LONG_VALUE + suffix, hour) for hour, suffix in ((12, "a"), (13, "b"), (14, "c"))),
        make_row(3, "A", 15, op="D"),
    )
    project.snapshot(30, [{"id": id, "city": "A"} for id in range(1, 39)], "--force")
    project.run("resolve", "orders", project.write_input([{"customer": 70, "at": make_timestamp(31)}]))


def send_late_input(project):
    """Repairs a page, a member that a snapshot ends and one that a truncate ends, and adds an older snapshot."""
    project.load(
        make_row(1, "Late", 11.01), make_row(5, "Late", 20), make_row(98, "Late", 0), make_row(70, "Real", 29.5)
    )
    project.snapshot(25, [{"id": id, "city": "Old" if id == 7 else "A"} for id in range(1, 36)], "--force")


def index_rows(rows):
    by_key = {row["surrogate_key"]: row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


def assert_same_history(restored_rows, original_rows, backed_up_rows):
    """Rows from before the backup have equal keys, and later rows share none."""
    assert summarize_history(restored_rows) == summarize_history(original_rows)
    restored, original, backed_up = map(index_rows, (restored_rows, original_rows, backed_up_rows))
    assert restored.keys() & original.keys() == original.keys() & backed_up.keys()
    assert all(restored[key] == original[key] for key in restored.keys() & original.keys())


def sum_totals(project):
    with open_dimension(load_config(project.path)) as backend, backend.open_state_reader() as state_reader:
        totals = [metadata.totals for metadata in state_reader.shard_metadata.values()]
    names = "member_count", "row_count", "current_count", "inferred_count"
    return {name: sum(getattr(shard_totals, name) for shard_totals in totals) for name in names}


def build_target(directory):
    return {"url": f"sqlite:///{directory}/target.db", "table": "dim"}


def execute_sql(directory, *statements):
    with closing(sqlite3.connect(directory / "target.db", autocommit=True)) as database:
        return [database.execute(statement).fetchall() for statement in statements][-1]


def forbid_row_changes(directory):
    """Make any update or delete of the target's rows fail."""
    for action in ("UPDATE", "DELETE"):
        execute_sql(
            directory, f"CREATE TRIGGER no_{action} BEFORE {action} ON dim BEGIN SELECT raise(ABORT, 'rewritten'); END"
        )
