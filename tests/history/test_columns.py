"""Column options, dates and flags, as small tables: events in, rows out."""

import pytest

from scd_stream.errors import GuardError
from tests.support import make_row, make_timestamp, summarize_history

ID = {"id": {"type": "int"}}


def get_outputs(messages):
    return [message["_output"] for message in messages]


def test_change_of_each_kind_goes_to_its_output(simulate):
    dimension = simulate(columns=ID | {"city": {}, "name": {"scd": 1}, "phone": {"scd": 1, "overwrite": "current"}})
    assert get_outputs(dimension.load([make_row(1, "A", 10, name="x", phone="p")])) == ["new"]
    assert dimension.load([make_row(1, "A", 15, name="x", phone="p")]) == []
    expired, new = dimension.load([make_row(1, "B", 20, name="y", phone="q")])
    assert [(m["_output"], m["name"], m["phone"], m["_changed"], m["_last"]) for m in (expired, new)] == [
        ("expired_scd2", "y", "p", ["name"], False),
        ("new_scd2", "y", "q", ["city", "name", "phone"], True),
    ]
    assert get_outputs(dimension.load([make_row(1, "B", 30, name="z", phone="q")])) == ["updated_scd1"] * 2
    assert get_outputs(dimension.load([make_row(1, "B", 35, name="z", phone="r")])) == ["updated_scd1"]
    assert get_outputs(dimension.load([make_row(1, None, 40, op="D")])) == ["deleted"]
    assert get_outputs(dimension.load([make_row(1, "B", 50, name="z", phone="r")])) == ["new"]
    assert get_outputs(dimension.load([make_row(1, "C", 50, name="z", phone="r")])) == ["corrected"]


def test_row_eliminated_by_repair_keeps_key_and_can_be_restored(simulate):
    dimension = simulate()
    *_, second = dimension.load([make_row(1, "A", 10), make_row(1, "B", 20)])
    emptied, reopened = dimension.load([make_row(1, "A", 20)])
    assert (emptied["surrogate_key"], emptied["valid_to"], emptied["is_current"]) == (
        second["surrogate_key"],
        make_timestamp(20),
        False,
    )
    assert (reopened["city"], reopened["is_current"]) == ("A", True)
    assert dimension.load([make_row(1, "B", 20)])[-1]["surrogate_key"] == second["surrogate_key"]


@pytest.mark.parametrize(
    ("action", "cities", "invalid"), [("ignore", "AB", 0), ("report", "AB", 1), ("reject", "A", 1)]
)
def test_type_0_change_follows_on_change(simulate, action, cities, invalid):
    dimension = simulate(columns=ID | {"city": {}, "code": {"scd": 0, "on_change": action}})
    events = [make_row(1, "A", 10, code=None), make_row(1, "A", 15, code="c"), make_row(1, "B", 20, code="x")]
    dimension.load(events)
    assert [(r["city"], r["code"]) for r in dimension.rows()] == [(city, "c") for city in cities]
    assert [(m["_reason"], m["column"], m["offset"]) for m in dimension.messages("invalid")] == [
        ("type_0_changed", "code", 3)
    ] * invalid


def test_halted_shard_queues_events_until_released(make_project):
    columns = ID | {"city": {}, "code": {"scd": 0, "on_change": "halt"}}
    project = make_project(columns=columns)
    done = project.load(
        make_row(1, "A", 10, code="c"), make_row(1, "B", 20, code="secret"), make_row(1, "C", 30, code="c"), code=3
    )
    assert "columns.code.on_change" in done.stderr
    assert "secret" not in done.stderr
    assert summarize_history(project.export()) == [(1, "A", 10, None)]
    project.configure(columns=columns | {"code": {"scd": 0, "on_change": "reject"}})
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 10, 30), (1, "C", 30, None)]
    assert len(project.messages("invalid")) == 1


def test_business_key_equal_after_normalization_is_one_member(simulate):
    dimension = simulate(columns={"id": {"ignore_case": True, "trim": True}, "city": {}})
    dimension.load([make_row("ab", "A", 10), make_row(" AB", "B", 20), make_row("a b", "A", 10)])
    assert summarize_history(dimension.rows()) == [("a b", "A", 10, None), ("ab", "A", 10, 20), ("ab", "B", 20, None)]


def test_day_granularity_follows_timezone_across_dst_change(simulate):
    bounds = {"granularity": "day", "timezone": "Europe/Zurich", "end": "inclusive", "open_end": "9999-12-31"}
    dimension = simulate(history=bounds, table={"current_values": ["Y", "N"], "is_inferred": False})
    times = {"A": "2024-03-01T23:30:00Z", "B": "2024-04-01T08:00:00Z", "C": "2024-04-01T21:59:00Z"}
    dimension.load([{"id": 1, "city": city, "at": time} for city, time in times.items()])
    assert [list(r.values())[2:] for r in dimension.rows()] == [
        ["A", "2024-03-01T23:00:00Z", "2024-03-30T23:00:00Z", "N"],
        ["C", "2024-03-31T22:00:00Z", "9999-12-31T00:00:00Z", "Y"],
    ]


def test_audit_columns_hold_observation_times(simulate):
    roles = ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")
    dimension = simulate(columns=ID | {"city": {}, "name": {"scd": 1}}, table={role: role for role in roles})
    dimension.load([make_row(1, "A", 10, name="x"), make_row(1, "B", 20, name="x"), make_row(1, "B", 30, name="y")])
    dimension.load([make_row(1, None, 40, op="D"), make_row(1, "B", 50, name="y")])
    assert [[r[role] for role in roles] for r in dimension.rows()] == [
        [1, make_timestamp(10), make_timestamp(30), make_timestamp(30), make_timestamp(20), "new"],
        [2, make_timestamp(20), make_timestamp(40), make_timestamp(30), make_timestamp(40), "changed: city"],
        [3, make_timestamp(50), make_timestamp(50), None, make_timestamp(50), "returned"],
    ]


def test_partial_update_beyond_64th_column_keeps_other_values(simulate):
    names = [f"c{n}" for n in range(80)]
    columns = (
        ID | {name: {"on_missing": "keep"} for name in names} | {"was": {"scd": 3, "from": "c79", "on_missing": "keep"}}
    )
    dimension = simulate(columns=columns)
    dimension.load(
        [
            {"id": 1, "at": make_timestamp(10)} | dict.fromkeys(names, "A"),
            {"id": 1, "at": make_timestamp(30), "c0": "B"},
        ]
    )
    dimension.load([{"id": 1, "at": make_timestamp(20), "c79": "C"}])
    assert summarize_history(dimension.rows(), "c0", "c79", "was") == [
        (1, "A", "A", "A", 10, 20),
        (1, "A", "C", "A", 20, 30),
        (1, "B", "C", "A", 30, None),
    ]


def test_outputs_can_be_disabled_projected_or_share_a_topic(simulate):
    routes = {"new_scd2": "new", "deleted": "dim.expired_scd2", "expired_scd2": {"columns": ["valid_to"]}}
    dimension = simulate(outputs=routes | {"unchanged": True, "audit": False})
    dimension.load([make_row(1, "A", 10), make_row(1, "A", 15), make_row(1, "B", 20), make_row(1, None, 30, op="D")])
    assert get_outputs(dimension.messages("new")) == ["new", "new_scd2"]
    expired, deleted = dimension.messages("expired_scd2")
    assert [name for name in expired if name[0] != "_"] == ["surrogate_key", "valid_to"]
    assert (deleted["_output"], deleted["city"]) == ("deleted", "B")
    [unchanged] = dimension.messages("unchanged")
    assert (unchanged["city"], unchanged.get("_seq")) == ("A", None)
    assert dimension.messages("audit") == []


def test_load_with_mostly_invalid_input_stops_at_max_invalid(simulate):
    dimension = simulate()
    with pytest.raises(GuardError, match="Every row"):
        dimension.load([make_row("x", "A", 1)])
    dimension.load([make_row("x" if n % 2 else n, "A", 1) for n in range(3000)])
    with pytest.raises(GuardError, match="501 of the last"):
        dimension.load([make_row(1, "A", 1)] * 2000 + [make_row("x", "A", 1)] * 600)
    assert len(dimension.messages("invalid")) == 1 + 1500 + 501


def test_nan_quoted_or_unquoted_equals_nan_and_is_not_text(make_project):
    project = make_project(columns=ID | {"city": {}, "size": {"type": "float"}})
    nan, infinity = float("nan"), float("inf")
    sizes = [nan, "NaN", nan, -infinity]
    project.load(
        *(make_row(1, "a NaN b", hour, size=size) for hour, size in enumerate(sizes)), make_row(2, nan, 1, size=1)
    )
    assert summarize_history(project.export(), "city", "size") == [
        (1, "a NaN b", "NaN", 0, 3),
        (1, "a NaN b", "-Infinity", 3, None),
    ]
    assert [message["column"] for message in project.messages("invalid")] == ["city"]


@pytest.mark.parametrize("instant", ["BT", "TB", "BTC", "BBC", "BCB", "TBTC"])
def test_ties_resent_or_replayed_keep_final_row(simulate, instant):
    dimension = simulate()
    events = [
        make_row(1, "A", 1),
        *(make_row(None, None, 9, op="T") if tie == "T" else make_row(1, tie, 9) for tie in instant),
    ]
    rows = [(1, "A", 1, 9)] + [(1, instant[-1], 9, None)] * (instant[-1] != "T")
    for _ in range(2):
        dimension.load(events)
        assert summarize_history(dimension.rows()) == rows
        assert dimension.replay(events) == []
