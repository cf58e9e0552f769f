"""How the snapshot readers handle delete markers and malformed rows."""

import pyarrow
import pytest
from pyarrow import parquet

from scd_stream.sources.readers import read_snapshot, read_snapshot_records
from scd_stream.sources.snapshot_filter import DeletedRow
from tests.sources.files.builders import NOW, FileDimension

SOFT_DELETES = {"delete_when": {"is_deleted": True}}


def test_snapshot_row_matching_delete_when_is_deleted_row(tmp_path):
    dimension = FileDimension(tmp_path, source=SOFT_DELETES)
    config, schema = dimension.config, dimension.schema
    parquet.write_table(
        pyarrow.table({"id": [1, 2], "city": ["A", "B"], "is_deleted": [None, True]}), tmp_path / "t.parquet"
    )
    for rows in (
        dimension.open_snapshot("id,city,Is_Deleted\n1,A,f\n2,B,t\n"),
        dimension.open_snapshot('{"id": 1, "city": "A"}\n{"id": 2, "is_deleted": true}\n', "t.jsonl"),
        read_snapshot(config, schema, tmp_path / "t.parquet", NOW),
        read_snapshot_records(config, schema, "query", ["id", "city", "is_deleted"], [(1, "A", 0), (2, "B", 1)], NOW),
    ):
        live, deleted = rows
        assert (live.values, type(deleted)) == ((1, "A"), DeletedRow)


@pytest.mark.parametrize(
    ("text", "expected_key"),
    [
        pytest.param("id,name,city\n12,B\n", b"\x0c", id="leading key"),
        pytest.param('name,id,city\nB,12,"A\n', b"\x0c", id="stray quote"),
        pytest.param("name,id,city\nB,7,12,A\n", None, id="shifted key"),
        pytest.param("id,name,city\n12\n", None, id="key may be cut"),
        pytest.param("id,name,city\n12,B", None, id="file ends in mid-line"),
        pytest.param("id,name,city\n12,B,A13,B,A\n", None, id="lost line end"),
        pytest.param("id,name,city\n12,B," + "x" * 1_100_000, None, id="file ends in an oversized line"),
    ],
)
def test_malformed_row_has_business_key_only_if_intact(tmp_path, text, expected_key):
    [invalid] = FileDimension(tmp_path, {"name": "string", "city": "string"}).open_snapshot(text)
    assert invalid.business_key == expected_key
