"""Format 1 stored some events under other times and positions than today's. A resend or a replay must still find them.

Each `legacy-positions-NAME.jsonl` is the embedded state that release 0.1.0 made of `EVENTS`. Never edit one.
"""

import json
from base64 import b64decode
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from scd_stream.state.rocksdb_store import RocksDBStore
from tests.history.source_table import CONNECTORS, build_event, build_source
from tests.history.test_log_order import millis
from tests.support import summarize_history

SOURCES = {
    "commit-time": {"format": "debezium"},
    "source-time": {"format": "debezium", "time": "at", "time_unit": "ms"},
}


def build_transaction(connector, hour, cities):
    """The changes of the connector's own member from each of `cities` to the next. A dash is no row."""
    member = {"id": CONNECTORS.index(connector), "at": millis(hour)}
    images = [None if city == "-" else member | {"city": city} for city in cities]
    return [build_event(*pair, build_source(connector, hour, n, 0, n)) for n, pair in enumerate(pairwise(images))]


EVENTS = [
    event
    for hour, cities in [(10, "-A"), (20, "ABC"), (30, "C-"), (40, "-D"), (50, "DED"), (60, "DF")]
    for connector in CONNECTORS
    for event in build_transaction(connector, hour, cities)
]


@pytest.mark.parametrize("name", SOURCES)
def test_events_stored_by_format_1_resent_or_replayed_change_nothing(make_project, name):
    project = make_project(name="stored", shards=1, source=SOURCES[name])
    lines = Path(__file__).with_name(f"legacy-positions-{name}.jsonl").read_text().splitlines()
    with closing(RocksDBStore(project.directory / "state" / "stored", durable=True)) as database:
        database.write(tuple(map(b64decode, json.loads(line))) for line in lines)
    rows = project.export()
    project.load(*EVENTS, *EVENTS[-len(CONNECTORS) :])
    project.run("replay", project.write_input(EVENTS))
    assert project.messages("changes") == []

    project.load(*(event for connector in CONNECTORS for event in build_transaction(connector, 70, "FG-H")))
    added = set(summarize_history(project.export())) - set(summarize_history(rows))
    assert {line for line in added if line[1] != "F"} == {(id, "H", 70, None) for id in range(len(CONNECTORS))}
