"""Fact tables that `apply` writes from a topic on a real broker."""

import json

import pytest
from confluent_kafka import Producer

from tests.operations.metrics_client import EndpointClient
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import make_event
from tests.sinks.star_helpers import compute_expected_keys, make_order, make_star_dimension, read_fact_keys
from tests.support import create_topic, wait_until


@pytest.fixture
def make_dimension(tmp_path, kafka):
    dimensions = []

    def make(database, role, topic, **fact):
        dimensions.append(make_star_dimension(tmp_path, database, role, kafka, {"topic": topic} | fact, shards=2))
        return dimensions[-1]

    yield make
    for dimension in dimensions:
        dimension.kill_all()


@pytest.fixture
def topic(kafka, tmp_path):
    create_topic(kafka, name := f"orders-{tmp_path.name}", 2)
    return name


def test_star_with_lagging_dimension_keeps_foreign_keys_and_rekeys(make_dimension, topic, kafka, postgres, tmp_path):
    database = empty_database("postgres", postgres, tmp_path)
    customer, product = (make_dimension(database, role, topic) for role in ("customer", "product"))
    for role in ("customer", "product"):
        database.run(f"CREATE TABLE {role} (surrogate_key bigint PRIMARY KEY)")
    database.run(
        "CREATE TABLE orders (id bigint PRIMARY KEY, customer_key bigint NOT NULL REFERENCES customer, "
        "product_key bigint NOT NULL REFERENCES product)"
    )
    product.run("run", "--drain")
    customer.start("run")
    apply = customer.start("apply", product.path)
    customer.produce([make_event(1, 0, "a"), make_event(1, 30, "c")])
    orders = [make_order(id, id % 3, 10 * id, product=id % 2) for id in range(6)]
    customer.produce([make_order(0, 2, 50), *orders], topic)
    producer = Producer(kafka.client_settings)
    producer.produce(topic, None, json.dumps({"id": orders.pop()["id"]}))
    assert producer.flush(60) == 0

    def wait_for_rows(query, expected):
        wait_until(lambda: apply.poll() is not None or database.run(query) == expected, description=query)
        assert apply.poll() is None

    wait_for_rows("SELECT count(*) FROM customer", [(4,)])
    assert database.run("SELECT count(*) FROM orders") == [(0,)]  # No worker has inferred their products.
    product.start("run")
    wait_for_rows("SELECT id FROM orders ORDER BY id", [(id,) for id in range(5)])
    customer.produce([make_event(1, 5, "b")])
    wait_for_rows("SELECT city FROM orders JOIN customer ON surrogate_key = customer_key WHERE orders.id = 1", [("b",)])
    for dimension, role in ((customer, "customer"), (product, "product")):
        assert read_fact_keys(database, role) == compute_expected_keys(dimension, role, orders)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sqlite", "duckdb"])
def test_chained_dimension_added_to_star_gets_keys_of_earlier_facts(make_dimension, topic, engine, tmp_path):
    database = empty_database(engine, None, tmp_path)
    customer = make_dimension(database, "customer", topic)
    orders = [make_order(id, id % 3, id, product=id % 5) for id in range(40)]
    customer.produce(orders[:10], topic)
    customer.run("run", "--drain")
    customer.produce(orders[10:20], topic)
    assert "Applied 10 facts" in customer.run("apply", "--drain").stderr
    assert sorted(read_fact_keys(database, "customer")) == list(range(10))

    product = make_dimension(database, "product", f"{customer.name}.keyed.orders")
    for dimension in (customer, product):
        dimension.start("run")
    apply = product.start("apply", customer.path, "--listen", "0")
    customer.produce(orders[20:], topic)
    EndpointClient(apply).wait_for_sum(len(orders), "apply_messages_total", dimension="orders")
    apply.terminate()
    assert apply.wait(60) == 0
    for dimension, role in ((customer, "customer"), (product, "product")):
        assert read_fact_keys(database, role) == compute_expected_keys(dimension, role, orders)


@pytest.mark.slow
def test_facts_with_two_roles_get_a_key_for_each(make_dimension, topic, tmp_path):
    database = empty_database("sqlite", None, tmp_path)
    customer = make_dimension(database, "customer", topic)
    billing = customer.settings["facts"]["orders"]
    customer.configure(
        facts={"orders": billing, "gifts": billing | {"key": {"id": "product"}, "column": "product_key"}}
    )
    customer.produce(orders := [make_order(id, id, 1, product=id + 1) for id in range(4)], topic)
    customer.run("run", "--drain")
    customer.run("apply", "--drain")
    for role in ("customer", "product"):
        assert read_fact_keys(database, role) == compute_expected_keys(customer, role, orders)
