"""Step boundaries change no row, surrogate key or count, and no row exceeds the size of a message."""

import json
import os
import random
from collections import defaultdict
from itertools import pairwise

import pytest

from scd_stream.history import pages
from scd_stream.simulate import Simulation
from scd_stream.state.shard_store import ShardStore
from tests.history.random_commands import draw_commands
from tests.history.test_any_order import AUDIT, SEEDS, check_outputs
from tests.history.test_pages import check_pages, cut_pages_at, run
from tests.support import DEFAULTS, make_row, make_timestamp


def collect_results(config, commands):
    results = []
    with Simulation(config) as dimension:
        for command, arguments in commands:
            messages = run(dimension, command, arguments)
            contents = (json.dumps(message | {"_seq": None, "_last": None}) for message in messages)
            results.append((sorted(contents), sorted(dimension.rows(), key=lambda row: row["surrogate_key"])))
            with dimension._open_backend().open_state_reader() as state_reader:
                for member in state_reader.iter_members():
                    check_pages(member, state_reader.read_table_events(0))
                    spooled = ShardStore(state_reader.database, 0).pages.scan(member.business_key + b"t", 1)
                    assert not any(key.startswith(member.business_key + b"t") for key, _ in spooled)
        counts = [(report["outcomes"], report.get("drifted")) for report in dimension.messages("statistics")]
        if "repair_window" in config["history"]:
            counts = []  # An old event is a duplicate or too late, by where the pages end.
        return results, counts, list(iter_current_keys(dimension.messages("changes")))


def iter_current_keys(messages):
    """Each change of a member's current rows that a reader sees if it commits only at `_last`."""
    current, committed = defaultdict(set), defaultdict(set)
    for message in messages:
        keys = current[message["id"]]
        (keys.add if message["is_current"] else keys.discard)(message["surrogate_key"])
        if message["_last"] and keys != committed[message["id"]]:
            committed[message["id"]] = keys.copy()
            yield message["id"], keys.copy()


@pytest.mark.parametrize("seed", SEEDS if "SEEDS" in os.environ else SEEDS[:20])
def test_rewrite_in_small_steps_matches_single_step(seed, monkeypatch):
    rng = random.Random(seed)
    config, commands = draw_commands(rng)
    cut_pages_at(monkeypatch, rng.choice([1, 2, 3, 5]))
    results = []
    for step_bytes in (rng.choice([0, 1500, 6000]), 2**40):
        monkeypatch.setattr(pages, "STEP_BYTES", step_bytes)
        results.append(collect_results(config, commands))
    assert results[0] == results[1]


@pytest.mark.parametrize("cause", ["overwrite", "late version", "removal", "undone removal", "migration", "snapshot"])
def test_rewrite_of_whole_history_is_published_in_small_parts(simulate, monkeypatch, cause):
    monkeypatch.setattr(pages, "STEP_BYTES", 20_000)
    columns = {"id": {"type": "int"}, "city": {}, "notes": {"scd": 1, "on_missing": "keep"}}
    settings = {"columns": columns, "table": {"version": "version"}, "history": {"on_delete": "remove"}}
    dimension = simulate(**settings)
    dimension.load(make_row(1, str(n), n) for n in range(400))
    if cause == "undone removal":
        dimension.load([make_row(1, None, 400, op="D")])
    messages = {
        "overwrite": lambda: dimension.load([make_row(1, "399", 400, notes="new")]),
        "late version": lambda: dimension.load([make_row(1, "late", 0.5)]),
        "removal": lambda: dimension.load([make_row(1, None, 400, op="D")]),
        "undone removal": lambda: dimension.load([make_row(1, "back", 400)]),
        "migration": lambda: dimension.migrate(DEFAULTS | settings | {"name": "dim", "table": AUDIT}),
        "snapshot": lambda: dimension.snapshot(
            [{"id": 1, "city": "399", "notes": "new"}], make_timestamp(500), force=True
        ),
    }[cause]()
    part_ends = [0, *(index + 1 for index, message in enumerate(messages) if message["_last"])]
    assert len(messages) >= 400
    assert max(end - start for start, end in pairwise(part_ends)) < 80
    check_outputs(dimension)


@pytest.mark.parametrize("kind", ["kept value", "overwrite of a closed row", "late event", "snapshot row"])
def test_row_limit_exceeded_in_any_row_rejects_observation(simulate, kind):
    names, long_value = [f"c{n}" for n in range(7)], "x" * 1_000_000
    columns = {name: {"on_missing": "keep", "scd": 1 if name == "c6" else 2} for name in names}
    dimension = simulate(columns={"id": {"type": "int"}} | columns)
    dimension.load(make_row(1, None, n, **{name: long_value}) for n, name in enumerate(names[:6]))
    if kind != "kept value":
        dimension.load([make_row(1, None, 10, **dict.fromkeys(names[:6], ""))])
    rows = dimension.rows()
    if kind == "snapshot row":
        dimension.snapshot([{"id": 1, "c6": long_value}, {"id": 2}], make_timestamp(20), force=True)
    else:
        dimension.load([make_row(1, None, 0.5 if kind == "late event" else 20, c6=long_value), make_row(2, None, 1)])
    assert [record["_reason"] for record in dimension.messages("invalid")] == ["too_large"]
    assert [row for row in dimension.rows() if row["id"] == 1] == rows


def test_row_limit_long_values_in_separate_rows_are_accepted(simulate):
    names = [f"c{n}" for n in range(8)]
    dimension = simulate(columns={"id": {"type": "int"}} | {name: {} for name in names})
    dimension.load(
        make_row(1, None, n, **dict.fromkeys(names) | {name: "x" * 1_000_000}) for n, name in enumerate(names)
    )
    assert (len(dimension.rows()), dimension.messages("invalid")) == (8, [])


def test_row_limit_short_late_event_that_joins_kept_values_is_rejected(simulate):
    names = [f"c{n}" for n in range(7)]
    dimension = simulate(columns={"id": {"type": "int"}} | {name: {"on_missing": "keep"} for name in names})
    events = [make_row(1, None, n * n, **{name: "x" * 1_000_000}) for n, name in enumerate(names)]
    dimension.load([*events[:6], make_row(1, None, 30, op="D"), events[6]])
    rows = dimension.rows()
    dimension.load([make_row(1, None, 30), make_row(2, None, 1)])
    assert [record["_reason"] for record in dimension.messages("invalid")] == ["too_large"]
    assert [row for row in dimension.rows() if row["id"] == 1] == rows
