"""Every archive format that a release has written must restore in every later one.

Never edit the files of a released format. For a new one, run `python -m tests.compatibility.test_golden_archives`.
"""

import json
import tempfile
from pathlib import Path

import pytest

from scd_stream.backup.archive import ARCHIVE_VERSION
from tests.backup.helpers import index_rows
from tests.joins.builders import ADDRESS, CATEGORY, make_category, make_product
from tests.support import Project, make_row, summarize_history

DATA_DIRECTORY = Path(__file__).parent
SETTINGS = CATEGORY | {
    "name": "archived",
    "joins": CATEGORY["joins"] | ADDRESS["joins"],
    "columns": CATEGORY["columns"] | ADDRESS["columns"] | {"label": {}},
    "special": [{"surrogate_key": -1, "values": {"id": -1}}],
}


def write_current_format(directory):
    """Has pages, a snapshot, both kinds of joined table, and an erasure with and without a member."""
    project = Project(directory, **SETTINGS)
    project.run("load", project.write_input([make_category(5, "Tools", 0)], "categories.jsonl"), "--join", "category")
    addresses = [make_row(0, "Oslo", 0, customer_id=id, kind="home") for id in (2, 3)]
    project.run("load", project.write_input(addresses, "addresses.jsonl"), "--join", "address")
    products = [make_product(1, 6, hour, label=f"label {hour}") for hour in range(30)]
    project.load(*products, *(make_product(id, 5, 10, label="A") for id in (2, 3)))
    project.snapshot(40, [products[-1], *(make_product(id, 5, 10, label="A") for id in (2, 3))])
    project.run("erase", 3, 4, "--yes")
    project.run("backup", DATA_DIRECTORY / f"archive-{ARCHIVE_VERSION}.backup")
    (DATA_DIRECTORY / f"archive-{ARCHIVE_VERSION}.jsonl").write_text(project.run("export").stdout)


@pytest.mark.parametrize("version", range(1, ARCHIVE_VERSION + 1))
def test_archive_of_each_format_restores_and_repairs(make_project, version):
    rows = [json.loads(line) for line in (DATA_DIRECTORY / f"archive-{version}.jsonl").read_text().splitlines()]
    project = make_project(**SETTINGS, shards=5)
    project.run("restore", DATA_DIRECTORY / f"archive-{version}.backup")
    assert index_rows(project.export()) == index_rows(rows)

    project.load(make_product(1, 6, 0.5, label="late"), *(make_product(id, 5, 10, label="B") for id in (3, 4)))
    project.run("load", project.write_input([make_category(5, "Toys", 20)]), "--join", "category")
    columns = "label", "category", "city"
    assert set(summarize_history(project.export(), *columns)) - set(summarize_history(rows, *columns)) == {
        *((1, "label 0", None, None, 0, 0.5), (1, "late", None, None, 0.5, 1)),
        *((2, "A", "Tools", "Oslo", 10, 20), (2, "A", "Toys", "Oslo", 20, None)),
        (4, None, None, None, 10, 40),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_current_format(Path(temporary).absolute())
