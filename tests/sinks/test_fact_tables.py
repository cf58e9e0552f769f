"""Fact tables of embedded dimensions, on each real database."""

import random
import sqlite3
from decimal import Decimal

import pytest

from scd_stream.config import parse_config
from scd_stream.errors import UsageError
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.runner import run_sink
from scd_stream.sinks.verify import verify_sink
from tests.sinks.databases import ENGINES, empty_database
from tests.sinks.dimensions import COLUMNS, make_event, make_random_events
from tests.sinks.star_helpers import (
    ORDER_COLUMNS,
    UNKNOWN,
    add_foreign_key,
    compute_expected_keys,
    make_order,
    make_star_dimension,
    read_fact_keys,
    write_orders,
)

on_each_engine = pytest.mark.parametrize(
    "database",
    [pytest.param(engine, marks=[] if engine in ("postgres", "sqlite") else pytest.mark.slow) for engine in ENGINES],
    indirect=True,
)


@pytest.fixture
def sqlite(tmp_path):
    return empty_database("sqlite", None, tmp_path)


@pytest.fixture
def apply_orders(command):
    def apply(orders, *dimensions):
        paths = [dimension.path for dimension in dimensions]
        return command("apply", *paths, "--facts", "orders", write_orders(dimensions[0], orders))

    return apply


def make_debezium_event(operation, before=None, after=None):
    return {"op": operation, "before": before, "after": after, "source": {"ts_ms": 1_704_067_200_000}}


def test_star_with_late_events_and_removals_has_as_of_keys(database, tmp_path, apply_orders):
    removing = {"history": {"on_delete": "remove"}, "special": UNKNOWN}
    customer = make_star_dimension(tmp_path, database, "customer", fact={"unknown": -1}, **removing)
    product = make_star_dimension(tmp_path, database, "product", history={"first_start": "1900-01-01"})
    rng, orders = random.Random(1), {}
    events = make_random_events(1, 240, members=12, deletes=0.1)
    rng.shuffle(events)
    for step in range(4):
        if step % 2 == 0:
            members = [None, *range(15)]
            batch = [
                make_order(rng.randrange(80), rng.choice(members), rng.randrange(240), rng.choice(members))
                for _ in range(60)
            ]
            orders |= {order["id"]: order for order in batch}
            apply_orders(batch, customer, product)
        for dimension, role, unknown in ((customer, "customer", -1), (product, "product", None)):
            if step == 0:
                add_foreign_key(database, role)
            dimension.load(events[step * 60 : step * 60 + 60])
            run_sink(dimension.config)
            assert read_fact_keys(database, role) == compute_expected_keys(dimension, role, orders.values(), unknown)
    assert verify_sink(customer.config).is_consistent


@on_each_engine
def test_fact_changes_with_composite_key_are_applied_in_order(database, tmp_path, apply_orders):
    columns = ORDER_COLUMNS | {"region": {}, "note": {}}
    fact = {"primary_key": ["region", "id"], "columns": columns}
    customer = make_star_dimension(tmp_path, database, "customer", fact=fact)
    first, second, third = (make_order(id, 7, 1) | {"region": "eu", "note": f"n{id}"} for id in (1, 2, 3))
    other_region, toasted = first | {"region": "EU"}, {"note": "__debezium_unavailable_value", "amount": "2.25"}
    apply_orders([first, second, other_region], customer)
    changes = [("u", None, first | toasted), ("d", second, None), ("c", None, third), ("u", None, third | toasted)]
    changes.append(("u", other_region, other_region | {"id": 4}))
    customer.configure(source=customer.settings["source"] | {"decimals": "text"})
    customer.run("migrate")
    apply_orders([make_debezium_event(*change) for change in changes], customer)
    rows = [
        (id, region, note, Decimal(amount))
        for id, region, note, amount in database.run("SELECT id, region, note, amount FROM orders")
    ]
    assert sorted(rows) == [(1, "eu", "n1", 2.25), (3, "eu", "n3", 2.25), (4, "EU", "n1", 1.5)]


@on_each_engine
def test_verify_wrong_fact_key_is_reported_and_mended(database, tmp_path, apply_orders, command):
    customer = make_star_dimension(tmp_path, database, "customer")
    customer.load([make_event(7, 0, "a"), make_event(7, 10, "b")])
    orders = [make_order(1, 7, 5), make_order(2, 7, 15)]
    apply_orders(orders, customer)
    add_foreign_key(database, "customer")
    expected = compute_expected_keys(customer, "customer", orders)
    database.run(
        "INSERT INTO customer (surrogate_key, id) VALUES (999, 8)", "UPDATE orders SET customer_key = 999 WHERE id = 2"
    )
    output = command("verify", customer.path, code=1).output
    assert f"orders.customer_key of the fact 2 is 999, and should be {expected[2]}" in output
    command("verify", customer.path, "--mend")
    assert read_fact_keys(database, "customer") == expected
    assert verify_sink(customer.config).is_consistent


def test_fact_of_unknown_member_moves_to_its_first_row(sqlite, tmp_path, apply_orders):
    customer = make_star_dimension(tmp_path, sqlite, "customer", fact={"infer": False, "unknown": -1}, special=UNKNOWN)
    apply_orders([make_order(1, 7, 5)], customer)
    assert read_fact_keys(sqlite, "customer") == {1: -1}
    for minute, city in ((30, "a"), (20, "b"), (0, "c")):
        customer.load([make_event(7, minute, city)])
        run_sink(customer.config)
        assert sqlite.run("SELECT city FROM orders JOIN customer ON surrogate_key = customer_key") == [(city,)]


def test_fact_key_matches_by_ignore_case_and_local_inclusive_bounds(sqlite, tmp_path, apply_orders):
    history = {"timezone": "Asia/Tokyo", "granularity": "day", "end": "inclusive"}
    customer = make_star_dimension(tmp_path, sqlite, "customer", history=history)
    customer.configure(columns=COLUMNS | {"id": {"ignore_case": True}})
    sqlite.run("CREATE TABLE customer (surrogate_key integer, valid_from date, valid_to date)")
    customer.load([make_event("Straße", 0, "a"), make_event("straße", 1000, "b"), make_event("straße", 3000, "c")])
    apply_orders([make_order(1, "STRASSE", 899), make_order(2, "STRASSE", 900)], customer)
    assert sqlite.run("SELECT city FROM orders JOIN customer ON surrogate_key = customer_key ORDER BY orders.id") == [
        ("a",),
        ("b",),
    ]


def test_dimension_applied_without_its_facts_is_rekeyed_later(sqlite, tmp_path, apply_orders):
    customer = make_star_dimension(tmp_path, sqlite, "customer")
    customer.load([make_event(7, 0, "a")])
    apply_orders(orders := [make_order(1, 7, 15)], customer)
    customer.load([make_event(7, 10, "b")])
    run_sink(customer.config.model_copy(update={"facts": {}}))
    assert "without its fact tables" in verify_sink(customer.config).problems[0]
    run_sink(customer.config)
    assert read_fact_keys(sqlite, "customer") == compute_expected_keys(customer, "customer", orders)


def test_rekey_work_does_not_grow_with_unaffected_facts(tmp_path, apply_orders, monkeypatch):
    def count_steps(fact_count):
        """SQLite's count of executed instructions, in hundreds, for a repair that moves one fact."""
        (directory := tmp_path / str(fact_count)).mkdir()
        customer = make_star_dimension(directory, empty_database("sqlite", None, directory), "customer")
        customer.load([make_event(member, minute, f"c{minute}") for member in (0, 1) for minute in (0, 30)])
        apply_orders(
            [make_order(-1, 0, 25), *(make_order(id, id % 2, 5 + id % 2 * 20) for id in range(fact_count))], customer
        )
        customer.load([make_event(0, 20, "late")])
        steps, connect = [], sqlite3.connect

        def connect_counting(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_progress_handler(lambda: steps.append(1), 100)
            return connection

        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", connect_counting)
            run_sink(customer.config)
        assert customer.database.run(
            "SELECT orders.id FROM orders JOIN customer ON surrogate_key = customer_key AND city = 'late'"
        ) == [(-1,)]
        return len(steps)

    assert count_steps(2000) <= count_steps(10) + 5


def test_invalid_fact_is_published_and_not_written(sqlite, tmp_path, apply_orders):
    customer = make_star_dimension(tmp_path, sqlite, "customer")
    apply_orders([make_order(1, 7, 5), make_order(2, 7, 5, amount="many"), make_debezium_event("t")], customer)
    assert list(read_fact_keys(sqlite, "customer")) == [1]
    invalid = sorted((record["offset"], record["message"]) for record in customer.messages("invalid"))
    assert [offset for offset, _ in invalid] == [2, 3]
    assert "amount" in invalid[0][1] and "truncate" in invalid[1][1]


def test_invalid_fact_of_a_dimension_with_two_roles_is_published_once(sqlite, tmp_path, apply_orders):
    customer = make_star_dimension(tmp_path, sqlite, "customer")
    orders = customer.settings["facts"]["orders"]
    customer.configure(facts={"orders": orders, "other": orders | {"key": {"id": "product"}, "column": "product_key"}})
    apply_orders([make_order(1, 7, 5), make_order(2, 7, 5, amount="many")], customer)
    assert list(read_fact_keys(sqlite, "product")) == [1]
    assert [record["offset"] for record in customer.messages("invalid")] == [2]


def test_csv_facts_with_rounded_value_are_rejected_by_location(tmp_path, command):
    database = empty_database("duckdb", None, tmp_path)
    columns = ORDER_COLUMNS | {"amount": {"type": "decimal", "precision": 5, "scale": 1}}
    customer = make_star_dimension(tmp_path, database, "customer", fact={"columns": columns})
    path = customer.write_input("id,customer,at,amount\n1,7,2024-01-01,1.5\n2,7,2024-01-01,1.55\n", "orders.csv")
    with pytest.raises(RowRejectedError, match=r"'amount'.*the fact at .*orders\.csv:3"):
        command("apply", customer.path, "--facts", "orders", path)
    assert database.run("SELECT count(*) FROM orders") == [(0,)]


def test_apply_with_part_of_a_star_is_refused(sqlite, tmp_path, apply_orders):
    customer, product = (make_star_dimension(tmp_path, sqlite, role) for role in ("customer", "product"))
    apply_orders([make_order(1, 7, 5)], customer, product)
    with pytest.raises(UsageError, match="also has the key column product_key"):
        apply_orders([make_order(2, 8, 5)], customer)
    assert [row["id"] for row in customer.export_rows().values()] == [7]


@pytest.mark.parametrize(
    ("fact", "expected_text"),
    [({"column": "customer_key"}, "own `column`"), ({"primary_key": ["at"]}, "primary key"),
     ({"columns": {"id": {}}}, "column 'id' differently"), ({"topic": "other"}, "different facts")],
)  # fmt: skip
def test_star_with_contradicting_configs_is_refused(sqlite, tmp_path, apply_orders, fact, expected_text):
    dimensions = (
        make_star_dimension(tmp_path, sqlite, "customer"),
        make_star_dimension(tmp_path, sqlite, "product", fact=fact),
    )
    with pytest.raises(UsageError, match=expected_text):
        apply_orders([], *dimensions)


@pytest.mark.parametrize(
    ("fact", "settings", "expected_text"),
    [
        ({}, {"target": None}, r"Add \[target\]"),
        ({}, {"target": {"format": "delta", "url": "lake"}}, "covers one table"),
        ({"table": "dim"}, {}, "the dimension's table"),
        ({"table": None}, {}, "primary_key has no effect"),
        ({"primary_key": []}, {}, "primary_key: list"),
        ({"primary_key": "idd"}, {}, "Did you mean 'id'"),
        ({"column": "AMOUNT"}, {}, "names two columns"),
        ({}, {"table": {"valid_to": False}}, "Enable both"),
        ({"key": {"id": "id"}}, {"columns": {"id": {"mask": "hash"}}, "source": {"hash_key": "k"}}, "masked"),
    ],
)
def test_fact_table_config_error_names_setting(fact, settings, expected_text):
    orders = {"key": {"id": "customer"}, "table": "orders", "primary_key": "id", "columns": ORDER_COLUMNS} | fact
    config = {"name": "d", "business_key": "id", "columns": COLUMNS, "target": {"url": "sqlite:///w", "table": "dim"}}
    with pytest.raises(UsageError, match=expected_text):
        parse_config(config | {"facts": {"orders": orders}} | settings)
