"""`make demo-kafka`: a star schema from Postgres, through Debezium, Kafka, a worker and `apply`, all on loopback."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

from examples.demo_helpers import COMMAND, print_query
from testbed import Debezium, Kafka, Postgres
from testbed.process import Process

TABLES = ("customers", "addresses", "categories", "subcategories", "products", "orders")
ORDERS_QUERY = """
    SELECT o.id AS "order", to_char(ordered_at AT TIME ZONE 'UTC', 'YYYY-MM-DD') AS ordered_on, amount,
           customer_key, city, product_key, category
    FROM fact_orders AS o
    JOIN dim_customer AS c ON c.surrogate_key = customer_key
    JOIN dim_product AS p ON p.surrogate_key = product_key
    ORDER BY o.id"""
HISTORY_QUERY = """
    SELECT surrogate_key, id, name, city, valid_from::date, valid_to::date, is_current
    FROM dim_customer ORDER BY id, dim_customer.valid_from"""
# What happens, its statement, and then each order's city and category.
STEPS = (
    (
        "A category is renamed on 1 May, and an order follows. The earlier orders keep the old name.",
        "UPDATE categories SET name = 'Hardware', updated_at = '2024-05-01Z';\n"
        "INSERT INTO orders VALUES (3, 1, 1, 59.70, '2024-05-10Z')",
        [("Lisbon", "Tools"), ("Lisbon", "Tools"), ("Lisbon", "Hardware")],
    ),
    (
        "A late event: the customer moved on 1 March. Orders 2 and 3 move to the new row.",
        "UPDATE addresses SET city = 'Madrid', updated_at = '2024-03-01Z' WHERE id = 1",
        [("Lisbon", "Tools"), ("Madrid", "Tools"), ("Madrid", "Hardware")],
    ),
)


def has_orders(warehouse: psycopg.Connection, expected: list[tuple[str, str]]) -> bool:
    with suppress(psycopg.errors.UndefinedTable):
        return [(row[4], row[6]) for row in warehouse.execute(ORDERS_QUERY)] == expected
    return False


with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as exit_stack:
    directory = Path(temporary_directory)
    shutil.copytree(Path(__file__).parent / "shop", directory, dirs_exist_ok=True, copy_function=shutil.copy)
    print("Starting Postgres, Kafka and Debezium. The first run fetches their jars.", flush=True)
    postgres, kafka = exit_stack.enter_context(Postgres(directory)), exit_stack.enter_context(Kafka(directory))
    source = exit_stack.enter_context(psycopg.connect(postgres.url(), autocommit=True))
    source.execute("CREATE DATABASE warehouse")
    source.execute((directory / "shop.sql").read_bytes())
    warehouse = exit_stack.enter_context(psycopg.connect(postgres.url("warehouse"), autocommit=True))
    warehouse.execute("SET TimeZone = 'UTC'")
    exit_stack.enter_context(Debezium(directory, kafka, postgres, TABLES))

    os.environ.update(KAFKA_SERVERS=kafka.bootstrap, WAREHOUSE_URL=postgres.url("warehouse"))
    configs = [directory / "customer.toml", directory / "product.toml"]
    for command in ("run", "apply"):
        print(f"$ scd-stream {command} customer.toml product.toml &", flush=True)
        process = Process([*COMMAND, command, *configs], directory / f"{command}.log")
        exit_stack.callback(process.stop, kill=False)
    process.wait_until(lambda: has_orders(warehouse, [("Lisbon", "Tools")] * 2))
    for name in ("customer", "product"):
        warehouse.execute(f"ALTER TABLE fact_orders ADD FOREIGN KEY ({name}_key) REFERENCES dim_{name}")
    print("\nSix source tables became two dimensions and a fact table, whose foreign keys are now enforced.")
    print_query(warehouse, ORDERS_QUERY)

    for description, statements, expected_orders in STEPS:
        print(f"{description}\n{statements}", flush=True)
        source.execute(statements)
        start = time.monotonic()
        process.wait_until(lambda expected=expected_orders: has_orders(warehouse, expected))
        print(f"-- in the warehouse after {time.monotonic() - start:.1f} s", flush=True)
        print_query(warehouse, ORDERS_QUERY)
    print("dim_customer:")
    print_query(warehouse, HISTORY_QUERY)
