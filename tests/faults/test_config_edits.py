"""The config changes while workers run."""

import time

from tests.faults import fault_helpers
from tests.support import make_row, make_timestamp, summarize_history, wait_until


def test_workers_after_migration_use_new_schema_and_restart_one_at_a_time(make_project, kafka, admin):
    project = make_project(kafka)
    workers = [project.start("run", state=state) for state in "ab"]
    admin.wait_for_workers(project, 2)
    project.produce([make_row(id, "v1", 1, tier="unseen") for id in range(12)])
    wait_until(lambda: len(project.messages("new")) == 12)
    project.configure(columns={"tier": {"scd": 2}} | project.settings["columns"])
    assert "migrate" in project.run("run", code=2).stderr
    project.run("migrate")
    for hour in (2, 3, 4):
        project.produce([make_row(id, f"v{hour}", hour, tier=f"t{hour}") for id in range(12)])
        if hour == 2:
            wait_until(lambda: len(project.messages("new_scd2")) == 12)  # Both still have the old file.
        else:
            fault_helpers.stop_gracefully(workers.pop(0))
            workers.append(project.start("run", state="ab"[hour - 3]))
    wait_until(lambda: len(project.messages("new_scd2")) == 36)
    later = [("v2", "t2", 2, 3), ("v3", "t3", 3, 4), ("v4", "t4", 4, None)]
    rows = summarize_history(project.export(), "city", "tier")
    assert [line for line in rows if line[1] != "v1"] == [(id, *span) for id in range(12) for span in later]
    assert all(m["tier"] == f"t{m['city'][1]}" for m in project.messages("new_scd2"))
    assert not project.messages("invalid")


def test_halted_shard_queues_input_until_config_changes(make_project, kafka):
    def columns(on_change):
        return {"id": {"type": "int"}, "city": {}, "born": {"scd": 0, "on_change": on_change}}

    project = make_project(kafka, columns=columns("halt"))
    events = [make_row(id, "A", 1, born="x") for id in range(12)] + [make_row(0, "B", 2, born="y")]
    project.produce(events + [make_row(id, "C", 3, born="x") for id in range(12)], partition=0)
    assert "columns.born.on_change" in project.run("run", "--drain", code=3).stderr
    moved = {message["id"] for message in project.messages("new_scd2")}
    assert moved and 0 not in moved
    project.configure(columns=columns("reject"))
    project.run("run", "--drain")
    assert summarize_history(project.export_checked_rows()) == [
        (id, *s) for id in range(12) for s in [("A", 1, 3), ("C", 3, None)]
    ]
    assert [message["column"] for message in project.messages("invalid")] == ["born"]


def test_run_from_time_and_replay_invalid_give_complete_history(make_project, kafka):
    project = make_project(kafka, shards=1)
    project.produce([make_row(1, "too early", 1)], timestamp=int((time.time() - 7200) * 1000))
    project.produce([make_row(1, "A", 2), {"id": 1, "town": "B", "at": make_timestamp(3)}, make_row(1, "C", 4)])
    project.start("run", "--from-time", time.strftime("%FT%TZ", time.gmtime(time.time() - 3600)))
    wait_until(lambda: project.messages("invalid") and project.messages("new_scd2"))
    project.configure(columns={"id": {"type": "int"}, "city": {"from": ["city", "town"]}})
    project.run("migrate")
    project.run("replay", "--invalid")
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 2, 3), (1, "B", 3, 4), (1, "C", 4, None)]
