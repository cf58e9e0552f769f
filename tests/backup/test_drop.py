"""`drop` of an embedded dimension."""

import os
import pty
import subprocess
from contextlib import closing

from scd_stream.state.rocksdb_store import RocksDBStore
from tests.backup.helpers import build_target
from tests.support import COMMAND, make_row


def list_files(project):
    return {str(path.relative_to(project.directory)) for path in project.directory.rglob("*") if path.is_file()}


def test_drop_removes_only_own_files(make_project):
    project = make_project()
    project.configure(target=build_target(project.directory))
    project.run("load", project.write_input([make_row(1, "A", 1)], "events.jsonl"))
    project.run("apply")
    (project.directory / "out" / "notes.jsonl").touch()
    files = list_files(project)
    assert f"state/{project.name}" in project.run("drop", "--dry-run").stdout
    assert "pass --yes" in project.run("drop", code=2, input="y\n").stderr
    with closing(RocksDBStore(project.directory / "state" / project.name)):
        assert "Another scd-stream process" in project.run("drop", "--yes", code=2).stderr
    assert {name for name in files if "/db/" not in name} < list_files(project)

    project.run("drop", "--yes")
    assert list_files(project) == {"dim.toml", "events.jsonl", "target.db", "out/notes.jsonl"}
    assert "Nothing to drop" in project.run("drop").stdout
    project.load(make_row(2, "B", 1))
    assert [row["id"] for row in project.export_checked_rows()] == [2]


def test_drop_keeps_outputs_of_another_dimension(make_project):
    project = make_project()
    project.load(make_row(1, "A", 1))
    project.configure(state={"dir": "other"})
    project.load(make_row(2, "B", 1), code=2)
    assert "keep directory" in project.run("drop", "--yes").stdout
    assert len(project.messages("changes")) == 1


def test_drop_of_corrupt_state_asks_on_terminal(make_project):
    project = make_project()
    project.load(make_row(1, "A", 1))
    (project.directory / "state" / project.name / "db" / "CURRENT").write_text("corrupt")
    terminal, stdin = pty.openpty()
    for answer, exit_code in ((b"n\n", 1), (b"y\n", 0)):
        assert (project.directory / "out").exists()
        os.write(terminal, answer)
        assert subprocess.run([*COMMAND, "drop", project.path], stdin=stdin, timeout=60).returncode == exit_code
    os.close(terminal)
    os.close(stdin)
    assert not (project.directory / "out").exists()
    assert not (project.directory / "state" / project.name).exists()
