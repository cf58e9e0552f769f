import json

import pytest

from scd_stream.errors import UsageError
from tests.inference.helpers import get_types, to_json_lines

ROW = {"id": 7, "login": "ada", "hired": "2024-01-31"}
MAXWELL = {"database": "shop", "table": "staff", "type": "insert", "ts": 1704067200, "xid": 1, "data": ROW}
CANAL = {
    "database": "shop", "table": "staff", "type": "INSERT", "es": 1704067200000, "ts": 1704067200000, "id": 1,
    "isDdl": False, "old": None, "pkNames": ["login"], "data": [ROW | {"id": "7"}],
    "mysqlType": {"id": "int(11)", "login": "varchar(9)", "hired": "date"},
}  # fmt: skip
OGG = {"table": "S.STAFF", "op_type": "I", "op_ts": "2024-01-01 00:00:00.000000", "pos": "01", "after": ROW}
DMS_METADATA = {
    "timestamp": "2024-01-01T00:00:00Z", "record-type": "data", "operation": "insert",
    "schema-name": "shop", "table-name": "staff",
}  # fmt: skip


@pytest.mark.parametrize(
    ("format_name", "message", "key"),
    [
        ("maxwell", MAXWELL, "id"),
        ("maxwell", MAXWELL | {"primary_key_columns": ["login"]}, "login"),
        ("canal", CANAL, "login"),
        ("ogg", OGG | {"primary_keys": ["login"]}, "login"),
        ("dms", {"data": ROW, "metadata": DMS_METADATA}, "id"),
    ],
)
def test_init_envelope_gives_format_and_declared_key(init, run_and_export, format_name, message, key):
    config = init("x.jsonl", text=to_json_lines(message))
    assert (config["source"], config["business_key"]) == ({"format": format_name}, [key])
    assert get_types(config) == {"id": "int", "login": "string", "hired": "date"}
    [row] = run_and_export("load", "x.jsonl")
    assert row.items() >= ROW.items()


def test_init_mongodb_document_is_keyed_by_its_id(init, run_and_export):
    document = {"id": 19_000, "_id": {"$oid": "a" * 24}, "seen": {"$date": 0}, "pay": {"$numberDecimal": "1.25"}}
    source = {"connector": "mongodb", "ts_ms": 1704067200000, "ord": 1, "collection": "staff"}
    config = init("x.jsonl", text=to_json_lines({"op": "c", "after": json.dumps(document), "source": source}))
    assert config["business_key"] == ["_id"]
    [row] = run_and_export("load", "x.jsonl")
    assert [row[name] for name in document] == [19_000, "a" * 24, "1970-01-01T00:00:00Z", "1.25"]


def test_init_several_tables_need_source_table(init, run_and_export):
    text = to_json_lines(MAXWELL, MAXWELL | {"table": "orders", "data": {"id": 1, "total": 2}})
    with pytest.raises(UsageError, match=r"Pass --source-table shop\.staff or shop\.orders"):
        init("x.jsonl", text=text)
    with pytest.raises(UsageError, match="no table matches"):
        init("x.jsonl", "--source-table", "other")
    assert list(init("x.jsonl", "--source-table", "staff")["columns"]) == list(ROW)
    assert [row["id"] for row in run_and_export("load", "x.jsonl")] == [7]


def test_init_debezium_tables_with_different_columns_are_refused(init):
    events = [{"op": "c", "after": {"id": 1, name: "x"}, "source": {"ts_ms": 1, "table": name}} for name in "ab"]
    with pytest.raises(UsageError, match="tables with different columns: a, b"):
        init("x.jsonl", text=to_json_lines(*events))
