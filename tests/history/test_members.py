"""Special and inferred members, and the keys that facts get."""

import pytest

from scd_stream.engine import state_reader
from scd_stream.errors import UsageError
from scd_stream.model.observation import DELETE, FACT, UPSERT, Observation
from scd_stream.model.shard_records import EventBatch, FactBatch
from scd_stream.schema.versions import build_schema
from tests.history.test_any_order import check_outputs
from tests.history.test_growth import MeasuredShard
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history

ORDERS = {"key": {"id": "customer"}, "time": "at"}
UNKNOWN = {"surrogate_key": -1, "values": {"id": -1, "city": "Unknown"}}


def keys(dimension, *facts):
    keyed = dimension.resolve(
        "orders", [{"customer": customer, "at": make_timestamp(hour)} for customer, hour in facts]
    )
    return [fact["surrogate_key"] for fact in keyed]


@pytest.mark.parametrize(
    ("before", "after", "rows"),
    [
        ([], [], [("?", 5, None)]),
        ([], [make_row(7, "A", 10)], [("A", 5, None)]),
        ([], [make_row(7, "A", 2)], [("A", 2, None)]),
        ([], [make_row(7, "B", 10), make_row(7, "A", 8)], [("A", 5, 10), ("B", 10, None)]),
        ([], [make_row(7, None, 9, op="D")], [("?", 5, 9)]),
        ([], [make_row(None, None, 9, op="T")], [("?", 5, None)]),
        ([make_row(7, None, 9, op="D")], [], [("?", 5, 9)]),
        ([make_row(7, None, 3, op="D")], [make_row(7, "A", 1)], [("A", 1, 3)]),
        ([make_row(None, None, 9, op="T")], [make_row(7, "A", 6)], [("A", 5, 9)]),
    ],
)
def test_inferred_row_is_filled_in_place(simulate, before, after, rows):
    dimension = simulate(columns=DEFAULTS["columns"] | {"city": {"inferred": "?"}}, facts={"orders": ORDERS})
    dimension.load(before)
    first, second = keys(dimension, (7, 5), (7, 6))
    dimension.load(after)
    assert [line[1:] for line in summarize_history(dimension.rows())] == rows
    assert first == second == dimension.rows()[0]["surrogate_key"]
    assert [r["is_inferred"] for r in dimension.rows()] == [city == "?" for city, *_ in rows]
    check_outputs(dimension)


def test_fact_for_removed_member_infers_new_row(simulate):
    dimension = simulate(facts={"orders": ORDERS}, history={"on_delete": "remove"})
    dimension.load([make_row(7, "A", 10), make_row(7, None, 20, op="D")])
    [key] = keys(dimension, (7, 15))
    dimension.load([make_row(7, "B", 12), make_row(7, "C", 30)])
    assert [(r["surrogate_key"], r["city"]) for r in dimension.rows()] == [(key, "C")]
    check_outputs(dimension)


def test_fact_on_long_history_gets_row_of_its_time(simulate):
    dimension = simulate(facts={"orders": ORDERS})
    dimension.load([make_row(1, f"city {n}", 10 + 2 * n) for n in range(500)] + [make_row(1, None, 2000, op="D")])
    issued = [r["surrogate_key"] for r in dimension.rows()]
    hours = [0, *range(10, 1010), 3000]
    assert keys(dimension, *((1, hour) for hour in hours)) == [
        issued[min(max(hour - 10, 0) // 2, 499)] for hour in hours
    ]


@pytest.mark.parametrize("cache_size", [0, 1 << 20])
def test_resolve_with_any_cache_size_gives_same_keys_and_counts(simulate, monkeypatch, cache_size):
    monkeypatch.setattr(state_reader, "_CACHE_BYTES", cache_size)
    dimension = simulate(facts={"orders": ORDERS})
    a, b, c = (
        dimension.load([make_row(1, city, hour)])[-1]["surrogate_key"]
        for city, hour in (("A", 10), ("B", 20), ("C", 30))
    )
    dimension.load([make_row(1, "A", 20)])  # B is left empty.
    results = keys(dimension, *[(1, 5), (1, 20), (1, 30), (2, 5), (None, 5)] * 2000)
    assert results == [a, a, c, results[3], None] * 2000
    assert results[3] not in (a, b, c, None)
    assert dimension.messages("statistics")[-1]["outcomes"] == {"keyed": 7999, "inferred": 1, "unknown": 2000}


def test_fact_after_removal_does_not_use_cached_key(tmp_path):
    def events(kind, time, *values):
        return EventBatch("", [Observation(b"\1", kind, time, values)])

    def facts():
        return FactBatch("", [Observation(b"\1", FACT, 5, (1, None))])

    shard = MeasuredShard(tmp_path, history={"on_delete": "remove"})
    shard.process_records(events(UPSERT, 1, 1, "A"), facts(), events(DELETE, 2), facts())
    assert len(list(state_reader.StateReader(shard.database, [build_schema(shard.config)]).iter_rows())) == 1


def test_fact_with_null_or_unknown_key_gets_special_member(simulate):
    dimension = simulate(special=[UNKNOWN], facts={"orders": ORDERS | {"unknown": -1, "infer": False}})
    assert keys(dimension, (None, 5), (7, 5)) == [-1, -1]
    assert len(dimension.rows()) == 1
    assert keys(simulate(facts={"orders": ORDERS}), (None, 5)) == [None]


def test_special_member_after_config_edit_keeps_key_and_updates_values(make_project):
    project = make_project(shards=1)
    members = project.write_input("surrogate_key,id,city\n2,0,None yet\n", "special.csv")
    project.configure(special=[UNKNOWN, {"file": members.name}])
    project.load(make_row(-1, "A", 10), make_row(5, "A", 10), make_row(6, "A", 10), make_row(None, None, 20, op="T"))
    assert [message["_reason"] for message in project.messages("invalid")] == ["special_member"]
    project.configure(special=[{"surrogate_key": -1, "values": {"id": -1, "city": "n/a"}}])
    assert sorted((r["surrogate_key"], r["city"], r["is_current"]) for r in project.export_checked_rows()) == [
        (-1, "n/a", True),
        (1, "A", False),
        (2, "None yet", True),
        (3, "A", False),
    ]


@pytest.mark.parametrize(("key", "id", "expected_message"), [(1, -5, "surrogate key 1"), (-5, 7, "business key")])
def test_special_member_conflicting_with_existing_row_is_rejected(simulate, key, id, expected_message):
    dimension = simulate(shards=1)
    dimension.load([make_row(7, "A", 10)])
    with pytest.raises(UsageError, match=expected_message):
        dimension.migrate(
            DEFAULTS | {"name": "dim", "shards": 1, "special": [{"surrogate_key": key, "values": {"id": id}}]}
        )
