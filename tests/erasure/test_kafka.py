"""Erasure on a real broker: the workers' stores, the topics' deadlines and the target."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource

from scd_stream.config import load_config
from scd_stream.errors import ScdError, UsageError
from scd_stream.inspection.erasure_check import find_remnants
from scd_stream.jobs.session import open_dimension
from tests.erasure.files import MARKER, find_marker_files
from tests.sinks.databases import empty_database
from tests.support import create_topic, make_row, make_timestamp, read_topic, wait_until

COLUMNS = {
    "id": {"type": "int"},
    "city": {},
    "born": {"scd": 0},
    "email": {"scd": 1, "inferred": "Unknown"},
    "city_was": {"scd": 3, "from": "city"},
    "label": {"expr": "concat_ws(' ', city, email)"},
    "profile": {"type": "json"},
    "age": {"type": "int"},
}


def make_person(id, hour, text, age=30):
    return make_row(id, f"{text}{hour}", hour, born=text, email=f"{text}@{hour}", profile={"note": text}, age=age)


def get_setting(kafka, topic, name):
    admin = AdminClient(kafka.client_settings)
    [future] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return future.result()[name].value


def list_marker_topics(project):
    names = AdminClient(project.kafka.client_settings).list_topics(timeout=30).topics
    return [
        name
        for name in names
        if name.startswith(f"{project.name}.")
        and any(MARKER.encode() in (message.value() or b"") for message in read_topic(project.kafka, name))
    ]


def test_erase_on_kafka_purges_store_and_retention_needs_consent(kafka, make_project, command):
    project = make_project(kafka, columns=COLUMNS)
    invalid_topic = f"{project.name}.invalid"
    create_topic(kafka, invalid_topic, **{"retention.ms": "-1"})  # As release 0.1.0 created it.
    project.produce([b"{}"], invalid_topic, timestamp=1)
    project.produce([make_person(1, 10, MARKER), make_person(1, 20, MARKER), make_person(2, 10, "kept")])
    project.run("run", "--drain")
    assert find_marker_files(project.directory / "state")
    worker = project.start("run")
    wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")

    output = command("erase", project.path, 1, "--yes").stderr

    assert f"with no deadline: {invalid_topic}." in output
    assert find_marker_files(project.directory / "state") == []
    assert [(message["id"], message["email"]) for message in project.messages("corrected")] == [(1, "Unknown")] * 2
    with open_dimension(load_config(project.path)) as backend:
        locations = {remnant.location.removeprefix(project.name) for remnant in find_remnants(backend, [b"\x01"])}
    assert locations - {".shards"} == {".changes", ".new", ".new_scd2", ".expired_scd2", ".state"}

    assert "DELETE up to 1 older records" in command("retention", project.path, "--dry-run").stdout
    with pytest.raises(UsageError, match="--yes"):
        command("retention", project.path)
    assert get_setting(kafka, invalid_topic, "retention.ms") == "-1"
    command("retention", project.path, "--yes")
    wait_until(lambda: get_setting(kafka, invalid_topic, "retention.ms") == str(28 * 86_400_000))


@pytest.mark.slow
def test_erase_with_command_and_worker_killed_publishes_each_row_once(kafka, make_project):
    project, member_count = make_project(kafka, columns=COLUMNS), 3000
    project.produce(make_person(id, hour, MARKER) for id in range(member_count) for hour in (10, 20))
    worker = project.start("run")
    with open_dimension(load_config(project.path), write=True) as backend:
        backend.wait_for_source_end()
        key_file = project.write_input("\n".join(map(str, range(member_count))), "keys.csv")
        erase_command = project.start("erase", "--file", key_file, "--yes")
        wait_until(backend.control.get_last_erasure, description="the request")
        for process in (erase_command, worker):
            process.kill()
            process.wait()
        project.start("run")
        wait_until(lambda: not backend.control.count_unpurged_shards(3), description="the purge")
    assert find_marker_files(project.directory / "state") == []
    assert len(project.messages("corrected")) == len(project.export_checked_rows()) == 2 * member_count
    [audit_record] = wait_until(lambda: project.messages("audit"), description="the report")
    assert (audit_record["kind"], audit_record["rows_in"]) == ("erase", {"keys": member_count})


@pytest.mark.slow
def test_erase_without_workers_is_applied_and_purged_by_drain(kafka, make_project, command):
    project = make_project(kafka, columns=COLUMNS)
    project.produce([make_person(1, 10, MARKER), make_person(1, 20, MARKER)])
    project.run("run", "--drain")
    assert "NOT yet applied" in command("erase", project.path, 1, "--yes").stderr
    assert find_marker_files(project.directory / "state") == []
    project.run("run", "--drain")
    assert find_marker_files(project.directory / "state") == []
    assert [row["city"] for row in project.export_checked_rows()] == [None, None]


@pytest.mark.slow
def test_erase_with_worker_down_leaves_marker_nowhere_after_deadline(kafka, postgres, make_project, command, tmp_path):
    database = empty_database("postgres", postgres, tmp_path)
    address_topic = f"addresses-{uuid.uuid4().hex}"
    create_topic(kafka, address_topic)
    project = make_project(
        kafka,
        shards=4,
        columns=COLUMNS | {"street": {"join": "address"}},
        joins={"address": {"topics": [address_topic], "on": {"customer": "id"}}},
        target={"url": database.url.get_secret_value(), "table": "dim"},
        facts={"orders": {"key": {"id": "customer"}, "time": "at"}},
    )

    def start_worker(directory):
        worker = project.start("run", state=directory)
        wait_until(lambda: "took over" in worker.log.read_text(), description="the worker")
        return worker

    def resolve_facts():
        facts = project.write_input([{"customer": 1, "at": make_timestamp(hour)} for hour in (15, 21, 25, 35)])
        lines = project.run("resolve", "orders", facts).stdout.splitlines()
        return [json.loads(line)["surrogate_key"] for line in lines]

    def is_verified():
        try:
            return command("erase", project.path, 1, "--verify")
        except ScdError:
            return False

    # The first worker owns every shard, and so holds the marker when it stops.
    project.produce([*(make_person(1, hour, MARKER) for hour in (10, 20, 30)), make_person(1, 40, MARKER, "old")])
    addresses = [{"id": 5, "customer": 1, "street": f"{MARKER}{hour}", "at": make_timestamp(hour)} for hour in (5, 22)]
    project.produce([*addresses, addresses[0] | {"at": "never"}], address_topic)
    project.run("run", "--drain", env={"SCD_STREAM_STATE__DIR": "away"})
    workers = [start_worker("first"), start_worker("second")]
    project.start("apply")
    surrogate_keys = resolve_facts()
    wait_until(lambda: database.run("SELECT to_regclass('dim')") != [(None,)])
    wait_until(lambda: len(database.run("SELECT 1 FROM dim")) == 4)
    assert find_marker_files(project.directory / "away")

    is_stopping = threading.Event()

    def produce_stream():
        for hour in count(50):
            # The member's new events change nothing, whether they arrive before or after its erasure.
            unchanged_row = make_person(1, 30, MARKER) | {"at": make_timestamp(hour)}
            project.produce([unchanged_row, make_person(2 + hour % 9, hour, "kept")])
            if is_stopping.wait(0.3):
                return

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(produce_stream)
        try:
            command("erase", project.path, 1, "--yes")
        finally:
            is_stopping.set()
        stream.result()
    project.configure(retention={"outputs": "20s", "invalid": "20s", "state": "8s"})
    command("retention", project.path, "--yes")
    for process in workers:
        process.terminate()
        process.wait()
    start_worker("first")
    returned_worker = start_worker("away")
    wait_until(lambda: "purged the store" in returned_worker.log.read_text(), description="the purge")
    project.run("replay")
    project.run("replay", "--join", "address")

    wait_until(is_verified, timeout=240, description="the deadline")
    assert list_marker_topics(project) == []
    assert find_marker_files(*(project.directory / name for name in ("away", "first", "second"))) == []
    assert MARKER not in project.run("explain", 1, "--all").stdout
    target_rows = database.run("SELECT * FROM dim WHERE id = 1 ORDER BY valid_from")
    assert MARKER not in str(target_rows)
    assert resolve_facts() == surrogate_keys == [row[0] for row in target_rows]
    assert "erase" in [record["kind"] for record in project.messages("audit")]
