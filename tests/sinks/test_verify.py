"""`verify` finds each kind of difference, and `--mend` fixes it."""

import json

import pytest
from typer.testing import CliRunner

from scd_stream.cli import app
from scd_stream.sinks.runner import run_sink
from scd_stream.sinks.verify import verify_sink
from tests.sinks.dimensions import Dimension, make_event

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def test_verify_finds_and_fixes_each_difference_kind(dimension):
    dimension.load([make_event(id, 0) for id in range(1, 6)] + [make_event(1, 1, "b")])
    run_sink(dimension.config)
    key = {(row["id"], row["city"]): key for key, row in dimension.export_rows().items()}
    dimension.database.run(
        "CREATE TABLE loose AS SELECT * FROM dim",
        "DROP TABLE dim",
        "ALTER TABLE loose RENAME TO dim",
        "UPDATE dim SET valid_to = NULL, is_current = true WHERE id = 1",
        "UPDATE dim SET city = 'A' WHERE id = 2",
        "DELETE FROM dim WHERE id = 3",
        "INSERT INTO dim SELECT * FROM dim WHERE id = 4",
        "INSERT INTO dim (surrogate_key, id) VALUES (999, 9), (NULL, 10)",
    )
    report = verify_sink(dimension.config)
    assert report.counts == {"missing": 1, "extra": 2, "repeated": 1, "different": 2, "overlap": 2, "two_current": 2}
    differences = {(difference.kind, difference.key): difference for difference in report.differences}
    assert differences["different", key[2, "a"]].columns == {"city": {"table": "A", "state": "a"}}
    assert {("missing", key[3, "a"]), ("extra", 999), ("overlap", key[1, "b"])} <= differences.keys()

    assert verify_sink(dimension.config, mend=True).mended == 7
    dimension.assert_table_equals_state()
    assert verify_sink(dimension.config).is_consistent


@on_sqlite
@pytest.mark.parametrize(
    "settings",
    [
        {
            "history": {
                "end": "inclusive",
                "granularity": "second",
                "open_end": "9999-12-31",
                "first_start": "1900-01-01",
            }
        },
        {"table": {"valid_from": False, "valid_to": False, "current_values": ["Y", "N"]}},
        {
            "table": {"is_current": False, "version": "v", "last_changed": "changed"},
            "history": {"open_end": "9999-12-31"},
        },
    ],
    ids=["inclusive", "only a flag", "only dates"],
)
def test_verify_empty_intervals_and_table_conventions_are_no_differences(database, tmp_path, settings):
    dimension = Dimension(tmp_path, database, **settings)
    dimension.load([make_event(1, 0), make_event(1, 2, "b")])
    run_sink(dimension.config)
    dimension.load([make_event(1, 2, "a"), make_event(1, 3, "c"), make_event(1, 3.02, "d")])
    run_sink(dimension.config)
    report = verify_sink(dimension.config)
    assert (report.table_rows, report.counts) == (4, {})


@on_sqlite
def test_verify_command_with_stopped_apply_lists_pending_rows(dimension):
    def run(*options):
        return CliRunner().invoke(app, ["verify", str(dimension.path), "--wait", "0", *options])

    dimension.load([make_event(1, 0)])
    run_sink(dimension.config)
    dimension.load([make_event(1, 1, name="m")])
    result = run()
    assert result.exit_code == 1
    assert "no `apply` is writing to it" in result.stdout
    assert "name is 'n', and should be 'm'" in result.stdout
    assert json.loads(run("--json").stdout)["counts"] == {"different": 1}
    assert run("--mend").exit_code == 0
    assert run().stdout.endswith("They agree.\n")
    assert run_sink(dimension.config).messages == 0


@on_sqlite
def test_verify_mend_transfers_table_to_importing_dimension(dimension):
    dimension.load([make_event(1, 0), make_event(1, 1, "b"), make_event(2, 1)])
    run_sink(dimension.config)
    rows = dimension.export_rows()
    dimension.configure(name="successor", outputs={"dir": "successor"})
    dimension.run("import")
    assert "hand it over" in dimension.run("apply", code=3).stderr
    assert "Repaired: 0 rows" in dimension.run("verify", "--mend").stdout
    dimension.run("apply")
    assert dimension.export_rows() == rows
    dimension.assert_table_equals_state()
