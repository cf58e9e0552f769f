"""The rules of joins that the property test does not draw."""

import hmac
from itertools import batched, permutations

import pytest

from scd_stream.engine.joins import fan_out
from scd_stream.errors import GuardError, UsageError
from scd_stream.history.joins.processor import JoinedHistoryProcessor
from scd_stream.jobs.import_table import ImportSource, import_dimension
from scd_stream.state.shard_store import PrefixedStore
from tests.history.test_any_order import check_outputs
from tests.history.test_pages import cut_pages_at
from tests.joins.builders import ADDRESS, CATEGORY, make_category, make_envelope, make_product
from tests.support import make_timestamp, summarize_history

DEBEZIUM = {"format": "debezium"}


def list_outputs(messages):
    return [message["_output"] for message in messages]


def test_joined_change_in_order_publishes_an_ordinary_version(simulate):
    dimension = simulate(**CATEGORY)
    dimension.load([make_product(1, 5, 10)])
    assert list_outputs(dimension.load([make_category(5, "Tools", 15)], join="category")) == [
        "expired_scd2",
        "new_scd2",
    ]
    assert list_outputs(dimension.load([make_category(5, "Toys", 20)], join="category")) == ["expired_scd2", "new_scd2"]
    statistics = dimension.messages("statistics")[-1]
    assert (statistics["source_rows"], statistics["outcomes"]) == (1, {"joined": 1})


def test_joined_change_that_no_column_reads_visits_no_member(simulate, monkeypatch):
    dimension = simulate(**CATEGORY)
    dimension.load([make_category(5, "Tools", 1, note="a")], join="category")
    dimension.load([make_product(1, 5, 10)])
    monkeypatch.setattr(JoinedHistoryProcessor, "apply_joined_change", pytest.fail)
    assert dimension.load([make_category(5, "Tools", 20, note="b")], join="category") == []


def test_fan_out_killed_between_steps_resumes_with_each_message_once(simulate, monkeypatch):
    dimension = simulate(**CATEGORY, shards=1)
    dimension.load([make_category(5, "Tools", 1)], join="category")
    dimension.load([make_product(id, 5, 10) for id in range(10)])
    monkeypatch.setattr(fan_out, "MEMBERS_PER_STEP", 3)
    visit_members, step_counts = fan_out._visit_members, iter(range(2))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(fan_out, "_visit_members", lambda *arguments: (next(step_counts), visit_members(*arguments)))
        dimension.load([make_category(5, "Toys", 20)], join="category")
    assert len(dimension.messages("new_scd2")) == 6
    dimension.load([make_category(5, "Toys", 20)], join="category")
    assert len(dimension.messages("new_scd2")) == 10
    check_outputs(dimension)


@pytest.mark.parametrize("time_field", [None, "at"])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_first_read_of_a_joined_row_holds_from_the_beginning(simulate, order, time_field):
    dimension = simulate(**CATEGORY, source=DEBEZIUM | ({"time": time_field} if time_field else {}))
    loads = [
        ([make_envelope("r", 10, 1, make_product(id, id + 4, 10)) for id in (1, 2)], None),
        ([make_envelope("r", 20, 2, make_category(5, "Tools", 20))], "category"),
        (
            [
                make_envelope("c", 15, 3, make_category(6, "Toys", 15)),
                make_envelope("r", 20, 4, make_category(6, "Toys", 20)),
            ],
            "category",
        ),
    ]
    for index in order:
        dimension.load(loads[index][0], join=loads[index][1])
    expected = [(1, "Tools", 10, None), (2, None, 10, 15), (2, "Toys", 15, None)]
    assert summarize_history(dimension.rows(), "category") == expected


@pytest.mark.parametrize("has_id", [True, False])
@pytest.mark.parametrize("shape", ["rows", "after", "before and after"])
class TestAddresses:
    @pytest.fixture
    def apply_changes(self, simulate, shape, has_id):
        """A change is an hour, and an address's id, city, previous kind and kind."""

        def encode_change(lsn, hour, id, city, old_kind, kind):
            row = {"customer_id": 1, "city": city} | ({"id": id} if has_id else {})
            if shape == "rows":
                return row | {"kind": kind or old_kind, "op": "U" if kind else "D", "at": make_timestamp(hour)}
            before = row | {"kind": old_kind} if old_kind and (shape != "after" or not kind) else None
            op = "d" if not kind else "u" if old_kind else "c"
            return make_envelope(op, hour, lsn, kind and row | {"kind": kind}, before)

        def apply(*changes):
            settings = {"delete_when": {"op": "D"}} if shape == "rows" else DEBEZIUM | {"time": False}
            dimension = simulate(**ADDRESS | {"joins": {"address": ADDRESS["joins"]["address"] | settings}})
            dimension.load([{"id": 1, "at": make_timestamp(10)}])
            changes = [(10, 1, "Oslo", None, "home"), (11, 2, "Rome", None, "work"), *changes]
            dimension.load([encode_change(lsn, *change) for lsn, change in enumerate(changes, 1)], join="address")
            assert not dimension.messages("invalid")
            return [row[1:] for row in summarize_history(dimension.rows())]

        return apply

    @pytest.mark.parametrize("city", ["Rome", "Oslo"])
    @pytest.mark.parametrize("step", [1, -1])
    def test_trade_of_the_home_flag_in_either_order_leaves_the_new_city(self, apply_changes, step, city):
        rows = apply_changes(*[(20, 1, "Oslo", "home", "work"), (20, 2, city, "work", "home")][::step])
        assert rows == ([("Oslo", 10, 20), ("Rome", 20, None)] if city == "Rome" else [("Oslo", 10, None)])

    def test_changes_of_a_filtered_row_keep_the_joined_row(self, apply_changes):
        rows = apply_changes((20, 2, "Bern", "work", "work"), (30, 2, "Bern", "work", None))
        assert rows == [("Oslo", 10, None)]

    @pytest.mark.parametrize("kind", ["work", None])
    def test_joined_row_that_leaves_nulls_its_columns(self, apply_changes, kind):
        assert apply_changes((20, 1, "Oslo", "home", kind)) == [("Oslo", 10, 20), (None, 20, None)]


def test_child_row_that_moves_to_another_or_a_null_key_leaves_its_member(simulate):
    dimension = simulate(**ADDRESS, source=DEBEZIUM)
    dimension.load([make_envelope("c", 10, id, {"id": id}) for id in (1, 2)])
    rows = [{"id": 7, "customer_id": id, "kind": "home", "city": "Oslo"} for id in (1, 2, None)]
    changes = [("c", 10, 3, rows[0]), ("u", 20, 4, rows[1], rows[0]), ("u", 30, 5, rows[2], rows[1])]
    dimension.load([make_envelope(*change) for change in changes], join="address")
    expected = [(1, "Oslo", 10, 20), (1, None, 20, None), (2, None, 10, 20), (2, "Oslo", 20, 30), (2, None, 30, None)]
    assert summarize_history(dimension.rows()) == expected


def test_composite_primary_key_tells_rows_with_equal_values_apart(simulate):
    join = ADDRESS["joins"]["address"] | {"primary_key": ["book", "line"]}
    dimension = simulate(**ADDRESS | {"joins": {"address": join}})
    dimension.load([{"id": 1, "at": make_timestamp(10)}])
    changes = [(10, "1", "11", "home"), (20, "11", "1", "work"), (30, "1", "11", "work")]
    rows = [
        {"customer_id": 1, "city": "Oslo", "book": book, "line": line, "kind": kind, "at": make_timestamp(hour)}
        for hour, book, line, kind in changes
    ]
    dimension.load(rows, join="address")
    assert summarize_history(dimension.rows()) == [(1, "Oslo", 10, 30), (1, None, 30, None)]


def test_joined_expressions_masks_and_masked_keys_store_no_clear_value(simulate):
    dimension = simulate(
        business_key=["email"],
        source={"time": "at", "hash_key": "secret"},
        joins={"profile": {"on": {"owner": "email"}, "fields": {"age": {"type": "int"}}}},
        columns={
            "email": {"mask": "hash", "ignore_case": True},
            "phone": {"join": "profile", "mask": "hash"},
            "decade": {"join": "profile", "expr": "coalesce(age, 0) / 10"},
            "decade_was": {"scd": 3, "from": "decade"},
        },
    )
    dimension.load([{"email": email, "at": make_timestamp(10)} for email in ("clear@a", "clear@b")])
    profiles = [
        {"owner": "CLEAR@A", "phone": "clear-1", "age": age, "at": make_timestamp(hour)}
        for hour, age in ((5, 29), (20, 30), (30, "x"))
    ]
    dimension.load(profiles, join="profile")
    phone = hmac.digest(b"secret", b"clear-1", "sha256").hex()
    rows = {(row["phone"], row["decade"], row["decade_was"]) for row in dimension.rows()}
    assert rows == {(phone, 2, 2), (phone, 3, 2), (None, None, None)}
    assert [message["input"] for message in dimension.messages("invalid")] == ["event:profile"]
    assert b"clear" not in repr([dimension._store.scan(b"\0"), dimension.messages("invalid")]).lower().encode()


def test_inferred_member_gets_joined_values_only_from_the_source(simulate):
    columns = {"id": {"type": "int"}, "city": {"join": "address", "inferred": "?"}}
    dimension = simulate(**ADDRESS | {"columns": columns}, facts={"orders": {"key": {"id": "id"}, "time": "at"}})
    [fact] = dimension.resolve("orders", [{"id": 1, "at": make_timestamp(5)}])
    addresses = [
        {"customer_id": 1, "kind": "home", "city": city, "at": make_timestamp(hour)}
        for city, hour in (("Oslo", 7), ("Rome", 20))
    ]
    dimension.load(addresses, join="address")
    assert summarize_history(dimension.rows()) == [(1, "?", 5, None)]
    dimension.load([{"id": 1, "at": make_timestamp(10)}])
    assert summarize_history(dimension.rows()) == [(1, "Oslo", 5, 20), (1, "Rome", 20, None)]
    assert dimension.rows()[0]["surrogate_key"] == fact["surrogate_key"]


def test_partial_update_keeps_the_foreign_key(simulate):
    dimension = simulate(**CATEGORY | {"fields": {"category_id": {"type": "int", "on_missing": "keep"}}})
    dimension.load([make_product(1, 5, 10), {"id": 1, "at": make_timestamp(20)}])
    dimension.load([make_category(5, "Tools", 1), make_category(5, "Toys", 30)], join="category")
    assert summarize_history(dimension.rows(), "category") == [(1, "Tools", 10, 30), (1, "Toys", 30, None)]


@pytest.mark.parametrize("publishes_key", [True, False])
def test_imported_rows_keep_their_values_until_their_key_is_known_and_changes(simulate, publishes_key):
    key_column = {"category_id": {"type": "int"}} if publishes_key else {}
    dimension = simulate(**CATEGORY | {"columns": CATEGORY["columns"] | key_column})
    rows = [
        {"surrogate_key": key, "id": 1, "category_id": 5, "category": name, "is_current": end is None}
        | {"valid_from": make_timestamp(start), "valid_to": end and make_timestamp(end)}
        for key, name, start, end in ((1, "Old", 0, 5), (2, "Tools", 5, None))
    ]
    import_dimension(dimension._open_backend(), ImportSource(dimension._write_input_file(rows)), pytest.fail)
    dimension.load([make_category(5, "Tools", 3), make_category(5, "Toys", 20)], join="category")
    imported = [(1, "Old", 0, 5), (1, "Tools", 5, 20 if publishes_key else None)]
    assert summarize_history(dimension.rows(), "category")[:2] == imported
    dimension.load([make_product(1, 5, 10)])
    assert summarize_history(dimension.rows(), "category") == [imported[0], (1, "Tools", 5, 20), (1, "Toys", 20, None)]


def test_snapshot_of_a_broadcast_table_counts_each_row_once_and_holds_mass_deletes(simulate):
    dimension = simulate(**CATEGORY)
    categories = [{"id": id, "name": "Tools"} for id in range(30)]
    dimension.snapshot([*categories, {"id": None, "name": "None"}], make_timestamp(1), join="category")
    assert dimension.messages("statistics")[-1]["outcomes"] == {"joined": 30, "ignored": 1}
    dimension.load([make_product(1, 29, 10)])
    with pytest.raises(GuardError, match="lacks 20 of 30"):
        dimension.snapshot(categories[:10], make_timestamp(20), join="category")
    assert summarize_history(dimension.rows(), "category") == [(1, "Tools", 10, None)]


def test_snapshot_without_the_primary_key_is_no_drift(simulate):
    dimension = simulate(**ADDRESS)
    addresses = [{"customer_id": id, "kind": "home", "city": "Oslo"} for id in range(30)]
    dimension.load([row | {"id": 7, "at": make_timestamp(1)} for row in addresses], join="address")
    assert dimension.snapshot(addresses, make_timestamp(20), join="address") == []


def test_broadcast_table_at_its_limit_rejects_only_new_keys(simulate, monkeypatch):
    monkeypatch.setattr(fan_out, "MAX_BROADCAST_KEYS", 2)
    dimension = simulate(**CATEGORY)
    dimension.load([make_product(1, 5, 10), make_product(2, 7, 10)])
    dimension.load([*(make_category(id, "Tools", 1) for id in (5, 6, 7)), make_category(5, "Toys", 9)], join="category")
    assert [(message["_reason"], message["offset"]) for message in dimension.messages("invalid")] == [
        ("too_many_keys", 3)
    ]
    assert summarize_history(dimension.rows(), "category") == [(1, "Toys", 10, None), (2, None, 10, None)]


def test_joined_change_in_order_reads_no_more_after_a_long_history(simulate, monkeypatch):
    def count_reads(change_count):
        dimension, keys = simulate(**CATEGORY, shards=1), []
        dimension.load([make_product(1, 5, 0)])
        changes = [make_category(5, f"name {hour}", hour) for hour in range(change_count + 2)]
        for batch in batched(changes[:-2], 50, strict=False):
            dimension.load(batch, join="category")
        dimension.load(changes[-2:-1], join="category")
        with monkeypatch.context() as patch:
            get = PrefixedStore.get
            patch.setattr(PrefixedStore, "get", lambda store, key: keys.append(key) or get(store, key))
            assert len(dimension.load(changes[-1:], join="category")) == 2
        return len(keys)

    assert count_reads(2000) <= count_reads(200) + 10


def test_read_of_a_filtered_row_is_not_the_first_observation_of_its_key(simulate):
    dimension = simulate(**ADDRESS, source=DEBEZIUM)
    dimension.load([make_envelope("r", 10, 1, {"id": 1})])
    rows = [{"id": id, "customer_id": 1, "kind": kind, "city": kind} for id, kind in enumerate(["work", "home"], 1)]
    dimension.load([make_envelope("r", 12, 1, row) for row in rows], join="address")
    assert summarize_history(dimension.rows()) == [(1, "home", 10, None)]


def test_messages_about_a_joined_table_name_its_own_settings(simulate):
    dimension = simulate(**ADDRESS)
    with pytest.raises(UsageError, match=r"fix joins\.address\.time in the config"):
        dimension.load([{"customer_id": 1, "kind": "home", "city": "Oslo"}], join="address")
    with pytest.raises(GuardError):
        dimension.load([{"customer_id": 1, "city": "Oslo", "at": make_timestamp(1)}], join="address")
    assert dimension.messages("invalid")[0]["message"].startswith("joins.address.filter: the field 'kind' is missing")


def test_tables_loaded_one_after_another_keep_the_imported_values(simulate):
    columns = CATEGORY["columns"] | ADDRESS["columns"] | {"category_id": {"type": "int"}}
    dimension = simulate(joins=CATEGORY["joins"] | ADDRESS["joins"], columns=columns)
    row = {"surrogate_key": 1, "id": 1, "category_id": 5, "category": "Tools", "city": "Oslo", "is_current": True}
    path = dimension._write_input_file([row | {"valid_from": make_timestamp(0), "valid_to": None}])
    import_dimension(dimension._open_backend(), ImportSource(path), pytest.fail)
    dimension.snapshot([{"id": 5, "name": "Tools"}], make_timestamp(10), join="category")
    dimension.snapshot([{"customer_id": 1, "kind": "home", "city": "Rome"}], make_timestamp(11), join="address")
    dimension.snapshot([], make_timestamp(20), join="category", force=True)
    expected = [(1, "Tools", "Oslo", 0, 11), (1, "Tools", "Rome", 11, 20), (1, None, "Rome", 20, None)]
    assert summarize_history(dimension.rows(), "category", "city") == expected


@pytest.mark.parametrize("page_entry_count", [1, 100])
def test_dated_snapshot_row_precedes_the_joined_changes_after_its_time(simulate, monkeypatch, page_entry_count):
    cut_pages_at(monkeypatch, page_entry_count)
    dimension = simulate(**CATEGORY)
    dimension.load([make_product(1, 5, 10)])
    for change in (5, "A", 1), (6, "B", 1), (5, "C", 22), (5, "D", 24), (6, "E", 26):
        dimension.load([make_category(*change)], join="category")
    dimension.snapshot([make_product(1, 6, 20)], make_timestamp(30))
    assert summarize_history(dimension.rows(), "category") == [(1, "A", 10, 20), (1, "B", 20, 26), (1, "E", 26, None)]
