"""A schema change applies to later input, and never creates versions by itself."""

import pytest

from scd_stream.errors import UsageError
from tests.history.test_any_order import check_outputs
from tests.history.test_log_order import DEBEZIUM, event
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history

ID = {"id": {"type": "int"}}


def make_log_event(id, city, hour):
    return event("u", hour, hour, city, id)


def migrate_with(dimension, **settings):
    return dimension.migrate(DEFAULTS | {"name": "dim"} | settings)


@pytest.mark.parametrize("quiet_events", [0, 200])
def test_added_column_is_filled_in_place_and_versioned_by_replay(simulate, quiet_events):
    dimension = simulate()
    events = [
        make_row(1, "A", 10, tier="lead"),
        *(make_row(1, "A", 20 + n / 100, tier="gold") for n in range(quiet_events + 1)),
    ]
    [first] = dimension.load(events)
    assert migrate_with(dimension, columns=ID | {"city": {}, "tier": {}}) == []
    [filled] = dimension.load([make_row(1, "A", 25), make_row(1, "A", 30, tier="gold")])
    assert (filled["_output"], filled["tier"]) == ("updated_scd1", "gold")
    dimension.replay(events)
    assert summarize_history(dimension.rows(), "tier") == [(1, "lead", 10, 20), (1, "gold", 20, None)]
    assert dimension.rows()[0]["surrogate_key"] == first["surrogate_key"]
    assert dimension.replay(events) == []


def test_type_2_to_1_migration_preserves_closed_rows(simulate):
    dimension = simulate()
    dimension.load([make_row(1, "A", 10), make_row(1, "B", 20)])
    migrate_with(dimension, columns=ID | {"city": {"scd": 1}})
    dimension.load([make_row(1, "D", 40), make_row(1, "C", 30)])
    assert summarize_history(dimension.rows()) == [(1, "A", 10, 20), (1, "D", 20, None)]


def test_type_1_to_2_migration_does_not_version_old_overwrites(simulate):
    dimension = simulate(columns=ID | {"city": {"scd": 1}})
    dimension.load([make_row(1, "A", 10), make_row(1, "B", 20)])
    migrate_with(dimension)
    dimension.load([make_row(1, "D", 40), make_row(1, "C", 30)])
    assert summarize_history(dimension.rows()) == [(1, "B", 10, 30), (1, "C", 30, 40), (1, "D", 40, None)]


def test_snapshot_without_other_changes_fills_added_column(simulate):
    dimension = simulate()
    dimension.snapshot([{"id": 1, "city": "A"}], make_timestamp(10))
    dimension.snapshot([{"id": 1, "city": "A"}], make_timestamp(20))
    migrate_with(dimension, columns=ID | {"city": {}, "tier": {}})
    dimension.snapshot([{"id": 1, "city": "A", "tier": None}], make_timestamp(30))
    dimension.snapshot([{"id": 1, "city": "A", "tier": "gold"}], make_timestamp(40))
    dimension.load([make_row(1, "B", 15)])
    assert [line[1:] for line in summarize_history(dimension.rows(), "city", "tier")] == [
        ("A", None, 10, 15),
        ("B", None, 15, 20),
        ("A", None, 20, 40),
        ("A", "gold", 40, None),
    ]


def test_migration_of_row_format_or_type_republishes_every_row(simulate):
    dimension = simulate(columns=ID | {"size": {"type": "int"}, "old": {}})
    dimension.load([{"id": 1, "size": n, "old": "x", "at": make_timestamp(n)} for n in range(100)])
    keys = [r["surrogate_key"] for r in dimension.rows()]
    messages = migrate_with(dimension, columns=ID | {"size": {"type": "decimal"}}, table={"version": "n"})
    assert [(m["surrogate_key"], m["size"], m["n"]) for m in messages] == [
        (k, str(n), n + 1) for n, k in enumerate(keys)
    ]
    assert dimension.load([{"id": 1, "size": "99.0", "at": make_timestamp(200)}]) == []
    check_outputs(dimension)


@pytest.mark.parametrize(
    "settings",
    [
        {"shards": 4},
        {"business_key": ["city"]},
        {"columns": {"id": {"type": "string"}, "city": {}}},
        {"columns": ID | {"city": {"type": "int"}}},
    ],
)
def test_incompatible_schema_change_is_refused(simulate, settings):
    dimension = simulate()
    dimension.load([make_row(1, "A", 10)])
    with pytest.raises(UsageError, match="Set it back"):
        migrate_with(dimension, **settings)


def test_schema_of_empty_dimension_can_change_freely(make_project):
    project = make_project()
    project.load(make_row("x", "A", 10), code=3)
    project.configure(columns={"id": {}, "city": {}})
    project.load(make_row("x", "A", 10))
    assert summarize_history(project.export_checked_rows()) == [("x", "A", 10, None)]


def test_repair_window_rejects_older_events_and_keeps_history(simulate):
    dimension = simulate(history={"repair_window": "10h"})
    dimension.load([make_row(1, "AB"[hour // 100 % 2], hour) for hour in range(400)])
    dimension.load([make_row(1, "X", 150.5), make_row(1, "X", 395.5), make_row(1, "B", 398)])
    assert [(m["_reason"], m["offset"]) for m in dimension.messages("invalid")] == [("too_late", 1)]
    assert [line[1:] for line in summarize_history(dimension.rows())] == [
        ("A", 0, 100),
        ("B", 100, 200),
        ("A", 200, 300),
        ("B", 300, 395.5),
        ("X", 395.5, 396),
        ("B", 396, None),
    ]


@pytest.mark.parametrize(
    ("source", "make"), [(DEFAULTS["source"], make_row), (DEBEZIUM, make_log_event)], ids=["rows", "log"]
)
def test_resent_or_late_event_after_type_2_to_1_preserves_closed_rows(simulate, source, make):
    dimension = simulate(source=source)
    dimension.load([make(1, "A", 10), make(1, "B", 20)])
    migrate_with(dimension, source=source, columns=ID | {"city": {"scd": 1}})
    assert dimension.load([make(1, "A", 10), make(1, "B", 20), make(1, "X", 15), make(1, "X", 15)]) == []


def test_replay_updates_events_stored_twice(simulate):
    dimension = simulate()
    events = [make_row(1, "A", 10, tier="lead"), make_row(1, "B", 10, tier="lead"), make_row(1, "B", 20, tier="gold")]
    dimension.load(events * 2)
    migrate_with(dimension, columns=ID | {"city": {}, "tier": {}})
    dimension.replay(events)
    assert summarize_history(dimension.rows(), "city", "tier") == [(1, "B", "lead", 10, 20), (1, "B", "gold", 20, None)]
