"""Checks explanations against the stored rows, for random histories and across a migration."""

import random

import pytest

from scd_stream.inspection.explain import explain_member
from scd_stream.inspection.key_parser import parse_business_key
from scd_stream.simulate import Simulation
from tests.support import DEFAULTS, make_row, make_timestamp

COLUMNS = DEFAULTS["columns"] | {"tier": {"type": "string", "scd": 1, "on_missing": "keep"}}


def explain_first_member(dimension):
    with dimension._open_backend().open_state_reader() as state_reader:
        return explain_member(
            "dim", state_reader, parse_business_key(dimension.config, state_reader.schema, {"id": "1"}), None
        )


@pytest.mark.parametrize("seed", range(10))
def test_explain_random_history_gives_each_row_a_cause_and_consistent_changes(seed):
    rng = random.Random(seed)
    history = {"granularity": rng.choice(["second", "day"]), "on_delete": rng.choice(["expire", "remove", "ignore"])}
    settings = {"name": "dim", "shards": 1, "columns": COLUMNS, "history": history, "snapshot": {"margin": "3h"}}
    with Simulation(DEFAULTS | settings) as dimension:
        for _ in range(3):
            dimension.load(
                make_row(1, rng.choice("AAB"), rng.randrange(200), tier=rng.choice("xy"), op=rng.choice("UUUUUUUUDT"))
                for _ in range(12)
            )
            snapshot_rows = [
                {"id": 1, "city": rng.choice("AB"), "at": make_timestamp(rng.randrange(200))}
            ] * rng.randrange(2)
            dimension.snapshot([{"id": 2, "city": "Z"}, *snapshot_rows], make_timestamp(rng.randrange(200)), force=True)
        dimension.load([make_row(1, "A", 300)])
        member = explain_first_member(dimension)
    non_empty_rows = [version for version in member.rows if version.state != "empty"]
    for version in non_empty_rows:
        (cause,) = (entry for entry in version.observations if entry.is_cause)
        assert cause.time[:10] == version.start[:10]
    values = {}
    for entry in sorted((entry for version in member.rows for entry in version.observations), key=lambda e: e.time):
        for change in (change for change in entry.columns if change.applied):
            assert values.get(change.column, change.before) == change.before
            values[change.column] = change.after
    assert non_empty_rows[-1].values | values == non_empty_rows[-1].values


def test_explain_after_migration_uses_each_observations_schema_version():
    settings = DEFAULTS | {"name": "dim"}
    with Simulation(settings) as dimension:
        dimension.load([make_row(1, "A", 1), make_row(1, "B", 2)])
        added = {"city": {"type": "string", "scd": 1}, "size": {"type": "int"}}
        dimension.migrate(settings | {"columns": settings["columns"] | added})
        dimension.load([make_row(1, "C", 3, size=5)])
        entries = explain_first_member(dimension).rows[-1].observations
    assert [(entry.config, [change.rule for change in entry.columns]) for entry in entries] == [
        (1, ["type 2"]),
        (2, ["type 1, all versions", "first value of an added column"]),
    ]
