import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scd_stream.errors import ScdError, UsageError
from scd_stream.model.observation import DELETE, UPSERT
from scd_stream.outputs.messages import MessageEncoder
from scd_stream.schema.versions import build_schema
from scd_stream.sources.fact_files import read_facts
from scd_stream.sources.files.columnar_mapper import ColumnarRowMapper
from scd_stream.sources.files.field_reader import FieldBatch
from scd_stream.sources.readers import (
    read_events,
    read_snapshot,
    read_snapshot_records,
    read_special_members,
)
from scd_stream.sources.record_reader import RecordReader
from tests.sources.files.builders import NOW, FileDimension, parse_micros, summarize_rows

ROWS = [(1, "Zürich"), (2, None)]
TIMED_SOURCE = {"time": "at", "delete_when": {"op": "D"}}


def build_parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def build_avro(rows):
    fields = [{"name": "id", "type": "long"}, {"name": "City", "type": ["null", "string"]}]
    records = [{"id": key, "City": city} for key, city in rows]
    fastavro.writer(buffer := io.BytesIO(), {"type": "record", "name": "Row", "fields": fields}, records, "deflate")
    return buffer.getvalue()


CONTENTS = {
    "csv": "id,city\n1,Zürich\n2,\n".encode(),
    "TSV": "id\tcity\n1\tZürich\n2\t\n".encode(),
    "jsonl": '\ufeff{"id":1,"city":"Zürich"}\r\n\r\n{"id":2,"city":null}'.encode(),
    "parquet": build_parquet(other=[0, 0], ID=[1, 2], city=["Zürich", None]),
    "avro": build_avro(ROWS),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def open_events(dimension, content, name, as_of=None, keep_raw=False):
    path = dimension.write_file(content, name)
    return read_events(dimension.config, dimension.schema, path, as_of=as_of, keep_raw=keep_raw)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("kind", CONTENTS)
def test_each_format_and_compression_gives_same_rows(tmp_path, kind, compression):
    dimension, content = FileDimension(tmp_path), COMPRESSORS[compression](CONTENTS[kind])
    snapshot = dimension.open_snapshot(content, f"t.{kind}{compression}")
    assert (summarize_rows(snapshot), snapshot.get_read_fraction()) == (ROWS, 1.0)
    assert summarize_rows(open_events(dimension, content, f"t.{kind}{compression}", NOW)) == ROWS


def test_multi_frame_zstandard_reads_without_pyarrow(tmp_path, monkeypatch):
    content = b"".join(map(COMPRESSORS[".zst"], CONTENTS["csv"].splitlines(keepends=True)))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert summarize_rows(FileDimension(tmp_path).open_snapshot(content, "t.csv.zst")) == ROWS


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_standard_input_format_is_detected(kind):
    program = f"""
import sys
{"" if kind == "parquet" else "sys.modules['pyarrow'] = None"}
from tests.sources.files.builders import *
dimension = FileDimension(Path())
rows = read_snapshot(dimension.config, dimension.schema, "-", NOW)
print(ascii(summarize_rows(rows)))
"""
    process = subprocess.run([sys.executable, "-c", program], input=CONTENTS[kind], capture_output=True, check=True)
    assert process.stdout.decode().strip() == ascii(ROWS)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("t.parquet", CONTENTS["parquet"][:-20], "cannot be read"),
        ("t.avro", b"id,city\n", "cannot be read"),
        ("t.csv.gz", b"id,city\n", "cannot be read"),
        ("t.csv.zst", b"id,city\n", "cannot be read"),
        ("t.parquet", build_parquet(id=[1]), "no column 'city'"),
        ("t.xls", b"PK", "Save the table as CSV"),
        ("t.xlsx", b"PK", "cannot be read"),
        ("t.csv.gz", COMPRESSORS[".gz"](b"id,city\n" + b"1,A\n" * 100_000)[:-10], "cannot be read"),
    ],
)
def test_unreadable_file_is_rejected_on_open(tmp_path, name, content, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        FileDimension(tmp_path).open_snapshot(content, name)


def test_truncated_file_fails_snapshot(tmp_path):
    rows = [(number, f"City {number * 7919 % 100_003}") for number in range(40_000)]
    snapshot = FileDimension(tmp_path).open_snapshot(build_avro(rows)[:-100], "t.avro")
    with pytest.raises(ScdError, match="is truncated or corrupt") as raised:
        list(snapshot)
    assert raised.value.exit_code == 1


def test_parquet_values_equal_their_text(tmp_path):
    columns = {"seen": "timestamp", "day": "date", "ratio": "float", "sum": "decimal", "tags": "json"}
    content = build_parquet(
        id=[1, 2],
        seen=pa.array([1_700_000_000_123_456_789] * 2, pa.timestamp("ns", "Europe/Zurich")),
        day=pa.array([19_786, 9_000_000], pa.date32()),
        ratio=pa.array([0.1] * 2, pa.float32()),
        sum=[Decimal("12345678901234567890.50")] * 2,
        tags=pa.array([[("b", 1), ("a", 2)]] * 2, pa.map_(pa.string(), pa.int8())),
    )
    values = (1, "2023-11-14T22:13:20.123456Z", "2024-03-04", 0.1, "12345678901234567890.5", '{"a":2,"b":1}')
    assert FileDimension(tmp_path, columns).read_rows(content, "t.parquet") == [values, "wrong_type@2"]


def test_missing_column_follows_on_missing(tmp_path):
    columns = {"kept": {"on_missing": "keep"}, "nulled": {"on_missing": "null"}, "city": {"from": ["town", "place"]}}
    snapshot = FileDimension(tmp_path, columns).open_snapshot("id,Place\n1,A\n")
    assert [(row.values, row.unchanged_mask) for row in snapshot] == [((1, None, None, "A"), 0b10)]
    assert snapshot.unchanged_mask == 0b10


def test_added_column_is_optional_only_in_older_files(tmp_path):
    dimension = FileDimension(tmp_path, {"city": "string", "tier": "string"})
    dimension.schema = build_schema(dimension.config, FileDimension(tmp_path).schema, NOW)
    assert dimension.open_snapshot("id,city\n1,A\n", as_of=NOW).unchanged_mask == 0b100
    with pytest.raises(UsageError, match="no column 'tier'"):
        dimension.open_snapshot("id,city\n1,A\n", as_of=NOW + 1)


def test_json_snapshot_ignores_source_format(tmp_path):
    dimension = FileDimension(tmp_path, source={"format": "debezium"})
    rows = list(dimension.open_snapshot('{"id":1,"city":"A"}\n{"id": 2}\n' + "[" * 200_000 + "\n7\n", "t.jsonl"))
    assert summarize_rows(rows) == [(1, "A"), "missing_field@2", "too_deep@3", "unreadable@4"]
    assert (rows[1].raw, rows[1].business_key) == (b'{"id": 2}', b"\x02")


TEXTS = ["1", "0", "-0", "-0.0", "007", "1.50", "1e3", "1,2", "null", "true", "", None, "9" * 19, "x" * 1100, "NaN"]
TEXTS += ["2024-03-04", "2024-03-04T09:00:00Z", "2024-03-04T09:00:00.1234567Z", "2024-03-04T09:00:00", " "]
TEXTS += ["__debezium_unavailable_value", "1e999", "0.1234567890123456789"]
OBJECTS = [
    1,
    True,
    1.0,
    2**63,
    Decimal("1.50"),
    date(2024, 3, 4),
    datetime(2024, 3, 4, tzinfo=UTC),
    b"a",
    [1],
    "\ud800",
]


@settings(max_examples=400, deadline=None)
@given(
    kind=st.sampled_from(["string", "int", "float", "decimal", "bool", "date", "timestamp", "bytes", "json"]),
    on_null=st.sampled_from(["null", "keep", "invalid"]),
    empty_is_null=st.booleans(),
    key=st.sampled_from(["id", "x"]),
    cells=st.lists(st.sampled_from(TEXTS + OBJECTS), min_size=1, max_size=3),
    textual=st.booleans(),
)
def test_columnar_mapper_matches_row_reader(tmp_path_factory, kind, on_null, empty_is_null, key, cells, textual):
    column = {"type": kind, "on_null": "null" if key == "x" else on_null, "empty_is_null": empty_is_null}
    dimension = FileDimension(tmp_path_factory.getbasetemp(), {"x": column}, business_key=key, source={"time": "x"})
    reader = RecordReader(dimension.config, dimension.schema, as_of=NOW)
    rows = [(str(n), cell) for n, cell in enumerate(cells) if not textual or cell is None or cell in TEXTS]
    batch = FieldBatch(range(len(rows)), dict(zip(("id", "x"), zip(*rows, strict=True), strict=False)))
    by_column = ColumnarRowMapper(dimension.schema, batch.cells, textual, "t", NOW, 0).read(batch) if rows else []
    for line, observation in enumerate(by_column):
        assert observation is None or repr(observation) == repr(
            reader.read_snapshot_row(batch.get_record(line), "t", line)
        )


def test_read_snapshot_records_matches_query_columns(tmp_path):
    dimension = FileDimension(tmp_path, source={"time": "at"})
    rows = [("A", 1, datetime(2024, 3, 4)), ("B", None, None)]
    read = list(read_snapshot_records(dimension.config, dimension.schema, "query", ["CITY", "ID", "AT"], rows, NOW))
    assert (summarize_rows(read), read[0].time, read[0].source_time) == (
        [(1, "A"), "null_key@2"],
        NOW,
        parse_micros("2024-03-04"),
    )
    with pytest.raises(UsageError, match="query has no column 'city'"):
        read_snapshot_records(dimension.config, dimension.schema, "query", ["id"], [], NOW)


def test_read_events_csv_gives_upserts_and_deletes(tmp_path):
    dimension = FileDimension(tmp_path, source=TIMED_SOURCE, files={"date_order": "dmy"})
    change, delete = open_events(
        dimension, "ID;City;At;Op\n1;A;04.03.2024 9:00;\n1;;05.03.2024;D\n", "t.csv", keep_raw=True
    )
    assert (change.kind, change.time, json.loads(change.raw)["city"]) == (UPSERT, parse_micros("2024-03-04T09:00"), "A")
    assert (delete.kind, delete.time, delete.origin, delete.offset) == (DELETE, parse_micros("2024-03-05"), "t.csv", 3)


@pytest.mark.parametrize("source", [{}, TIMED_SOURCE])
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_read_events_without_time_requires_as_of(tmp_path, kind, source):
    with pytest.raises(UsageError, match="--as-of"):
        open_events(FileDimension(tmp_path, source=source), CONTENTS[kind], f"t.{kind}")


def test_read_events_debezium_marker_in_csv_requires_delete_when(tmp_path):
    with pytest.raises(UsageError, match="delete_when"):
        open_events(FileDimension(tmp_path), "id,city,__deleted\n1,A,true\n", "t.csv", NOW)


def test_read_events_invalid_record_decodes_under_fixed_config(tmp_path):
    misconfigured = FileDimension(tmp_path, {"city": "int"}, source=TIMED_SOURCE)
    (invalid,) = open_events(misconfigured, '\n{"id":1,"city":"A","at":"2024-03-04"}\n', "day.jsonl")
    record = MessageEncoder(misconfigured.config, misconfigured.schema).encode_invalid(invalid)
    (event,) = open_events(FileDimension(tmp_path, source=TIMED_SOURCE), record, "invalid.jsonl")
    assert (event.values, event.time, event.origin, event.offset) == (
        (1, "A"),
        parse_micros("2024-03-04"),
        "day.jsonl",
        2,
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "Order;Customer;At;\n007;5;2024-03-04;\n"),
        ("t.jsonl", '{"Order":"007","customer":"5","at":"2024-03-04"}'),
        ("t.parquet", build_parquet(Order=["007"], customer=["5"], at=[date(2024, 3, 4)])),
    ],
)
def test_read_facts_keeps_all_fields(tmp_path, name, content):
    dimension = FileDimension(tmp_path, facts={"orders": {"key": {"id": "customer"}, "time": "at"}})
    (fact,) = read_facts(dimension.config, dimension.schema, "orders", dimension.write_file(content, name), NOW)
    assert (fact.business_key, fact.time) == (b"\x05", parse_micros("2024-03-04"))
    assert json.loads(fact.raw) == {"Order": "007", "customer": "5", "at": "2024-03-04"}


def test_read_special_members_returns_values_by_key(tmp_path):
    (tmp_path / "s.csv").write_text("Surrogate_Key,id,city\n-1,-1,Unknown\n-2,,\n")
    dimension = FileDimension(tmp_path, special=[{"file": "s.csv"}])
    assert dimension.schema.special == {-1: [-1, "Unknown"], -2: [None, None]}
    with pytest.raises(UsageError, match="line 2: surrogate_key"):
        read_special_members(dimension.config, dimension.write_file("surrogate_key,id\n,1\n"))


def test_missing_file_error_names_path(tmp_path):
    dimension = FileDimension(tmp_path)
    with pytest.raises(UsageError, match=r"missing\.csv: No such file"):
        read_snapshot(dimension.config, dimension.schema, tmp_path / "missing.csv", NOW)
