"""In any order of arrival, a joined dimension has the rows of a plain one that is fed the as-of join."""

import os
import random

import pytest

from scd_stream.engine.joins import fan_out
from scd_stream.history import pages
from tests.history.test_any_order import AUDIT, check_outputs, normalize_rows
from tests.history.test_pages import cut_pages_at
from tests.joins.as_of_join import JOINS, MARKERS, compute_joined_events, draw_table, get_source_settings

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:45").split(":")))


def draw_columns(rng, join_names):
    """Return the columns of the joined dimension, and those of the plain one."""
    joined = {"id": {"type": "int"}, "name": {"scd": rng.choice([1, 2, 2])}}
    if rng.random() < 0.3:
        joined["subcategory_id"] = {"type": "int", "scd": rng.choice([0, 1, 2])}
    plain = dict(joined)
    for name in join_names:
        for scd in rng.choice([[2], [2], [1], [0], [2, 1, 3], []]):
            options = {"scd": scd} | ({"overwrite": "current"} if scd == 1 and rng.random() < 0.3 else {})
            joined[f"{name}_{scd}"] = options | {"join": name, "from": "name"}
            plain[f"{name}_{scd}"] = options | {"from": name}
    return joined, plain


@pytest.mark.parametrize("seed", SEEDS)
def test_join_any_arrival_order_equals_as_of_join(simulate, monkeypatch, seed):
    rng = random.Random(seed)
    if rng.random() < 0.7:
        cut_pages_at(monkeypatch, rng.choice([1, 2, 4]))
        monkeypatch.setattr(pages, "STEP_BYTES", rng.choice([300, pages.STEP_BYTES]))
        monkeypatch.setattr(fan_out, "MEMBERS_PER_STEP", rng.choice([1, 2, 100]))
    chains = rng.sample([["subcategory", "category"], ["address", "country"], ["price"]], rng.choice([1, 1, 2]))
    join_names = [name for chain in chains for name in chain[: rng.randint(1, 2)]]
    tables = {name: draw_table(rng, name) for name in [None, *join_names]}
    joined_columns, plain_columns = draw_columns(rng, join_names)
    on_delete = rng.choice(["expire", "expire", "remove", "ignore"])
    settings = {
        "shards": rng.choice([1, 2]),
        "history": {"on_delete": on_delete, "granularity": rng.choice(["microsecond", "microsecond", "3h"])},
        "table": rng.choice([{}, AUDIT]),
    }
    dimension = simulate(
        columns=joined_columns,
        fields={"subcategory_id": {"type": "int"}},
        source=get_source_settings(tables[None]),
        joins={name: JOINS[name] | {"time": False} | get_source_settings(tables[name]) for name in join_names},
        **settings,
    )
    is_ordered = rng.random() < 0.4
    queues = {name: table.list_commands(rng, is_ordered) for name, table in tables.items()}
    while names := [name for name, commands in queues.items() if commands]:
        name = min(names, key=lambda name: queues[name][0][0]) if is_ordered else rng.choice(names)
        _, command, *arguments = queues[name].pop(0)
        options = {"force": True} if command == "snapshot" else {}
        getattr(dimension, command)(*arguments, join=name, **options)

    expected = simulate(columns=plain_columns, source={"time": "at"} | MARKERS, **settings)
    expected.load(compute_joined_events(tables, ignores_deletes=on_delete == "ignore"))
    assert normalize_rows(dimension.rows()) == normalize_rows(expected.rows())
    check_outputs(dimension)
