"""Any order, repetition and batching of observations gives the rows of the brute-force model."""

import os
import random
from collections import defaultdict

import pytest

from scd_stream.simulate import Simulation
from tests.history.model import Event, Model, Snapshot
from tests.support import make_timestamp, rebuild_table, to_hours

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:150").split(":")))
AUDIT = {role: role for role in ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")}
# A long sequence makes observations large, so that a short history fills many pages.
PADDINGS = ("", "x" * 400)
MARGIN = 2


def draw_columns(rng):
    columns = {}
    for name in rng.sample("abcde", rng.randint(1, 4)):
        column = {"scd": rng.choice([2, 2, 2, 1, 1, 0, 3]), "from": rng.choice("pqr")}
        options = {"overwrite": "current" if column["scd"] in (1, 3) else "all", "on_null": "keep", "ignore_case": True}
        column |= {option: value for option, value in options.items() if rng.random() < 0.25}
        columns[name] = column | {"on_missing": rng.choice(["keep", "keep", "null"])}
    return columns


def draw_fields(rng, repeat_weight):
    values = ["A"] * repeat_weight + ["A", "B", "b", None]
    return {field: rng.choice(values) for field in "pqr" if rng.random() < 0.9}


def draw_history(rng):
    span, repeat_weight = rng.choice([6, 40, 200]), rng.choice([0, 10, 40])
    members, delete_rate = range(rng.randint(1, 3)), rng.choice([0, 0.1, 0.3])
    events = [
        Event(
            rng.choice(members),
            rng.randrange(span),
            None if rng.random() < delete_rate else draw_fields(rng, repeat_weight),
            number,
        )
        for number in range(rng.choice([3, 12, 60]))
    ]
    events += [Event(None, rng.randrange(span), None, rng.randrange(60) + 0.5) for _ in range(rng.choice([0, 0, 1, 3]))]
    snapshots = []
    for time in rng.sample(range(span), rng.choice([0, 1, 3, 6])):
        rows = {member: draw_fields(rng, repeat_weight) for member in members if rng.random() > delete_rate}
        snapshots.append(Snapshot(time, rows, {m: time - rng.randrange(-1, 9) for m in rows if rng.random() < 0.3}))
    return events, snapshots


def make_record(event, padding):
    record = {"id": event.member, "at": make_timestamp(event.time), "n": f"n{event.sequence:05.1f}{padding}"}
    return record | (event.fields if event.fields is not None else {"op": "T" if event.member is None else "D"})


def deliver_items(dimension, items, rng, padding):
    """Load or replay `items` in random batches, and check after each that no published key is lost."""
    keys, index = set(), 0
    while index < len(items):
        if isinstance(snapshot := items[index], Snapshot):
            dates = {member: {"at": make_timestamp(time)} for member, time in snapshot.dates.items()}
            rows = [{"id": member} | fields | dates.get(member, {}) for member, fields in snapshot.rows.items()]
            dimension.snapshot(rows, make_timestamp(snapshot.time), force=True)
            index += 1
        else:
            batch = []
            for item in items[index : index + rng.choice([1, 5, 50])]:
                if isinstance(item, Snapshot):
                    break
                batch.append(make_record(item, padding))
            rng.choice([dimension.load, dimension.load, dimension.replay])(batch)
            index += len(batch)
        if dimension.config.history.on_delete != "remove":
            keys, before = {row["surrogate_key"] for row in dimension.rows()}, keys
            assert before <= keys


def check_outputs(dimension):
    rows, changes = dimension.rows(), dimension.messages("changes")
    assert rebuild_table(changes) == {row["surrogate_key"]: row for row in rows}
    current = defaultdict(set)
    for message in changes:
        keys = current[message["id"]]
        (keys.add if message["is_current"] else keys.discard)(message["surrogate_key"])
        assert len(keys) <= 1, "a unique index on the current row must hold after every message"
    totals = dimension.messages("statistics")[-1]
    assert (totals["existing_rows"], totals["existing_members"]) == (len(rows), sum(r["is_current"] for r in rows))
    assert not dimension.messages("invalid")


def normalize_rows(rows):
    rows = [
        {k: v for k, v in row.items() if k != "surrogate_key"} for row in rows if row["valid_from"] != row["valid_to"]
    ]
    return sorted(rows, key=lambda row: (row["id"], row["valid_from"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_history_in_any_arrival_order_matches_model(seed):
    rng = random.Random(seed)
    model = Model(
        draw_columns(rng), rng.choice([None, None, 4]), rng.choice(["expire"] * 3 + ["remove", "ignore"]), MARGIN
    )
    config = {
        "name": "dim",
        "business_key": ["id"],
        "shards": 2,
        "columns": {"id": {"type": "int"}} | model.columns,
        "source": {"time": "at", "sequence": "n", "delete_when": {"op": "D"}, "truncate_when": {"op": "T"}},
        "history": {"granularity": "4h" if model.unit else "microsecond", "on_delete": model.on_delete},
        "snapshot": {"margin": f"{MARGIN}h"},
        "table": rng.choice([{}, AUDIT]),
    }
    events, snapshots = draw_history(rng)
    in_order = sorted([*events, *snapshots], key=lambda item: (item.time, getattr(item, "sequence", 1000)))
    shuffled = in_order + rng.sample(in_order, len(in_order) // 3)
    if rng.random() < 0.7:
        rng.shuffle(shuffled)
    else:
        shuffled.sort(key=lambda item: item.time + rng.expovariate(0.3))
    padding, results = rng.choice(PADDINGS), []

    for items in (in_order, shuffled):
        with Simulation(config) as dimension:
            deliver_items(dimension, items, rng, padding)
            check_outputs(dimension)
            results.append(normalize_rows(dimension.rows()))
            assert dimension.replay([make_record(event, padding) for event in events]) == []
        table = defaultdict(list)
        for row in results[-1]:
            values = {name: row[name] for name in model.columns}
            table[row["id"]].append((to_hours(row["valid_from"]), to_hours(row["valid_to"]), values))
        assert table == model.table(events, snapshots)
    assert results[0] == results[1]  # The audit columns too.
