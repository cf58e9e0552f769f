"""Row events that share a log position, move business keys, or are dated by `source.time`."""

import random
from itertools import pairwise, permutations

import pytest

from tests.history.model import Model, Snapshot, diff_commits
from tests.history.source_table import (
    CONNECTORS,
    add_tombstones,
    build_event,
    build_events,
    build_source,
    draw_transactions,
)
from tests.history.test_any_order import SEEDS, check_outputs
from tests.history.test_log_order import DEBEZIUM, millis
from tests.support import make_row, make_timestamp, summarize_history

DATED = DEBEZIUM | {"time": "at", "time_unit": "ms"}
CHICAGO = {"time": "at", "sequence": "n", "timezone": "America/Chicago"}


def select_seeds(count):
    return SEEDS[:count] if len(SEEDS) <= 150 else SEEDS


def build_expected_history(transactions, snapshots=()):
    table = Model({"city": {}}).table(diff_commits((t.hour, t.table) for t in transactions), snapshots)
    return [(id, values["city"], start, end) for id in sorted(table) for start, end, values in table[id]]


def build_run(connector, hour, cities, id=1):
    """The changes from each of `cities` to the next, at one position. A dash is no row."""
    images = [None if city == "-" else {"id": id, "city": city} for city in cities]
    return [build_event(*pair, build_source(connector, hour, event_index=n)) for n, pair in enumerate(pairwise(images))]


@pytest.mark.parametrize("seed", select_seeds(30))
def test_split_and_resent_transactions_give_the_committed_states(simulate, seed):
    rng = random.Random(seed)
    connector, transactions = CONNECTORS[seed % len(CONNECTORS)], draw_transactions(rng, 8)
    is_split = rng.random() < 0.5
    log = [event for transaction in transactions for event in build_events(transaction, connector, is_split)]
    dimension, replayed, sent_count = simulate(source=DEBEZIUM), simulate(source=DEBEZIUM), 0
    wrap = add_tombstones if is_split else list
    while sent_count < len(log):
        start, sent_count = sent_count, min(sent_count + rng.randint(1, 25), len(log))
        dimension.load(wrap(log[start:sent_count]))
        assert dimension.load(wrap(log[rng.randrange(sent_count) : sent_count])) == []
    assert dimension.replay(wrap(log[rng.randrange(len(log)) :])) == []
    replayed.replay(wrap(log))
    assert (
        summarize_history(dimension.rows())
        == summarize_history(replayed.rows())
        == build_expected_history(transactions)
    )
    check_outputs(dimension)


@pytest.mark.parametrize("seed", select_seeds(18))
def test_transactions_and_snapshots_in_any_order_give_the_committed_states(simulate, seed):
    rng = random.Random(seed)
    connector, transactions = CONNECTORS[seed % len(CONNECTORS)], draw_transactions(rng, 8)
    is_split, time_lag = rng.random() < 0.5, rng.choice([None, 0, 2])
    batches = [build_events(transaction, connector, is_split, time_lag) for transaction in transactions]
    snapshots = [Snapshot(t.hour + 5, t.table) for t in rng.sample(transactions, 2)]
    source, histories = DEBEZIUM if time_lag is None else DATED, []
    for _ in range(2):
        dimension = simulate(source=source)
        for item in rng.sample([*batches, *snapshots], len(batches) + len(snapshots)):
            if isinstance(item, Snapshot):
                dimension.snapshot(
                    [{"id": id} | fields for id, fields in item.rows.items()], make_timestamp(item.time), force=True
                )
            elif item:
                rng.choice([dimension.load, dimension.replay])(item)
        assert dimension.load([event for batch in batches for event in batch]) == []
        check_outputs(dimension)
        histories.append(summarize_history(dimension.rows()))
    assert histories[0] == histories[1]
    for transaction in transactions:
        hour = transaction.hour
        current = {id: {"city": city} for id, city, start, end in histories[0] if start <= hour < (end or hour + 1)}
        assert current == transaction.table
    if not time_lag:
        assert histories[0] == build_expected_history(transactions, snapshots)


@pytest.mark.parametrize("cities", ["XB-C", "XABA", "XAXAX", "XA-A-A", "XAB-"])
def test_run_resent_one_event_per_batch_changes_nothing(simulate, cities):
    dimension, run = simulate(source=DEBEZIUM), build_run("compressed mysql", 20, cities)
    dimension.load(build_run("compressed mysql", 10, "-X") + run)
    last = {"X": [(1, "X", 10, None)], "-": [(1, "X", 10, 20)]}.get(cities[-1])
    assert summarize_history(dimension.rows()) == (last or [(1, "X", 10, 20), (1, cities[-1], 20, None)])
    for start in range(len(run)):
        assert dimension.load(run[start:]) == []
    if cities in ("XB-C", "XABA", "XAB-"):  # In a cycle, an event on its own can also be a new change.
        assert [dimension.load([event]) for event in run] == [[]] * len(run)


@pytest.mark.parametrize("connector", ["oracle", "sql server"])
def test_replay_orders_transaction_by_sequence_fields(simulate, connector):
    for run in permutations(build_run(connector, 20, "AB-C")):
        dimension = simulate(source=DEBEZIUM)
        dimension.replay(build_run(connector, 10, "-A") + list(run))
        assert summarize_history(dimension.rows()) == [(1, "A", 10, 20), (1, "C", 20, None)]


def test_key_shift_of_unseen_members_keeps_them(simulate):
    dimension = simulate(source=DEBEZIUM)
    images = [({"id": id, "city": city}, {"id": id + 1, "city": city}) for id, city in enumerate("AB")]
    dimension.load([build_event(*pair, build_source("postgres", 20, event_index=n)) for n, pair in enumerate(images)])
    assert summarize_history(dimension.rows()) == [(1, "A", 20, None), (2, "B", 20, None)]


def test_delete_with_placeholder_values_deletes_inserted_row(simulate):
    dimension = simulate(source=DEBEZIUM)
    dimension.load(build_run("postgres", 10, "-A") + build_run("postgres", 10, ["-", "default", "-"])[1:])
    assert summarize_history(dimension.rows()) == []


@pytest.mark.parametrize("source", [DEBEZIUM, DATED], ids=["commit time", "source time"])
@pytest.mark.parametrize("seed", select_seeds(6))
def test_resend_starting_at_tombstone_keeps_committed_state(simulate, source, seed):
    rng = random.Random(seed)
    connector, transactions = CONNECTORS[seed % len(CONNECTORS)], draw_transactions(rng, 6)
    time_lag = 2 if source is DATED else None
    messages = add_tombstones(event for t in transactions for event in build_events(t, connector, True, time_lag))
    dimension = simulate(source=source)
    dimension.load(messages)
    expected = summarize_history(dimension.rows())
    assert {id: {"city": city} for id, city, _, end in expected if end is None} == transactions[-1].table
    for start in [index for index, message in enumerate(messages) if message["raw"] is None][-4:]:
        dimension.load(messages[start:])
        assert summarize_history(dimension.rows()) == expected


@pytest.mark.parametrize("reload_hour", [10, 19])
def test_truncate_preserves_later_insert_with_earlier_time(simulate, reload_hour):
    dimension = simulate(source=DATED)
    dimension.load(
        [
            build_event(None, {"id": 1, "city": "A", "at": millis(10)}, build_source("postgres", 10)),
            {"op": "t", "source": build_source("postgres", 20)},
            build_event(None, {"id": 1, "city": "A", "at": millis(reload_hour)}, build_source("postgres", 20, 0, 0, 1)),
        ]
    )
    assert summarize_history(dimension.rows()) == [(1, "A", 10, None)]


@pytest.mark.parametrize("seed", select_seeds(12))
def test_local_times_in_repeated_hour_are_ordered_by_sequence(simulate, seed):
    rng = random.Random(seed)
    # Minutes after 00:00 CDT, which is 05:00 UTC. The clocks go back at minute 120.
    minutes = sorted({110, 125, *rng.sample(range(30, 210), 8)})
    local = [minute - 60 * (minute >= 120) for minute in minutes]
    events = [
        {"id": 1, "city": str(n), "n": n, "at": f"2024-11-03 {m // 60:02}:{m % 60:02}:00"} for n, m in enumerate(local)
    ]
    dimension = simulate(source=CHICAGO)
    dimension.load(rng.sample(events, len(events)) if seed else events)
    assert dimension.load(events) == dimension.replay(events) == []
    starts = {r["city"]: r["valid_from"] for r in dimension.rows() if r["valid_from"] != r["valid_to"]}
    assert starts == {str(n): f"2024-11-03T{5 + m // 60:02}:{m % 60:02}:00Z" for n, m in enumerate(minutes)}
    check_outputs(dimension)


def test_time_with_offset_in_repeated_hour_is_not_moved(simulate):
    dimension = simulate(source=CHICAGO)
    dimension.load(
        [make_row(1, city, 0, n=n) | {"at": f"2024-11-03T01:{50 - 40 * n}:00-05:00"} for n, city in enumerate("AB")]
    )
    assert [r["city"] for r in dimension.rows() if r["is_current"]] == ["A"]
