import json
import subprocess
import sys
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import fastavro
import pytest
from jsonschema import Draft202012Validator

from scd_stream.config.outputs import OUTPUTS
from scd_stream.model.member_state import AuditValues, Row, RowChange
from scd_stream.model.reports import AuditRecord, StatisticsRecord
from scd_stream.outputs.messages import MessageEncoder
from scd_stream.outputs.schemas import build_avro_schema, build_config_schema, build_json_schema
from tests.sources.builders import EVERY_TYPE, EVERY_VALUE, TIME, make_decoder, make_dimension, make_message

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/customer/customer.toml"


def run_schema_command(*arguments):
    line = [sys.executable, "-c", "from scd_stream.cli import main; main()", "schema", EXAMPLE, *arguments]
    return subprocess.run(line, capture_output=True, encoding="utf-8")


def read_schema_files(directory):
    return {path.name: path.read_text(encoding="utf-8") for path in directory.iterdir() if path.name != "README.md"}


def test_schemas_directory_is_current(tmp_path):
    assert run_schema_command("--dir", tmp_path).stderr == ""
    assert read_schema_files(tmp_path) == read_schema_files(ROOT / "schemas"), (
        "Run: scd-stream schema examples/customer/customer.toml --dir schemas"
    )


def test_schema_command_prints_one_schema_and_suggests_name():
    assert fastavro.parse_schema(json.loads(run_schema_command("new.avsc").stdout))["name"].endswith(".Row")
    result = run_schema_command("postgresql.sql")
    assert result.returncode == 2
    assert "'postgres.sql'" in result.stderr


def test_every_output_validates_against_its_schema():
    table = {"current_values": ["Y", "N"], "version": "n", "row_added": "added", "reason": "why"}
    config, dimension_schema = make_dimension(EVERY_TYPE, table=table, outputs={"deleted": {"columns": ["day"]}})
    writer, start = MessageEncoder(config, dimension_schema), datetime(2024, 1, 1, tzinfo=UTC)
    full = Row(5, TIME, None, EVERY_VALUE, audit=AuditValues(1, TIME, reason="new"))
    empty = Row(5, TIME, TIME, (1,) + (None,) * len(EVERY_TYPE))
    statistics = StatisticsRecord("stream", "", None, start, start, 1, 2, 3, {"new": 1}, {}, {})
    messages = {
        "invalid": [
            writer.encode_invalid(make_decoder().decode(make_message(value), "t")) for value in (b"\xff", None)
        ],
        "audit": [writer.encode_report("audit", AuditRecord("load", "j", 1, start, start, "done", {"f": 2}, {}))],
        "statistics": [writer.encode_report("statistics", statistics)],
    }
    for output in OUTPUTS:
        encode = writer.projected_encoders.get(output, writer.encode)
        rows = [
            encode(RowChange(output, full, "repair", 0b10, previous_row=full, removed=True), 0, 1, True),
            encode(RowChange(output, empty, "new"), 0, None, False),
        ]
        schema = build_json_schema(config, dimension_schema, output)
        Draft202012Validator.check_schema(schema)
        for data in messages.get(output, rows):
            Draft202012Validator(schema | {"additionalProperties": False}).validate(json.loads(data))
        assert len(fastavro.parse_schema(build_avro_schema(config, dimension_schema, output))["fields"]) == len(
            schema["properties"]
        )


@pytest.mark.parametrize(
    ("edit", "valid"),
    [
        ({}, True),
        ({"target": {"url": {"env": "URL"}, "table": "t"}, "kafka": {"sasl": {"password": {"file": "f"}}}}, True),
        ({"outputs": {"new_scd2": "new", "unchanged": True}, "business_key": "id"}, True),
        ({"history": {"granularty": "day"}}, False),
        ({"columns": {"id": {"scd": 4}}}, False),
    ],
)
def test_config_schema_agrees_with_loader(edit, valid):
    document = json.loads(json.dumps(tomllib.loads(EXAMPLE.read_text(encoding="utf-8")), default=str))
    assert Draft202012Validator(build_config_schema()).is_valid(document | edit) == valid
