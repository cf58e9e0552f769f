"""The console of a dimension on Kafka, in Chromium."""

import signal
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

import testbed
from tests.console.browser_actions import click_link, search_member, submit_form
from tests.console.http_client import ConsoleClient
from tests.erasure.files import MARKER, find_marker_files
from tests.support import make_row, wait_until


def test_console_kafka_shows_lag_and_follows_the_stream(kafka, make_project, start_console, page):
    project = make_project(kafka, outputs={"interval": "1s"})
    project.produce([make_row(1, "A", 10), b"not JSON"])
    project.run("run", "--drain")
    project.produce([make_row(1, "C", 30), make_row(1, "B", 20)])
    page.goto(start_console(project).address)
    expect(page.locator("#lag")).to_contain_text("now 2 events")
    assert page.locator("#lag rect.events").count() >= 1
    expect(page.locator("#invalid .count")).to_have_text(["1"])
    search_member(page, id=1)
    expect(page.locator("#member h3 .badge")).to_have_text(["current"])

    project.start("run")
    expect(page.locator("#member h3 .badge")).to_have_text(["current", "closed", "closed"])
    expect(page.locator("#member li.late")).to_contain_text(f"{project.source_topic}/")
    late_key = page.locator("#member h3 a").nth(1).inner_text().split()[-1]
    submit_form(page, "Find", {"surrogate key": late_key})
    expect(page.locator("#selected dd").last).to_have_text('"B"')
    click_link(page, "Overview")
    expect(page.locator("#throughput")).to_contain_text("3 changed")
    expect(page.locator("#lag")).to_contain_text("now 0 events")
    assert 'city: "A" -> "B"' in project.run("explain", "--surrogate-key", late_key).stdout


@pytest.mark.slow
def test_console_during_broker_outage_answers_from_replica_and_recovers(make_project, start_console, page, tmp_path):
    with testbed.Kafka(tmp_path / "kafka") as kafka:
        project = make_project(kafka)
        project.produce([make_row(1, "A", 10), make_row(2, "A", 10), make_row(2, [], 20)])
        project.run("run", "--drain")
        console = start_console(project, env={"TMPDIR": str(project.directory)})
        page.goto(f"{console.address}member?key=1")
        expect(page.locator("#member h3 .badge")).to_have_text(["current"])
        ConsoleClient(console.address).wait_for_text("1 of 1", "/invalid")

        kafka.stop(kill=True)
        expect(page.locator("#stale")).to_contain_text("This page shows the data of")
        expect(page.locator("#member h3 .badge")).to_have_text(["last known"])
        click_link(page, "Members")
        expect(page.locator("#matches a")).to_have_text(["id = 1", "id = 2"])
        click_link(page, "id = 2")
        expect(page.locator("#member-invalid")).to_contain_text(": 1")

        kafka.start()
        project.produce([make_row(2, "B", 30)])
        project.run("run", "--drain")
        expect(page.locator("#member h3 .badge")).to_have_text(["current", "closed"], timeout=120_000)
        expect(page.locator("#stale")).to_have_count(0, timeout=120_000)
        expect(page.locator("#member-invalid")).to_contain_text(": 1")

        kafka.stop(kill=True)
        expect(page.locator("#stale")).to_be_visible()
        console.send_signal(signal.SIGTERM)
        assert console.wait(30) == 0
        assert list(project.directory.glob("scd-stream-*")) == []


def has_open_marker_file(process):
    """A deleted file keeps its content while a process has it open."""
    for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            if descriptor.is_file() and MARKER.encode() in descriptor.read_bytes():
                return True
    return False


@pytest.mark.slow
def test_erasure_purges_running_later_and_killed_consoles(kafka, make_project, start_console, tmp_path):
    project, temporary_directory = make_project(kafka), tmp_path / "tmp"
    temporary_directory.mkdir()
    truncated_event = b'{"id": 1, "city": "%b' % MARKER.encode()
    project.produce([make_row(1, MARKER, 10), make_row(2, "A", 10), make_row(3, "A", 10), make_row(1, [MARKER], 20)])
    project.produce([truncated_event])
    project.run("run", "--drain")
    project.start("run")

    def start_and_wait(expected_text):
        process = start_console(project, env={"TMPDIR": str(temporary_directory)})
        client = ConsoleClient(process.address)
        client.wait_for_text("2 of 2", "/invalid")
        client.wait_for_text(expected_text, "/member", key=1)
        return process, client

    # The purge after this erasure flushes each replica, so that the marker is in its files.
    project.run("erase", 3, "--yes")
    (killed, _), (running, client) = start_and_wait(MARKER), start_and_wait(MARKER)
    project.run("erase", 2, "--yes")
    wait_until(lambda: len({path.parent for path in find_marker_files(temporary_directory)}) == 2)
    assert has_open_marker_file(running)
    killed.kill()

    project.run("erase", 1, "--yes")
    client.wait_for_text("In every row and observation: city.", "/member", key=1)
    wait_until(lambda: client.get_page("/invalid").text.count(" erased") == 2 and not has_open_marker_file(running))
    later, later_client = start_and_wait("In every row and observation: city.")
    assert find_marker_files(temporary_directory) == [] and not has_open_marker_file(later)
    for path in ("/", "/members", "/member?key=1", "/invalid"):
        assert MARKER not in client.get_page(path).markup + later_client.get_page(path).markup


@pytest.mark.slow
def test_console_kafka_lists_failed_scheduled_snapshot_and_held_deletes(kafka, make_project, start_console, page):
    project = make_project(kafka)
    project.produce([make_row(id, "A", 10) for id in range(15)])
    project.run("run", "--drain")
    # Only now, because the draining worker could claim the scheduled run and stop before it fails.
    project.configure(snapshot={"url": "sqlite:///absent.db", "query": "SELECT 1", "every": "1h"})
    worker = project.start("run")
    wait_until(lambda: "absent.db" in worker.log.read_text())
    project.snapshot(20, [{"id": 0, "city": "A"}], code=3)
    page.goto(start_console(project).address)
    click_link(page, "A snapshot is held")
    expect(page.locator("#advice")).to_contain_text("Deletes that wait: 14")
    expect(page.locator("#matches a")).to_have_text([f"id = {id}" for id in range(1, 15)])
    click_link(page, "Jobs")
    page.locator("tr:has(.failed) a").first.click()
    expect(page.locator("#advice")).to_contain_text("absent.db does not exist")
