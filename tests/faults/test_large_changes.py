"""A change of many steps, and a row at the size limit, with real commands on both transports."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.faults import fault_helpers
from tests.support import make_row, wait_until

VERSION_COUNT = 500
LONG_VALUE = "x" * 20_000


@pytest.mark.parametrize("backend", ["embedded", "kafka"])
@pytest.mark.parametrize("hour", [VERSION_COUNT, 10.5], ids=["in order", "late"])
def test_overwrite_killed_between_steps_resumes_to_the_same_messages(request, make_project, backend, hour):
    columns = {"id": {"type": "int"}, "city": {}, "notes": {"scd": 1, "on_missing": "keep"}}
    settings = {"shards": 1, "columns": columns, "target": {"url": "sqlite:///target.db", "table": "dim"}}
    versions = [make_row(1, str(n), n) for n in range(VERSION_COUNT)]
    events = [make_row(1, "new", hour, notes=LONG_VALUE), make_row(2, "A", 1)]
    reference = make_project(**settings)
    reference.load(*versions, *events)
    expected = reference.messages("changes")
    assert sum(message["_last"] and message["notes"] == LONG_VALUE for message in expected) >= 3

    project = make_project(request.getfixturevalue("kafka") if backend == "kafka" else None, **settings)
    if project.kafka:
        project.produce(versions, partition=0)
        project.run("run", "--drain")
    else:
        project.load(*versions)
    project.run("apply", "--drain")
    with closing(sqlite3.connect(project.directory / "target.db")) as target:
        target.execute("CREATE UNIQUE INDEX one_current ON dim (id) WHERE is_current")
    if project.kafka:
        project.produce(events, partition=0)
        assert fault_helpers.run_until_killed(project, "run", at=("shards.resumed", 2))
        project.run("run", "--drain")
    else:
        path = project.write_input(events)
        assert fault_helpers.run_until_killed(project, "load", path, at=("job.resumed", 2))
        # The kill can cut the last line, which the next command completes.
        assert (project.directory / "out" / "changes.jsonl").read_bytes().count(b"\n") < len(expected) - 1
        project.run("load", path)
    assert project.messages("changes") == expected
    assert project.export_checked_rows() == reference.export()
    project.run("apply", "--drain")
    project.run("verify")


def test_event_that_would_overfill_a_row_goes_to_invalid_and_can_be_replayed(on_each_backend):
    names = [f"c{n}" for n in range(10)]
    project = on_each_backend(columns={"id": {"type": "int"}} | {n: {"scd": 1, "on_missing": "keep"} for n in names})
    events = [make_row(1, None, n, **{name: "x" * 950_000}) for n, name in enumerate(names)]
    project.load(
        *events, make_row(1, None, 5.5, c0="", c1="", c2="", c3="short"), *(make_row(n, None, 1) for n in range(2, 9))
    )
    invalid = wait_until(lambda: project.messages("invalid"))
    assert [(record["_reason"], record["offset"]) for record in invalid] == [("too_large", n) for n in (7, 8, 9, 10)]
    project.run("replay", "--invalid")
    (member,) = (found for found in project.export_checked_rows() if found["id"] == 1)
    assert [len(member[name]) for name in names] == [0, 0, 0, 5, *[950_000] * 6]
    assert len(json.dumps(member)) < 6 << 20
