import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

from scd_stream.config import load_config
from scd_stream.errors import UsageError
from scd_stream.inference.encoded_types import get_encoding_options
from tests.inference.helpers import build_debezium_lines, get_types


@pytest.mark.parametrize("blank", ["", '""'])
def test_init_blank_id_stays_business_key(command, blank):
    Path("x.csv").write_text(f"name,id\nAda,a1\nBob,{blank}\nCy,a3\n")
    assert "1 null_key" in command("init", "dim.toml", "x.csv").stderr
    assert load_config("dim.toml").business_key == ["id"]


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,Ada\n1,Bob\n",
        "id,name\n1,Ada\n,Bob\n,Cy\n",
        "id,country_id\n1,7\n1,8\n1,8\n",
        "name,zip_code\nAda,1000\nBob,2000\n",
        "name,country_id,updated_at\nAda,1,2024-01-01\nBob,1,2024-01-01\n",
        "store_id,item_id,updated_at\n1,1,2024-01-01\n1,2,2024-01-01\n",
        "id,shop_id,updated_at\n1,7,2024-01-01\n2,7,2024-01-02\n",
    ],
)
def test_init_doubtful_key_is_refused(command, text):
    Path("x.csv").write_text(text)
    with pytest.raises(UsageError, match="Pass --key"):
        command("init", "shop.toml", "x.csv")
    assert not Path("shop.toml").exists()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("x.csv", 'id,x\n1,"2,2"\n2,"2,20"\n3,7\n', "string"),
        ("x.csv", "id;sizes\n1;2,2\n", "string"),
        ("x.csv", 'id,x\n1,"2,2"\n2,"0,5"\n', "decimal"),
        ("x.csv", 'id,price\n1,"2,2"\n', "decimal"),
        ("x.csv", f"id,x\n1,{'7' * 35}\n", "string"),
        ("x.csv", "id,x\n1,007\n2,12\n", "string"),
        ("x.csv", "id,zip\n1,98765\n", "string"),
        ("x.csv", "id,version\n1,1.10\n2,1.1\n", "string"),
        ("x.jsonl", f'{{"id": 1, "x": {"7" * 35}}}\n', "string"),
        ("x.jsonl", build_debezium_lines({"id": 1, "x": int("7" * 35)}), "string"),
        ("x.jsonl", build_debezium_lines({"id": 1, "x": 0.5}).replace("0.5", "0." + "7" * 35), "decimal"),
    ],
)
def test_init_lossy_type_is_not_chosen(init, name, text, expected):
    assert list(get_types(init(name, text=text)).values()) == ["int", expected]


@pytest.mark.parametrize(
    ("name", "value", "option"),
    [
        ("hired", 19_000, "hired=date or hired=int"),
        ("pay_day", 25, "pay_day=date or pay_day=int"),
        ("seen", 1704067200000000, "seen=timestamp:ms or seen=timestamp:us"),
        ("birth_date", None, "birth_date=date"),
        ("x", "MDk=", "x=decimal:SCALE"),
        ("x", "AYag", "x=decimal:SCALE"),
        ("x", "12.50", "x=decimal or x=string"),
    ],
)
def test_init_ambiguous_debezium_value_is_refused(init, name, value, option):
    with pytest.raises(UsageError, match=f"Pass --type {option}"):
        init("x.jsonl", text=build_debezium_lines({"id": 1, name: value}))


def test_init_plain_debezium_values_need_no_option(init):
    row = {
        "id": 19_000,
        "age": 41,
        "city": "Oslo",
        "country_id": 4000,
        "note": None,
        "x": {"scale": 2, "value": "MDk="},
    }
    config = init("x.jsonl", text=build_debezium_lines(row))
    assert list(get_types(config).values()) == ["int", "int", "string", "int", "string", "decimal"]


@pytest.mark.parametrize(("value", "type_text"), [("MDk=", "decimal:2"), ("123.45", "decimal")])
def test_init_type_option_decodes_debezium_values(init, run_and_export, value, type_text):
    text = build_debezium_lines({"id": 1, "hired": 19_000, "x": value})
    init("x.jsonl", "--type", "hired=date", "--type", f"x={type_text}", text=text)
    [row] = run_and_export("load", "x.jsonl")
    assert (row["hired"], row["x"]) == ("2022-01-08", "123.45")


@pytest.mark.parametrize(
    ("option", "message"),
    [("City=int", "Did you mean 'city'"), ("city=text", "expected one of"), ("city=int", "not of")],
)
def test_init_invalid_type_option_is_refused(init, option, message):
    with pytest.raises(UsageError, match=message):
        init("x.csv", "--type", option, text="id,city\n1,Oslo\n")


def test_init_on_terminal_prompts_for_each_question(init, monkeypatch):
    answers = iter(["date", "shop, item"])
    monkeypatch.setattr("scd_stream.cli.init._is_interactive", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: next(answers))
    config = init("x.jsonl", text=build_debezium_lines({"shop": "a", "item": "b", "hired": 19_000}))
    assert (config["business_key"], get_types(config)["hired"]) == (["shop", "item"], "date")


def test_init_table_beside_file_supplies_types_and_key(init, run_and_export):
    with duckdb.connect("source.duckdb") as database:
        database.execute(
            "CREATE TABLE staff (id INT, login TEXT PRIMARY KEY, hired DATE, pay DECIMAL(9, 2), seen TIMESTAMP, "
            "opens TIME, points INT, left_at TIMESTAMP)"
        )
    row = {"id": 1, "login": "MDk=", "hired": 7, "pay": "MDk=", "seen": 10**6, "opens": 36 * 10**8, "points": 19_000}
    text = build_debezium_lines(row | {"left_at": None})
    config = init("x.jsonl", "--table", "staff", "--url", "duckdb:///source.duckdb", text=text)
    assert config["business_key"] == ["login"]
    assert config["columns"]["left_at"] == {"type": "timestamp", "unit": "us", "scd": 2}
    [loaded] = run_and_export("load", "x.jsonl")
    assert [loaded[name] for name in row] == [
        1, "MDk=", "1970-01-08", "123.45", "1970-01-01T00:00:01Z", "01:00:00", 19_000,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("type_name", "sql_type", "expected"),
    [
        ("decimal", "numeric(10,2)", {"scale": 2}),
        ("decimal", "decimal(10)", {"scale": 0}),
        ("decimal", "numeric", {}),
        ("timestamp", "timestamp without time zone", {"unit": "us"}),
        ("timestamp", "timestamp(3) without time zone", {"unit": "ms"}),
        ("timestamp", "timestamp with time zone", {}),
        ("timestamp", "datetime", {"unit": "ms"}),
        ("timestamp", "datetime2(7)", {"unit": "ns"}),
    ],
)
def test_encoding_options_follow_sql_type(type_name, sql_type, expected):
    assert get_encoding_options(type_name, sql_type, []) == expected


def test_init_second_config_gets_own_directories(command):
    Path("x.csv").write_text("id,city\n1,Oslo\n")
    for path in ("customer.toml", "shop.toml"):
        command("init", path, "x.csv")
        command("load", path, "x.csv", "--as-of", "2024-03-01")
    assert "state" not in tomllib.loads(Path("customer.toml").read_text())
    shop = load_config("shop.toml")
    assert (shop.state.dir.name, shop.outputs.dir.name) == ("state-shop", "out-shop")
    assert '# table = "shop"' in Path("shop.toml").read_text()
    with pytest.raises(UsageError, match=r"shop.toml already defines .* Pass --name shop_2"):
        command("init", "other.toml", "x.csv", "--name", "shop")


def test_init_target_of_another_config_is_refused(command):
    with closing(sqlite3.connect("w.db")) as database:
        database.executescript("CREATE TABLE dim (sk INTEGER, id INTEGER); INSERT INTO dim VALUES (1, 1)")
    options = ("--table", "dim", "--url", "sqlite:///w.db")
    command("init", "first.toml", *options)
    with pytest.raises(UsageError, match=r"already the target of first\.toml"):
        command("init", "second.toml", *options)
