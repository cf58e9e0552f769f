"""Column options that apply across the source and its joined tables."""

import pytest

from tests.joins.builders import CATEGORY, make_category, make_product
from tests.support import summarize_history


@pytest.mark.parametrize(("option", "old", "new"), [("ignore_case", "a", "A"), ("trim", "a", "a ")])
def test_join_with_comparison_option_starts_row_with_current_spelling(simulate, option, old, new):
    columns = CATEGORY["columns"] | {"category": CATEGORY["columns"]["category"] | {option: True}}
    dimension = simulate(**CATEGORY | {"columns": columns})
    dimension.load([make_category(5, old, 1), make_category(5, new, 20)], join="category")
    dimension.load([make_product(1, 5, 10), make_product(2, 5, 30)])
    assert summarize_history(dimension.rows(), "category") == [(1, old, 10, None), (2, new, 30, None)]


def test_self_join_invalid_input_holds_no_field_that_the_source_masks(simulate):
    dimension = simulate(
        source={"time": "at", "hash_key": "secret"},
        joins={"manager": {"on": {"id": "manager_id"}}},
        columns={"id": {"type": "int"}, "email": {"mask": "hash"}, "manager": {"join": "manager", "from": "name"}},
    )
    employee = make_category(1, "Ann", 1, email="clear@example.com")
    dimension.load([employee, employee | {"at": "never"}], join="manager")
    [message] = dimension.messages("invalid")
    assert (message["raw"], message["text"]) == (None, None)
