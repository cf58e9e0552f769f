"""The outcome that the fold returns for each observation."""

import pytest

from scd_stream.inspection.history_trace import trace_history
from tests.support import make_row

DAILY = {"history": {"granularity": "day"}}
TYPE_1 = {"columns": {"id": {"type": "int"}, "city": {"scd": 1}}}


@pytest.mark.parametrize(
    ("settings", "cities", "expected"),
    [
        ({}, "AAB--B", "new unchanged versioned deleted unchanged returned"),
        (TYPE_1, "AB-B", "new overwritten deleted reopened"),
        ({"history": {"on_delete": "remove"}}, "A-A", "new removed new"),
        ({"history": {"on_delete": "ignore"}}, "A-A", "new ignored unchanged"),
        (DAILY, "ABCA", "new versioned replaced undone"),
        (DAILY, "A-A", "new deleted undone"),
    ],
)
def test_fold_returns_outcome_of_each_event(simulate, settings, cities, expected):
    """A dash is a delete. All events but the first are on the second day."""
    dimension = simulate(**settings)
    dimension.load(
        make_row(1, city, index and 24 + index, **({"op": "D"} if city == "-" else {}))
        for index, city in enumerate(cities)
    )
    with dimension._open_backend().open_state_reader() as state_reader:
        [outcomes] = (
            [effect.outcome for effect in trace_history(member, [])] for member in state_reader.iter_members()
        )
    assert outcomes == expected.split()
