"""Maxwell, Canal, GoldenGate, DMS and MongoDB: the rules that they share, and then each format's own."""

import json

import pytest

from scd_stream.errors import GuardError
from scd_stream.model.observation import LOG_DELETE, LOG_READ, TOMBSTONE
from scd_stream.simulate import Simulation
from scd_stream.sources.sampling import sample_rows
from tests.sources.builders import MILLIS, TIME, make_decoder, make_message
from tests.sources.change_log_builders import format_time, make_canal, make_dms, make_maxwell, make_mongodb, make_ogg

A, B, C = ({"id": 1, "city": city} for city in "ABC")
BUILDERS = {"maxwell": make_maxwell, "canal": make_canal, "ogg": make_ogg, "dms": make_dms, "debezium": make_mongodb}
TRUNCATES = {
    "canal": lambda table: make_canal(None, A, 10, table) | {"type": "TRUNCATE", "isDdl": True, "data": None},
    "ogg": lambda table: make_ogg(None, None, 10, table) | {"op_type": "T"},
    "dms": lambda table: {
        "metadata": make_dms(None, A, 10, table)["metadata"] | {"record-type": "control", "operation": "truncate-table"}
    },
}
each_format = pytest.mark.parametrize(("format_name", "make"), BUILDERS.items())


def open_simulation(format_name, facts=None, **source):
    columns = {"id": {"type": "int"}, "city": {"type": "string"}}
    config = {"name": "dim", "business_key": ["id"], "columns": columns, "shards": 1, "facts": facts or {}}
    return Simulation(config | {"source": {"format": format_name} | source})


def list_rows(dimension):
    """Return the id, city, start second and end second of each row that is not empty."""
    return sorted(
        (row["id"], row["city"], int(row["valid_from"][17:19]), row["valid_to"] and int(row["valid_to"][17:19]))
        for row in dimension.rows()
        if row["valid_from"] != row["valid_to"]
    )


def decode(format_name, record, columns=None, key=None, **source):
    return make_decoder(columns, format=format_name, **source).decode(make_message(record, key), "t")


@each_format
def test_load_changes_within_one_second_keep_order_when_redelivered(format_name, make):
    moved = B | {"id": 2}
    changes = [(A, B), (B, C), (C, None), (None, C), (C, B)]
    events = [make(None, A), *(make(before, after, 10) for before, after in changes), make(B, moved, 20)]
    with open_simulation(format_name) as dimension:
        dimension.load(events)
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "B", 10, 20), (2, "B", 20, None)]
        for start in range(len(events)):
            assert dimension.load(events[start:]) == []
        assert dimension.replay(events) == []


@each_format
def test_load_return_to_earlier_value_within_one_second_is_applied(format_name, make):
    with open_simulation(format_name) as dimension:
        for event in (make(None, A), make(A, B, 10), make(B, A, 10), make(A, B, 10)):
            dimension.load([event])
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "B", 10, None)]


@pytest.mark.parametrize("format_name", ["maxwell", "canal", "ogg", "dms"])
def test_load_change_that_waited_for_a_lock_follows_the_last_change(format_name):
    make = BUILDERS[format_name]
    events = [make(None, A), make(A, B, 10), make(B, C, 9)]
    with open_simulation(format_name) as dimension:
        dimension.load(events)
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "C", 10, None)]
        assert dimension.load(events) == []


@each_format
def test_load_late_event_is_ordered_by_time(format_name, make):
    first, late, last = make(None, A), make(A, B, 10), make(B, C, 20)
    with open_simulation(format_name) as dimension:
        dimension.load([first, last, late])
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "B", 10, 20), (1, "C", 20, None)]


@each_format
def test_load_with_source_time_delete_does_not_end_a_later_insert(format_name, make):
    first, second = A | {"at": format_time(0)}, B | {"at": format_time(19)}
    events = [make(None, first), make(first, None, 20), make(None, second, 21)]
    with open_simulation(format_name, time="at") as dimension:
        dimension.load(events)
        assert list_rows(dimension) == [(1, "A", 0, 19), (1, "B", 19, None)]
        assert dimension.load(events) == []


@each_format
def test_load_key_shift_keeps_both_rows(format_name, make):
    other = B | {"id": 2}
    events = [make(None, A), make(None, other), make(A, A | {"id": 2}, 10), make(other, B | {"id": 3}, 10)]
    with open_simulation(format_name) as dimension:
        dimension.load(events)
        assert [row for row in list_rows(dimension) if row[3] is None] == [(2, "A", 10, None), (3, "B", 10, None)]
        assert dimension.load(events) == []


@pytest.mark.parametrize("format_name", TRUNCATES)
def test_load_truncate_and_insert_within_one_second_keep_order_when_redelivered(format_name):
    make, make_truncate = BUILDERS[format_name], TRUNCATES[format_name]
    events = [make(None, A), make(None, A | {"id": 2}), make_truncate("customers"), make(None, B, 10)]
    with open_simulation(format_name, tables="customers") as dimension:
        dimension.load([*events, make_truncate("orders")])
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "B", 10, None), (2, "A", 0, 10)]
        assert dimension.load(events) == []


@pytest.mark.parametrize("format_name", ["maxwell", "canal", "ogg", "dms"])
def test_decoder_second_table_is_refused_unless_tables_are_selected(format_name):
    messages = [make_message(BUILDERS[format_name](None, A, 0, table)) for table in ("customers_1", "orders")]
    with pytest.raises(GuardError, match=r"'shop.orders'.*source.tables"):
        make_decoder(format=format_name).decode_all(messages, "t")
    selected, ignored = make_decoder(format=format_name, tables="shop.customers_*").decode_all(messages, "t")
    assert (selected.values, ignored) == ((1, "A"), None)


@each_format
def test_decoder_wrong_format_names_the_right_one(format_name, make):
    assert sample_rows(make(None, A), None) == (format_name, [A | {"id": "1"} if format_name == "canal" else A])
    assert sample_rows(make(A, None), None) == (format_name, [])
    for configured in {*BUILDERS, "rows"} - {format_name}:
        assert f'source.format = "{format_name}"' in decode(configured, make(None, A)).message


@each_format
def test_decoder_malformed_field_never_raises(format_name, make):
    for event in (make(None, A), make(A, B), make(A, None)):
        for field in event:
            for value in (None, [], [1], {}, "x", -1, 10**30, True):
                decoded = decode(format_name, event | {field: value})
                assert decoded is None or getattr(decoded, "reason", None) or decoded.business_key == b"\x01"


@each_format
def test_resolve_fact_in_envelope_gets_its_key(format_name, make):
    with open_simulation(format_name, {"sales": {"key": {"id": "id"}, "column": "customer_key"}}) as dimension:
        surrogate_key = dimension.load([make(None, A)])[0][dimension.config.table.surrogate_key]
        sale = make(None, {"id": 1, "amount": "5"})
        if format_name == "canal":
            sale["data"] *= 2
        facts = dimension.resolve("sales", [sale, make(A, None)])
        expected = [("5", surrogate_key)] * (2 if format_name == "canal" else 1)
        assert [(fact["amount"], fact["customer_key"]) for fact in facts] == expected


@pytest.mark.parametrize(
    ("format_name", "record"),
    [
        ("maxwell", {"database": "shop", "table": "t", "type": "bootstrap-start", "ts": 1, "data": {}}),
        ("maxwell", {"database": "shop", "table": "t", "type": "table-alter", "ts": MILLIS, "old": {}, "sql": "alter"}),
        ("canal", {"type": "ALTER", "isDdl": True, "es": MILLIS, "data": None}),
        ("canal", {"type": "QUERY", "isDdl": False, "es": MILLIS, "data": None}),
        ("dms", {"control": {}, "metadata": {"record-type": "control", "operation": "create-table"}}),
        ("dms", make_dms(None, A, 0, "awsdms_status")),
    ],
)
def test_decoder_control_message_has_no_effect(format_name, record):
    assert (decode(format_name, record), sample_rows(record, None)) == (None, (None, []))


def test_decoder_bootstrap_and_full_load_are_reads():
    load = make_dms(None, A)
    load["metadata"]["operation"] = "load"
    assert decode("dms", load).kind == LOG_READ
    assert decode("maxwell", make_maxwell(None, A) | {"type": "bootstrap-insert"}).kind == LOG_READ


@pytest.mark.parametrize(
    ("format_name", "record", "expected"),
    [
        ("ogg", make_ogg({"id": 1}, {"city": "B"}), ((1, "B", None), 0b100)),
        ("ogg", make_ogg(A | {"note": "n"}, B), ((1, "B", "n"), 0)),
        ("maxwell", make_maxwell(A, B), ((1, "B", None), 0b100)),
        ("maxwell", make_maxwell(A | {"note": "n"}, B), ((1, "B", None), 0)),
        ("dms", make_dms(A, B), ((1, "B", None), 0)),
        ("debezium", make_mongodb(A, B), ((1, "B", None), 0)),
    ],
)
def test_decoder_absent_field_of_update_is_unchanged_or_null(format_name, record, expected):
    event = decode(format_name, record, {"city": "string", "note": "string"})
    assert (event.values, event.unchanged_mask) == expected


def test_maxwell_positions_sort_by_file_and_offset():
    positions = ["bin.999999:99", "bin.999999:100", "bin.1000000:4"]
    decoded = [decode("maxwell", make_maxwell(None, A) | {"position": position}).position for position in positions]
    assert decoded == sorted(set(decoded))
    assert decode("maxwell", make_maxwell(None, A | {"city": ["x", "y"]})).values == (1, "x,y")


def test_canal_rows_of_one_message_keep_order_when_redelivered_with_another_batch_id():
    update = make_canal(A, B, 10) | {"data": [B, A, C], "old": [{"city": city} for city in "ABA"]}
    with open_simulation("canal") as dimension:
        dimension.load([make_canal(None, A), update])
        assert list_rows(dimension) == [(1, "A", 0, 10), (1, "C", 10, None)]
        assert dimension.load([update | {"id": 1}]) == dimension.replay([update]) == []


def test_canal_invalid_row_does_not_block_the_other_rows_of_its_message():
    insert = make_canal(None, A) | {"data": [A, B | {"id": "x"}, C | {"id": 3}]}
    with open_simulation("canal") as dimension:
        dimension.load([insert])
        assert list_rows(dimension) == [(1, "A", 0, None), (3, "C", 0, None)]
        assert [message["_reason"] for message in dimension.messages("invalid")] == ["wrong_type"]
        assert dimension.replay([insert]) == []


def test_canal_decodes_enum_set_and_binary():
    types = {"size": "enum('s','it''s, l')", "tags": "set('a','b','c')", "photo": "blob"}
    record = make_canal(None, {"id": 1, "size": 2, "tags": 5, "photo": "\0\xff"}) | {"mysqlType": types}
    event = decode("canal", record, {"size": "string", "tags": "string", "photo": "bytes"})
    assert event.values == (1, "it's, l", "a,c", "AP8=")


def test_ogg_times_are_in_source_timezone():
    record = make_ogg(None, {"id": 1, "seen": "2024-01-01:10:00:00.123456789"})
    event = decode("ogg", record, {"seen": "timestamp"}, timezone="Europe/Oslo")
    assert (event.time, event.values) == (TIME - 3600 * 10**6, (1, "2024-01-01T09:00:00.123456Z"))


def test_dms_prefixed_before_image_shows_key_change():
    record = make_dms(A, B) | {"before-image": None, "data": B | {"BI_id": 2}}
    delete, upsert = decode("dms", record)
    assert (delete.kind, delete.business_key, upsert.values) == (LOG_DELETE, b"\x02", (1, "B"))
    assert sample_rows(record, None)[1] == [B]


@pytest.mark.parametrize(
    ("value", "column_type", "expected"),
    [
        ({"$oid": "0123456789abcdef01234567"}, "string", "0123456789abcdef01234567"),
        ({"$numberLong": "9007199254740993"}, "int", 9007199254740993),
        ({"$numberDecimal": "1234"}, "decimal", "1234"),
        ("1234", "decimal", "1234"),
        ({"$numberDouble": "-Infinity"}, "float", "-Infinity"),
        ({"$date": MILLIS}, "date", "2024-01-01"),
        ({"$date": {"$numberLong": "-1"}}, "timestamp", "1969-12-31T23:59:59.999000Z"),
        ({"$date": "2024-01-01T00:00:00Z"}, "timestamp", "2024-01-01T00:00:00Z"),
        ({"$binary": "AP8=", "$type": "00"}, "bytes", "AP8="),
        ({"$binary": {"base64": "A" * 22 + "==", "subType": "04"}}, "string", "00000000-0000-0000-0000-000000000000"),
        ([{"n": {"$numberInt": "1"}}], "json", '[{"n":1}]'),
    ],
)
def test_mongodb_decodes_extended_json(value, column_type, expected):
    assert decode("debezium", make_mongodb(None, {"id": 1, "x": value}), {"x": column_type}).values == (1, expected)


def test_mongodb_update_without_document_applies_changed_paths():
    def decode_update(updated_fields):
        description = {"updatedFields": json.dumps(updated_fields), "removedFields": ["note"]}
        record = make_mongodb(A, B) | {"before": None, "after": None, "updateDescription": description}
        return decode("debezium", record, columns, {"id": "1"})

    columns = {"id": {"type": "int", "from": "_id"}, "city": "string", "note": "string", "tags": "json"}
    event = decode_update({"city": "B"})
    assert (event.values, event.unchanged_mask) == ((1, "B", None, None), 0b1000)
    assert "change_streams_update_full" in decode_update({"tags.0": "x"}).message


def test_mongodb_kafka_key_is_read_as_document_id_only():
    messages = [make_message(make_mongodb(A, None) | {"before": None}, {"id": "5"}), make_message(None, {"id": "5"}, 8)]
    invalid, tombstone = make_decoder(format="debezium").decode_all(messages, "t")
    assert (invalid.reason, tombstone) == ("missing_key", None)
    events = make_decoder({"id": {"type": "int", "from": "_id"}}, format="debezium").decode_all(messages, "t")
    assert [(event.kind, event.business_key) for event in events] == [(LOG_DELETE, b"\x05"), (TOMBSTONE, b"\x05")]
