"""One database value makes one version, whether it arrives in the stream or in a dump. A real change makes two."""

import struct
from datetime import time
from io import BytesIO

import fastavro
import pyarrow
import pyarrow.parquet
import pytest

from scd_stream.simulate import Simulation
from scd_stream.sources.readers import read_snapshot
from tests.sources.avro_builders import make_record_schema
from tests.sources.builders import MILLIS, make_dimension, make_envelope, with_schema
from tests.support import make_timestamp

NANO_TIME = {"name": "io.debezium.time.NanoTime"}
ZONED_TIME = {"name": "io.debezium.time.ZonedTime"}
DATE = {"name": "io.debezium.time.Date", "optional": False}
DATETIME = {"name": "io.debezium.time.Timestamp", "optional": False}
TIMESTAMP = {"name": "io.debezium.time.ZonedTimestamp", "optional": False}
FLOAT = {"type": "double"}
# The column's type, the field's schema, the value in the stream, and the same value in a dump.
EQUIVALENT = [
    ("string", NANO_TIME, 30_600 * 10**9, "08:30:00.0000000"),
    ("string", NANO_TIME, 30_600_123_456_700, "8:30:00.1234567"),
    ("string", ZONED_TIME, "23:00:00Z", "01:00:00+02"),
    ("date", DATE, 0, "0000-00-00"),
    ("date", DATE, 0, "2024-03-00"),
    ("date", DATE | {"optional": True}, None, "2024-03-00"),
    ("timestamp", DATETIME, 0, "0000-00-00 00:00:00"),
    ("timestamp", TIMESTAMP, "1970-01-01T00:00:00Z", "0000-00-00 00:00:00"),
    ("float", FLOAT, 1.100000023841858, 1.1),
    ("float", FLOAT, 1.2345678, 1.23457),
    ("float", FLOAT, 122.41942, 122.419418),
    ("bool", {"type": "int8"}, 2, "2"),
    ("bool", {"type": "boolean"}, True, "-1"),
]


def build_simulation(column, **source):
    source = {"format": "debezium", "timezone": "Asia/Tokyo"} | source
    return Simulation(make_dimension({"x": column}, source=source)[0])


def build_update(hour, schema, before, after, position=0, op="u"):
    source = {"ts_ms": MILLIS + hour * 3_600_000, "file": "bin.1", "pos": hour * 10 + position}
    return with_schema(make_envelope(op, {"id": 1, "x": after}, {"id": 1, "x": before}, **source), x=schema)


def list_values(simulation):
    return [row["x"] for row in simulation.rows()]


@pytest.mark.parametrize("order", [(20, 30, 40), (40, 10, 30, 20)])
@pytest.mark.parametrize(("kind", "schema", "streamed", "dumped"), EQUIVALENT)
def test_equivalent_values_make_one_version(kind, schema, streamed, dumped, order):
    with build_simulation(kind) as simulation:
        for hour in order:
            if hour in (10, 30):
                simulation.load([build_update(hour, schema, streamed, streamed)])
            else:
                simulation.snapshot([{"id": 1, "x": dumped}], make_timestamp(hour))
        assert [row["valid_to"] for row in simulation.rows()] == [None]
        assert simulation.messages("invalid") == []


@pytest.mark.parametrize(
    ("kind", "schema", "before", "after"),
    [
        ("string", {"type": "string"}, "08:30:00", "08:30:00.000"),
        ("string", NANO_TIME, 0, 1000),
        ("date", DATE | {"optional": True}, None, 0),
        ("date", DATE, 0, 1),
        ("float", FLOAT, 100000.0, 100000.25),
    ],
)
def test_real_change_in_stream_makes_version(kind, schema, before, after):
    with build_simulation(kind) as simulation:
        simulation.load([build_update(10, schema, before, before)])
        # The second update of the transaction does not set the column.
        simulation.load([build_update(20, schema, before, after), build_update(20, schema, after, after, position=1)])
        assert len(set(list_values(simulation))) == 2


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("date", "1970-01-01", None),
        ("date", "2024-03-01", "0000-00-00"),
        ("string", "08:30:00", "08:30:00Z"),
        ("string", "08:30:00", "-08:30:00"),
        ("float", 100000.25, 100000.0),
        ("float", 123456792.0, 123456790.0),
    ],
)
def test_real_change_between_dumps_makes_version(kind, before, after):
    with build_simulation(kind, format="rows") as simulation:
        simulation.snapshot([{"id": 1, "x": before}], make_timestamp(10))
        simulation.snapshot([{"id": 1, "x": after}], make_timestamp(20))
        assert len(set(list_values(simulation))) == 2


def test_equivalent_value_is_no_type_0_change():
    with build_simulation({"type": "date", "scd": 0, "on_change": "reject"}) as simulation:
        simulation.load([build_update(10, DATE, 0, 0)])
        simulation.snapshot([{"id": 1, "x": "0000-00-00"}], make_timestamp(20))
        assert (list_values(simulation), simulation.messages("invalid")) == (["1970-01-01"], [])


def test_ambiguous_mask_beyond_64_columns_is_stored():
    padding = {f"c{index}": "A" for index in range(70)}
    config = make_dimension(dict.fromkeys([*padding, "x"], "string"), source={"format": "debezium"})[0]
    with Simulation(config) as simulation:
        simulation.load([with_schema(make_envelope("c", {"id": 1, "x": 0} | padding), x=NANO_TIME)])
        assert simulation.snapshot([{"id": 1, "x": "00:00:00.000"} | padding], make_timestamp(20)) == []


def test_widened_float_equals_avro_float(tmp_path):
    path = tmp_path / "dump.avro"
    with path.open("wb") as file:
        fastavro.writer(file, make_record_schema("Row", id="int", x=["null", "float"]), [{"id": 1, "x": 0.1}])
    with read_snapshot(*make_dimension({"x": "float"}), path, 0) as rows:
        assert [row.values for row in rows] == [(1, 0.1)]
    widened = struct.unpack("f", struct.pack("f", 0.1))[0]
    with build_simulation("float", format="rows") as simulation:
        simulation.snapshot([{"id": 1, "x": widened}], make_timestamp(10))
        assert simulation.snapshot([{"id": 1, "x": 0.1}], make_timestamp(20)) == []


def test_csv_and_parquet_dumps_make_no_version(make_project):
    schemas = {"opens": NANO_TIME, "paid": DATETIME, "ratio": FLOAT}
    columns = {"id": "int", "opens": "string", "paid": "timestamp", "ratio": "float"}
    project = make_project(
        columns={name: {"type": kind} for name, kind in columns.items()}, source={"format": "debezium"}
    )
    ids = list(range(300))
    streamed = {"opens": 30_600 * 10**9, "paid": 0, "ratio": 1.100000023841858}
    project.load(*(with_schema(make_envelope("c", {"id": id} | streamed, lsn=id), **schemas) for id in ids))
    lines = "".join(f"{id},08:30:00.000,0000-00-00 00:00:00,1.100\n" for id in ids)
    project.run(
        "snapshot", project.write_input(f"id,opens,paid,ratio\n{lines}", "dump.csv"), "--as-of", make_timestamp(10)
    )
    typed = {"opens": pyarrow.scalar(time(8, 30)), "paid": pyarrow.scalar(None, pyarrow.timestamp("us"))}
    typed["ratio"] = pyarrow.scalar(1.1, pyarrow.float32())
    table = pyarrow.table({"id": ids} | {name: pyarrow.repeat(value, len(ids)) for name, value in typed.items()})
    pyarrow.parquet.write_table(table, project.directory / "dump.parquet")
    project.run("snapshot", "dump.parquet", "--as-of", make_timestamp(20))
    assert len(project.export_checked_rows()) == len(ids)
    assert project.messages("invalid") == []


def build_schemaless_update(hour, before, after):
    source = {"ts_ms": MILLIS + hour * 3_600_000, "file": "bin.1", "pos": hour}
    return make_envelope("u", {"id": 1, "x": after}, {"id": 1, "x": before}, **source)


@pytest.mark.parametrize(
    ("column", "streamed"),
    [("date", 0), ({"type": "timestamp", "unit": "ms"}, 0), ("timestamp", "1970-01-01T00:00:00Z")],
)
def test_schemaless_zero_date_after_a_dump_makes_a_version_only_if_it_was_set(column, streamed):
    with build_simulation(column) as simulation:
        simulation.snapshot([{"id": 1, "x": "0000-00-00"}], make_timestamp(5))
        assert simulation.load(build_schemaless_update(hour, streamed, streamed) for hour in (10, 11)) == []
        simulation.load([build_schemaless_update(20, None, streamed)])
        assert len(set(list_values(simulation))) == 2


def test_mysql_boolean_equals_its_tinyint_in_an_int_column():
    with build_simulation("int") as simulation:
        simulation.snapshot([{"id": 1, "x": "1"}], make_timestamp(5))
        assert simulation.load([build_schemaless_update(10, True, True)]) == []
        simulation.load([build_update(20, {"type": "boolean"}, True, False)])
        assert (sorted(list_values(simulation)), simulation.messages("invalid")) == ([0, 1], [])


@pytest.mark.parametrize(
    ("setting", "value", "is_deleted"),
    [(1, "true", True), (1, "t", True), (1, "f", False), ("1", 1, True), ("1", 2, False), ("true", True, True)],
)
def test_delete_when_matches_a_flag_as_text_and_typed(setting, value, is_deleted):
    with build_simulation("int", delete_when={"flag": setting}) as simulation:
        simulation.snapshot([{"id": 1, "x": 1, "flag": value}], make_timestamp(5))
        assert list_values(simulation) == ([] if is_deleted else [1])


@pytest.mark.parametrize(("scale", "expected"), [(-2, "12300"), (7, "0.0000123")])
def test_avro_file_with_a_decimal_scale_that_avro_forbids_is_read(tmp_path, scale, expected):
    decimal = {"type": "bytes", "logicalType": "placeho", "precision": 3, "scale": scale}
    buffer, path = BytesIO(), tmp_path / "dump.avro"
    fastavro.writer(buffer, make_record_schema("Row", id="int", x=["null", decimal]), [{"id": 1, "x": bytes([123])}])
    path.write_bytes(buffer.getvalue().replace(b"placeho", b"decimal"))  # fastavro cannot write this schema.
    with read_snapshot(*make_dimension({"x": "decimal"}), path, 0) as rows:
        assert [row.values for row in rows] == [(1, expected)]
