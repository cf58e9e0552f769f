"""The star of examples/shop on Postgres, Debezium and Kafka, with killed processes and lagging topics."""

import tomllib
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest

import testbed
from tests.faults import fault_helpers
from tests.faults.star_source import CURRENT_CUSTOMERS, CURRENT_PRODUCTS, Shop, relay_with_lag, repeat_in_background
from tests.sinks.databases import empty_database
from tests.support import create_topic, wait_until

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "shop"
TABLES = ("customers", "addresses", "categories", "subcategories", "products", "orders")
LAGGING_TABLES = ("addresses", "products")
WORKER_FAILPOINTS = ("facts.committed", "shards.offsets", "facts.offsets", "intake.produced", "joins.offsets")
APPLY_FAILPOINTS = ("job.rows", "job.facts", "job.position", "job.locked", "job.facts_applied")
WAREHOUSE_TABLES = """
    CREATE TABLE dim_customer (surrogate_key bigint PRIMARY KEY);
    CREATE TABLE dim_product (surrogate_key bigint PRIMARY KEY);
    CREATE TABLE fact_orders (
        id bigint PRIMARY KEY,
        customer_key bigint NOT NULL REFERENCES dim_customer,
        product_key bigint NOT NULL REFERENCES dim_product
    );
    CREATE TABLE rekeyed_facts (id bigint);
    CREATE FUNCTION record_rekey() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO rekeyed_facts SELECT new.id WHERE new.ordered_at = old.ordered_at; RETURN new; END';
    CREATE TRIGGER record_rekey AFTER UPDATE ON fact_orders FOR EACH ROW
        WHEN (new.customer_key <> old.customer_key OR new.product_key <> old.product_key)
        EXECUTE FUNCTION record_rekey()"""
AS_OF_KEY = """(
    SELECT surrogate_key FROM dim_{0} AS d WHERE d.id = {0}_id AND valid_from <= ordered_at
    AND (valid_to IS NULL OR ordered_at < valid_to))"""
# Pairs of a query on the source and one on the warehouse, which must return the same rows.
EQUAL_QUERIES = (
    (CURRENT_CUSTOMERS, "SELECT id, name, city FROM dim_customer WHERE is_current"),
    (CURRENT_PRODUCTS, "SELECT id, name, subcategory, category FROM dim_product WHERE is_current"),
    (
        "SELECT id, amount, ordered_at, customer_id, city, product_id, category FROM orders",
        """SELECT o.id, amount, ordered_at, c.id, city, p.id, category FROM fact_orders AS o
           JOIN dim_customer AS c ON c.surrogate_key = customer_key
           JOIN dim_product AS p ON p.surrogate_key = product_key""",
    ),
)


def read_example_config(name, prefix, warehouse):
    """Date changes by their commit, and read the lagging tables through the relay."""
    text = (EXAMPLE_DIRECTORY / f"{name}.toml").read_text().replace('time = "updated_at"', "")
    for table in TABLES:
        text = text.replace(f'"shop.public.{table}"', f'"{prefix}.public.{table}{".late" * (table in LAGGING_TABLES)}"')
    settings = tomllib.loads(text)
    del settings["name"], settings["kafka"]
    settings["target"]["url"] = warehouse.url.get_secret_value()
    settings["facts"]["orders"]["columns"][f"{name}_id"] = {"type": "int"}
    return settings


@pytest.mark.slow
def test_star_after_kills_and_lag_equals_source(make_project, kafka, postgres, tmp_path):
    prefix = f"shop_{uuid4().hex[:6]}"
    source, warehouse = (empty_database("postgres", postgres, tmp_path) for _ in range(2))
    source.run(
        (EXAMPLE_DIRECTORY / "shop.sql").read_text().partition("INSERT")[0],
        "ALTER TABLE orders ADD city text, ADD category text",
    )
    warehouse.run(WAREHOUSE_TABLES)
    lagging_topics = [f"{prefix}.public.{table}" for table in LAGGING_TABLES]
    for table in TABLES:
        create_topic(kafka, f"{prefix}.public.{table}", 3 if table == "orders" else 1)
    for topic in lagging_topics:
        create_topic(kafka, f"{topic}.late")
    customer, product = (
        make_project(kafka, **read_example_config(name, prefix, warehouse)) for name in ("customer", "product")
    )

    def start_process(name):
        command, state = ("apply", None) if name == "apply" else ("run", str(tmp_path / name))
        return fault_helpers.start(customer, command, product.path, state=state)

    def wait_for_kill(name):
        assert processes[name].wait(180) == -fault_helpers.KILL, processes[name].log.read_text()
        processes[name] = start_process(name)

    def read_differences():
        assert all(process.poll() is None for process in processes.values())
        with suppress(psycopg.errors.UndefinedColumn):
            return [set(source.run(expected)) ^ set(warehouse.run(actual)) for expected, actual in EQUAL_QUERIES]

    settings = {"database.dbname": source.url.get_secret_value().rpartition("/")[2]}
    with (
        source.connect() as connection,
        testbed.Debezium(tmp_path, kafka, postgres, TABLES, prefix=prefix, settings=settings),
        relay_with_lag(kafka, lagging_topics, lag_seconds=5) as pause_lock,
    ):
        shop = Shop(connection, seed=1)
        processes = {name: start_process(name) for name in ("a", "apply")}
        with repeat_in_background(lambda: shop.make_changes(4), 0.1):
            for failpoints in zip(WORKER_FAILPOINTS, APPLY_FAILPOINTS, strict=True):
                for name, failpoint in zip(processes, failpoints, strict=True):
                    fault_helpers.enable_failpoint(processes[name], failpoint, 3)
                    wait_for_kill(name)
                if failpoints[0] == WORKER_FAILPOINTS[2]:
                    second_worker = start_process("b")
                    wait_until(lambda log=second_worker.log: "took over" in log.read_text(), 180)
                    second_worker.kill()
        with pause_lock:  # These facts are written before the changes that determine their keys.
            shop.make_changes(300)
            query = "SELECT id, ordered_at FROM {} ORDER BY id"
            wait_until(lambda: source.run(query.format("orders")) == warehouse.run(query.format("fact_orders")), 180)
            fault_helpers.enable_failpoint(processes["apply"], "job.rekeyed")
        wait_for_kill("apply")
        with suppress(AssertionError):  # The next assertion shows the rows.
            wait_until(lambda: read_differences() == [set()] * 3, 180)
        assert read_differences() == [set()] * 3
    fault_helpers.stop_gracefully(*processes.values())
    customer.run("run", product.path, "--drain", env={"SCD_STREAM_STATE__DIR": str(tmp_path / "a")})
    customer.run("apply", product.path, "--drain")

    as_of_keys = f"{AS_OF_KEY.format('customer')}, {AS_OF_KEY.format('product')}"
    rows = warehouse.run(f"SELECT customer_key, product_key, {as_of_keys} FROM fact_orders")
    assert rows and [row[:2] for row in rows] == [row[2:] for row in rows]
    [(rekey_count,)] = warehouse.run("SELECT count(*) FROM rekeyed_facts")
    assert rekey_count, "no late event moved a fact"
    for project in (customer, product):
        assert not project.messages("invalid")
        project.run("verify")
    print(f"{shop.change_count} source transactions, {len(rows)} facts, {rekey_count} re-keyed")
