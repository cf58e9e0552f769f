"""Key shifts in flattened events, with an unchanged `source.time`, and split between batches."""

import random

import pytest

from tests.history.source_table import build_event, build_events, build_source, draw_transactions
from tests.history.test_any_order import check_outputs
from tests.history.test_log_order import DEBEZIUM, millis
from tests.history.test_row_events import DATED, select_seeds
from tests.support import summarize_history


def get_current_table(dimension):
    return {row["id"]: {"city": row["city"]} for row in dimension.rows() if row["is_current"]}


def add_update_times(transactions):
    """Set `at` as an application does: on an insert and on a change of `city`, but not on a change of the key."""
    times = {}
    for transaction in transactions:
        for statement in transaction.statements:
            for index, (before, after) in enumerate(statement):
                serial = (before or after)["serial"]
                old_image = before and before | {"at": times[serial]}
                if after and (not before or before["id"] == after["id"]):
                    times[serial] = millis(transaction.hour - 1)
                statement[index] = old_image, after and after | {"at": times[serial]}
    return transactions


def flatten_event(event):
    metadata = {"__op": event["op"], "__source_ts_ms": event["source"]["ts_ms"]}
    return (event["after"] or event["before"]) | metadata | {"__lsn": event["source"]["lsn"]}


@pytest.mark.parametrize("seed", select_seeds(16))
def test_key_shift_with_unchanged_time_keeps_every_member(simulate, seed):
    rng = random.Random(seed)
    connector, is_split = ("postgres", "mysql", "oracle", "sql server")[seed % 4], rng.random() < 0.5
    transactions = add_update_times(draw_transactions(rng, 6))
    batches = [build_events(transaction, connector, is_split) for transaction in transactions]
    dimension, shuffled = simulate(source=DATED), simulate(source=DATED)
    for transaction, batch in zip(transactions, batches, strict=True):
        dimension.load(batch)
        assert get_current_table(dimension) == transaction.table
    shuffled.load(event for batch in rng.sample(batches, len(batches)) for event in batch)
    assert summarize_history(shuffled.rows()) == summarize_history(dimension.rows())
    check_outputs(dimension)


def test_insert_dated_before_the_displaced_row_resumes_at_its_delete(simulate):
    dimension = simulate(source=DATED)
    old_row, new_row = {"id": 2, "city": "B", "at": millis(12)}, {"id": 2, "city": "A", "at": millis(10)}
    images = [(12, None, old_row), (20, old_row, None), (30, None, new_row)]
    dimension.load(build_event(before, after, build_source("postgres", hour)) for hour, before, after in images)
    assert summarize_history(dimension.rows()) == [(2, "A", 10, 12), (2, "B", 12, 20), (2, "A", 20, None)]


@pytest.mark.parametrize("has_lsn", [False, True])
@pytest.mark.parametrize("source", [DEBEZIUM, DATED], ids=["commit time", "source time"])
@pytest.mark.parametrize("time_lag", [0, 1])
def test_flattened_key_shift_keeps_every_member(simulate, source, has_lsn, time_lag):
    changes = [("c", 1, "A", 10), ("c", 2, "B", 10), ("d", 1, "A", 20), ("c", 2, "A", 20)]
    changes += [("d", 2, "B", 20), ("c", 3, "B", 20)]
    events = [
        {"id": id, "city": city, "at": millis((10 if op == "d" else hour) - time_lag)}
        | {"__op": op, "__source_ts_ms": millis(hour)}
        | ({"__lsn": index + 1} if has_lsn else {})
        for index, (op, id, city, hour) in enumerate(changes)
    ]
    dimension = simulate(source=source)
    for batch in (events, events[2:]):
        dimension.load(batch)
        assert get_current_table(dimension) == {2: {"city": "A"}, 3: {"city": "B"}}


@pytest.mark.parametrize("source", [DEBEZIUM, DATED], ids=["commit time", "source time"])
def test_resent_flattened_insert_does_not_cancel_the_delete_of_its_row(simulate, source):
    row = {"id": 1, "city": "A", "at": millis(10), "__source_ts_ms": millis(10)}
    dimension = simulate(source=source)
    dimension.load(row | {"__op": op} for op in "ccd")
    assert get_current_table(dimension) == {}


@pytest.mark.parametrize("seed", select_seeds(6))
def test_flattened_transactions_give_the_committed_states(simulate, seed):
    dimension = simulate(source=DEBEZIUM)
    for transaction in draw_transactions(random.Random(seed), 6):
        dimension.load(flatten_event(event) for event in build_events(transaction, "postgres", True))
        assert get_current_table(dimension) == transaction.table


@pytest.mark.parametrize("source", [DEBEZIUM, DATED], ids=["commit time", "source time"])
@pytest.mark.parametrize("batch_end", range(1, 5))
def test_row_that_returns_to_an_occupied_key_is_kept_at_any_batch_boundary(simulate, source, batch_end):
    rows = {city: {"id": 1, "city": city, "at": millis(20)} for city in "AB"}
    images = [(None, rows["A"]), (rows["A"], None), (None, rows["B"]), (None, rows["A"]), (rows["B"], None)]
    events = [build_event(*pair, build_source("oracle without txSeq", 20)) for pair in images]
    dimension = simulate(source=source)
    dimension.load(events[:batch_end])
    dimension.load(events[batch_end:])
    assert summarize_history(dimension.rows()) == [(1, "A", 20, None)]
    assert dimension.load(events) == []


@pytest.mark.parametrize("connector", ["oracle", "sql server"])
def test_load_orders_one_transaction_by_its_sequence_fields(simulate, connector):
    rows = [{"id": 1, "city": city} for city in "ABC"]
    dimension = simulate(source=DEBEZIUM)
    dimension.load(build_event(*rows[n : n + 2], build_source(connector, 20, event_index=n)) for n in (1, 0))
    assert summarize_history(dimension.rows()) == [(1, "C", 20, None)]


def test_update_after_the_delete_of_a_displaced_row_is_no_redelivery(simulate):
    rows = {city: {"id": 1, "city": city} for city in "ABCX"}
    dimension = simulate(source=DEBEZIUM)
    events = [
        build_event(rows.get(before), rows.get(after), build_source("oracle without txSeq", hour))
        for hour, before, after in [(10, "-", "X"), (20, "X", "B"), (20, "B", "C"), (20, "-", "A"), (20, "C", "-")]
    ]
    dimension.load([*events, build_event(rows["A"], rows["B"], build_source("oracle without txSeq", 20))])
    assert summarize_history(dimension.rows()) == [(1, "X", 10, 20), (1, "B", 20, None)]
