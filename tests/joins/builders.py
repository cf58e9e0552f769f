from tests.support import make_timestamp

CATEGORY = {
    "fields": {"category_id": {"type": "int"}},
    "joins": {"category": {"on": {"id": "category_id"}, "delete_when": {"op": "D"}}},
    "columns": {"id": {"type": "int"}, "category": {"join": "category", "from": "name"}},
}
ADDRESS = {
    "joins": {"address": {"on": {"customer_id": "id"}, "filter": "kind = 'home'"}},
    "columns": {"id": {"type": "int"}, "city": {"join": "address"}},
}


def make_product(id, category_id, hour, **fields):
    return {"id": id, "category_id": category_id, "at": make_timestamp(hour), **fields}


def make_category(id, name, hour, **fields):
    return {"id": id, "name": name, "at": make_timestamp(hour), **fields}


def make_envelope(op, hour, lsn, after=None, before=None):
    source = {"connector": "postgresql", "ts_ms": 1_704_067_200_000 + int(hour * 3_600_000), "lsn": lsn}
    return {"op": op, "before": before, "after": after, "source": source}
