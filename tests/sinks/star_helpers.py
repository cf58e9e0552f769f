"""Two dimensions with one fact table, and a model of its keys that shares no code with the product."""

import json
from datetime import datetime

from tests.sinks.dimensions import Dimension
from tests.support import make_timestamp

ORDER_COLUMNS = {"id": {"type": "int"}, "amount": {"type": "decimal"}, "at": {"type": "timestamp"}}
UNKNOWN = [{"surrogate_key": -1, "values": {"id": -1}}]


def make_star_dimension(directory, database, role, kafka=None, fact=None, **settings):
    """Its facts name it in the field `role`, and get the column `<role>_key`."""
    orders = {"key": {"id": role}, "time": "at", "column": f"{role}_key", "table": "orders", "primary_key": ["id"]}
    orders |= {"columns": ORDER_COLUMNS} | (fact or {})
    dimension = Dimension(directory, database, kafka, facts={"orders": orders}, **settings)
    dimension.configure(target=dimension.settings["target"] | {"table": role})
    return dimension


def make_order(id, customer, minute, product=1, amount="1.5"):
    return {"id": id, "customer": customer, "product": product, "amount": amount, "at": make_timestamp(minute / 60)}


def write_orders(dimension, orders):
    path = dimension.directory / "orders.jsonl"
    path.write_text("".join(json.dumps(order) + "\n" for order in orders))
    return path


def find_key_at(rows, member, time, unknown=None):
    """The last non-empty row that starts by `time`, or else the member's first."""
    rows = sorted(
        (row["valid_from"] == row["valid_to"], datetime.fromisoformat(row["valid_from"]), row["surrogate_key"])
        for row in rows
        if row["id"] == member
    )
    started = [key for is_empty, start, key in rows if not is_empty and start <= datetime.fromisoformat(time)]
    return started[-1] if started else rows[0][2] if rows else unknown


def compute_expected_keys(dimension, role, orders, unknown=None):
    rows = list(dimension.export_rows().values())
    return {order["id"]: find_key_at(rows, order[role], order["at"], unknown) for order in orders}


def read_fact_keys(database, role):
    return dict(database.run(f"SELECT id, {role}_key FROM orders"))


def add_foreign_key(database, role):
    """Only the servers can add one to a table."""
    if database.engine in ("postgres", "mysql"):
        database.run(f"ALTER TABLE orders ADD FOREIGN KEY ({role}_key) REFERENCES {role} (surrogate_key)")
