"""What a release has stored must open in every later one.

Each `format-N.jsonl` is a whole embedded state, whose records are also those of the changelog, the shard topic and
the control topic. Never edit one. For a new format, run `python -m tests.compatibility.test_stored_formats`.
"""

import json
import tempfile
from base64 import b64decode, b64encode
from contextlib import closing
from pathlib import Path

import pytest

from scd_stream.model.format_version import FORMAT_VERSION
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.history.test_log_order import event
from tests.support import Project, make_timestamp, summarize_history

DATA_DIRECTORY = Path(__file__).parent
COLUMNS = {"id": {"type": "int"}, "city": {}, "code": {"scd": 0, "on_missing": "keep", "on_change": "halt"}}
SETTINGS = {
    "name": "stored",
    "shards": 1,
    "columns": COLUMNS | {"was": {"scd": 3, "from": "city"}},
    "source": {"format": "debezium"},
    "table": {"version": "version", "last_changed": "last_changed"},
    "special": [{"surrogate_key": -1, "values": {"id": -1}}],
    "facts": {"orders": {"key": {"id": "customer"}, "time": "at"}},
}


def with_code(change, code):
    return change | {"after": change["after"] | {"code": code}}


def write_current_format(directory):
    """Has pages, a moved event, an empty row, table events, two schemas, each kind of member and a queue."""
    project = Project(directory, **SETTINGS | {"columns": COLUMNS})
    imported = {
        "surrogate_key": 50,
        "id": 2,
        "city": "I",
        "code": "c",
        "valid_from": make_timestamp(0),
        "is_current": True,
    }
    project.run("import", project.write_input([imported | {"valid_to": None}], "table.jsonl"))
    project.load(*(event("u", hour, hour, f"city {hour // 4}") for hour in range(4, 40)), event("u", 40, 30, "moved"))
    project.load(event("c", 41, 41, "A", 3), event("t", 42, 42), event("c", 43, 42, "I", 2))
    project.load(event("u", 44, 44, "B", 2), event("u", 45, 44, "I", 2))
    project.snapshot(50, [{"id": 2, "city": "I"}])
    project.run("resolve", "orders", project.write_input([{"customer": 7, "at": make_timestamp(51)}]))
    project.configure(**SETTINGS)
    project.run("migrate")
    project.load(with_code(event("u", 60, 60, "X", 2), "other"), event("c", 61, 61, "A", 8), code=3)
    rows = project.export()
    with closing(RocksDBStore(project.directory / "state" / "stored")) as database:
        records = [[b64encode(part).decode() for part in entry] for entry in database.scan(b"")]
    (DATA_DIRECTORY / f"format-{FORMAT_VERSION}.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in [*rows, *records])
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_state_of_each_format_opens_and_accepts_events(make_project, version):
    lines = [json.loads(line) for line in (DATA_DIRECTORY / f"format-{version}.jsonl").read_text().splitlines()]
    rows = [line for line in lines if isinstance(line, dict)]
    project = make_project(**SETTINGS)
    with closing(RocksDBStore(project.directory / "state" / "stored", durable=True)) as database:
        database.write(tuple(map(b64decode, line)) for line in lines if isinstance(line, list))
    assert project.export() == rows

    project.configure(columns=SETTINGS["columns"] | {"code": COLUMNS["code"] | {"on_change": "ignore"}})
    project.load(event("u", 40, 30, "moved"), event("u", 0, 5.5, "late"), event("c", 0, 45, "late", 9))
    after = project.export()
    assert {row["surrogate_key"] for row in rows} < {row["surrogate_key"] for row in after}
    added = set(summarize_history(after)) - set(summarize_history(rows))
    assert added == {
        *((1, "city 1", 4, 5.5), (1, "late", 5.5, 6), (1, "city 1", 6, 8)),
        *((2, "I", 0, 60), (2, "X", 60, None), (8, "A", 61, None), (9, "late", 45, 50)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_current_format(Path(temporary))
