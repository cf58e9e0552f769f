"""A member's joined values: child tables are erased with it, and no joined table brings a value back."""

import json
import random

import pytest

from scd_stream.engine.handlers import erase
from scd_stream.engine.joins import erasure
from scd_stream.history import pages
from tests.erasure.files import MARKER, find_marker_files
from tests.history.test_any_order import AUDIT
from tests.history.test_pages import cut_pages_at
from tests.joins.as_of_join import JOINS, draw_table, get_source_settings
from tests.joins.builders import ADDRESS, CATEGORY, make_category, make_product
from tests.joins.test_any_order import draw_columns
from tests.support import make_timestamp, rebuild_table, summarize_history


@pytest.mark.parametrize("seed", range(18))
def test_erase_random_joined_history_changes_only_erased_columns(simulate, monkeypatch, seed):
    generator = random.Random(seed)
    if generator.random() < 0.7:
        cut_pages_at(monkeypatch, generator.choice([1, 2, 4]))
        monkeypatch.setattr(pages, "STEP_BYTES", generator.choice([300, pages.STEP_BYTES]))
        monkeypatch.setattr(erase, "MAX_COMMIT_BYTES", generator.choice([1, erase.MAX_COMMIT_BYTES]))
    chains = generator.sample([["subcategory", "category"], ["address", "country"], ["price"]], 2)
    join_names = [name for chain in chains for name in chain[: generator.randint(1, 2)]]
    columns, _ = draw_columns(generator, join_names)
    tables = {name: draw_table(generator, name) for name in [None, *join_names]}
    dimension = simulate(
        columns=columns,
        fields={"subcategory_id": {"type": "int"}},
        joins={name: JOINS[name] | {"time": False} | get_source_settings(tables[name]) for name in join_names},
        source=get_source_settings(tables[None]),
        history={"on_delete": generator.choice(["expire", "expire", "remove", "ignore"])},
        table=generator.choice([{}, AUDIT]),
    )
    commands = [
        (name, *command)
        for name, table in tables.items()
        for command in table.list_commands(generator, is_ordered=False)
    ]

    def run_commands():
        for name, _, command, *arguments in commands:
            getattr(dimension, command)(*arguments, join=name, **({"force": True} if command == "snapshot" else {}))

    run_commands()
    expected = {row["surrogate_key"]: row for row in dimension.rows()}
    keys = {row["id"] for row in expected.values()} or {0}
    for names in ([generator.choice(list(columns)[1:])], None):
        messages = dimension.erase(*keys, columns=names)
        erased = dict.fromkeys(name for message in messages for name in message["_changed"])
        expected = {key: row | erased for key, row in expected.items()}
        assert rebuild_table(dimension.messages("changes")) == expected
    run_commands()
    assert rebuild_table(dimension.messages("changes")) == expected


def test_broadcast_table_brings_no_erased_column_back_until_undo(simulate):
    dimension = simulate(**CATEGORY)
    dimension.load([make_category(5, "Tools", 1), make_category(5, "Toys", 20)], join="category")
    dimension.load([make_product(1, 5, 10), make_product(2, 5, 10)])
    dimension.erase(1, columns=["category"])
    messages = dimension.load([make_category(5, name, hour) for name, hour in [("A", 15), ("B", 30)]], join="category")
    assert {message["id"] for message in messages} == {2}
    assert dimension.load([make_product(1, 5, 20), make_product(1, 5, 35)]) == []
    dimension.erase(1, undo=True)
    dimension.load([make_product(1, 5, 40), make_product(1, 5, 12)])
    history = [row[1:] for row in summarize_history(dimension.rows(), "category") if row[0] == 1]
    assert history == [(None, 10, 20), (None, 20, 40), ("B", 40, None)]


def test_erase_foreign_key_erases_its_join_and_its_index_entry(simulate):
    columns = CATEGORY["columns"] | {"category_id": {}}
    dimension = simulate(joins=CATEGORY["joins"], columns=columns)
    dimension.load([make_category(MARKER, "Tools", 1)], join="category")
    dimension.load([make_product(1, MARKER, 10)])

    def list_references():
        return [key for key, _ in dimension._store.scan(b"") if key[2:3] == b"i"]

    assert list_references()
    [message] = dimension.erase(1, columns=["category_id"])
    assert (message["category"], message["category_id"], list_references()) == (None, None, [])


@pytest.mark.parametrize("parent", [None, "address"])
def test_erase_after_repair_removes_superseded_foreign_keys_from_index(simulate, monkeypatch, parent):
    monkeypatch.setattr(erasure, "REFERENCES_PER_STEP", 2)
    joins = {"address": {"on": {"id": "id"}}, "town": {"on": {"id": "zip"}, "parent": parent}}
    dimension = simulate(
        joins=joins, columns={"id": {"type": "int"}, "town": {"join": "town", "from": "name"}}, shards=1
    )
    for join in dict.fromkeys([None, parent]):
        for suffix in "abc":
            codes = {1: MARKER + suffix, 2: "kept"}
            dimension.load([{"id": id, "zip": codes[id], "at": make_timestamp(10)} for id in codes], join=join)
    dimension.erase(1)
    assert MARKER not in repr(dimension._store.scan(b""))
    assert [message["id"] for message in dimension.load([make_category("kept", "Oslo", 1)], join="town")] == [2]


def test_erase_column_that_tells_child_rows_apart_keeps_other_columns(simulate):
    dimension = simulate(**ADDRESS | {"columns": ADDRESS["columns"] | {"street": {"join": "address"}}})
    dimension.load([{"id": 1, "at": make_timestamp(10)}])
    rows = [
        {"customer_id": 1, "kind": kind, "city": "Oslo", "street": kind, "at": make_timestamp(hour)}
        for kind, hour in (("home", 10), ("work", 15))
    ]
    dimension.load(rows, join="address")
    dimension.erase(1, columns=["street"])
    assert summarize_history(dimension.rows()) == [(1, "Oslo", 10, None)]


def test_erase_removes_child_rows_from_every_file(make_project, command):
    project = make_project(**ADDRESS)

    def load_addresses(hour):
        rows = [
            {"id": id, "customer_id": id, "kind": kind, "city": city, "at": make_timestamp(hour + step)}
            for step, (id, kind, city) in enumerate(
                [(1, "home", f"{MARKER}{hour}"), (1, "home", f"{MARKER}b"), (2, "home", "kept"), (3, "home", MARKER)]
            )
        ]
        work_address = rows[0] | {"id": 9, "kind": "work"}
        lines = [
            *map(json.dumps, [*rows, work_address, rows[0] | {"at": "never"}]),
            json.dumps(rows[0] | {"id": 7})[:-9],
        ]
        command("load", project.path, project.write_input("\n".join(lines)), "--join", "address")

    command("load", project.path, project.write_input([{"id": id, "at": make_timestamp(10)} for id in (1, 2)]))
    load_addresses(10)
    command("erase", project.path, 1, 3, "--yes")
    assert find_marker_files(project.directory / "state", project.directory / "out") == []
    load_addresses(20)
    assert find_marker_files(project.directory / "state", project.directory / "out") == []
    command("erase", project.path, 1, 3, "--verify")
    rows = rebuild_table(project.messages("changes")).values()
    assert summarize_history(rows) == [(1, None, 10, 11), (1, None, 11, None), (2, None, 10, 12), (2, "kept", 12, None)]
