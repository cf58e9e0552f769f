"""Conditions, derived columns, nested fields and sequences, from the config to the observations."""

import random
import re
import subprocess
import sys

import pytest

from scd_stream.config import DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.model.observation import DELETE, LOG_DELETE, LOG_UPSERT, InvalidInput, get_position_sort_key
from scd_stream.schema.diff import diff_schemas
from scd_stream.simulate import Simulation
from scd_stream.sources.readers import read_events, read_snapshot, read_snapshot_records
from scd_stream.sources.snapshot_filter import DeletedRow
from tests.sources.builders import UNAVAILABLE, make_decoder, make_dimension, make_envelope, make_message, with_schema
from tests.support import DEFAULTS, make_row, make_timestamp, summarize_history

IS_TEST = {"fields": {"is_test": {"type": "bool"}}}


def decode(decoder, value, key=None):
    return decoder.decode(make_message(value, key), "topic")


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({"city": "string"}, {"source": {"filter": "city + 1"}}, "source.filter: .*`city`"),
        ({"city": "string"}, {"source": {"skip_when": "flag"}}, "source.skip_when: .*`flag`"),
        ({"city": "string"}, {"source": {"delete_when": "a = "}}, "source.delete_when"),
        ({"total": {"expr": "price * 2"}}, {}, "columns.total.expr: .*`price`"),
        ({"total": {"expr": "a", "from": "b"}}, {}, "columns.total: `expr` and `from`"),
        ({"id": {"expr": "1"}}, {}, "business_key: its expressions read no field"),
    ],
)
def test_config_with_invalid_expression_names_setting(columns, settings, expected):
    with pytest.raises(UsageError, match=expected):
        make_dimension(columns, **settings)


def test_config_without_expressions_does_not_import_sqlglot():
    script = (
        "import sys; from tests.sources.builders import make_decoder; make_decoder(); print('sqlglot' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_transforms_in_every_reader_give_equal_results(tmp_path):
    columns = {
        "total": {"expr": "round(price / count, 1)"},
        "city": {"from": "address.city"},
        "email": {"mask": "hash"},
    }
    fields = {"price": {"type": "decimal"}, "count": {"type": "int"}, "is_test": {"type": "bool"}}
    source = {"filter": "not is_test", "delete_when": "deleted is not null", "hash_key": "k"}
    config, schema = make_dimension(columns, fields=fields, source=source)
    header = ["id", "price", "count", "address", "email", "is_test", "deleted"]
    rows = [
        [1, "2.50", 2, '{"city":"A"}', "a", False, None],
        [2, "1", 0, None, "b", False, None],
        [3, None, 1, None, None, False, None],
        [4, "1", 0, None, "d", True, None],
        [5, "1", 1, None, "e", None, None],
        [6, "1", 1, None, "f", False, "yes"],
    ]
    lines = [[("" if cell is None else '"' + str(cell).replace('"', '""') + '"') for cell in row] for row in rows]
    (path := tmp_path / "rows.csv").write_text("".join(",".join(line) + "\n" for line in [header, *lines]))
    decoder = make_decoder(columns, settings={"fields": fields}, **source)

    def summarize(item):
        if isinstance(item, InvalidInput):
            return item.reason, item.business_key
        return None if isinstance(item, DeletedRow) else item.values or None

    expected = [summarize(decode(decoder, dict(zip(header, row, strict=True)))) for row in rows]
    assert expected[0][:3] == (1, "1.3", "A")
    assert expected[1:] == [("expression_failed", b"\x02"), (3, None, None, None), None, None, None]
    for reader in (
        read_snapshot(config, schema, path, 0),
        read_snapshot_records(config, schema, "query", header, rows, 0),
        read_events(config, schema, path, as_of=0, keep_raw=False),
    ):
        with reader as items:
            assert list(map(summarize, items)) == expected


def test_filter_with_missing_field_is_invalid_and_deletes_nothing():
    decoder = make_decoder(settings=IS_TEST, filter="not is_test")
    assert decode(decoder, {"id": 1, "city": "A"}).reason == "missing_field"
    config, schema = make_dimension(source={"filter": "not is_test"}, **IS_TEST)
    with pytest.raises(UsageError, match=re.escape("source.filter reads it")):
        read_snapshot_records(config, schema, "query", ["id", "city"], [], 0)


def test_derived_and_nested_columns_with_unavailable_input_keep_values():
    columns = {"label": {"expr": "upper(notes) || city"}, "zip": {"from": "address.zip"}}
    decoder = make_decoder(columns, format="debezium")
    event = decode(decoder, make_envelope("u", {"id": 1, "city": "A", "notes": UNAVAILABLE, "address": UNAVAILABLE}))
    assert (event.values, event.unchanged_mask) == ((1, None, None), 0b110)


@pytest.mark.parametrize(("on_missing", "expected"), [("keep", ((1, None), 2)), ("null", ((1, "Ada"), 0))])
def test_derived_column_with_missing_input_follows_on_missing(on_missing, expected):
    fields = {"last": {"on_missing": on_missing}}
    columns = {"name": {"expr": "concat_ws(' ', first, last)"}}
    event = decode(make_decoder(columns, settings={"fields": fields}), {"id": 1, "first": "Ada"})
    (row,) = read_snapshot_records(*make_dimension(columns, fields=fields), "query", ["id", "first"], [[1, "Ada"]], 0)
    assert (event.values, event.unchanged_mask) == (row.values, row.unchanged_mask) == expected
    assert decode(make_decoder(columns), {"id": 1, "first": "Ada"}).reason == "missing_field"


def test_nested_field_with_schema_decodes_logical_type():
    decoder = make_decoder({"born": {"type": "date", "from": "person.born"}}, format="debezium")
    person = {"type": "struct", "fields": [{"field": "born", "type": "int32", "name": "io.debezium.time.Date"}]}
    message = with_schema(make_envelope("c", {"id": 1, "person": {"born": 1}}), id={"type": "int32"}, person=person)
    assert decode(decoder, message).values == (1, "1970-01-02")


def test_derived_key_in_deletes_tombstones_and_key_changes_identifies_member():
    decoder = make_decoder({"id": {"expr": "upper(code)"}}, format="debezium")
    business_key = decode(decoder, make_envelope("c", {"code": "a"})).business_key
    assert decode(decoder, make_envelope("d", before={"code": "a"})).business_key == business_key
    assert decode(decoder, None, {"code": "A"}).business_key == business_key
    assert decode(decoder, make_envelope("u", {"code": "A"}, {"code": "a"})).kind == LOG_UPSERT
    delete, _ = decode(decoder, make_envelope("u", {"code": "b"}, {"code": "a"}))
    assert (delete.kind, delete.business_key) == (LOG_DELETE, business_key)


def test_skip_when_on_delete_needs_real_before_values():
    decoder = make_decoder(format="debezium", skip_when="city <> 'A'")
    assert decode(decoder, make_envelope("c", {"id": 1, "city": "B"})) is None
    assert decode(decoder, make_envelope("d", before={"id": 1, "city": "B"})) is None
    assert decode(decoder, make_envelope("d", before={"id": 1, "city": ""})).kind == LOG_DELETE


def test_delete_when_expression_on_flattened_event_takes_kafka_key():
    decoder = make_decoder(format="debezium", time="at", delete_when="cdc_op = 'd'")
    event = decode(decoder, {"id": 0, "city": "", "cdc_op": "d"}, {"id": 7})
    assert (event.kind, event.business_key) == (DELETE, b"\x07")


def test_conditions_with_unavailable_input_delete_nothing():
    message = make_envelope("u", {"id": 1, "city": "A", "notes": UNAVAILABLE})
    assert decode(make_decoder(format="debezium", delete_when="notes is null"), message).kind == LOG_UPSERT
    assert decode(make_decoder(format="debezium", filter="notes <> ''"), message).reason == "missing_field"


def test_derived_column_over_published_column_follows_its_value():
    columns = {"price": {"type": "decimal", "on_missing": "keep"}, "double": {"expr": "price * 2"}}
    config, schema = make_dimension(columns)
    for record, expected in [({"id": 1, "price": "1.50"}, ((1, "1.5", "3"), 0)), ({"id": 1}, ((1, None, None), 0b110))]:
        event = decode(make_decoder(columns), record)
        (row,) = read_snapshot_records(config, schema, "query", list(record), [list(record.values())], 0)
        assert (event.values, event.unchanged_mask) == (row.values, row.unchanged_mask) == expected


def test_sequence_of_several_fields_sorts_field_by_field():
    decoder, generator = make_decoder(sequence=["a", "b"]), random.Random(1)
    choices = [None, -(2**63), -2, -1.5, -1, 0, 0.25, 9, 10, 2**63 - 1, "a", "a b", "ab"]
    pairs = [(generator.choice(choices[1:]), generator.choice(choices)) for _ in range(300)]
    actual = sorted(
        pairs, key=lambda pair: decode(decoder, {"id": 1, "city": "A", "a": pair[0], "b": pair[1]}).position
    )
    assert actual == sorted(pairs, key=lambda pair: list(map(get_position_sort_key, pair)))


def test_transform_edits_need_migration_and_older_schemas_show_no_difference():
    def build(expr="a::int", fields=None, **source):
        return make_dimension({"total": {"expr": expr}}, fields=fields or {}, source=source)[1]

    for setting, schema in {
        "columns.total.expr": build("a::int + 1"),
        "fields.a.type": build(fields={"a": {"type": "decimal"}}),
        "source.filter": build(filter="b = 'x'"),
    }.items():
        assert [change[:2] for change in diff_schemas(build(), schema)] == [("migration", setting)]
    current = make_dimension(source={"sequence": ["lsn"]})[1]
    stored = make_dimension(source={"sequence": "lsn"})[1].model_dump_json(by_alias=True, exclude_defaults=True)
    assert diff_schemas(DimensionSchema.model_validate_json(stored), current) == []


def test_type_3_column_and_facts_follow_derived_columns():
    columns = {"id": {"expr": "upper(code)"}, "big": {"expr": "upper(city)"}, "was": {"scd": 3, "from": "big"}}
    facts = {"by_input": {"key": {"code": "ref"}}, "by_column": {"key": {"id": "ref"}}}
    with Simulation(DEFAULTS | {"name": "dim", "columns": columns, "facts": facts}) as dimension:
        dimension.load([make_row(0, "x", 10, code="a"), make_row(0, "y", 20, code="a")])
        assert dimension.snapshot([{"code": "A", "city": "Y"}], make_timestamp(30)) == []
        rows = dimension.rows()
        assert summarize_history(rows, "big", "was")[-1] == ("A", "Y", "X", 20, None)
        resolved = dimension.resolve("by_input", [{"ref": "a"}]) + dimension.resolve("by_column", [{"ref": "A"}])
        assert [fact["surrogate_key"] for fact in resolved] == [rows[-1]["surrogate_key"]] * 2
