"""Avro in and out, through Confluent's real client and Apicurio."""

import json
from datetime import UTC, datetime
from io import BytesIO

import fastavro
import pytest
from confluent_kafka import Message
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from hypothesis import given, settings
from hypothesis import strategies as st

from scd_stream.errors import OutageError, ScdError, UsageError
from scd_stream.model.member_state import Row, RowChange
from scd_stream.model.observation import TOMBSTONE, InvalidInput, Observation
from scd_stream.model.reports import StatisticsRecord
from scd_stream.outputs.messages import MessageDecoder, MessageEncoder
from scd_stream.outputs.schemas import build_avro_schema
from scd_stream.schema.versions import build_schema
from scd_stream.serializers.invalid_record import parse_invalid
from scd_stream.sources.facts import FactDecoder
from tests.sources.avro_builders import (
    AFTER,
    COLUMNS,
    ENVELOPE,
    PLAIN,
    VALUE,
    encode_avro,
    encode_framed,
    make_avro_decoder,
    make_record_schema,
)
from tests.sources.builders import (
    EVERY_TYPE,
    EVERY_VALUE,
    MILLIS,
    TIME,
    make_decoder,
    make_dimension,
    make_envelope,
    make_message,
)
from tests.sources.registry_double import RegistryDouble


def test_debezium_envelope_and_tombstone_are_decoded(registry):
    decoder = make_avro_decoder(registry, COLUMNS, format="debezium")
    actual = decoder.decode(make_message(encode_framed(registry, ENVELOPE, make_envelope("c", AFTER))), "t")
    assert (actual.time, actual.position, actual.unchanged_mask) == (TIME, 100, 0b100000)
    assert actual.values == (1, "2024-01-01", "2024-01-01T00:00:00Z", "1.5", 0.1, None)
    for key in (
        encode_framed(registry, make_record_schema("Key", id="int"), {"id": 1}),
        encode_framed(registry, "long", 1),
    ):
        tombstone = decoder.decode(make_message(None, key), "t")
        assert (tombstone.kind, tombstone.business_key) == (TOMBSTONE, actual.business_key)


@pytest.mark.parametrize(("precision", "scale", "expected"), [(5, -2, "123400"), (4, 6, "0.001234")])
def test_decimal_with_forbidden_scale_is_decoded(registry, precision, scale, expected):
    def build_schema(amount):
        return make_record_schema(
            "Amounts", id="int", amount=["null", amount], history={"type": "array", "items": amount}
        )

    schema = build_schema({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
    unscaled = (1234).to_bytes(2)
    data = encode_avro(build_schema("bytes"), {"id": 1, "amount": unscaled, "history": [unscaled]})
    messages = [make_message(b"\0" + registry.add(schema).to_bytes(4) + data)] * 20
    decoder = make_avro_decoder(registry, {"amount": "decimal", "history": "json"})
    decoded = decoder.decode_all(messages, "t") + decoder.decode_all(messages, "t")  # The second call decodes a batch.
    assert {item.values for item in decoded} == {(1, expected, f"[{expected}]")}


@pytest.mark.parametrize("version", ["v7", "v8"])
def test_registry_documented_apicurio_versions_are_read(registry, version):
    url = f"{registry.settings['url'].rpartition('/')[0]}/{version}"
    raw = encode_framed(registry, PLAIN, {"id": 1, "city": "A"})
    assert make_decoder(settings={"registry": {"url": url}}).decode(make_message(raw), "t").values == (1, "A")


def test_registry_unserved_api_version_raises_outage(registry):
    url = f"{registry.settings['url'].rpartition('/')[0]}/v6"
    with pytest.raises(OutageError, match="ccompat/v7"):
        make_decoder(settings={"registry": {"url": url}}).decode(make_message(b"\0\0\0\0\1"), "t")


def test_schema_reference_is_resolved(registry):
    registry.add(VALUE, "value")
    referring = json.loads(json.dumps(ENVELOPE).replace(json.dumps(VALUE), '"shop.Value"'))
    schema_id = registry.add(referring, references=[{"name": "shop.Value", "subject": "value", "version": 1}])
    raw = b"\0" + schema_id.to_bytes(4) + encode_avro(ENVELOPE, make_envelope("c", AFTER))
    assert (
        make_avro_decoder(registry, COLUMNS, format="debezium").decode(make_message(raw), "t").values[1] == "2024-01-01"
    )


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(("magic", "width"), [(b"\0", 4), (b"\1", 16)])
def test_every_framing_decodes_and_replays(registry_double, magic, width, in_header):
    prefix, data = magic + registry_double.add(PLAIN).to_bytes(width), encode_avro(PLAIN, {"id": -62, "city": "A"})
    assert data.startswith(b"{")
    message = Message(
        offset=7,
        timestamp=(1, MILLIS),
        value=data if in_header else prefix + data,
        headers=[("__value_schema_id", prefix)] if in_header else None,
    )
    invalid = make_avro_decoder(registry_double, {"city": "int"}).decode(message, "t")
    replayed = parse_invalid(MessageEncoder(*make_dimension()).encode_invalid(invalid))
    fixed_decoder = make_avro_decoder(registry_double)
    assert fixed_decoder.decode(message, "t").values == (-62, "A")
    assert fixed_decoder.decode(*replayed) == fixed_decoder.decode(message, "t")


def test_writer_schema_change_within_topic_is_decoded(registry):
    decoder = make_avro_decoder(registry, {"city": "string", "tier": {"type": "int", "on_missing": "null"}})
    wider = make_record_schema("Plain", tier="long", id="long", city="string")
    row = {"id": 1, "city": "A", "tier": 2}
    values = [encode_framed(registry, PLAIN, row), encode_framed(registry, wider, row), row]
    assert [decoder.decode(make_message(value), "t").values[2] for value in values] == [None, 2, 2]


def test_fact_in_avro_is_encoded_as_json(registry):
    facts = FactDecoder(*make_dimension(registry=registry.settings, facts={"f": {"key": {"id": "id"}}}), "f")
    fact = facts.decode(
        make_message(encode_framed(registry, ENVELOPE, make_envelope("c", AFTER | {"photo": b"\0"}))), "t"
    )
    assert (
        fact.raw == b'{"id":1,"day":"2024-01-01","seen":"2024-01-01T00:00:00","price":1.50,"ratio":0.1,"photo":"AA=="}'
    )


@pytest.mark.parametrize("status", [401, 404, 503])
def test_registry_failure_raises_outage(registry_double, status):
    decoder, message = (
        make_avro_decoder(registry_double),
        make_message(encode_framed(registry_double, PLAIN, {"id": 1, "city": "A"})),
    )
    registry_double.failure = status
    with pytest.raises(OutageError, match=str(status)):
        decoder.decode(message, "t")
    registry_double.failure = None
    assert decoder.decode(message, "t").values == (1, "A")


def test_registry_errors_omit_password():
    with RegistryDouble() as stopped:
        address = stopped.settings["url"].replace("http://", "user:s3cret@")
    with pytest.raises(OutageError) as outage:
        make_decoder(settings={"registry": {"url": f"http://{address}"}}).decode(make_message(b"\0\0\0\0\1"), "t")
    with pytest.raises(UsageError) as usage_error:
        make_decoder(settings={"registry": {"url": address}})
    assert "s3cret" not in f"{outage.value} {usage_error.value}"


def test_corrupt_avro_is_invalid(registry):
    decoder, valid = make_avro_decoder(registry), encode_framed(registry, PLAIN, {"id": 1, "city": "A"})
    protobuf = b"\0" + registry.add('syntax = "proto3"; message Row {}', "protobuf", schema_type="PROTOBUF").to_bytes(4)
    reasons = [decoder.decode(make_message(raw), "t").reason for raw in (valid[:3], valid[:-1], valid + b"!", protobuf)]
    assert reasons == ["unreadable"] * 4
    assert decoder.decode(make_message(b"\0\x63\0\0\0"), "t").reason == "unknown_schema"
    decoder = make_avro_decoder(registry, COLUMNS, format="debezium")
    event = encode_framed(registry, ENVELOPE, make_envelope("c", AFTER))

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.integers(5, len(event)), st.binary(max_size=12), st.integers(0, 4))
    def check_corruption(at, inserted, removed):
        actual = decoder.decode(make_message(event[:at] + inserted + event[at + removed :]), "t")
        assert isinstance(actual, Observation | InvalidInput | tuple | None)

    check_corruption()


def make_avro_dimension(registry, columns=None, name="dim", **outputs):
    kafka = {"bootstrap.servers": "unused"}
    return make_dimension(
        columns, name=name, kafka=kafka, registry=registry.settings, outputs={"format": "avro"} | outputs
    )


@pytest.mark.parametrize("json_as_text", [False, True])
def test_avro_and_json_outputs_decode_equal(registry, json_as_text, monkeypatch):
    monkeypatch.setattr("scd_stream.outputs.messages.get_current_micros", lambda: TIME)
    narrow = {"deleted": {"columns": ["day"]}}
    config, schema = make_avro_dimension(registry, EVERY_TYPE, **narrow)
    row, start = Row(5, TIME + 1, None, EVERY_VALUE), datetime(2024, 1, 1, tzinfo=UTC)
    reader = MessageDecoder(config, json_as_text=json_as_text)
    invalid = InvalidInput("unreadable", "No.", raw=b"\xff", raw_key=b"k", timestamp=5, origin="t/0")

    def messages(writer):
        return [
            writer.encode(RowChange("corrected", row, "late", 0b110, previous_row=row), 3, 9, True),
            writer.encode(RowChange("unchanged", Row(5, TIME, TIME + 1, (1,) + (None,) * 10), "same"), 3, None, True),
            writer.projected_encoders["deleted"](RowChange("deleted", row, "delete", removed=True), 3, 10, False),
            writer.encode_report(
                "statistics", StatisticsRecord("stream", "", None, start, start, 1, 2, 3, {"a": 1}, {}, {})
            ),
            writer.encode_invalid(invalid),
        ]

    in_avro = messages(MessageEncoder(config, schema))
    in_json = messages(MessageEncoder(*make_dimension(EVERY_TYPE, outputs=narrow)))
    assert [repr(reader.decode(item)) for item in in_avro] == [repr(reader.decode(item)) for item in in_json]
    assert parse_invalid(in_avro[-1], reader.decode)[0].value() == b"\xff"


def test_outputs_sharing_topic_are_read_by_confluent_deserializer(registry):
    writer = MessageEncoder(*make_avro_dimension(registry, name="shared", new_scd2="new", audit="invalid"))
    assert registry.list_subjects("shared.new", "shared.invalid") == {
        "shared.new-value", "shared.invalid-scd_stream.shared.Invalid", "shared.invalid-scd_stream.shared.Audit",
    }  # fmt: skip
    read = AvroDeserializer(SchemaRegistryClient(registry.settings), conf={"subject.name.strategy.type": "TOPIC"})
    data = writer.encode(RowChange("new", Row(5, TIME, None, (1, "A")), "new"), 0, 1, True)
    row = read(data, SerializationContext("shared.new", MessageField.VALUE))
    assert (row["city"], row["valid_from"]) == ("A", datetime(2024, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize("values", [EVERY_VALUE, (1, "", 0.0, "0", False, *[None] * 6)])
def test_output_bytes_match_registered_schema(registry, values):
    config, dimension_schema = make_avro_dimension(registry, EVERY_TYPE)
    data = MessageEncoder(config, dimension_schema).encode(
        RowChange("new", Row(5, TIME, None, values), "new"), 0, 0, True
    )
    schema = json.loads(registry.client.get_schema(int.from_bytes(data[1:5])).schema_str)
    row = fastavro.schemaless_reader(BytesIO(data[5:]), schema)
    assert data[5:] == encode_avro(schema, row)
    assert (row["price"], row["ok"], row["_seq"], row["_removed"]) == (values[3], values[4], 0, None)


def test_output_schema_with_added_column_is_fully_compatible(registry):
    old, new = make_avro_dimension(registry), make_avro_dimension(registry, {"city": "string", "tier": "int"})
    new = new[0], build_schema(new[0], old[1], TIME)
    for writer, reader, values, tier in ((old, new, (1, "A"), None), (new, old, (1, "A", 2), "absent")):
        data = MessageEncoder(*writer).encode(RowChange("new", Row(5, TIME, None, values), "new"), 0, 1, True)
        row = fastavro.schemaless_reader(
            BytesIO(data[5:]), build_avro_schema(*writer, "new"), build_avro_schema(*reader, "new")
        )
        assert (row["city"], row.get("tier", "absent")) == ("A", tier)


def test_disabled_output_registers_no_schema(registry):
    assert MessageEncoder(*make_avro_dimension(registry, name="quiet", invalid=False)).encode_invalid(
        InvalidInput("unreadable", "No.")
    )
    assert registry.list_subjects("quiet.invalid", "quiet.new-") == {"quiet.new-value"}


def test_incompatible_schema_error_names_remedy(registry):
    MessageEncoder(*make_avro_dimension(registry, {"tier": "int"}, "strict"))
    registry.client.set_compatibility("strict.new-value", "BACKWARD")
    with pytest.raises(ScdError, match=r"strict\.new-value .* compatibility") as error:
        MessageEncoder(*make_avro_dimension(registry, {"tier": "string"}, "strict"))
    assert not isinstance(error.value, OutageError)
