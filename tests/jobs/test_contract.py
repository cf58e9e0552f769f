"""Every job gives the same result embedded and through Kafka."""

import json

from tests.support import make_row, make_timestamp, summarize_history

FACTS = {"orders": {"key": {"id": "customer"}, "time": "at", "unknown": -1}}
UNKNOWN = [{"surrogate_key": -1, "values": {"id": -1, "city": "Unknown"}}]


def test_load_with_late_and_invalid_events_repairs_history_and_dead_letters(on_each_backend):
    project = on_each_backend()
    done = project.load(
        make_row(1, "A", 10),
        make_row(1, "C", 30),
        make_row("x", "A", 10),
        make_row(2, "A", 10),
        {"op": "T", "at": make_timestamp(40)},
    )
    assert "1 wrong_type" in done.stderr
    keys = {(r["id"], r["city"]): r["surrogate_key"] for r in project.export()}
    project.load(make_row(1, "B", 20), make_row(3, "A", 5))

    rows = project.export_checked_rows()
    assert summarize_history(rows) == [
        (1, "A", 10, 20),
        (1, "B", 20, 30),
        (1, "C", 30, 40),
        (2, "A", 10, 40),
        (3, "A", 5, 40),
    ]
    assert keys.items() <= {(r["id"], r["city"]): r["surrogate_key"] for r in rows}.items()
    [corrected] = project.messages("corrected")
    assert (corrected["valid_to"], corrected["_previous_to"]) == (make_timestamp(20), make_timestamp(30))
    [invalid] = project.messages("invalid")
    assert (invalid["column"], invalid["offset"], json.loads(invalid["text"])["id"]) == ("id", 3, "x")
    first = project.messages("statistics")[0]
    assert first["outcomes"] == {"new": 2, "new_scd2": 1, "invalid": 1, "truncate": 1}
    assert first["source_rows"] == 5


def test_snapshot_dry_run_delete_threshold_and_force(on_each_backend):
    project = on_each_backend()
    project.snapshot(10, [{"id": n, "city": "A"} for n in range(20)])
    short = [{"id": 0, "city": "B"}, {"id": 1, "city": "A"}, {"id": 99, "city": "A"}]

    dry_run_output = json.loads(project.snapshot(20, short, "--dry-run", "--force", "--json").stdout)["statistics"]
    assert dry_run_output["outputs"] == {"new": 1, "new_scd2": 1, "expired_scd2": 1, "deleted": 18}
    assert len(project.messages("changes")) == 20

    assert "18 of 20" in project.snapshot(20, short, code=3).stderr
    assert not project.messages("deleted")
    project.snapshot(20, short, "--force")
    assert sorted(r["id"] for r in project.export_checked_rows() if r["is_current"]) == [0, 1, 99]
    assert [record["result"] for record in project.messages("audit")] == ["done", "held", "done"]
    assert [record["drifted"] for record in project.messages("statistics")] == [20, 2, 18]


def test_import_resolve_and_migrate_in_sequence_keep_surrogate_keys(on_each_backend):
    project = on_each_backend(facts=FACTS, special=UNKNOWN)
    existing = [
        {
            "surrogate_key": 900,
            "id": 1,
            "city": "A",
            "valid_from": make_timestamp(1),
            "valid_to": make_timestamp(5),
            "is_current": False,
        },
        {
            "surrogate_key": 17,
            "id": 1,
            "city": "A",
            "valid_from": make_timestamp(5),
            "valid_to": None,
            "is_current": True,
        },
    ]
    project.run("import", project.write_input(existing))
    imported = [r for r in project.export() if r["id"] == 1]
    assert imported == [r | {"is_inferred": False} for r in existing]

    facts = [
        {"customer": customer, "at": make_timestamp(hour)}
        for customer, hour in [(1, 2), (1, 6), (7, 6), (None, 6), (7, 8)]
    ]
    keyed = project.run("resolve", "orders", project.write_input(facts)).stdout.splitlines()
    early, late, inferred, unknown, again = (json.loads(line)["surrogate_key"] for line in keyed)
    assert (early, late, unknown) == (900, 17, -1)
    assert inferred == again > 900
    assert "empty" in project.run("import", project.write_input(existing), code=2).stderr

    project.configure(columns=project.settings["columns"] | {"tier": {}}, table={"version": "version"})
    assert "migrate" in project.load(make_row(7, "B", 9, tier="gold"), code=2).stderr
    assert "columns.tier: added" in project.run("migrate").stdout
    project.load(make_row(7, "B", 9, tier="gold"), make_row(1, "X", 3, tier="lead"), make_row(1, "A", 9, tier="lead"))
    rows = project.export_checked_rows()
    assert summarize_history([r for r in rows if r["id"] > 0], "surrogate_key", "city", "tier", "version") == [
        (1, 900, "A", None, 1, 1, 5),
        (1, 17, "A", "lead", 2, 5, None),
        (7, inferred, "B", "gold", 1, 6, None),
    ]


def test_replay_invalid_after_config_fix_applies_events_and_skips_facts(on_each_backend):
    facts = {"orders": {"key": {"id": "customer"}, "time": "at"}}
    project = on_each_backend(facts=facts)
    project.load(
        make_row(1, "A", 10),
        {"id": 1, "town": "B", "at": make_timestamp(20)},
        make_row(1, "C", 30),
        make_row("x", "A", 10),
    )
    like_an_event = make_row(1, "the order's city", 25, customer="x")
    project.run("resolve", "orders", project.write_input([like_an_event, {"customer": 1, "at": make_timestamp(10)}]))
    project.configure(columns={"id": {"type": "int"}, "city": {"from": ["city", "town"]}})
    project.run("migrate")
    assert "1 ignored, 1 invalid, 1 new_scd2" in project.run("replay", "--invalid").stderr
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 10, 20), (1, "B", 20, 30), (1, "C", 30, None)]
