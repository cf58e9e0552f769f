"""A config that adds source topics or changes the deployment mode is refused."""

from contextlib import closing

import pytest

from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.config import load_config
from scd_stream.errors import UsageError
from scd_stream.inspection.check import run_checks
from scd_stream.jobs.migrate import migrate_schema
from scd_stream.jobs.session import open_dimension
from scd_stream.model import control_records
from tests.support import create_topic, make_row, summarize_history


def set_topics(project, *topics):
    project.configure(source=project.settings["source"] | {"topics": list(topics)})


def open_project(project, **options):
    with open_dimension(load_config(project.path), write=True, **options):
        pass


def assert_refused(project, message):
    for dry_run in (False, True):
        with pytest.raises(UsageError, match=message):
            open_project(project, dry_run=dry_run)
    [finding] = [finding for finding in run_checks(load_config(project.path), [], 1) if finding.subject == "definition"]
    assert finding.result == "failed" and message in finding.message


def test_open_dimension_with_added_source_topic_requires_migration(make_project, kafka):
    project = make_project(kafka, shards=1)
    other_topic = f"{project.name}-other"
    create_topic(kafka, other_topic)
    project.produce([make_row(1, "A", 1)])
    project.produce([make_row(2, "B", 1)], other_topic)
    open_project(project)
    set_topics(project, other_topic)
    assert_refused(project, "source.topics")
    set_topics(project)
    open_project(project)
    set_topics(project, project.source_topic, other_topic)
    with open_dimension(load_config(project.path), write=True, migrating=True) as backend:
        [edit] = migrate_schema(backend)
    assert str(edit).startswith(f"source.topics: {other_topic} added")
    project.run("run", "--drain")
    assert summarize_history(project.export_checked_rows()) == [(1, "A", 1, None), (2, "B", 1, None)]


def test_open_dimension_without_recorded_topics_accepts_consumed_and_uncreated_topics(make_project, kafka):
    project = make_project(kafka, shards=1)
    other_topic, awaited_topic = f"{project.name}-other", f"{project.name}-awaited"
    create_topic(kafka, other_topic)
    open_project(project)
    with closing(KafkaBackend(load_config(project.path))) as backend:
        transaction = backend.open_transaction("control")
        transaction.write_control_record(control_records.SOURCE_TOPICS, None)
        transaction.put_source_offset((project.source_topic, 0), control_records.SourceOffset(0, "id"))
        transaction.commit()
        for topics in ([awaited_topic], [project.source_topic, other_topic]):
            set_topics(project, *topics)
            with pytest.raises(UsageError, match=r"source\.topics"):
                open_project(project)
        set_topics(project, project.source_topic, awaited_topic)
        open_project(project)
        assert backend.control.get_source_topics() == [awaited_topic, project.source_topic]
        assert len(backend.get_schemas()) == 1


def test_mode_change_is_refused_and_export_import_keeps_surrogate_keys(make_project, kafka):
    project = make_project(shards=1)
    embedded_config = project.path.read_text()
    project.load(make_row(7, "A", 1), make_row(3, "B", 1))
    rows = project.export()
    project.configure(kafka=kafka.client_settings)
    assert_refused(project, "holds the embedded dimension")
    (project.directory / "state" / project.name).rename(project.directory / "backup")
    project.run("import", project.write_input(rows))
    project.run("run", "--drain")
    assert project.export() == rows
    project.path.write_text(embedded_config)
    assert_refused(project, "is a worker's cache")
