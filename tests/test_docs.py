import re
import sqlite3
from pathlib import Path

import pytest

from docs.config_reference import render_reference
from scd_stream.simulate import Simulation
from tests.support import DEFAULTS, make_row, make_timestamp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_config_reference_matches_models():
    assert (ROOT / "docs/config.md").read_text() == render_reference(), "run `python docs/config_reference.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_documented_rekeying_sql_matches_resolve():
    [statement] = re.findall(r"```sql\n(WITH.*?)```", (ROOT / "docs/facts.md").read_text(), re.DOTALL)
    facts = [{"customer_id": 1, "ordered_at": make_timestamp(hour)} for hour in (5, 15, 25, 35, 45)]
    orders = {"key": {"id": "customer_id"}, "time": "ordered_at"}
    with Simulation(DEFAULTS | {"name": "dim", "facts": {"orders": orders}}) as dimension:
        dimension.load([make_row(1, "A", 10), make_row(1, "C", 30), make_row(1, "D", 40)])
        stale_facts = dimension.resolve("orders", facts)
        dimension.load([make_row(1, "B", 20), make_row(1, "C", 40)])
        database = sqlite3.connect(":memory:")
        for table, rows in {"orders": stale_facts, "dim_customer": dimension.rows()}.items():
            database.execute(f"CREATE TABLE {table} ({', '.join(rows[0])})")
            database.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(rows[0])})", rows)
        database.executemany(
            statement, [{"corrected_key": message["surrogate_key"]} for message in dimension.messages("corrected")]
        )
        updated_keys = [key for (key,) in database.execute("SELECT surrogate_key FROM orders ORDER BY ordered_at")]
        assert updated_keys == [fact["surrogate_key"] for fact in dimension.resolve("orders", facts)]
        assert updated_keys != [fact["surrogate_key"] for fact in stale_facts]
