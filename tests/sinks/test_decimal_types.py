"""`precision` and `scale` in the config, in SQL targets and in Parquet exports."""

from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from scd_stream.config import parse_config
from scd_stream.errors import ScdError, UsageError
from scd_stream.outputs.arrow_columns import UnrepresentableValueError, to_arrow_array, to_canonical_values
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.base import RowRejectedError
from scd_stream.sinks.sql.ddl import choose_sql_types
from scd_stream.sinks.sql.dialects import TARGET_DIALECTS
from tests import support
from tests.sinks.sink_helpers import make_row, open_initialized_sink, read_rows, write_messages

PRICE = {"type": "decimal", "precision": 7, "scale": 2}


def make_price_config(price, **settings):
    columns = {"id": {"type": "int"}, "price": price}
    return parse_config({"name": "d", "business_key": "id", "columns": columns, **settings})


@pytest.mark.parametrize(
    ("price", "message"),
    [
        (PRICE | {"scale": 8}, "columns.price: scale = 8 exceeds precision = 7"),
        (PRICE | {"precision": 39}, "columns.price.precision: .* 38"),
        ({"type": "int", "precision": 5}, "columns.price.precision has no effect"),
    ],
)
def test_parse_config_invalid_precision_raises_usage_error(price, message):
    with pytest.raises(UsageError, match=message):
        make_price_config(price)


@pytest.mark.parametrize(
    ("price", "expected"),
    [
        (PRICE, ["numeric(7,2)", "decimal(7,2)", "text", "decimal(7,2)", "decimal(7,2)"]),
        (
            {"expr": "id / 2.0", "precision": 38, "scale": 31},
            ["numeric(38,31)", "longtext", "text", "decimal(38,31)", "decimal(38,31)"],
        ),
    ],
)
def test_choose_sql_types_precision_sets_type(price, expected):
    schema = build_schema(make_price_config(price))
    assert [choose_sql_types(dialect, schema)["price"] for dialect in TARGET_DIALECTS.values()] == expected


@pytest.mark.parametrize("database", ["postgres", "mariadb", "duckdb"], indirect=True)
def test_write_batch_decimal_beyond_precision_is_rejected(database):
    config = make_price_config(PRICE, target={"url": database.url.get_secret_value(), "table": "dim"})
    with open_initialized_sink(config) as sink:
        write_messages(sink, make_row(1, price="-99999.9"))
        for price in ("0.125", "100000"):
            with pytest.raises(RowRejectedError, match="'price'"):
                write_messages(sink, make_row(2, price=price))
        assert read_rows(sink) == [make_row(1, price="-99999.9")]


@pytest.mark.parametrize("value", ["0.0000000000001", "1" + "0" * 26, str(2**128 + 1), "0." + "0" * 99 + "1", "9" * 99])
def test_to_arrow_array_decimal_beyond_precision_names_row(value):
    field, largest = pa.field("price", pa.decimal128(38, 12)), "9" * 26 + "." + "9" * 12
    assert to_canonical_values(to_arrow_array([largest, None, "100"], field, [1, 2, 3])) == [largest, None, "100"]
    with pytest.raises(UnrepresentableValueError, match=r"'price' \(decimal\(38,12\)\) .* surrogate key 2\."):
        to_arrow_array([largest, value], field, [1, 2])


def test_export_parquet_precision_writes_exact_decimal_or_fails(make_project, command, tmp_path):
    project = make_project(columns={"id": {"type": "int"}, "price": PRICE, "rate": {"type": "decimal"}})
    file = tmp_path / "rows.parquet"
    command("load", project.path, project.write_input([support.make_row(1, "", 0, price="12.5", rate="0.125")]))
    command("export", project.path, "-o", file)
    table = parquet.read_table(file, columns=["price", "rate"])
    assert table.schema.types == [pa.decimal128(7, 2), pa.string()]
    assert table.to_pylist() == [{"price": Decimal("12.50"), "rate": "0.125"}]

    command("load", project.path, project.write_input([support.make_row(1, "", 1, price="12.125", rate="1")]))
    with pytest.raises(ScdError, match=r"'price' \(decimal\(7,2\)\) cannot hold"):
        command("export", project.path, "-o", file)
    project.configure(columns=project.settings["columns"] | {"price": PRICE | {"scale": 3}})
    command("migrate", project.path)
    command("export", project.path, "-o", file)
    assert parquet.read_table(file)["price"].to_pylist() == [Decimal("12.5"), Decimal("12.125")]
