"""Invalid joins, and edits of the joins of a live dimension."""

import re

import pytest

from scd_stream.config import parse_config
from scd_stream.errors import UsageError
from tests.history.test_any_order import check_outputs
from tests.joins.builders import CATEGORY, make_category, make_product
from tests.support import DEFAULTS, summarize_history

BASE = DEFAULTS | {"name": "dim"}
ID = {"id": {"type": "int"}}
PRODUCTS = [make_product(1, 5, 10), make_product(1, 6, 30)]
CATEGORIES = [make_category(5, "Tools", 1), make_category(6, "Toys", 1), make_category(5, "Hardware", 20)]
HISTORY = [(1, "Tools", 10, 20), (1, "Hardware", 20, 30), (1, "Toys", 30, None)]


def edit_join(**settings):
    return BASE | CATEGORY | {"joins": {"category": CATEGORY["joins"]["category"] | settings}}


def edit_column(**options):
    return BASE | CATEGORY | {"columns": ID | {"category": {"join": "category"} | options}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (edit_column(join="categry"), "columns.category.join: 'categry' is not in [joins]. Did you mean 'category'?"),
        (edit_column(expr="nope(name)"), "columns.category.expr: "),
        (edit_column(mask="hash"), "columns.category.mask needs source.hash_key"),
        (edit_column(scd=0, on_change="halt"), "columns.category.on_change has no effect"),
        (edit_column() | {"business_key": ["category"]}, "columns.category.join: the business key must"),
        (edit_join(on={}), "joins.category.on: "),
        (edit_join(parent="other"), "joins.category.parent: 'other' is not in [joins]"),
        (edit_join(parent="category"), "joins.category.parent: category -> category is a cycle"),
        (edit_join(filter="name"), "joins.category.filter: "),
        (edit_join(tables=["a"]), "joins.category.tables has no effect"),
        (edit_join(fields={"id": {"type": "string"}}), "joins.category.fields.id.type is 'string', but 'category_id'"),
        (edit_join(query="SELECT 1"), "joins.category.query needs snapshot.url"),
        (edit_join(topics=["dim.changes"]), "topic 'dim.changes' has two uses"),
    ],
)
def test_config_with_an_invalid_join_names_the_setting(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_config(settings)


def test_load_of_an_unknown_join_suggests_a_name(simulate):
    with pytest.raises(UsageError, match=r"--join: 'categry' is not in .* Did you mean 'category'"):
        simulate(**CATEGORY).load([], join="categry")


@pytest.mark.parametrize("source_first", [True, False])
def test_added_join_gets_its_history_from_replays(simulate, source_first):
    dimension = simulate(columns=ID)
    dimension.load(PRODUCTS)
    assert dimension.migrate(BASE | CATEGORY) == []
    for events, join in [(PRODUCTS, None), (CATEGORIES, "category")][:: 1 if source_first else -1]:
        dimension.replay(events, join=join)
    assert summarize_history(dimension.rows(), "category") == HISTORY
    assert dimension.rows()[0]["surrogate_key"] == dimension.messages("new")[0]["surrogate_key"]
    check_outputs(dimension)


def test_added_join_without_a_replay_fills_the_current_row_at_the_next_event(simulate):
    dimension = simulate(columns=ID)
    dimension.load(PRODUCTS[:1])
    dimension.migrate(BASE | CATEGORY)
    dimension.load(CATEGORIES, join="category")
    dimension.load(PRODUCTS[1:])
    assert summarize_history(dimension.rows(), "category") == [(1, "Toys", 10, None)]


def test_added_join_on_a_published_key_needs_no_replay_of_the_source(simulate):
    key_column = {"category_id": {"type": "int", "scd": 1}}
    dimension = simulate(columns=ID | key_column)
    dimension.load(PRODUCTS)
    dimension.migrate(BASE | CATEGORY | {"columns": CATEGORY["columns"] | key_column})
    dimension.load(CATEGORIES, join="category")
    assert summarize_history(dimension.rows(), "category") == HISTORY
    dimension.migrate(BASE | CATEGORY)
    dimension.load([make_product(1, 5, 40)])
    assert summarize_history(dimension.rows(), "category")[-2:] == [(1, "Toys", 30, 40), (1, "Hardware", 40, None)]


def test_added_joined_column_and_removed_join_keep_the_earlier_rows(simulate):
    dimension = simulate(**CATEGORY)
    dimension.load(PRODUCTS)
    dimension.load(CATEGORIES, join="category")
    dimension.migrate(BASE | CATEGORY | {"columns": CATEGORY["columns"] | {"code": {"join": "category"}}})
    dimension.replay([event | {"code": event["name"][0]} for event in CATEGORIES], join="category")
    assert [row["code"] for row in dimension.rows()] == ["T", "H", "T"]
    dimension.migrate(BASE | {"columns": ID})
    dimension.load([make_product(1, 6, 5, op="D")])
    assert summarize_history(dimension.rows(), "id") == [(1, 1, start, end) for _, _, start, end in HISTORY]


def test_joined_column_migrated_to_type_1_stops_making_versions(simulate):
    dimension = simulate(**CATEGORY)
    dimension.load(PRODUCTS)
    dimension.load(CATEGORIES, join="category")
    dimension.migrate(edit_column(**{"from": "name", "scd": 1}))
    dimension.load([make_category(6, "Games", 40)], join="category")
    assert summarize_history(dimension.rows(), "category") == [*HISTORY[:2], (1, "Games", 30, None)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (edit_join(filter="name <> ''"), "differs from the recorded one in joins.category.filter"),
        (edit_join(primary_key=["code"]), "differs from the recorded one in joins.category"),
        (edit_join(on={"code": "category_id"}), "joins.category.on: another key"),
        (BASE | CATEGORY | {"fields": {}}, "joins.category.on: another key"),
        (BASE | CATEGORY | {"columns": ID | {"category": {"from": "name"}}}, "columns.category.join: 'category' to"),
    ],
)
def test_edit_of_a_join_needs_a_migration_or_is_refused(simulate, settings, message):
    dimension = simulate(**CATEGORY)
    dimension.load(CATEGORIES, join="category")
    dimension.config = parse_config(settings)
    with pytest.raises(UsageError, match=re.escape(message)):
        dimension.load(PRODUCTS)
