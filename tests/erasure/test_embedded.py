"""`erase` leaves no value in the files of an embedded dimension."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest

from scd_stream.backends.embedded import output_eraser
from scd_stream.backends.embedded.transaction import EmbeddedTransaction
from scd_stream.errors import ScdError, UsageError
from scd_stream.state.rocksdb_store import RocksDBStore
from tests.erasure.files import MARKER, find_marker_files
from tests.support import make_row, make_timestamp, rebuild_table, to_hours

COLUMNS = {"id": {"type": "int"}, "city": {}, "email": {}, "age": {"type": "int"}}


def make_person(id, hour, email=MARKER, age=7):
    return make_row(id, "A", hour, email=email, age=age)


@pytest.fixture
def project(make_project, command):
    project = make_project(
        columns=COLUMNS,
        outputs={"unchanged": True, "new_scd2": {"columns": ["email"]}},
        target={"url": "sqlite:///target.db", "table": "dim"},
    )
    rows = [make_person(1, 10), make_person(1, 20, MARKER + "2"), make_person(1, 25, MARKER + "2")]
    command("load", project.path, project.write_input([*rows, make_person(2, 10, "kept")]))
    return project


def assert_no_marker(project):
    assert find_marker_files(project.directory / "state", project.directory / "out") == []
    assert not any(MARKER.encode() in base64.b64decode(record["raw"] or "") for record in project.messages("invalid"))


def test_erase_removes_values_from_every_file_and_keeps_readers_positions(project, command):
    command("apply", project.path, "--drain")
    command("load", project.path, project.write_input([make_person(2, 30, "later")]))
    changes_path = project.directory / "out" / "changes.jsonl"
    line_lengths = list(map(len, changes_path.read_bytes().splitlines()))
    assert find_marker_files(project.directory / "state")

    assert "backup" in command("erase", project.path, 1, "--yes").stderr

    assert_no_marker(project)
    assert list(map(len, changes_path.read_bytes().splitlines()))[: len(line_lengths)] == line_lengths
    with pytest.raises(ScdError, match="not complete"):
        command("erase", project.path, 1, "--verify")
    command("apply", project.path, "--drain")
    command("erase", project.path, 1, "--verify")
    with closing(sqlite3.connect(project.directory / "target.db")) as target:
        emails = [email for (email,) in target.execute("SELECT email FROM dim ORDER BY id, valid_from")]
    assert emails == [None, None, "kept", "later"]
    assert project.messages("audit")[-1]["kind"] == "erase"
    explanation = json.loads(command("explain", project.path, 1, "--json").stdout)
    assert explanation["erasure"]["columns"] == ["city", "email", "age"]


def test_erase_value_shorter_than_null_omits_field_from_old_messages(project, command):
    command("erase", project.path, 1, "--columns", "age", "--yes")
    first, *_, last = [message for message in project.messages("changes") if message["id"] == 1]
    assert ("age" in first, first["email"], last["age"]) == (False, MARKER, None)
    command("apply", project.path, "--drain")
    command("verify", project.path)


def test_erase_covers_invalid_input_from_before_and_after(project, command):
    def load_invalid_input():
        lines = [json.dumps(make_person(id, 30, email, "old")) for id, email in ((1, MARKER), (2, "kept"))]
        lines += [lines[0][:-9], json.dumps(make_person(3, 30, "valid"))]
        command("load", project.path, project.write_input("\n".join(lines)))
        text = f"id,city,email,age\n1,A,{MARKER},7,extra\n2,A,kept,7\n3,A,valid,7\n"
        command("snapshot", project.path, project.write_input(text, "rows.csv"), "--as-of", make_timestamp(40))

    load_invalid_input()
    command("erase", project.path, 1, "--columns", "email", "--yes")
    assert_no_marker(project)
    load_invalid_input()
    assert_no_marker(project)
    kept_texts = [record["text"] for record in project.messages("invalid") if record["message"] != "erased"]
    assert ["kept" in text for text in kept_texts] == [True, True]


def test_erase_covers_canal_message_whose_invalid_row_is_another_members(make_project, command):
    project = make_project(columns=COLUMNS, source={"format": "canal"}, shards=12)

    def load_messages():
        rows = [
            {"id": str(id), "city": "A", "email": MARKER * (id == 1), "age": "old" if id > 1 else "7"}
            for id in (1, 2, 3)
        ]
        envelope = {"id": 1, "database": "shop", "table": "t", "type": "INSERT", "es": 10**12, "isDdl": False}
        valid_row = rows[2] | {"age": "7"}
        messages = [envelope | {"data": data} for data in (rows[:2], [valid_row, rows[1]])]
        command("load", project.path, project.write_input(messages))

    load_messages()
    command("erase", project.path, 1, "--yes")
    load_messages()
    assert_no_marker(project)
    assert sorted(record["message"] == "erased" for record in project.messages("invalid")) == [False, False, True, True]


@pytest.mark.parametrize(
    ("owner", "name", "call_count"),
    [(EmbeddedTransaction, "_process_pending", 2), (output_eraser, "_write_patches", 2), (RocksDBStore, "compact", 1)],
)
def test_interrupted_erase_is_finished_by_next_command(project, command, monkeypatch, owner, name, call_count):
    original, calls = getattr(owner, name), []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == call_count:
            if name == "_write_patches":  # A torn write.
                path, [(offset, line), *_] = arguments
                original(path, [(offset, line[: len(line) // 2])])
            raise ScdError("killed")
        return original(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    with pytest.raises(ScdError, match="killed"):
        command("erase", project.path, 1, "--yes")
    command("load", project.path, project.write_input([make_person(1, 50)]))
    assert_no_marker(project)
    assert [row["email"] for row in rebuild_table(project.messages("changes")).values()].count(None) == 2
    assert [record["kind"] for record in project.messages("audit")] == ["load", "erase", "load"]


def test_erase_key_file_with_composite_masked_key_erases_each_member(make_project, command):
    columns = {"id": {"mask": "hash"}, "shop": {"ignore_case": True}, "city": {}}
    source = {"format": "rows", "time": "at", "hash_key": "a key of sufficient length for HMAC"}
    project = make_project(business_key=["id", "shop"], columns=columns, source=source)
    rows = [
        make_row("a,b", MARKER, 10, shop="X"),
        make_row("c", MARKER, 10, shop="X"),
        make_row("c", "B", 10, shop="Y"),
    ]
    command("load", project.path, project.write_input(rows))
    command("erase", project.path, "--file", project.write_input('shop,id\nx,"a,b"\n\nX,c\n', "keys.csv"), "--yes")
    assert_no_marker(project)
    assert sorted(row["city"] or "" for row in rebuild_table(project.messages("changes")).values()) == ["", "", "B"]
    with pytest.raises(UsageError, match=r"keys.csv:1: it has 1 values"):
        command("erase", project.path, "--file", project.write_input("c\n", "keys.csv"), "--yes")


def test_import_after_erasure_stores_no_values(make_project, command):
    project = make_project()
    command("migrate", project.path)
    assert "keys that match no member: 2" in command("erase", project.path, 1, 2, "--yes").stderr
    rows = [
        {"surrogate_key": key, "id": 1, "city": f"{MARKER}{key}", "valid_from": make_timestamp(key), "valid_to": end}
        for key, end in ((1, make_timestamp(2)), (2, None))
    ]
    rows = [row | {"is_current": not row["valid_to"]} for row in rows]
    rows += [row | {"id": 2, "surrogate_key": row["surrogate_key"] + 2, "valid_from": "never"} for row in rows]
    command("import", project.path, project.write_input(rows), "--skip-invalid")
    assert_no_marker(project)
    assert list(rebuild_table(project.messages("changes"))) == [1, 2]


def test_backup_carries_erasure_of_long_values_to_other_shards(project, make_project, command, tmp_path):
    long_rows = [make_person(1, 30 + step, f"{MARKER}{step}" * 40_000) for step in range(3)]
    command("load", project.path, project.write_input(long_rows))
    command("erase", project.path, 1, 3, "--yes")
    assert_no_marker(project)
    command("backup", project.path, tmp_path / "archive")
    restored = make_project(columns=COLUMNS, shards=5)
    command("restore", restored.path, tmp_path / "archive")
    command("load", restored.path, restored.write_input([make_person(1, 15), make_person(3, 10)]))
    assert_no_marker(restored)
    rows = map(json.loads, command("export", restored.path).stdout.splitlines())
    assert sorted(to_hours(row["valid_from"]) for row in rows if row["id"] == 1) == [10, 20, 30, 31, 32]


def test_erase_without_confirmation_changes_nothing(project, command):
    assert "members: 1   rows: 2" in command("erase", project.path, 1, "--dry-run").stderr
    with pytest.raises(UsageError, match="--yes"):
        command("erase", project.path, 1)
    with pytest.raises(UsageError, match="No such option: --dryrun"):
        command("erase", project.path, 1, "--dryrun", "--yes")
    assert project.messages("corrected") == []
