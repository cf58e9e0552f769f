"""The worker's log and `status` show invalid input by reason and column."""

import json

from scd_stream.daemon.invalid_log import InvalidLog
from tests.support import make_timestamp


def test_renamed_source_column_is_reported_in_log_and_status(make_project, kafka):
    project = make_project(kafka)
    for _ in range(2):  # The counts survive a restart.
        project.produce([{"id": id, "town": "secret-town", "at": make_timestamp(1)} for id in range(10)])
        log = project.run("run", "--drain").stderr
        assert "missing_field in column city" in log and "secret-town" not in log
    assert "INVALID: 20 missing_field in column city" in project.run("status").stdout
    assert [entry["count"] for entry in json.loads(project.run("status", "--json").stdout)["invalid"]] == [20]


def test_status_shows_the_invalid_rows_of_the_last_load(make_project):
    project = make_project()
    project.load({"id": 1, "town": "A", "at": make_timestamp(1)}, code=3)
    assert "1 invalid (missing_field)" in project.run("status").stdout


def test_invalid_log_writes_one_line_a_minute_and_loses_no_count(caplog):
    times = [0]
    invalid_log = InvalidLog("dim", lambda: times[-1])
    for time, count in [(0, 1), (1, 2), (59, 3), (60, 0), (200, 0)]:
        times.append(time)
        invalid_log.add_counts({"null_key in column id": count} if count else {})
    first, second = caplog.messages
    assert "(1 null_key in column id)" in first and "(5 null_key in column id)" in second
