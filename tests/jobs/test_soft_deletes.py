"""`source.delete_when` applies to Debezium events and to snapshot rows, and not to an import."""

import pytest

from scd_stream.simulate import Simulation
from tests.sources.builders import MILLIS, make_envelope
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history

SOURCE = {"format": "debezium", "delete_when": {"is_deleted": True}}


def build_event(op, id, hour, is_deleted, **fields):
    after = {"id": id, "is_deleted": is_deleted, "at": make_timestamp(hour)} | fields
    return make_envelope(op, after, ts_ms=MILLIS + hour * 3_600_000, lsn=hour)


@pytest.mark.parametrize("time", [{}, {"time": "at"}])
def test_delete_when_matching_debezium_event_deletes_member(time):
    events = [
        build_event("r", 2, 5, True, city="A"),
        build_event("c", 1, 10, False, city="A"),
        build_event("u", 1, 20, 1),
        build_event("u", 1, 30, False, city="B"),
    ]
    with Simulation(DEFAULTS | {"name": "dim", "source": SOURCE | time}) as dimension:
        dimension.load(events)
        assert dimension.load(events[1:]) == []
        assert summarize_history(dimension.rows()) == [(1, "A", 10, 20), (1, "B", 30, None)]


def test_delete_when_matching_snapshot_row_is_absent_even_if_cached(on_each_backend):
    project = on_each_backend(source=SOURCE)
    for hour, deleted in [(10, 2300), (20, 2400), (30, 2400)]:
        project.snapshot(hour, [{"id": id, "city": "A", "is_deleted": id == deleted} for id in range(2500)])
    spans = [span for span in summarize_history(project.export()) if span[2:] != (10, None)]
    assert spans == [(2300, "A", 20, None), (2400, "A", 10, 20)]
    assert project.messages("statistics")[-1]["outcomes"] == {"unchanged": 2499, "ignored": 1}


def test_delete_when_matching_imported_row_is_kept(make_project):
    project = make_project(source=SOURCE, columns=DEFAULTS["columns"] | {"is_deleted": {"type": "bool"}})
    imported = make_row(
        1,
        "A",
        0,
        is_deleted=True,
        surrogate_key=7,
        valid_from=make_timestamp(1),
        valid_to=make_timestamp(2),
        is_current=False,
    )
    project.run("import", project.write_input([imported]))
    assert summarize_history(project.export()) == [(1, "A", 1, 2)]
