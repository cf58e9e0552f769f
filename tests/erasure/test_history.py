"""An erasure changes only the erased columns, and later input neither restores them nor merges rows."""

import random

import pytest

from scd_stream.engine.handlers import erase
from scd_stream.errors import UsageError
from scd_stream.history import pages
from scd_stream.simulate import Simulation
from tests.support import DEFAULTS, make_row, make_timestamp, rebuild_table, summarize_history

MARKER = "qzjx"
COLUMNS = {"id": {"type": "int"}, "city": {}, "email": {}}
AUDIT_COLUMNS = {name: name for name in ("version", "row_added", "last_changed", "scd1_updated", "reason")}


def open_dimension(columns=COLUMNS, **settings):
    return Simulation(DEFAULTS | {"name": "dim", "columns": columns} | settings)


def read_state(dimension):
    return b"".join(value for _, value in dimension._store.scan(b""))


def load_two_versions(dimension):
    dimension.load([make_row(1, "A", 10, email=f"{MARKER}1"), make_row(1, "A", 20, email=f"{MARKER}2")])


def build_random_settings(generator):
    inferred = generator.choice([{}, {"inferred": "Unknown"}])
    return {
        "columns": {
            "id": {"type": "int"},
            "city": {},
            "email": {"on_null": generator.choice(["null", "keep"]), "on_missing": "keep", **inferred},
            "email_was": {"scd": 3, "from": "email", "on_missing": "keep", **inferred},
            "phone": {"scd": generator.choice([0, 1]), **inferred},
        },
        "history": {
            "on_delete": generator.choice(["expire", "expire", "remove", "ignore"]),
            **generator.choice([{}, {"granularity": "day"}]),
        },
        "table": AUDIT_COLUMNS,
        "shards": 1,
    }


def build_random_row(generator, hour):
    email, phone = (generator.choice([None, f"{MARKER}{name}1", f"{MARKER}{name}2"]) for name in "ep")
    row = make_row(generator.choice([1, 1, 2]), generator.choice("AAAB"), hour, email=email, phone=phone)
    return row | {"op": "D"} if generator.random() < 0.1 else row


@pytest.mark.parametrize("seed", range(30))
def test_erase_random_history_changes_only_erased_columns(seed, monkeypatch):
    generator = random.Random(seed)
    if seed % 2:  # Each page and each row is a step of its own.
        monkeypatch.setattr(erase, "MAX_COMMIT_BYTES", 1)
        monkeypatch.setattr(pages, "STEP_BYTES", 1)
    settings = build_random_settings(generator)
    events = [build_random_row(generator, generator.randrange(400)) for _ in range(generator.choice([10, 150]))]
    snapshots = {
        hour: [build_random_row(generator, hour - 2) | {"id": id, "op": None} for id in (1, 2)]
        for hour in (100.5, 300.5, 500.5)
    }
    with open_dimension(**settings) as dimension:

        def apply_snapshots():
            for hour, rows in snapshots.items():
                dimension.snapshot(rows, make_timestamp(hour), force=True)

        dimension.load(events)
        apply_snapshots()
        replacement = settings["columns"]["phone"].get("inferred")
        erased = dict.fromkeys(["email", "email_was", "phone"], replacement)
        expected = {row["surrogate_key"]: row | erased for row in dimension.rows()}

        messages = dimension.erase(1, 2, columns=["email", "phone"])

        assert {row["surrogate_key"]: row for row in dimension.rows()} == expected
        assert sorted(message["surrogate_key"] for message in messages) == sorted(expected)
        assert {(message["_output"], message["_reason"]) for message in messages} <= {("corrected", "erased")}
        assert MARKER.encode() not in read_state(dimension)
        dimension.replay(events)
        apply_snapshots()
        assert rebuild_table(dimension.messages("changes")) == expected
        assert MARKER.encode() not in read_state(dimension)


@pytest.mark.parametrize(
    ("late_row", "expected"),
    [
        (make_row(1, "A", 15, email=MARKER), [("A", 10, 20), ("A", 20, None)]),
        (make_row(1, "A", 20, email=MARKER), [("A", 10, 20), ("A", 20, None)]),
        (make_row(1, "A", 5, email=MARKER), [("A", 5, 10), ("A", 10, 20), ("A", 20, None)]),
        (make_row(1, "B", 15, email=MARKER), [("A", 10, 15), ("B", 15, 20), ("A", 20, None)]),
        (make_row(1, "A", 15, op="D"), [("A", 10, 15), ("A", 20, None)]),
    ],
)
def test_late_event_after_erasure_merges_no_rows(late_row, expected):
    with open_dimension() as dimension:
        load_two_versions(dimension)
        dimension.erase(1, columns=["email"])
        dimension.load([late_row])
        assert summarize_history(dimension.rows(), "email", "city") == [(1, None, *row) for row in expected]


@pytest.mark.parametrize("row_hour", [18, 20])
def test_late_event_that_suppresses_snapshot_keeps_erased_version(row_hour):
    with open_dimension() as dimension:
        dimension.load([make_row(1, "A", 10, email=f"{MARKER}1")])
        dimension.snapshot([make_row(1, "A", row_hour, email=f"{MARKER}2")], make_timestamp(20), force=True)
        dimension.erase(1)
        assert dimension.load([make_row(1, "A", 19.99, email=f"{MARKER}2")]) == []
        assert summarize_history(dimension.rows()) == [(1, None, 10, row_hour), (1, None, row_hour, None)]


def test_erase_column_also_erases_columns_of_its_field():
    columns = COLUMNS | {
        "domain": {"expr": "upper(email)"},
        "contact": {"type": "json"},
        "phone": {"from": "contact.phone"},
    }
    with open_dimension(columns) as dimension:
        row = make_row(1, "A", 10, email=MARKER, contact={"phone": MARKER})
        dimension.load([row])
        [message] = dimension.erase(1, columns=["email", "phone"])
        assert (message["_changed"], message["city"]) == (["email", "domain", "contact", "phone"], "A")
        dimension.migrate(DEFAULTS | {"name": "dim", "columns": columns | {"copy": {"from": "email"}}})
        dimension.replay([row])
        assert MARKER.encode() not in read_state(dimension).lower()


def test_erase_all_columns_covers_dropped_and_added_columns():
    with open_dimension() as dimension:
        load_two_versions(dimension)
        dimension.migrate(DEFAULTS | {"name": "dim"})
        dimension.erase(1)
        columns = DEFAULTS["columns"] | {"phone": {}, "city": {"inferred": "Unknown"}}
        dimension.migrate(DEFAULTS | {"name": "dim", "columns": columns})
        assert dimension.replay([make_row(1, "A", hour, phone=MARKER) for hour in (10, 20, 30)]) == []
        assert MARKER.encode() not in read_state(dimension)


@pytest.mark.parametrize("inferred_values", [("A", None), (None, "B"), ("A", "B")])
def test_erase_added_type_3_column_takes_its_own_inferred_value(inferred_values):
    expected = dict(zip(["email", "email_was"], inferred_values, strict=True))
    columns = DEFAULTS["columns"] | {"email": {}, "email_was": {"scd": 3, "from": "email"}}
    columns = {name: column | {"inferred": expected.get(name)} for name, column in columns.items()}
    with open_dimension(DEFAULTS["columns"]) as dimension:
        dimension.load([make_row(1, "A", 5)])
        dimension.migrate(DEFAULTS | {"name": "dim", "columns": columns})
        load_two_versions(dimension)
        rows = dimension.rows()
        dimension.erase(1, columns=["email"])
        dimension.load([make_row(1, "A", hour, email=MARKER) for hour in (7, 30)])
        assert dimension.rows() == [row | expected for row in rows]


def test_second_erasure_adds_columns_and_repeated_one_publishes_nothing():
    with open_dimension() as dimension:
        load_two_versions(dimension)
        dimension.load([make_row(1, "B", 30, email=f"{MARKER}2")])
        dimension.erase(1, columns=["email"])
        assert len(dimension.erase(1, columns=["city"])) == 3
        assert dimension.erase(1, columns=["email"]) == []
        assert dimension.load([make_row(1, "C", hour, email=MARKER) for hour in (15, 25, 35)]) == []


def test_undo_accepts_new_values_and_keeps_old_rows_erased():
    with open_dimension() as dimension:
        load_two_versions(dimension)
        dimension.erase(1)
        dimension.erase(1, columns=["city"], undo=True)
        dimension.load([make_row(1, "B", 30, email=MARKER)])
        dimension.erase(1, undo=True)
        dimension.load([make_row(1, "B", 40, email="new")])
        assert summarize_history(dimension.rows(), "city", "email") == [
            (1, None, None, 10, 20),
            (1, None, None, 20, 30),
            (1, "B", None, 30, 40),
            (1, "B", "new", 40, None),
        ]


def test_replay_after_undo_restores_values_and_previous_values():
    columns = COLUMNS | {"email_was": {"scd": 3, "from": "email"}}
    events = [make_row(1, "A", hour, email=f"email {hour}") for hour in (10, 20, 30)]
    with open_dimension(columns) as dimension:
        dimension.load(events)
        expected = dimension.rows()
        dimension.erase(1)
        dimension.erase(1, undo=True)
        dimension.replay(events)
        assert dimension.rows() == expected


def test_erase_unknown_key_applies_to_its_later_input():
    with open_dimension() as dimension:
        assert dimension.erase(1) == []
        load_two_versions(dimension)
        assert summarize_history(dimension.rows(), "email") == [(1, None, 10, None)]


def test_snapshot_cache_keeps_no_hash_of_erased_row():
    rows = [{"id": id, "city": "A", "email": f"{id}@example.com"} for id in range(200)]
    with open_dimension(shards=1) as dimension:
        for hour in (10, 20):
            dimension.snapshot(rows, make_timestamp(hour))
        dimension.erase(0)
        assert dimension.snapshot(rows, make_timestamp(30)) == []
        [(_, page)] = dimension._store.scan(b"\0\0ce")
        assert page[3:19] == bytes(16) != page[19:35]
        dimension.erase(0, undo=True)
        assert [message["id"] for message in dimension.snapshot(rows, make_timestamp(40))] == [0, 0]


@pytest.mark.parametrize(
    ("key", "columns", "message"),
    [(1, ["id"], "business key"), (1, ["emial"], "Did you mean 'email'"), (0, None, "special member -1")],
)
def test_erase_bad_request_is_refused(key, columns, message):
    special = [{"surrogate_key": -1, "values": {"id": 0}}]
    with open_dimension(special=special) as dimension, pytest.raises(UsageError, match=message):
        dimension.erase(key, columns=columns)
