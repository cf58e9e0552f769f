import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

import psycopg
import pymysql
import pytest

from scd_stream.errors import UsageError
from tests.inference.helpers import get_types, to_json_lines
from tests.sources.registry_double import CREDENTIALS, RegistryDouble

EXAMPLE = Path(__file__).parents[2] / "examples/customer/events.jsonl"


def test_init_events_infers_time_and_delete_marker(init, run_and_export):
    config = init(EXAMPLE)
    assert get_types(config) == {"id": "int", "name": "string", "city": "string", "joined": "date"}
    assert config["business_key"] == ["id"]
    assert config["source"] == {"format": "rows", "time": "at", "delete_when": {"op": "DELETE"}}
    assert config["history"] == {"first_start": date(1900, 1, 1)}
    assert len(run_and_export("load", EXAMPLE)) == 6


def test_init_european_csv_infers_locale_and_keeps_codes(init, run_and_export):
    text = (
        'Store No;Item Code;Zip;Phone;Price;Since;Open;valid_from;"a ""b""";Left\n'
        "1;A;01234;+4179;1,5;31.01.2024;true;x;NA;NULL\n"
        "1;B;98765;+4180;12,25;01.02.2024;FALSE;y;NULL;3\n"
        "2;A;98765;+4181;3;02.02.2024;true;z;c;4\n"
    )
    config = init("items.csv", text=text)
    assert config["business_key"] == ["Store No", "Item Code"]
    assert config["files"] == {"date_order": "dmy", "null": ["NULL"]}
    assert config["columns"]["source_valid_from"]["from"] == "valid_from"
    rows = run_and_export("load", "items.csv", "--as-of", "2024-03-01")
    first = next(row for row in rows if row["a _b_"] == "NA")
    assert [first[name] for name in ("Zip", "Phone", "Price", "Since", "Open", "Left")] == [
        "01234", "+4179", "1.5", "2024-01-31", True, None,
    ]  # fmt: skip


def test_init_schemaless_debezium_infers_temporal_types(init, run_and_export):
    after = {"id": 1, "birth_date": 7000, "updated_at": 1704067200000000, "score": 0.5, "tags": ["a"]}
    source = {"ts_ms": 1704067200000, "lsn": 1}
    config = init("cdc.jsonl", text=to_json_lines({"op": "c", "before": None, "after": after, "source": source}))
    assert config["source"] == {"format": "debezium"}
    assert config["columns"]["updated_at"] == {"type": "timestamp", "unit": "us", "scd": 1}
    [row] = run_and_export("load", "cdc.jsonl")
    assert (row["birth_date"], row["updated_at"], row["score"]) == ("1989-03-02", "2024-01-01T00:00:00Z", 0.5)


def test_init_ssis_dimension_infers_table_conventions(init, run_and_export):
    text = (
        "CustomerKey,CustomerAlternateKey,Name,City,StartDate,EndDate,Status\n"
        "-1,NULL,Unknown,NULL,1900-01-01,9999-12-31,Current\n"
        "-2,NA,Other,NULL,1900-01-01,9999-12-31,Current\n"
        "1,AW1,One,Oslo,1900-01-01,2024-02-29,Expired\n"
        "2,AW2,Two,Rome,1900-01-01,9999-12-31,Current\n"
        "3,AW1,One,Bern,2024-03-01,9999-12-31,Current\n"
    ).replace("NULL", "")
    config = init("dim.csv", text=text)
    assert config["business_key"] == ["CustomerAlternateKey"]
    assert config["table"] == {
        "surrogate_key": "CustomerKey",
        "valid_from": "StartDate",
        "valid_to": "EndDate",
        "is_current": "Status",
        "is_inferred": False,
        "current_values": ["Current", "Expired"],
    }
    assert config["history"] == {
        "open_end": date(9999, 12, 31),
        "first_start": date(1900, 1, 1),
        "end": "inclusive",
        "granularity": "day",
    }
    ends = {row["CustomerKey"]: row["EndDate"][:10] for row in run_and_export("import", "dim.csv")}
    assert ends == {-1: "9999-12-31", -2: "9999-12-31", 1: "2024-02-29", 2: "9999-12-31", 3: "9999-12-31"}


def test_init_with_key_finds_header_below_titles(init):
    config = init("report.csv", "--key", "id", text="Report of shops\n\nid,city\n1,Oslo\n")
    assert get_types(config) == {"id": "int", "city": "string"}


@pytest.mark.parametrize(
    "text",
    [
        "Report of shops,,\n,,\nid,city,size\n1,Oslo,5\n",
        "Shop,,Figures\nid,city,size\n1,Oslo,5\n",
        "# Exported: 2024-01-01\n# By: me\nid;city;size\n1;Oslo;5\n",
        "Exported,2024-01-01,\nid,city,size\n1,Oslo,5\n",
        "\ufeffsep=|\nReport\nid|city|size\n1|Oslo|5\n",
        "id,city,size,,\n1,Oslo,5,,\n",
        ",id,city,size\n0,1,Oslo,5\n",
    ],
)
def test_init_without_key_finds_header(init, run_and_export, text):
    assert get_types(init("report.csv", text=text)) == {"id": "int", "city": "string", "size": "int"}
    [row] = run_and_export("load", "report.csv", "--as-of", "2024-03-01")
    assert (row["id"], row["city"], row["size"]) == (1, "Oslo", 5)


def build_csv_column(*cells):
    return "id;x\n" + "".join(f"{number};{cell}\n" for number, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.50", "7"], ["1234.5", "7"]),
        (["1.234,50", "2.000"], ["1234.5", "2000"]),
        (["1\xa0234,50", "(7,25)"], ["1234.5", "-7.25"]),
        (["1'234.50", "7.25-"], ["1234.5", "-7.25"]),
        (["\u22127", "(8)", "9"], [-7, -8, 9]),
        (["1.5E-03", "2"], ["0.0015", "2"]),
        (['"7"', '""'], [7, None]),
        (['"2024-03-04"', '""'], ["2024-03-04", None]),
        (["$1,234.50", "$7"], ["1234.5", "7"]),
        (["$5", "£7"], ["$5", "£7"]),
        (["(212)", "(415)"], ["(212)", "(415)"]),
        (["1E5", "2E5"], ["1E5", "2E5"]),
        (["123 456 789", "987 654 321"], ["123 456 789", "987 654 321"]),
    ],
)
def test_init_distinguishes_numbers_from_codes(init, run_and_export, cells, expected):
    init("x.csv", text=build_csv_column(*cells))
    rows = run_and_export("load", "x.csv", "--as-of", "2024-03-01")
    assert [row["x"] for row in sorted(rows, key=lambda row: row["id"])] == expected


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (build_csv_column("1.5", "2.5", "n/a"), "x is inferred as a string. 'n/a' is unlike most of its cells"),
        ("id,city\n1,Oslo\n2,Bern\nOther,\n", "id is inferred as a string. 'Other' is unlike"),
        (build_csv_column("1,234", "5"), "pass --decimal-mark"),
        (build_csv_column("1.234", "5"), "pass --decimal-mark"),
        (build_csv_column("1.23457E+15", "5"), "has lost its last digits"),
        ("id,birth_date\n1,45355\n", "birth_date looks like a spreadsheet's serial date"),
        ("id,,city\n1,a,Oslo\n", "A column has values and no name"),
        (build_csv_column("01234", "98765", "87654"), None),
        (build_csv_column("044 123 4567", "123-45-6789"), None),
    ],
)
def test_init_uncertain_type_warns(command, text, warning):
    Path("x.csv").write_text(text)
    stderr = command("init", "dim.toml", "x.csv").stderr
    assert warning in stderr if warning else "warning" not in stderr


@pytest.mark.parametrize(("marker", "expected"), [("NULL", None), ("none", "NULL")])
def test_init_null_in_text_column_needs_null_option(init, run_and_export, marker, expected):
    with pytest.raises(UsageError, match="Pass --null NULL or none"):
        init("x.csv", text=build_csv_column("NULL", "Oslo"))
    init("x.csv", "--null", marker)
    assert {row["x"] for row in run_and_export("load", "x.csv", "--as-of", "2024-03-01")} == {expected, "Oslo"}


def test_init_json_array_with_local_date_infers_date(init, run_and_export):
    init("x.json", text='[{"id": 1, "joined": "31/01/2024"}]')
    assert run_and_export("load", "x.json", "--as-of", "2024-03-01")[0]["joined"] == "2024-01-31"


def test_init_integral_decimal_can_be_business_key(init):
    assert init("x.csv", text="name,customer_id\na,1001.0\nb,1002.0\n")["business_key"] == ["customer_id"]


def test_init_business_dates_do_not_imply_dimension(init):
    config = init("contracts.csv", text="id,customer_id,start_date,end_date\n1,7,2024-01-01,\n2,7,2024-02-01,\n")
    assert "table" not in config
    assert config["business_key"] == ["id"]


def test_init_sqlite_flag_only_dimension_becomes_target(init, run_and_export, command):
    with closing(sqlite3.connect("warehouse.db")) as database:
        database.executescript("""
            CREATE TABLE dim (product_sk INTEGER PRIMARY KEY, sku TEXT, weight REAL, current_flag TEXT);
            INSERT INTO dim VALUES (5, 'A', NULL, 'N'), (6, 'A', NULL, 'Y'), (7, 'B', NULL, 'Y');""")
    config = init("--table", "dim", "--url", "sqlite:///warehouse.db")
    assert get_types(config) == {"sku": "string", "weight": "float"}
    assert config["table"]["current_values"] == ["Y", "N"]
    assert config["target"] == {"url": "sqlite:///warehouse.db", "table": "dim"}
    assert {row["product_sk"]: row["current_flag"] for row in run_and_export("import")} == {5: "N", 6: "Y", 7: "Y"}
    command("apply", "dim.toml")
    assert "They agree" in command("verify", "dim.toml").stdout


def test_init_postgres_table_writes_snapshot_without_password(init, run_and_export, postgres):
    with psycopg.connect(postgres.url(), autocommit=True) as database:
        database.execute("""
            CREATE TABLE init_shops (
                code text, zip text, rent numeric, extra jsonb, opened date, updated_at timestamptz,
                PRIMARY KEY (zip, code));
            INSERT INTO init_shops VALUES ('a', '2024-01-01', 1.5, '{"a": 1}', NULL, '2024-01-01Z')""")
    config = init("--table", "init_shops", "--url", postgres.url().replace("@", ":s3cret@"))
    assert get_types(config) == {
        "code": "string",
        "zip": "string",
        "rent": "decimal",
        "extra": "json",
        "opened": "date",
    }
    assert config["business_key"] == ["zip", "code"]
    assert "s3cret" not in Path("dim.toml").read_text()
    assert run_and_export("snapshot")[0]["extra"] == {"a": 1}


def test_init_mysql_boolean_is_int_unless_current_flag(init, mariadb):
    with pymysql.connect(host="127.0.0.1", port=mariadb.port, user=mariadb.user, database=mariadb.database) as database:
        cursor = database.cursor()
        cursor.execute("CREATE TABLE init_tiers (tier_sk int, code text, level boolean, is_current boolean)")
        cursor.execute("INSERT INTO init_tiers VALUES (1, 'a', 1, 0), (2, 'a', 0, 1), (3, 'b', 0, 1)")
        database.commit()
    config = init("--table", "init_tiers", "--url", mariadb.url())
    assert get_types(config) == {"code": "string", "level": "int"}
    assert "current_values" not in config["table"]


def test_init_avro_topic_uses_kafka_key(init, command, kafka, make_project, monkeypatch):
    project = make_project(kafka)
    born = {"name": "born", "type": {"type": "int", "connect.name": "io.debezium.time.Date"}}
    fields = [{"name": "id", "type": "int"}, {"name": "login", "type": "string"}, born]
    with RegistryDouble() as registry:
        number = registry.add({"type": "record", "name": "Row", "fields": fields})
        project.produce([b"\0" + number.to_bytes(4) + b"\x02\x02a\x04"], key=None)
        monkeypatch.setenv("SCD_STREAM_REGISTRY__BASIC_AUTH_USER_INFO", CREDENTIALS)
        project.produce([{"id": 2, "login": "b", "born": None}], key="login")
        config = init(
            "--topic", project.source_topic, "--kafka", kafka.bootstrap, "--registry", registry.settings["url"]
        )
        assert "The 2 newest messages are valid" in command("check", "dim.toml").stdout
    assert get_types(config) == {"id": "int", "login": "string", "born": "date"}
    assert config["business_key"] == ["login"]
    assert config["source"]["topics"] == [project.source_topic]
    assert CREDENTIALS not in Path("dim.toml").read_text()


def test_init_existing_file_is_not_overwritten(command):
    Path("dim.toml").write_text("mine")
    with pytest.raises(UsageError, match="never overwrites"):
        command("init", "dim.toml", EXAMPLE)
    assert Path("dim.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,city\n", [], "no rows to infer"),
        ("id,city\n1,a\n", ["--name", "my dim"], "Pass --name"),
        ("city,size\na,1\na,1\n", [], "Pass --key city or size"),
        ("id,city\n1,a\n", ["--key", "Id"], "Did you mean 'id'"),
        ("sk,id,valid_from,valid_to\n1,1,01/02/2024,\n", [], "Pass --date-order"),
    ],
)
def test_init_insufficient_sample_names_remedy(command, text, options, message):
    Path("sample.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        command("init", "dim.toml", "sample.csv", *options)
    assert not Path("dim.toml").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,city\n1,Oslo\n2,Rome\n", "snapshot dim.toml x.csv --as-of TIME"),
        ("id,city,op\n1,Oslo,I\n2,Rome,D\n", "load dim.toml x.csv --as-of TIME"),
        ("id,city,updated_at\n1,Oslo,2024-01-01T10:00:00Z\n", "load dim.toml x.csv"),
    ],
)
def test_init_suggests_snapshot_only_for_a_file_without_events(command, text, expected):
    Path("x.csv").write_text(text)
    assert f"Then: scd-stream {expected}\n" in command("init", "dim.toml", "x.csv").stderr
