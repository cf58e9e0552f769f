"""Joins, erasures, fact tables and lakehouse targets through a restore to another shard count."""

import pytest

import testbed
from scd_stream.common.serde import pack
from scd_stream.config import load_config
from scd_stream.jobs.session import open_dimension
from tests.backup.helpers import assert_same_history, index_rows
from tests.joins.builders import ADDRESS, CATEGORY, make_category, make_product
from tests.sinks.databases import empty_database
from tests.sinks.dimensions import make_event
from tests.sinks.lakehouses import DeltaLakehouse, IcebergLakehouse
from tests.sinks.star_helpers import (
    add_foreign_key,
    compute_expected_keys,
    make_order,
    make_star_dimension,
    read_fact_keys,
)
from tests.support import create_topic, make_row, summarize_history

STAR = CATEGORY | {section: CATEGORY[section] | ADDRESS[section] for section in ("joins", "columns")}


def restore_copy(make_project, original, **settings):
    original.run("backup", archive := original.directory / "dim.backup")
    copy = make_project(**settings)
    copy.run("restore", archive)
    return copy


def load_joined_rows(project, hours, prefix):
    categories = [make_category(5, f"{prefix} {hour}", hour) for hour in hours]
    addresses = [make_row(0, f"{prefix} {hour}", hour, customer_id=id, kind="home") for id in (1, 9) for hour in hours]
    for join, rows in (("category", categories), ("address", addresses)):
        project.run("load", project.write_input(rows), "--join", join)


@pytest.mark.slow
def test_restored_joined_tables_repair_like_the_original(make_project):
    original = make_project(**STAR)
    original.load(*(make_product(id, 5, 0) for id in range(4)), make_product(2, 6, 30))
    load_joined_rows(original, range(0, 120, 2), "old")
    copy, rows = restore_copy(make_project, original, **STAR, shards=7), original.export()
    for project in (original, copy):
        load_joined_rows(project, range(1, 9, 2), "late")
        load_joined_rows(project, [*range(9), 119], "old")  # These overwrite or merge the rows of the last load.
        project.load(make_product(9, 5, 1))
    columns = "category", "city"
    assert summarize_history(copy.export(), *columns) == summarize_history(original.export(), *columns)
    assert_same_history(copy.export(), original.export(), rows)
    with open_dimension(load_config(copy.path)) as backend, backend.open_state_reader() as state_reader:
        categories = state_reader.open_joined_tables(0)[1].readers[0]
        keys = [row.surrogate_key for row in categories.read_history(pack(5)).iter_rows()]
    assert len(set(keys)) == len(keys) > 60


def test_restored_erasures_last_with_and_without_a_member(make_project):
    original = make_project(**ADDRESS | {"columns": ADDRESS["columns"] | {"name": {}}})
    original.load(make_row(1, "", 0, name="secret"), make_row(2, "", 0, name="public"))
    addresses = original.write_input([make_row(0, "secret", 1, customer_id=id, kind="home") for id in (1, 9)])
    original.run("load", addresses, "--join", "address")
    original.run("erase", 1, 9, "--yes")
    copy = restore_copy(make_project, original, **original.settings | {"name": "copy", "shards": 7})
    assert index_rows(copy.export()) == index_rows(original.export())
    copy.load(make_row(1, "", 5, name="secret"), make_row(9, "", 0, name="secret"))
    copy.run("replay", addresses, "--join", "address")
    assert {(row["id"], row["name"], row["city"]) for row in copy.export()} == {
        *((1, None, None), (2, "public", None), (9, None, None))
    }
    copy.run("erase", 1, 9, "--verify")


@pytest.mark.slow
@pytest.mark.parametrize("lakehouse_type", [DeltaLakehouse, IcebergLakehouse])
def test_apply_takes_lakehouse_table_over_without_rewriting_it(make_project, tmp_path, lakehouse_type):
    lakehouse = lakehouse_type(None, tmp_path)
    original = make_project(target=lakehouse.target)
    original.load(*(make_row(id, "A", 1) for id in range(10)))
    restore_copy(make_project, original, target=lakehouse.target)  # The table does not exist yet.
    original.run("apply")
    files, copy = lakehouse.list_live_files(), restore_copy(make_project, original, target=lakehouse.target, shards=7)
    copy.run("apply")
    assert lakehouse.list_live_files() == files
    copy.load(make_row(1, "B", 2))
    copy.run("apply")
    copy.run("verify")


@pytest.mark.slow
def test_fact_table_follows_older_backup_to_other_shards_and_cluster(kafka, postgres, tmp_path):
    """The fact table has a foreign key in a 32-bit column."""
    database, archive = empty_database("postgres", postgres, tmp_path), tmp_path / "dim.backup"
    create_topic(kafka, topic := f"orders-{tmp_path.name}", 2)
    original = make_star_dimension(tmp_path, database, "customer", kafka, {"topic": topic}, shards=2)
    orders = [make_order(id, id % 3, 10 * id) for id in range(9)]

    def process_input(dimension, events, new_orders):
        dimension.produce(events, original.source_topic)
        dimension.produce(new_orders, topic)
        dimension.run("run", "--drain")

    def restore_dimension(cluster):
        settings = {"shards": 5, "source": original.settings["source"]}
        copy = make_star_dimension(tmp_path, database, "customer", cluster, {"topic": topic}, **settings)
        assert "only up to 2,147,483,647" in copy.run("restore", archive).stderr
        return copy

    process_input(original, [make_event(1, 0, "a")], orders[:3])
    original.run("backup", archive)
    process_input(original, [make_event(1, 25, "b")], orders[3:6])
    original.run("apply", "--drain")
    database.run("ALTER TABLE orders ALTER customer_key TYPE integer")
    add_foreign_key(database, "customer")
    published_keys = read_fact_keys(database, "customer")

    copy = restore_dimension(kafka)
    process_input(copy, [], orders[6:8])
    assert sorted(fact["id"] for fact in copy.messages("keyed.orders")) == [3, 4, 5, 6, 7]
    copy.run("apply", "--drain", code=3)
    assert read_fact_keys(database, "customer") == published_keys
    assert "has not taken it over" in copy.run("verify", "--mend").stdout
    assert "Applied 2 facts" in copy.run("apply", "--drain").stderr
    assert read_fact_keys(database, "customer") == compute_expected_keys(copy, "customer", orders[:8])

    copy.run("backup", archive)
    with testbed.Kafka(tmp_path / "second-cluster") as second_cluster:
        for name in (topic, original.source_topic):
            create_topic(second_cluster, name)
        copy = restore_dimension(second_cluster)
        process_input(copy, [make_event(2, 75, "c")], orders[7:])
        copy.run("verify", code=1)
        copy.run("apply", "--drain")
        copy.run("verify")
        assert read_fact_keys(database, "customer") == compute_expected_keys(copy, "customer", orders)
