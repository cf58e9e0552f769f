"""Files that an erasure reaches indirectly: a SQLite target, and outputs of earlier schema versions."""

from tests.erasure.files import MARKER, find_marker_files
from tests.support import make_row, make_timestamp


def test_apply_after_erasure_leaves_no_value_in_sqlite_free_space(make_project, command, tmp_path):
    (directory := tmp_path / "target").mkdir()
    project = make_project(target={"url": f"sqlite:///{directory}/target.db", "table": "dim"})
    rows = [make_row(1, MARKER * 1000, 1), make_row(1, MARKER * 10, 2), make_row(2, "Oslo", 1)]
    command("load", project.path, project.write_input(rows))
    command("apply", project.path, "--drain")
    assert find_marker_files(directory)
    command("erase", project.path, 1, "--yes")
    command("apply", project.path, "--drain")
    assert find_marker_files(directory) == []


def test_erase_after_column_name_is_reused_with_another_type_edits_old_messages(make_project, command):
    columns = {"id": {"type": "int"}, "profile": {"type": "json"}}
    project = make_project(columns=columns | {"score": {"type": "json"}})
    row = {"id": 1, "profile": MARKER, "score": {"math": 1}, "at": make_timestamp(1)}
    command("load", project.path, project.write_input([row]))
    for added_columns in ({}, {"score": {"type": "float"}}):
        project.configure(columns=columns | added_columns)
        command("migrate", project.path)
    command("erase", project.path, 1, "--yes")
    assert find_marker_files(project.directory / "out") == []
