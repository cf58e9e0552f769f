"""Builds one change, given by its row images, in each producer's format."""

import json
from datetime import UTC, datetime
from itertools import count

from tests.sources.builders import MILLIS

SEQUENCE = count(1)


def format_time(second):
    return datetime.fromtimestamp(MILLIS // 1000 + second, UTC).isoformat()


def select_operation(before, after, insert, update, delete):
    return insert if before is None else delete if after is None else update


def select_changed(before, after):
    return {field: value for field, value in before.items() if after.get(field) != value}


def make_maxwell(before, after, second=0, table="customers"):
    return {
        "database": "shop", "table": table, "type": select_operation(before, after, "insert", "update", "delete"),
        "ts": MILLIS // 1000 + second, "xid": 10**6 - next(SEQUENCE), "commit": True, "data": after or before,
    } | ({"old": select_changed(before, after)} if before and after else {})  # fmt: skip


def make_canal(before, after, second=0, table="customers"):
    def to_text(row):
        return {field: value if value is None else str(value) for field, value in row.items()}

    return {
        "database": "shop", "table": table, "type": select_operation(before, after, "INSERT", "UPDATE", "DELETE"),
        "es": MILLIS + second * 1000, "id": next(SEQUENCE), "isDdl": False, "data": [to_text(after or before)],
        "old": [to_text(select_changed(before, after))] if before and after else None,
    }  # fmt: skip


def make_ogg(before, after, second=0, table="customers"):
    return {
        "table": f"shop.{table}", "op_type": select_operation(before, after, "I", "U", "D"), "before": before,
        "op_ts": format_time(second)[:19].replace("T", " "), "pos": f"{next(SEQUENCE):020}", "after": after,
    }  # fmt: skip


def make_dms(before, after, second=0, table="customers"):
    metadata = {
        "record-type": "data", "operation": select_operation(before, after, "insert", "update", "delete"),
        "timestamp": format_time(50), "commit-timestamp": format_time(second), "schema-name": "shop",
        "table-name": table, "transaction-id": next(SEQUENCE), "transaction-record-id": 1,
    }  # fmt: skip
    return {"data": after or before, "metadata": metadata} | ({"before-image": before} if before and after else {})


def make_mongodb(before, after, second=0):
    return {
        "op": select_operation(before, after, "c", "u", "d"),
        "source": {"connector": "mongodb", "ts_ms": MILLIS + second * 1000, "ord": next(SEQUENCE)},
        "before": before and json.dumps(before), "after": after and json.dumps(after),
    }  # fmt: skip
