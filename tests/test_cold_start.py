"""Commands import their dependencies lazily, so each must work as the first one in a new interpreter."""

import subprocess

from tests.support import COMMAND, make_row, make_timestamp


def test_embedded_commands_in_new_interpreters_succeed(make_project):
    project = make_project(target={"url": "sqlite:///warehouse.db", "table": "dim"})
    events = project.write_input([make_row(1, "Oslo", 1)])
    for subcommand, *arguments in [
        ("check",),
        ("load", events),
        ("replay", events),
        ("snapshot", events, "--as-of", make_timestamp(2)),
        ("migrate",),
        ("apply",),
        ("verify",),
        ("status",),
        ("explain", "1"),
        ("export",),
    ]:
        line = [*COMMAND, subcommand, project.path, *arguments]
        result = subprocess.run(line, capture_output=True, text=True, timeout=180, cwd=project.directory)
        assert result.returncode == 0, result.stderr
    assert "Oslo" in result.stdout
