"""What each real engine does with batches of row messages."""

import traceback

import pytest

from scd_stream.config import parse_config
from scd_stream.errors import UsageError
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.sql.ddl import build_ddl
from tests.sinks.sink_helpers import (
    LATER,
    START,
    make_checkpoint,
    make_config,
    make_row,
    open_test_sink,
    read_rows,
    write_messages,
)

EXTREMES = {
    "string": ["", " a\t\n\\N\\ '\" %s :x ? 😀 ", "007", "x" * 70_000],
    "int": [-(2**63), 2**63 - 1, 0],
    "float": [0.1, 1.7976931348623157e308, 5e-324, 0.30000000000000004],
    "decimal": ["-12345678901234567890123456.000000000001", "0", "1.5"],
    "bool": [True, False],
    "date": ["0001-01-01", "9999-12-31"],
    "timestamp": ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z", LATER],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "bytes": ["", "AP9cJw=="],
    "json": ['{"a":[1,0.5,null,"\\\\"],"b":"é"}', '"12"', "12"],
}


def test_write_batch_extreme_values_round_trip(database):
    rows = [
        make_row(
            n,
            **{f"a_{column_type}": values[n] if n < len(values) else None for column_type, values in EXTREMES.items()},
        )
        for n in range(5)
    ]
    with open_test_sink(database, {f"a_{column_type}": column_type for column_type in EXTREMES}) as sink:
        write_messages(sink, *rows)
        assert read_rows(sink) == rows


def test_write_batch_special_characters_in_identifiers_are_quoted(database):
    name, column = "a%s :b'`]; drop", "%(x)s :y ? '`]"
    with open_test_sink(database, {column: "string"}, table=name) as sink:
        write_messages(sink, make_row(1, **{column: "a"}))
        write_messages(sink, make_row(1, **{column: "b"}))
        assert sink.read_checkpoint() == make_checkpoint(0)
    assert database.run(f'SELECT "{column}" FROM "{name}"') == [("b",)]


def test_build_batch_repeated_key_keeps_last_message(database):
    with open_test_sink(database, {"city": "string"}) as sink:
        write_messages(sink, make_row(1, city="a"), make_row(2, city="a"))
        write_messages(
            sink,
            make_row(1, city="b"),
            make_row(1, city="B"),
            make_row(2, _removed=True),
            make_row(3, city="c"),
            make_row(3, _removed=True),
        )
        assert read_rows(sink) == [make_row(1, city="B")]


def test_build_ddl_table_has_no_lossy_columns(database):
    config = make_config(database, {"city": "string"})
    database.run(build_ddl(config, build_schema(config), database.engine))
    with open_test_sink(database, {"city": "string"}) as sink:
        assert not any(column.is_lossy for column in sink._mapping.columns)


def test_build_ddl_quotes_for_sql_server_and_rejects_unknown_dialect():
    config = parse_config({"name": "d", "business_key": "a]", "columns": {"a]": {}}})
    assert "[surrogate_key] bigint NOT NULL PRIMARY KEY,\n    [a]]] nvarchar(max)," in build_ddl(
        config, build_schema(config), "mssql"
    )
    with pytest.raises(UsageError, match="Did you mean 'postgres'"):
        build_ddl(config, build_schema(config), "postgre")


def test_write_batch_existing_table_keeps_names_types_and_extra_columns(database):
    identity = {
        "postgres": "int GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "mysql": "int AUTO_INCREMENT PRIMARY KEY",
        "sqlite": "integer PRIMARY KEY",
        "duckdb": "int DEFAULT nextval('s') PRIMARY KEY",
    }[database.engine]
    if database.engine == "duckdb":
        database.run("CREATE SEQUENCE s")
    database.run(
        f'CREATE TABLE "DIM" (own {identity}, "SURROGATE_KEY" int NOT NULL, "Id" smallint NOT NULL, code char(5), '
        "note varchar(9) DEFAULT 'new' NOT NULL, valid_from date, valid_to date, is_current smallint)",
        """INSERT INTO "DIM" ("SURROGATE_KEY", "Id", note) VALUES (1, 1, 'mine')""",
    )
    midnight_in_zurich = "2024-02-29T23:00:00Z"
    with open_test_sink(database, {"code": "string"}, history={"timezone": "Europe/Zurich"}) as sink:
        for _ in range(2):
            write_messages(sink, *(make_row(key, code="ab", valid_from=midnight_in_zurich) for key in (1, 2)))
        assert read_rows(sink) == [make_row(key, code="ab", valid_from="2024-03-01") for key in (1, 2)]
    assert database.run('SELECT own, note, is_current FROM "DIM" ORDER BY own') == [(1, "mine", 1), (2, "new", 1)]


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb", "duckdb"], indirect=True)
def test_write_batch_naive_timestamp_column_stores_local_time(database):
    naive_type = "datetime" if database.engine == "mysql" else "timestamp"
    database.run(
        f"CREATE TABLE dim (surrogate_key int, seen {naive_type}, valid_from {naive_type}, valid_to {naive_type})"
    )
    zones = {"history": {"timezone": "Europe/Zurich", "open_end": "2999-01-01"}, "source": {"timezone": "Asia/Tokyo"}}
    noon = "2024-07-01T12:00:00Z"
    with open_test_sink(database, {"seen": "timestamp"}, **zones) as sink:
        write_messages(sink, make_row(1, seen=noon, valid_from=noon, valid_to="2999-01-01T00:00:00Z"))
    [stored] = database.run("SELECT seen, valid_from, valid_to FROM dim")
    assert list(map(str, stored)) == ["2024-07-01 21:00:00", "2024-07-01 14:00:00", "2999-01-01 00:00:00"]


@pytest.mark.parametrize("database", ["postgres", "mysql", "mariadb"], indirect=True)
def test_write_batch_identity_key_column_stores_surrogate_keys(database):
    identity = "GENERATED ALWAYS AS IDENTITY" if database.engine == "postgres" else "AUTO_INCREMENT"
    database.run(f"CREATE TABLE dim (surrogate_key int {identity} PRIMARY KEY)")
    with open_test_sink(database, {}) as sink:
        write_messages(sink, make_row(-1), make_row(0), make_row(70))
    assert database.run("SELECT surrogate_key FROM dim ORDER BY 1") == [(-1,), (0,), (70,)]


def test_write_batch_unique_current_index_holds_in_any_row_order(database):
    with open_test_sink(database, {}):
        pass
    database.run(
        *{
            "mysql": ["ALTER TABLE dim ADD current_id bigint AS (IF(is_current, id, NULL)) STORED UNIQUE"],
            "duckdb": ["CREATE UNIQUE INDEX one ON dim ((CASE WHEN is_current THEN id END))"],
        }.get(database.engine, ["CREATE UNIQUE INDEX one ON dim (id) WHERE is_current"])
    )
    closed = {"id": 1, "is_current": False, "valid_to": LATER}
    with open_test_sink(database, {}) as sink:
        write_messages(sink, make_row(1))
        write_messages(sink, make_row(1, **closed), make_row(2, id=1))
        write_messages(sink, make_row(1), make_row(2, **closed))  # A repair opens the older row again.
        with pytest.raises(RowRejectedError, match=r"A constraint .* surrogate key 3\."):
            write_messages(sink, make_row(7), make_row(3, id=1))
        assert read_rows(sink) == [make_row(1), make_row(2, **closed)]


LOSSY_CASES = [
    ("postgres mysql mariadb", "varchar(3)", "string", "abc", "secret"),
    ("postgres mysql mariadb", "varchar(6)", "string", "abc", "secret  "),
    ("postgres mysql mariadb duckdb", "smallint", "int", 1, 7654321),
    ("postgres mysql mariadb duckdb", "decimal(9,2)", "decimal", "1.25", "765.4321"),
    ("postgres mysql mariadb duckdb", "float4", "float", 0.1, 7654321.123),
    ("postgres mysql mariadb duckdb", "timestamp(0) NULL", "timestamp", START, "2024-03-02T09:00:00.765432Z"),
    ("postgres mysql mariadb duckdb sqlite", "date", "timestamp", "2024-03-01T00:00:00Z", "2024-03-01T07:06:05Z"),
    ("postgres mysql mariadb duckdb sqlite", "integer", "string", "7", "007654321"),
    ("sqlite", "numeric", "decimal", "1.5", "7654321.000000000000000001"),
    ("postgres", "text", "string", "a", "secret\0"),
    ("postgres", "jsonb", "json", "1", '"secret\\u0000"'),
    ("mysql mariadb", "double", "float", 1.5, "NaN"),
    ("mysql mariadb", "timestamp(6) NULL", "timestamp", START, "9999-12-31T00:00:00Z"),
    ("mysql mariadb", "varchar(20) CHARACTER SET latin1", "string", "é", "secret 😀"),
    ("duckdb", "decimal(38,12)", "decimal", "1", "0.0000000000007654321"),
]


@pytest.mark.parametrize(
    ("database", "sql_type", "column_type", "valid_value", "lossy_value"),
    [(engine, *case) for engines, *case in LOSSY_CASES for engine in engines.split()],
    indirect=["database"],
    ids=ascii,
)
def test_write_batch_lossy_value_is_rejected_without_logging_it(
    database, sql_type, column_type, valid_value, lossy_value
):
    database.run(f"CREATE TABLE dim (surrogate_key bigint PRIMARY KEY, v {sql_type})")
    with open_test_sink(database, {"v": column_type}) as sink:
        write_messages(sink, make_row(1, v=valid_value))
        with pytest.raises(RowRejectedError, match=r"column 'v' .* surrogate key 5: .* run this again") as raised:
            write_messages(sink, *(make_row(key, v=lossy_value if key == 5 else valid_value) for key in range(2, 9)))
        assert len(read_rows(sink)) == 1
    traceback_text = "".join(traceback.format_exception(raised.value))
    assert str(lossy_value).strip('"\0 ') not in traceback_text


@pytest.mark.parametrize("database", ["postgres", "sqlite", "duckdb"], indirect=True)
def test_write_batch_non_finite_floats_round_trip(database):
    rows = [make_row(key, v=value) for key, value in enumerate(["NaN", "Infinity", "-Infinity", 0.1])]
    with open_test_sink(database, {"v": "float"}) as sink:
        write_messages(sink, *rows)
        assert read_rows(sink) == rows


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_write_batch_with_replace_nul_replaces_nul(database):
    with open_test_sink(database, {"s": "string", "j": "json"}, replace_nul="?") as sink:
        write_messages(sink, make_row(1, s="a\0", j=r'["\u0000","\\u0000"]'))
        assert read_rows(sink) == [make_row(1, s="a?", j=r'["?","\\u0000"]')]


def test_ensure_schema_missing_key_column_leaves_table_unchanged(database):
    database.run("CREATE TABLE dim (sk int)", "INSERT INTO dim VALUES (1)")
    with pytest.raises(UsageError, match=r"table\.surrogate_key"), open_test_sink(database, {}):
        pass
    assert database.run("SELECT * FROM dim") == [(1,)]


@pytest.mark.parametrize("database", ["mysql", "mariadb"], indirect=True)
def test_ensure_schema_nontransactional_engine_raises_usage_error(database):
    database.run("CREATE TABLE dim (surrogate_key int) ENGINE = MyISAM")
    with pytest.raises(UsageError, match="InnoDB"), open_test_sink(database, {}):
        pass
