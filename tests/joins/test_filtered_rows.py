"""A child table without a row identity, in which a row that fails the filter has only some of its values."""

import pytest

from scd_stream.config import load_config
from scd_stream.jobs.session import open_dimension
from scd_stream.sources.decoder import EventDecoder
from tests.joins.builders import ADDRESS, make_envelope
from tests.sources.builders import make_message
from tests.support import make_timestamp, summarize_history

HOME = {"customer_id": 1, "kind": "home", "city": "Oslo"}
KEPT, REMOVED = [(1, "Oslo", 10, None)], [(1, "Oslo", 10, 20), (1, None, 20, None)]


@pytest.mark.parametrize(
    ("kind", "expected"), [("work", KEPT), ("home", REMOVED), ("", REMOVED), (None, REMOVED)], ids=repr
)
@pytest.mark.parametrize("fields", [{"city": None}, {"city": ""}, {"city": "Oslo", "floor": 0}], ids=repr)
def test_delete_with_partial_before_image_is_decided_by_logged_filter_field(simulate, fields, kind, expected):
    dimension = simulate(**ADDRESS, source={"format": "debezium"})
    dimension.load([make_envelope("c", 10, 1, {"id": 1})])
    delete = make_envelope("d", 20, 3, before=HOME | {"kind": kind} | fields)
    dimension.load([make_envelope("c", 10, 2, HOME), delete], join="address")
    assert summarize_history(dimension.rows()) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"kind": "work", "op": "D"}, KEPT),
        ({"kind": "work", "op": "U"}, KEPT),
        ({"kind": "home", "op": "D"}, REMOVED),
        ({"op": "D"}, REMOVED),
    ],
)
def test_row_without_values_removes_joined_row_unless_it_fails_filter(simulate, fields, expected):
    join = ADDRESS["joins"]["address"] | {"delete_when": {"op": "D"}}
    dimension = simulate(**ADDRESS | {"joins": {"address": join}})
    dimension.load([{"id": 1, "at": make_timestamp(10)}])
    rows = [HOME | {"at": make_timestamp(10)}, {"customer_id": 1, "at": make_timestamp(20)} | fields]
    dimension.load(rows, join="address")
    assert summarize_history(dimension.rows()) == expected


def test_delete_without_optional_filter_field_removes_joined_row(simulate):
    join = ADDRESS["joins"]["address"] | {"fields": {"kind": {"on_missing": "null"}}}
    dimension = simulate(**ADDRESS | {"joins": {"address": join}}, source={"format": "debezium"})
    dimension.load([make_envelope("c", 10, 1, {"id": 1})])
    delete = make_envelope("d", 20, 3, before={"customer_id": 1})
    dimension.load([make_envelope("c", 10, 2, HOME), delete], join="address")
    assert summarize_history(dimension.rows()) == REMOVED


@pytest.mark.parametrize(("key", "expected"), [({"id": 0}, "0"), ({"customer_id": 1}, None)])
def test_delete_with_identity_zero_keeps_it_only_if_the_message_key_has_it(make_project, key, expected):
    config = load_config(make_project(**ADDRESS, source={"format": "debezium"}).path)
    with open_dimension(config, write=True) as backend:
        decoder = EventDecoder(config, backend.get_schemas()[-1].get_table_schema("address"), from_log=True)
    delete = make_envelope("d", 20, 3, before=HOME | {"id": 0, "kind": "work"})
    [observation] = decoder.iter_decoded([make_message(delete, key)], "addresses/0")
    assert observation.values[0] == expected
