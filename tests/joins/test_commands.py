"""Joins through the commands, embedded and on Kafka."""

import json

import psycopg

from scd_stream.jobs import snapshot
from tests.joins.builders import ADDRESS, CATEGORY, make_category, make_product
from tests.support import create_topic, make_timestamp, summarize_history

STAR = CATEGORY | {
    "joins": CATEGORY["joins"] | ADDRESS["joins"],
    "columns": CATEGORY["columns"] | ADDRESS["columns"],
}


def make_address(customer_id, city, hour):
    return {"customer_id": customer_id, "kind": "home", "city": city, "at": make_timestamp(hour)}


def test_run_reads_joined_topics_first_and_repairs_late_changes(make_project, kafka):
    project = make_project(kafka)
    topics = {name: f"{project.name}-{name}" for name in STAR["joins"]}
    for topic in topics.values():
        create_topic(kafka, topic)
    manager = {"on": {"id": "category_id"}, "topics": [project.source_topic]}
    project.configure(
        **STAR
        | {
            "joins": {name: join | {"topics": [topics[name]]} for name, join in STAR["joins"].items()}
            | {"manager": manager}
        }
    )
    project.produce([make_product(id, 5, 10) for id in range(20)])
    project.produce([make_category(id, "Tools", 1) for id in reversed(range(4000))], topics["category"])
    project.produce([make_address(1, "Oslo", 1)], topics["address"])
    project.run("run", "--drain")
    assert {(message["_output"], message["category"]) for message in project.messages("changes")} == {("new", "Tools")}

    project.produce([make_category(5, "Toys", 30), make_category(5, "Games", 20), {"id": "x"}], topics["category"])
    project.produce([make_address(1, "Rome", 20)], topics["address"])
    project.run("run", "--drain")
    rows = summarize_history(project.export_checked_rows(), "category", "city")
    assert len(rows) == 60
    assert rows[3:6] == [(1, "Tools", "Oslo", 10, 20), (1, "Games", "Rome", 20, 30), (1, "Toys", "Rome", 30, None)]
    assert [message["input"] for message in project.messages("invalid")] == ["event:category"]
    assert set(topics.values()) <= {
        each["topic"] for each in json.loads(project.run("status", "--json").stdout)["inputs"]
    }
    assert f"{topics['address']} (joins.address): The 2 newest messages are valid" in project.run("check").stdout


def test_explain_names_the_table_and_the_event_of_each_change(make_project):
    project = make_project(**STAR)
    project.load(make_product(1, 5, 10))
    categories = project.write_input([make_category(5, "Tools", 1), make_category(5, "Toys", 20)], "categories.jsonl")
    project.run("load", categories, "--join", "category")
    project.run("load", project.write_input([make_address(1, "Oslo", 20)], "addresses.jsonl"), "--join", "address")
    project.snapshot(30, [], "--join", "category", "--force")
    rows = json.loads(project.run("explain", 1, "--json").stdout)["rows"]
    entries = [[(each["join"], each["kind"], each["outcome"]) for each in row["observations"]] for row in rows]
    assert entries == [
        [(None, "event", "new")],
        [("category", "event", "versioned"), ("address", "event", "merged")],
        [("category", "absent from snapshot", "versioned")],
    ]
    assert "event in category  categories.jsonl:2" in project.run("explain", 1).stdout


def test_replay_of_invalid_input_selects_the_table(make_project):
    project = make_project(**CATEGORY)
    project.load(make_product(1, 5, 10))
    events = [make_category(6, "Toys", 1), {"id": 5, "category_id": 6, "at": make_timestamp(20)}]
    project.run("load", project.write_input(events), "--join", "category")
    project.configure(columns=CATEGORY["columns"] | {"category": {"join": "category", "from": ["name", "category_id"]}})
    project.run("migrate")
    project.run("replay", "--invalid")
    assert summarize_history(project.export(), "category") == [(1, None, 10, None)]
    project.run("replay", "--invalid", "--join", "category")
    assert summarize_history(project.export(), "category") == [(1, None, 10, 20), (1, "6", 20, None)]


def test_restore_with_other_shards_keeps_the_joined_tables(make_project):
    project = make_project(**STAR)
    project.load(*(make_product(id, 5, 10) for id in range(8)))
    project.run("load", project.write_input([make_category(5, "Tools", 1)]), "--join", "category")
    project.run("load", project.write_input([make_address(id, "Oslo", 1) for id in range(8)]), "--join", "address")
    project.run("backup", archive := project.directory / "backup")
    restored = make_project(**STAR, shards=5)
    restored.run("restore", archive)
    restored.run("load", restored.write_input([make_category(5, "Toys", 20)]), "--join", "category")
    restored.snapshot(30, [], "--join", "address", "--force")
    history = [("Tools", "Oslo", 10, 20), ("Toys", "Oslo", 20, 30), ("Toys", None, 30, None)]
    assert summarize_history(restored.export(), "category", "city") == [
        (id, *row) for id in range(8) for row in history
    ]


def test_snapshot_query_reads_all_tables_in_one_transaction(simulate, postgres, monkeypatch):
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute("CREATE DATABASE joins")
    url = postgres.url("joins")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE products AS SELECT 1 AS id, 5 AS category_id")
        connection.execute("CREATE TABLE categories AS SELECT 5 AS id, 'Tools' AS name")
        dimension = simulate(
            **CATEGORY | {"joins": {"category": {"on": {"id": "category_id"}, "query": "SELECT * FROM categories"}}},
            snapshot={"url": url, "query": "SELECT * FROM products"},
        )

        def change_key(*_):
            connection.execute("UPDATE categories SET id = 6; UPDATE products SET category_id = 6")

        snapshot.snapshot_query(dimension._open_backend(), progress=change_key)
    assert [row["category"] for row in dimension.rows()] == ["Tools"]
    assert len({message["as_of"] for message in dimension.messages("audit")}) == 1
