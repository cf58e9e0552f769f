"""Log order takes precedence over source time."""

import base64
import json
import random

import pytest

from tests.history.model import Event, Model
from tests.history.test_any_order import SEEDS, check_outputs
from tests.support import ORIGIN, summarize_history

DEBEZIUM = {"format": "debezium"}


def millis(hour):
    return round((ORIGIN.timestamp() + hour * 3600) * 1000)


def event(op, lsn, hour, city=None, id=1):
    image = {"id": id, "city": city}
    source = {"connector": "postgresql", "ts_ms": millis(hour), "lsn": lsn}
    return {"op": op, "source": source, "before": image if op == "d" else None, "after": None if op in "dt" else image}


def on(partition, value, hour=99, id=1):
    """A Kafka message with its key, partition and timestamp, as `invalid` keeps it. None is a tombstone."""
    raw, key = (part and base64.b64encode(json.dumps(part).encode()).decode() for part in (value, {"id": id}))
    index = {"origin": f"source/{partition}", "offset": 0, "timestamp": millis(hour), "raw": raw, "key": key}
    return {"_output": "invalid", "_reason": "", "column": None, "message": "", "text": None, "size": None} | index


A, B, GONE, BACK = event("c", 1, 10, "A"), event("u", 2, 20, "B"), event("d", 3, 30), event("c", 4, 40, "C")


@pytest.mark.parametrize(
    ("events", "rows"),
    [
        pytest.param([A, B, event("u", 3, 15, "C"), B], [("A", 10, 20), ("C", 20, None)], id="clock steps back"),
        pytest.param([event("c", 900, 10, "A"), B], [("A", 10, 20), ("B", 20, None)], id="failover"),
        pytest.param([event("r", 9, 21, "A"), B], [("B", 20, None)], id="commit in flight during the read"),
        pytest.param([B, A], [("A", 10, 20), ("B", 20, None)], id="history"),
        pytest.param(
            [A, event("r", 1, 50, "C"), B, event("r", 1, 50, "C")], [("A", 10, 20), ("B", 20, None)], id="read resent"
        ),
        pytest.param([A, event("d", 2, 20), event("c", 2, 20, "A")], [("A", 10, None)], id="new primary key"),
        pytest.param(
            [on(0, A), on(1, event("c", 2, 20, "A")), on(0, event("d", 2, 20)), on(0, None)],
            [("A", 10, None)],
            id="new primary key, partitions swapped",
        ),
        pytest.param(
            [on(0, m) for m in (A, GONE, None, BACK, GONE, None, BACK)],
            [("A", 10, 30), ("C", 40, None)],
            id="delete, tombstone and return resent",
        ),
        pytest.param(
            [on(0, m) for m in (A, GONE, None, BACK, None, BACK)],
            [("A", 10, 30), ("C", 40, None)],
            id="resent from the tombstone on",
        ),
        pytest.param([on(0, A), on(0, None, hour=25)], [("A", 10, 25)], id="lone tombstone"),
        pytest.param([on(0, B), on(0, None, hour=19)], [], id="lone tombstone from a slow clock"),
        pytest.param([A, event("c", 6, 20, "A"), event("t", 5, 20)], [("A", 10, None)], id="truncate and reload"),
        pytest.param([A, event("t", 5, 20), event("u", 4, 20, "B")], [("A", 10, 20)], id="update, then truncate"),
    ],
)
def test_log_events_give_expected_rows(simulate, events, rows):
    dimension = simulate(source=DEBEZIUM)
    dimension.load(events)
    assert [line[1:] for line in summarize_history(dimension.rows())] == rows
    check_outputs(dimension)


def test_backfill_before_initial_read_reuses_its_key(simulate):
    dimension = simulate(source=DEBEZIUM, history={"first_start": "1900-01-01"})
    [read] = dimension.load([event("r", 500, 50, "B")])
    dimension.replay([A, B])
    first, second = dimension.rows()
    assert (first["city"], first["valid_from"]) == ("A", "1900-01-01T00:00:00Z")
    assert (second["city"], second["surrogate_key"]) == ("B", read["surrogate_key"])


def draw_log(rng):
    """Draw a log whose clock steps back and whose positions restart, and the equivalent model events."""
    log, model_events, clock, lsn, latest = [], [], 100, 10**6, {}
    for number in range(rng.choice([10, 150])):
        if failover := rng.random() < 0.03:
            # Each server's positions are its own, since one time and position is one event.
            clock, lsn = max(latest.values(), default=clock) + 1, number + 1
        else:
            clock += rng.choice([0, 1, 1, 2, 5, -3])
        lsn, member, city = lsn + 1000, rng.randrange(2), rng.choice(["A", "A", "B", "C", None])
        # After a failover, each member has an event before the clock steps back again.
        for id in range(2) if failover else [member]:
            latest[id] = max(clock, latest.get(id, clock))
            log.append(event("u" if city else "d", lsn, clock, city, id))
            model_events.append(Event(id, latest[id], city and {"city": city}, number))
    return log, model_events


@pytest.mark.parametrize("seed", SEEDS[:40] if len(SEEDS) <= 150 else SEEDS)
def test_log_events_resent_or_replayed_change_nothing(simulate, seed):
    rng = random.Random(seed)
    log, model_events = draw_log(rng)
    dimension, replayed, sent = simulate(source=DEBEZIUM), simulate(source=DEBEZIUM), 0
    while sent < len(log):
        dimension.load(log[sent : (sent := sent + rng.randint(1, 40))])
        assert dimension.load(log[rng.randint(0, min(sent, len(log))) : sent]) == []
    assert dimension.replay(log[rng.randrange(len(log)) :]) == []
    replayed.replay(log)

    table = Model({"city": {}}).table(model_events)
    expected = [(id, values["city"], start, end) for id in sorted(table) for start, end, values in table[id]]
    assert summarize_history(dimension.rows()) == summarize_history(replayed.rows()) == expected
    check_outputs(dimension)
