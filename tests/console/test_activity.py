"""Activity aggregation and the tailing of output files."""

from datetime import UTC, datetime, timedelta

from scd_stream.console.activity import RETENTION_MINUTES, Activity, LagSample, get_epoch_minute
from scd_stream.console.output_tail import FileTail

NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)


def build_statistics(start, minutes, kind="interval", **outcomes):
    return {
        "_output": "statistics",
        "kind": kind,
        "id": str(start),
        "shard": 0,
        "start": start,
        "end": start + timedelta(minutes=minutes),
        "source_rows": sum(outcomes.values()),
        "existing_rows": 0,
        "existing_members": 0,
        "outcomes": outcomes,
        "outputs": {},
        "invalid": {},
    }


def test_activity_distributes_counts_over_minutes_preserving_totals():
    activity, minute = Activity(), get_epoch_minute(NOON)
    activity.add_message(build_statistics(NOON, 2, new=10, duplicate=3, invalid=1), minute + 5)
    assert activity.inputs["changed"] == {minute: 3, minute + 1: 3, minute + 2: 4}
    assert [activity.inputs[kind].total() for kind in ("unchanged", "invalid")] == [3, 1]


def test_activity_eviction_bounds_memory(monkeypatch):
    monkeypatch.setattr("scd_stream.console.activity.MAX_JOBS", 10)
    activity = Activity()
    for hour in range(400):
        start = NOON + timedelta(hours=hour)
        activity.add_message(build_statistics(start, 59, "snapshot", new=60), get_epoch_minute(start) + 59)
        activity.record_lag(LagSample(1, 1), get_epoch_minute(start))
    activity.evict_expired(get_epoch_minute(start) + 59)
    assert len(activity.inputs["changed"]) == RETENTION_MINUTES
    assert len(activity.lags["events"]) == RETENTION_MINUTES // 60
    assert list(activity.jobs)[::-1] == [str(start - timedelta(hours=age_hours)) for age_hours in range(10)]


def test_file_tail_yields_complete_lines_and_restarts_after_truncation(tmp_path):
    path = tmp_path / "invalid.jsonl"
    tail = FileTail(path, 2)
    assert list(tail.iter_new_lines()) == []
    path.write_bytes(b"1\n2\n3\n4")
    assert list(tail.iter_new_lines()) == [b"2\n", b"3\n"]
    path.write_bytes(b"1\n2\n3\n44\n")
    assert list(tail.iter_new_lines()) == [b"44\n"]
    path.write_bytes(b"5\n")
    assert list(tail.iter_new_lines()) == [b"5\n"]
