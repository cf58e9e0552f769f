"""What a release stored still opens, and the names that it made public still exist."""

import json
import tarfile
import typing

import pytest

from scd_stream.model import shard_records
from scd_stream.subscribe import subscribe
from tests.compatibility import public_names, scenarios
from tests.compatibility.kafka_dump import restore_topics
from tests.compatibility.scenarios import GOLDEN_DIRECTORY, execute_sql
from tests.compatibility.stored_records import STORED_TYPES
from tests.support import make_row, summarize_history, wait_until

pytestmark = pytest.mark.parametrize("golden", sorted(GOLDEN_DIRECTORY.iterdir()), ids=lambda path: path.name)


def read_json(path):
    return json.loads(path.read_text())


def drop_added_fields(actual, stored):
    """`actual` without the fields that were added to its structs after `stored` was written."""
    if isinstance(actual, dict) and isinstance(stored, dict):
        return {key: drop_added_fields(value, stored[key]) for key, value in actual.items() if key in stored}
    if isinstance(actual, list) and isinstance(stored, list):
        return list(map(drop_added_fields, actual, stored, strict=False))
    return actual


@pytest.fixture
def embedded_project(make_project, golden):
    project = make_project(**scenarios.EMBEDDED_SETTINGS)
    with tarfile.open(golden / "embedded.tar.xz") as archive:
        archive.extractall(project.directory)
    return project


def test_stored_records_keep_every_tag_and_field(golden):
    for name, sample in read_json(golden / "records.json").items():
        if name == "local: snapshot cache manifest":  # It is deleted without being read.
            continue
        stored_bytes, (kind, codec) = bytes.fromhex(sample), STORED_TYPES[name]
        reencoded = codec.decode(codec.encode(codec.decode(stored_bytes, type=kind)))
        stored = codec.decode(stored_bytes)
        assert drop_added_fields(reencoded, stored) == stored, name
        assert not name.startswith("shard input") or kind in typing.get_args(shard_records.AnyShardRecord)


def test_embedded_directories_open_and_accept_late_event(embedded_project):
    project = embedded_project
    stored_rows = [json.loads(line) for line in (project.directory / "rows.jsonl").read_text().splitlines()]
    assert project.export_checked_rows() == stored_rows

    project.load(make_row(1, "B", 20))
    project.snapshot(60, [{"id": member, "city": "C"} for member in scenarios.SNAPSHOT_MEMBERS])
    rows = project.export_checked_rows()
    assert {r["surrogate_key"] for r in stored_rows} < {r["surrogate_key"] for r in rows}
    assert summarize_history(rows)[:5] == [
        (1, "A", 10, 20),
        (1, "B", 20, 30),
        (1, "C", 30, 50),
        (1, "D", 50, 60),
        (2, "A", 10, 40),
    ]
    assert summarize_history(rows)[5:] == summarize_history(stored_rows)[4:]


def test_target_and_subscriber_resume_from_stored_positions(embedded_project):
    project = embedded_project
    # A reload would undo this edit, so it shows that `apply` resumed.
    execute_sql(project, "UPDATE dim SET city = 'edited' WHERE id = 2")
    project.run("apply")
    assert execute_sql(project, "SELECT id, city FROM dim WHERE id < 3 ORDER BY id, valid_from") == [
        *((1, "A"), (1, "C"), (1, "D"), (2, "edited"))
    ]
    with subscribe(project.path, "reader") as subscription:
        assert [[message.row["city"] for message in change.messages] for change in subscription] == [["C", "D"]]


def test_internal_topics_open_with_waiting_records_and_unfinished_job(make_project, kafka, golden):
    dump = read_json(golden / "kafka.json")
    source_topic = next(iter(dump["topic_ids"]))
    project = make_project(kafka, name=source_topic.removesuffix("-source"), shards=1)
    project.produce([make_row(1, "A", 10), make_row(1, "C", 30), make_row(2, "A", 10), make_row(1, "B", 20)])
    restore_topics(project, dump)
    assert project.export() == dump["rows"]
    project.run("backup", project.directory / "dim.backup")
    copy = make_project()
    copy.run("restore", project.directory / "dim.backup")

    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")
    project.run("load", project.write_input([make_row(2, "B", 20)], "waiting.jsonl"))
    wait_until(lambda: len(project.messages("changes")) == 4, description="the late event and the waiting one")
    rows = project.export()
    assert summarize_history(rows) == [
        (1, "A", 10, 20),
        (1, "B", 20, 30),
        (1, "C", 30, None),
        (2, "A", 10, 20),
        (2, "B", 20, None),
    ]
    assert {r["surrogate_key"] for r in dump["rows"]} < {r["surrogate_key"] for r in rows}
    assert [row for row in copy.export() if row["id"] == 2] == [row for row in rows if row["id"] == 2]
    assert [message["_seq"] for message in project.messages("changes")] == [5, 6, 7, 8]
    assert [report["rows_in"] for report in project.messages("audit")] == [{"waiting.jsonl": 1}]


def test_public_names_still_exist(embedded_project, golden):
    expected = read_json(golden / "public_names.json")
    actual = {
        "config": public_names.list_config_keys(embedded_project),
        "commands": public_names.list_command_options(),
        "json": public_names.list_json_keys(embedded_project),
        "metrics": public_names.list_metrics(),
        "python": public_names.list_python_api(),
    }
    assert {kind: set(expected[kind]) - names for kind, names in actual.items()} == {kind: set() for kind in actual}


def test_topics_and_consumer_groups_keep_their_names(make_project, kafka, golden):
    project = make_project(kafka)
    scenarios.configure_kafka_dimension(project)
    scenarios.run_every_kafka_client(project)
    expected = read_json(golden / "public_names.json")["kafka"]
    assert set(expected) <= public_names.list_kafka_names(kafka, project.name)
