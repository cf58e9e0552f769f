import json
from io import BytesIO

import fastavro
import pytest

from scd_stream.model.member_state import FIRST_ROW_FLAG, INFERRED_FLAG, AuditValues, Row, RowChange
from scd_stream.outputs.messages import MessageDecoder, MessageEncoder
from scd_stream.schema.versions import build_schema
from tests.sources.avro_builders import encode_avro
from tests.sources.builders import EVERY_TYPE, EVERY_VALUE, TIME, make_dimension

HISTORY = {"granularity": "day", "end": "inclusive", "first_start": "1900-01-01", "open_end": "9999-12-31"}
AUDIT_TABLE = {
    "valid_to": False, "current_values": ["Y", "N"], "inferred_values": [1, 0], "version": "n",
    "row_added": "added", "scd1_updated": "touched", "reason": "why",
}  # fmt: skip
LONGS = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)] + [2**63 - 1, -(2**63)]
STRINGS = ["\x02", "é😀", *("x" * length for length in (0, 1, 63, 64, 1023, 1024, 8191, 8192, 1_100_000))]


def assert_avro_equals_json(registry, name, changes, columns=None, previous_columns=None, outputs=None, **settings):
    def build_encoder(**format_settings):
        config, schema = make_dimension(columns, name=name, **settings, **format_settings)
        if previous_columns:
            schema = build_schema(config, make_dimension(previous_columns, name=name, **settings)[1], TIME)
        encoder = MessageEncoder(config, schema)
        return config, encoder.projected_encoders.get("deleted", encoder.encode)

    config, encode = build_encoder(
        kafka={"bootstrap.servers": "unused"}, registry=registry.settings, outputs={"format": "avro"} | (outputs or {})
    )
    encode_json, decode = build_encoder(outputs=outputs or {})[1], MessageDecoder(config).decode
    messages = [encode(change, index, index, index % 2 == 0) for index, change in enumerate(changes)]
    writer_schema = json.loads(registry.schemas[int.from_bytes(messages[0][1:5]) - 1]["schema"])
    for index, (change, data) in enumerate(zip(changes, messages, strict=True)):
        assert repr(decode(data)) == repr(decode(encode_json(change, index, index, index % 2 == 0)))
        assert data[5:] == encode_avro(writer_schema, fastavro.schemaless_reader(BytesIO(data[5:]), writer_schema))


def test_avro_row_at_length_boundaries_equals_json(registry_double):
    rows = [Row(number, TIME, None, (number, "A")) for number in LONGS]
    rows += [Row(1, -1, 0, (1, text)) for text in STRINGS]
    assert_avro_equals_json(registry_double, "boundaries", [RowChange("new", row, "x") for row in rows])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("conventions", {"history": HISTORY}),
        ("audited", {"table": AUDIT_TABLE}),
        ("projected", {"table": AUDIT_TABLE, "outputs": {"deleted": {"columns": ["photo", "seen", "why"]}}}),
        ("dropped", {"previous_columns": EVERY_TYPE, "columns": dict(list(EVERY_TYPE.items())[1:])}),
    ],
)
def test_avro_row_with_table_settings_equals_json(registry_double, name, settings):
    audit = AuditValues(2, TIME, TIME + 1, TIME + 2, TIME + 3, "changed")
    current = Row(5, TIME, None, EVERY_VALUE, FIRST_ROW_FLAG | INFERRED_FLAG, audit=audit)
    closed = Row(6, TIME, 2 * TIME, (1,) + (None,) * 10)
    changes = [
        RowChange("corrected", current, "late", 0b1100, previous_row=closed),
        RowChange("corrected", closed, "late", previous_row=current, removed=True),
    ]
    assert_avro_equals_json(registry_double, name, changes, **{"columns": EVERY_TYPE} | settings)
