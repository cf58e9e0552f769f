"""What a created table holds, what `check` predicts, and which row an error identifies."""

import pytest

from scd_stream.config import parse_config
from scd_stream.errors import ScdError, UsageError
from scd_stream.inspection.check import run_checks
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.runner import run_sink
from scd_stream.sinks.sql.capacity import require_row_fits
from scd_stream.sinks.sql.dialects import TARGET_DIALECTS
from tests.sinks.dimensions import COLUMNS, make_event
from tests.sinks.sink_helpers import (
    make_config,
    make_row,
    open_initialized_sink,
    open_test_sink,
    read_rows,
    write_messages,
)

SERVERS = ["postgres", "mysql", "mariadb"]


def check_target(dimension, *files):
    [finding] = [finding for finding in run_checks(dimension.config, list(files), 100) if finding.subject == "target"]
    return finding


def test_created_table_deep_json_and_configured_scale_round_trip(database):
    columns = {"id": {"type": "int"}, "doc": {"type": "json"}}
    columns |= {f"s{scale}": {"type": "decimal", "scale": scale} for scale in (18, 40)}
    settings = {"source": {"format": "debezium"}, "target": {"url": database.url.get_secret_value(), "table": "dim"}}
    config = parse_config({"name": "d", "business_key": "id", "columns": columns, **settings})
    doc = "[" * 100 + "0.12345678901234567890123456789" + "]" * 100
    rows = [make_row(1, doc=doc, s18="1." + "1" * 18, s40="1" * 60 + "." + "1" * 40)]
    with open_initialized_sink(config) as sink:
        write_messages(sink, *rows)
        assert read_rows(sink) == rows


@pytest.mark.parametrize(
    ("column_type", "value", "rejecting_engines"),
    [
        ("decimal", "0." + "3" * 31, {"mysql", "duckdb"}),
        ("float", "NaN", {"mysql"}),
        ("string", "secret\0", {"postgres"}),
    ],
    ids=["decimal", "NaN", "NUL"],
)
def test_check_fails_exactly_when_apply_rejects_value(dimension, column_type, value, rejecting_engines):
    dimension.configure(columns=COLUMNS | {"v": {"type": column_type}})
    events = [make_event(1, 0, v="1.5"), make_event(2, 0, v=value)]
    assert check_target(dimension, dimension.write_input(events[:1])).result != "failed"
    from_file = check_target(dimension, dimension.write_input(events))
    dimension.load(events)
    assert check_target(dimension) == from_file
    if dimension.database.engine in rejecting_engines:
        assert from_file.result == "failed"
        assert "column 'v'" in from_file.message
        assert "secret" not in from_file.message
        with pytest.raises(RowRejectedError, match=r"column 'v' .* surrogate key"):
            run_sink(dimension.config)
    else:
        assert from_file.result != "failed"
        assert run_sink(dimension.config).reloaded_rows == 2


@pytest.mark.parametrize("database", SERVERS, indirect=True)
def test_require_row_fits_limit_matches_server(database):
    def create_columns(count):
        return {f"c_{index}": "string" for index in range(count)}

    dialect = TARGET_DIALECTS[database.engine]
    accepted_count, rejected_count, length = (334, 340, 23) if database.engine == "postgres" else (195, 200, 40)
    with pytest.raises(UsageError, match="Use fewer columns"):
        require_row_fits(dialect, build_schema(make_config(database, create_columns(rejected_count))))
    require_row_fits(dialect, build_schema(make_config(database, create_columns(accepted_count))))
    with open_test_sink(database, create_columns(accepted_count)) as sink:
        rows = [make_row(1, **dict.fromkeys(create_columns(accepted_count), "x" * length))]
        write_messages(sink, *rows)
        assert read_rows(sink) == rows
    with pytest.raises(ScdError), open_test_sink(database, create_columns(rejected_count), table="wide") as sink:
        write_messages(sink, make_row(1, **dict.fromkeys(create_columns(rejected_count), "x" * length)))


def test_check_and_apply_missing_schema_report_its_name(dimension):
    dimension.configure(target=dimension.settings["target"] | {"table": "absent.dim"})
    dimension.load([make_event(1, 0)])
    finding = check_target(dimension)
    assert (finding.result, "absent" in finding.message) == ("failed", True)
    with pytest.raises(UsageError, match="absent"):
        run_sink(dimension.config)


@pytest.mark.parametrize(("constraint", "value"), [("NOT NULL", None), ("CHECK (city <> 'secret')", "secret")])
def test_write_batch_constraint_violation_reports_surrogate_key(database, constraint, value):
    database.run(f"CREATE TABLE dim (surrogate_key bigint PRIMARY KEY, city varchar(9) {constraint})")
    with open_test_sink(database, {"city": "string"}) as sink:
        with pytest.raises(RowRejectedError, match=r"surrogate key 6\.") as raised:
            write_messages(sink, *(make_row(key, city=value if key == 6 else "a") for key in range(1, 12)))
        assert read_rows(sink) == []
    assert "secret" not in str(raised.value).replace("<> 'secret'", "")
    assert value or "city" in str(raised.value)


@pytest.mark.parametrize("database", SERVERS, indirect=True)
def test_write_batch_rejected_delete_reports_surrogate_key(database):
    with open_test_sink(database, {}) as sink:
        write_messages(sink, *map(make_row, range(1, 6)))
        database.run(
            "CREATE TABLE facts (k bigint, FOREIGN KEY (k) REFERENCES dim (surrogate_key))",
            "INSERT INTO facts VALUES (4)",
        )
        with pytest.raises(RowRejectedError, match=r"surrogate key 4\."):
            write_messages(sink, *(make_row(key, _removed=True) for key in range(1, 6)))
        assert len(read_rows(sink)) == 5
