"""A shard that is past its deadline processes one item in each step, so a slow record cannot outlast a transaction."""

from scd_stream.engine.shard_context import ShardContext
from scd_stream.engine.shard_processor import ShardProcessor
from scd_stream.simulate import Simulation
from tests.support import DEFAULTS, make_row, make_timestamp

MEMBERS = range(30)


def run_inputs():
    with Simulation(DEFAULTS | {"name": "dim", "shards": 1}) as dimension:
        dimension.load([make_row(member, city, hour) for hour, city in ((30, "C"), (10, "A")) for member in MEMBERS])
        rows = [{"id": member, "city": "B" if member < 5 else "A"} for member in MEMBERS[:-5]]
        dimension.snapshot(rows, make_timestamp(20))
        return dimension.messages("changes"), [record["outcomes"] for record in dimension.messages("statistics")]


def test_shard_past_deadline_takes_small_steps_and_publishes_the_same_messages(monkeypatch):
    expected, steps, process_pending = run_inputs(), [], ShardProcessor.process_pending
    monkeypatch.setattr(ShardContext, "is_past_deadline", lambda _: True)
    monkeypatch.setattr(ShardProcessor, "process_pending", lambda shard: steps.append(process_pending(shard)))
    assert run_inputs() == expected
    assert len(steps) >= 3 * len(MEMBERS)
