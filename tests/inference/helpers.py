import json


def get_types(config):
    return {name: column["type"] for name, column in config["columns"].items()}


def to_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def build_debezium_lines(*rows):
    source = {"ts_ms": 1704067200000, "lsn": 1}
    return to_json_lines(*({"op": "c", "before": None, "after": row, "source": source} for row in rows))
