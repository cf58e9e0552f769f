"""Facts on a real broker, racing their members."""

import json
import random
import signal
from collections import Counter, defaultdict
from itertools import product

import pytest
from confluent_kafka import Producer

from tests.faults import fault_helpers
from tests.support import create_topic, make_row, make_timestamp, read_topic, wait_until


def make_fact_project(make_project, kafka):
    project = make_project(kafka)
    topic = f"{project.name}-orders"
    create_topic(kafka, topic, 4)
    project.configure(facts={"orders": {"key": {"id": "customer"}, "time": "at", "topic": topic}})
    return project, lambda facts: project.produce(facts, topic, key="order")


def read_keyed_facts(project):
    return [json.loads(message.value()) for message in read_topic(project.kafka, f"{project.name}.keyed.orders")]


def test_concurrent_facts_across_crashes_get_one_key_per_member(make_project, kafka, admin):
    project, produce_facts = make_fact_project(make_project, kafka)
    workers = [fault_helpers.start(project, "run", state=state) for state in "ab"]
    admin.wait_for_workers(project, 2)
    fault_helpers.enable_failpoint(workers[0], "facts.committed", 3)
    random_source, members = random.Random(3), 0
    while members < 400 or workers[0].poll() is None:
        ids = range(members, members := members + 20)
        facts = [{"order": id * 5 + n, "customer": id, "at": make_timestamp(5)} for id in ids for n in range(5)]
        random_source.shuffle(facts)
        produce_facts(facts[:50])
        project.produce([make_row(id, "A", 1) for id in ids])
        produce_facts(facts[50:])
    fault_helpers.wait_for_exit_log(project.start("run", "--drain", state="a"), code=0)
    fault_helpers.stop_gracefully(workers[1])
    project.run("run", "--drain")

    rows, facts = project.export_checked_rows(), read_keyed_facts(project)
    assert sorted((r["id"], r["city"], r["is_inferred"]) for r in rows) == [(id, "A", False) for id in range(members)]
    assert sorted(fact["order"] for fact in facts) == list(range(members * 5))
    owners = {r["surrogate_key"]: r["id"] for r in rows}
    assert all(owners[fact["surrogate_key"]] == fact["customer"] for fact in facts)
    outcomes = sum((Counter(record["outcomes"]) for record in project.messages("statistics")), Counter())
    assert outcomes.total() == members * 6
    assert outcomes["inferred"] == outcomes["inferred_update"] == members - outcomes["new"]


def test_facts_wait_for_a_lagging_dimension(make_project, kafka):
    project, produce_facts = make_fact_project(make_project, kafka)
    project.produce([make_row(1, "A", 1)])
    worker = project.start("run")
    wait_until(lambda: project.messages("new"))
    worker.send_signal(signal.SIGSTOP)
    project.produce([make_row(1, f"v{n}", 2 + n / 3600) for n in range(20_000)])
    produce_facts([{"order": 1, "customer": 1, "at": make_timestamp(100)}])
    worker.send_signal(signal.SIGCONT)
    [fact] = wait_until(lambda: read_keyed_facts(project))
    last = project.messages("new_scd2")[-1]
    assert (fact["surrogate_key"], last["city"]) == (last["surrogate_key"], "v19999")


def test_keyed_topic_with_changing_members_keeps_order_and_deletes(make_project, kafka):
    project, _ = make_fact_project(make_project, kafka)
    producer, expected = Producer(kafka.client_settings), defaultdict(list)
    for version, order in product(range(8), range(20)):
        row = {"order": order, "customer": order + version, "at": make_timestamp(1)}
        value = {5: {"op": "d", "before": {"order": order}, "after": None, "source": {}}, 6: None}.get(version, row)
        producer.produce(f"{project.name}-orders", value and json.dumps(value), b"%d" % order)
        expected[b"%d" % order].append(row["customer"] if value is row else None)
    assert producer.flush(60) == 0
    project.run("run", "--drain")

    actual, partitions = defaultdict(list), defaultdict(set)
    for message in read_topic(kafka, f"{project.name}.keyed.orders"):
        actual[message.key()].append(message.value() and json.loads(message.value())["customer"])
        partitions[message.key()].add(message.partition())
    assert actual == expected
    assert {len(numbers) for numbers in partitions.values()} == {1}


@pytest.mark.slow
def test_drain_with_facts_behind_a_halted_shard_exits_and_resumes(make_project, kafka):
    project, produce_facts = make_fact_project(make_project, kafka)
    project.configure(columns={"id": {"type": "int"}, "city": {"scd": 0, "on_change": "halt"}})
    project.produce([make_row(1, "A", 1), make_row(1, "B", 2)])
    produce_facts([{"order": 1, "customer": 1, "at": make_timestamp(3)}])
    project.run("run", "--drain", code=3)
    assert read_keyed_facts(project) == []
    project.configure(columns={"id": {"type": "int"}, "city": {"scd": 0}})
    project.run("run", "--drain")
    assert [fact["surrogate_key"] for fact in read_keyed_facts(project)] == [project.export()[0]["surrogate_key"]]
    assert sum(record["outcomes"].get("keyed", 0) for record in project.messages("statistics")) == 1
