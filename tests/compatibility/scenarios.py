"""The dimensions in the golden files: their configs, and the commands that build them."""

import sqlite3
from contextlib import closing
from pathlib import Path

from scd_stream.subscribe import subscribe
from tests.support import create_topic, make_row, make_timestamp, wait_until

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
FACTS = {"key": {"id": "customer"}, "time": "at"}
EMBEDDED_SETTINGS = {"name": "golden", "target": {"url": "sqlite:///warehouse.db", "table": "dim"}}
# More rows than the snapshot cache skips over, so that it writes its file.
SNAPSHOT_MEMBERS = range(100, 2200)


def execute_sql(project, statement):
    with closing(sqlite3.connect(project.directory / "warehouse.db")) as connection, connection:
        return connection.execute(statement).fetchall()


def build_embedded_dimension(project):
    """The target and the subscriber `reader` end up one change behind the state."""
    project.load(
        make_row(1, "A", 10),
        make_row(1, "C", 30),
        make_row(2, "A", 10),
        {"id": None, "city": "A", "at": make_timestamp(10)},
    )
    for hour in (40, 41):
        project.snapshot(hour, [{"id": member, "city": "C"} for member in (1, *SNAPSHOT_MEMBERS)])
    project.run("apply")
    with subscribe(project.path, "reader") as subscription:
        list(subscription)
        subscription.commit()
    project.load(make_row(1, "D", 50))


def configure_kafka_dimension(project):
    fact_topic = f"{project.name}-orders"
    create_topic(project.kafka, fact_topic)
    project.configure(facts={"orders": FACTS | {"topic": fact_topic}})


def run_every_kafka_client(project):
    """Creates each topic and consumer group that a dimension has."""
    worker = project.start("run")
    project.produce([make_row(1, "A", 10), make_row(1, "C", 30), make_row(2, "A", 10)])
    project.produce([{"customer": 1, "at": make_timestamp(15)}], topic=f"{project.name}-orders", key="customer")
    wait_until(
        lambda: "took over" in worker.log.read_text() and project.messages("keyed.orders"), description="a keyed fact"
    )
    with subscribe(project.path, "reader", drain=True) as subscription:
        list(subscription)
        subscription.commit()
    worker.terminate()
    worker.wait()
