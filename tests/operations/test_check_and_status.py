import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from scd_stream.jobs.session import DimensionNotFoundError
from tests.sinks.databases import empty_database
from tests.sources.registry_double import RegistryDouble
from tests.support import create_topic, make_row

TARGET = {"url": "sqlite:///warehouse.db", "table": "dim"}


@pytest.fixture
def check(command):
    def run(project, *arguments, code=0):
        findings = json.loads(command("check", project.path, "--json", *arguments, code=code).stdout)
        return {finding["subject"]: f"{finding['result']}: {finding['message']}" for finding in findings}

    return run


def test_check_invalid_events_reports_reason_and_writes_nothing(check, make_project):
    project = make_project(target=TARGET)
    events = project.write_input(
        [make_row(1, "Oslo", 1), make_row(2, "Bern", 1), make_row("x7", "Rome", 1)], "events.jsonl"
    )
    before = sorted(project.directory.rglob("*"))
    results = check(project, events)
    assert results["events.jsonl"].startswith("warning: Of the 3 first events, 1 would be invalid")
    assert "first at events.jsonl:3" in results["events.jsonl"]
    assert "'x7'" in results["events.jsonl"]
    assert results["target"].startswith("ok: `apply` will create")
    assert sorted(project.directory.rglob("*")) == before


def test_check_continues_after_failure(check, command, make_project):
    project = make_project(target=TARGET)
    command("load", project.path, project.write_input([make_row(1, "Oslo", 1)]))
    command("apply", project.path)
    with RegistryDouble() as registry:
        project.configure(
            columns=project.settings["columns"] | {"name": {}},
            registry=registry.settings | {"basic.auth.user.info": "reader:wrong"},
            snapshot={"url": TARGET["url"], "query": "SELECT id, city FROM nowhere"},
        )
        results = check(project, code=1)
    assert results["registry"].startswith("failed: The schema registry answers HTTP 401")
    assert "`scd-stream migrate` accepts it" in results["definition"]
    assert "nowhere" in results["snapshot"]
    assert "lacks name" in results["target"]


def test_check_unsafe_topic_fails_and_creates_no_topics(check, kafka, make_project):
    project = make_project(kafka)
    create_topic(kafka, f"{project.name}.shards", 3, **{"retention.ms": "1000"})
    project.produce([b"not JSON", {"id": 1, "town": "Oslo"}])
    results = check(project, code=1)
    assert "retention.ms=1000, which would lose data" in results["topics"]
    assert results[project.source_topic].startswith("failed: Of the 2 newest messages, 2 would be invalid")
    topics = AdminClient(kafka.client_settings).list_topics(timeout=30).topics
    assert {name for name in topics if project.name in name} == {project.source_topic, f"{project.name}.shards"}


def test_check_reports_empty_missing_and_truncated_topics(check, command, kafka, make_project):
    project = make_project(kafka, shards=1)
    assert check(project)[project.source_topic] == "warning: It is empty, so the columns could not be validated."
    project.produce([make_row(1, "Oslo", 1)], partition=0)
    project.run("run", "--drain")
    project.produce([make_row(1, "Bern", 2), make_row(1, "Rome", 3)], partition=0)
    admin = AdminClient(kafka.client_settings)
    [deletion] = admin.delete_records([TopicPartition(project.source_topic, 0, 2)]).values()
    deletion.result()
    project.configure(source=project.settings["source"] | {"topics": [project.source_topic, "nowhere"]})
    results = check(project, code=1)
    assert results["topics"].startswith(f"failed: {project.source_topic}/0 has lost unread offsets")
    assert results["nowhere"].startswith("failed: The topic nowhere does not exist")
    assert f"LOST: {project.source_topic}/0" in command("status", project.path, code=1).stdout

    project.configure(kafka=project.settings["kafka"] | {"fetch.max.bytes": 1, "receive.message.max.bytes": 1000})
    assert check(project, code=1)["kafka"].endswith("Fix the setting in [kafka].")


def test_check_reports_missing_empty_and_invalid_files(check, make_project):
    project = make_project()
    short, empty = (
        project.write_input("id,at\n1,2024-01-01\n", "short.csv"),
        project.write_input("id,city,at\n", "empty.csv"),
    )
    results = check(
        project, "absent.csv", short, empty, project.write_input([make_row("x", "Oslo", 1)], "bad.jsonl"), code=1
    )
    assert results["absent.csv"].startswith("failed: No such file")
    assert results["short.csv"].startswith("failed: short.csv has no column 'city'")
    assert results["empty.csv"].startswith("warning: It is empty")
    assert results["bad.jsonl"].startswith("failed: Of the 1 first events, 1 would be invalid")


def test_check_reports_halt_and_incompatible_config(check, make_project):
    project = make_project(columns={"id": {"type": "int"}, "city": {"scd": 0, "on_change": "halt"}})
    project.load(make_row(1, "Oslo", 1), make_row(1, "Rome", 2), code=3)
    assert re.match("warning: Shard .* is halted: the type 0 column city", check(project)["definition"])
    project.configure(shards=4)
    assert re.match("failed: shards.*Set it back", check(project, code=1)["definition"], re.DOTALL)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"snapshot": {"query": "SELECT 1"}}, "A query needs both snapshot.url and snapshot.query"),
        ({"snapshot": {"url": "sqlite:///absent.db", "query": "SELECT 1"}}, "absent.db does not exist"),
        ({"target": TARGET | {"url": "sqlite:///absent/warehouse.db"}}, "warehouse.db does not exist"),
        ({"target": TARGET | {"url": "oracle://warehouse"}}, "start the URL with postgresql://"),
        ({"kafka": {}}, '"bootstrap.servers" is missing'),
    ],
)
def test_check_invalid_setting_fails(check, make_project, settings, expected):
    project, [subject] = make_project(), settings
    project.configure(**settings)
    results = check(project, code=1)[subject]
    assert results.startswith("failed: ")
    assert expected in results


def test_check_existing_table_predicts_apply(check, command, make_project):
    project = make_project(target=TARGET)

    def check_after_script(script, code=0):
        with closing(sqlite3.connect(project.directory / "warehouse.db")) as database:
            database.executescript(script)
        return check(project, code=code)["target"]

    assert check_after_script("CREATE TABLE other (id)") == "ok: `apply` will create main.dim."
    assert check_after_script("CREATE TABLE dim (id, city)", code=1).startswith(
        "failed: main.dim has no column 'surrogate_key'"
    )
    columns = "surrogate_key, id, city, valid_from, valid_to, is_current"
    results = check_after_script(
        f"DROP TABLE dim; CREATE TABLE dim ({columns}); INSERT INTO dim VALUES (1, 1, 'a', '2024-01-01', NULL, 1)"
    )
    assert "lacks is_inferred" in results
    assert results.endswith("`import` them before any event.")
    command("import", project.path)
    assert check(project)["target"].endswith("`verify` compares them with the dimension.")
    command("apply", project.path)
    assert check(project)["target"] == "ok: main.dim has every column."
    shutil.rmtree(project.directory / "state")
    assert check(project, code=1)["target"].startswith("failed: main.dim was written by another dimension")


def test_check_missing_driver_fails_before_database_file_exists(check, make_project, monkeypatch):
    monkeypatch.delitem(sys.modules, "scd_stream.sql.drivers.duckdb", raising=False)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    project = make_project(target=TARGET | {"url": "duckdb:///warehouse.duckdb"})
    assert check(project, code=1)["target"].startswith("failed: duckdb is not installed")


def test_check_non_transactional_table_fails(check, make_project, mariadb, tmp_path):
    database = empty_database("mysql", mariadb, tmp_path)
    database.run("CREATE TABLE dim (surrogate_key int) ENGINE = MyISAM")
    project = make_project(target={"url": database.url.get_secret_value(), "table": "dim"})
    assert "uses MyISAM, which has no transactions" in check(project, code=1)["target"]


def test_status_embedded_reports_counts_halts_jobs_and_edits(command, make_project):
    project = make_project(columns={"id": {"type": "int"}, "city": {"scd": 0, "on_change": "halt"}})
    with pytest.raises(DimensionNotFoundError):
        command("status", project.path)
    project.load(make_row(1, "Oslo", 1), make_row(2, "Bern", 1))
    assert "Nothing is halted" in command("status", project.path).stdout
    project.load(make_row(1, "Rome", 2), code=3)
    project.configure(history={"on_delete": "ignore"})
    status = json.loads(command("status", project.path, "--json").stdout)
    assert sum(shard["current"] for shard in status["shards"]) == 2
    assert sum("type 0 column city" in (shard["halted"] or "") for shard in status["shards"]) == 1
    assert [job["kind"] for job in status["jobs"]] == ["load"]
    assert status["last_jobs"]["load"]["audit"]["result"] == "done"
    assert status["edits"] == ["history.on_delete"]


def test_version_and_tsv_export_print_to_stdout(command, make_project):
    assert command("--version").stdout == f"scd-stream {version('scd-stream')}\n"
    project = make_project()
    command("load", project.path, project.write_input([make_row(1, "Oslo", 1)]))
    assert command("export", project.path, "--format", "tsv").stdout.startswith("surrogate_key\tid\tcity\t")


def test_cli_import_loads_no_heavy_dependency():
    code = "import sys, scd_stream.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {
        "jinja2",
        "tenacity",
        "pydantic",
        "confluent_kafka",
        "rocksdict",
        "sqlalchemy",
        "prometheus_client",
    } & set(modules)
