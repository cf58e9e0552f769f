"""A worker dies during its first transaction on a changelog that release 0.1.0 wrote."""

import json
import uuid

import pytest

from tests.compatibility.kafka_dump import restore_topics
from tests.compatibility.scenarios import GOLDEN_DIRECTORY
from tests.faults import fault_helpers
from tests.support import make_row, summarize_history, wait_until


def read_renamed_dump(name):
    """Other tests restore the same dump into this broker. The names have one length, so the records stay valid."""
    text = (GOLDEN_DIRECTORY / "format-1" / "kafka.json").read_text()
    old_name = next(iter(json.loads(text)["topic_ids"])).removesuffix("-source")
    name = name[: len(old_name)]
    return name, json.loads(text.replace(old_name, name).replace(old_name.encode().hex(), name.encode().hex()))


@pytest.mark.slow
@pytest.mark.parametrize("restart_state", ["state", "empty"])
@pytest.mark.parametrize("is_committed", [False, True])
def test_worker_killed_while_converting_members_keeps_keys_and_repairs_late_events(
    make_project, kafka, is_committed, restart_state
):
    """The converted members are in the changelog, in a transaction that is open or committed."""
    name, dump = read_renamed_dump(f"d{uuid.uuid4().hex}")
    project = make_project(kafka, name=name, shards=1)
    project.produce([make_row(1, "A", 10), make_row(1, "C", 30), make_row(2, "A", 10), make_row(1, "B", 20)])
    restore_topics(project, dump)

    if is_committed:
        worker = project.start("run")
        wait_until(lambda: "took over" in worker.log.read_text() and project.messages("changes"))
        worker.kill()
        worker.wait()
    else:
        assert fault_helpers.run_until_killed(project, "run", at=("shards.logged",))
    project.produce([make_row(1, "L", 15), make_row(2, "L", 5)])
    project.start("run", state=restart_state)
    expected = [
        *((1, "A", 10, 15), (1, "L", 15, 20), (1, "B", 20, 30), (1, "C", 30, None)),
        *((2, "L", 5, 10), (2, "A", 10, 20), (2, "B", 20, None)),
    ]
    wait_until(lambda: summarize_history(project.export()) == expected, description="the repaired history")

    old_keys, keys = (
        {(row["id"], row["valid_from"], row["surrogate_key"]) for row in rows}
        for rows in (dump["rows"], project.export())
    )
    assert old_keys < keys
    sequences = [message["_seq"] for message in project.messages("changes")]
    assert sequences == list(range(5, 5 + len(sequences)))
