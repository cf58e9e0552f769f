"""The contract between the source formats and the decoder."""

from datetime import date
from typing import get_args

import pytest
from msgspec import convert

from scd_stream.config.history import Source
from scd_stream.config.source_formats import FORMAT_TRAITS
from scd_stream.engine.partitioner import Partitioner
from scd_stream.model.observation import LOG_DELETE, LOG_UPSERT
from scd_stream.model.shard_records import EventBatch
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.sources.base import ChangeEvent
from scd_stream.sources.decoder import EventDecoder
from scd_stream.sources.record_reader import RecordReader
from scd_stream.sources.registry import SOURCE_FORMATS, get_source_format
from scd_stream.sources.rows import RowParser
from scd_stream.sources.sampling import sample_rows
from tests.sources.builders import (
    TIME,
    UNAVAILABLE,
    make_decoder,
    make_dimension,
    make_envelope,
    make_message,
    with_schema,
)

ROW = {"id": 1, "city": "A"}


def test_every_format_has_a_factory_and_traits():
    names = set(get_args(Source.model_fields["format"].annotation))
    assert names == set(FORMAT_TRAITS) == {get_source_format(name).name for name in SOURCE_FORMATS}


class MultiRowParser(RowParser):
    shape = "log_entry"

    def parse(self, record, message, origin):
        return [ChangeEvent("upsert", self._layout.extract_cells(row), TIME, 5) for row in record["data"]]


def test_decoder_transforms_and_maps_each_row_of_a_message(monkeypatch):
    monkeypatch.setattr(get_source_format("rows"), "select_parser", lambda _: MultiRowParser)
    decoder = make_decoder(delete_when={"city": "X"})
    upsert, delete = decoder.decode(make_message({"data": [ROW, {"id": 2, "city": "X"}]}), "t")
    assert (upsert.kind, upsert.values, delete.kind, delete.business_key) == (LOG_UPSERT, (1, "A"), LOG_DELETE, b"\x02")
    assert decoder.decode(make_message({"data": []}), "t") is None
    upsert, invalid = decoder.decode(make_message({"data": [{"id": 2}, ROW]}), "t")
    assert (upsert.values, invalid.reason) == ((1, "A"), "missing_field")


@pytest.mark.parametrize(("format_name", "expected"), [("debezium", (None, 0b10)), ("rows", (UNAVAILABLE, 0))])
def test_placeholder_is_unchanged_only_in_events_of_its_format(format_name, expected):
    row = {"id": 1, "city": UNAVAILABLE}
    reader = RecordReader(*make_dimension(source={"format": format_name}), as_of=TIME)
    for event in (make_decoder(format=format_name).decode(make_message(row), "t"), reader.read_event(row, "f", 2)):
        assert (event.values[1], event.unchanged_mask) == expected
    assert reader.read_snapshot_row(row, "f", 2).values == (1, UNAVAILABLE)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (ROW, ("rows", [ROW])),
        (make_envelope("u", ROW | {"city": UNAVAILABLE}), ("debezium", [{"id": 1, "city": None}])),
        (make_envelope("d", None, ROW), ("debezium", [])),
        (ROW | {"__op": "c"}, ("debezium", [ROW])),
        (ROW | {"__deleted": "true"}, ("debezium", [])),
        ({"ts_ms": 1}, (None, [])),
    ],
)
def test_sample_rows_detects_format_and_unwraps_rows(record, expected):
    assert sample_rows(record, None) == expected


def test_sample_rows_decodes_logical_types():
    wrapper = with_schema(make_envelope("c", {"day": 19723}), day={"name": "io.debezium.time.Date"})
    assert sample_rows(wrapper["payload"], convert(wrapper["schema"], ConnectSchema))[1] == [{"day": date(2024, 1, 1)}]


def test_partitioner_counts_only_last_observation_of_a_message():
    config, schema = make_dimension(source={"format": "debezium"}, shards=1)
    key_change = make_message(make_envelope("u", ROW | {"id": 2}, ROW))
    batches = []
    partitioner = Partitioner(config, EventBatch(""), lambda _, batch: batches.append(batch))
    partitioner.route([EventDecoder(config, schema, from_log=True).decode(key_change, "t")])
    assert [observation.is_uncounted for observation in batches[0].items] == [True, False]
