"""For events in time order, `append_observation` gives the rows, keys, messages and counts of a repair."""

import json
import random

import pytest

from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.table_events import TableEventIndex
from scd_stream.model.observation import MAX_TIME
from scd_stream.simulate import Simulation
from tests.history.test_any_order import AUDIT, SEEDS, check_outputs, draw_columns, draw_fields, normalize_rows
from tests.support import make_timestamp


def collect_results(config, events):
    with Simulation(config) as dimension:
        messages = dimension.load(events)
        check_outputs(dimension)
        if config["history"]["granularity"] != "microsecond":
            # Only a repair reuses the key of a version that was undone within its unit.
            return normalize_rows(dimension.rows())
        for message in messages:
            # The paths order the closed rows of one observation differently.
            del message["_seq"], message["_last"]
            if message["_output"] == "new_scd2":
                # A repair compares with the previous row after the overwrites of all versions have reached it.
                message["_changed"] = [name for name in message["_changed"] if config["columns"][name]["scd"] == 2]
        return sorted(map(json.dumps, messages)), dimension.rows(), dimension.messages("statistics")[-1]["outcomes"]


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_append_observation_in_time_order_matches_repair(seed, monkeypatch):
    rng = random.Random(seed)
    config = {
        "name": "dim",
        "business_key": ["id"],
        "shards": 1,
        "columns": {"id": {"type": "int"}} | draw_columns(rng),
        "source": {"time": "at", "delete_when": {"op": "D"}},
        "history": {
            "granularity": rng.choice(["microsecond", "microsecond", "4h"]),
            "on_delete": rng.choice(["expire", "expire", "remove", "ignore"]),
        },
        "table": rng.choice([{}, AUDIT]),
    }
    events = [
        {"id": rng.randrange(2), "at": make_timestamp(hour)}
        | ({"op": "D"} if rng.random() < 0.15 else draw_fields(rng, 3))
        for hour in range(60)
    ]
    with monkeypatch.context() as patch:
        patch.delattr(HistoryProcessor, "_insert_event")
        appended = collect_results(config, events)
    # An event that is not after the last table event is always repaired.
    monkeypatch.setattr(TableEventIndex, "max_time", property(lambda _: MAX_TIME, lambda *_: None), raising=False)
    monkeypatch.delattr(HistoryProcessor, "append_observation")
    assert collect_results(config, events) == appended
