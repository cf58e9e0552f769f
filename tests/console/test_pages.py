"""The content of the console's pages, for an embedded dimension."""

import re

import pytest

from scd_stream.config import load_config
from scd_stream.console.formatting import format_message
from scd_stream.errors import GuardError, UsageError
from scd_stream.jobs.job import Job
from scd_stream.jobs.session import open_dimension
from tests.erasure.files import MARKER
from tests.support import make_row, make_timestamp


@pytest.fixture
def create_project(make_project, command, monkeypatch):
    """Create a project whose `load` and `snapshot` run in this process. Its scans take one step for each page."""
    monkeypatch.setattr("scd_stream.console.pages.member_scan.STEP_SECONDS", 600)

    def create(**settings):
        project = make_project(**settings)
        project.load = lambda *rows, name=None: command("load", project.path, project.write_input(rows, name))
        project.snapshot = lambda hour, rows, *flags: command(
            "snapshot", project.path, project.write_input(rows, "all.jsonl"), "--as-of", make_timestamp(hour), *flags
        )
        return project

    return create


def test_timeline_pages_through_every_version_newest_first(create_project, serve_in_process):
    project = create_project(shards=1)
    project.load(*(make_row(1, f"city {hour}", hour) for hour in range(230)))
    console = serve_in_process(project)
    page, names = console.get_page("/member", key=1), []
    while names.extend(page.list_link_names("Surrogate key")) or page.list_links("Older"):
        assert page.markup.count("<strong>versioned") == 20
        page = console.follow_link(page, "Older")
    assert names == [f"Surrogate key {key}" for key in range(230, 0, -1)]
    assert "Surrogate key 230 current" in page.text
    for fields in ({"key": 1, "as_of": make_timestamp(100.5)}, {"surrogate_key": 101}):
        page = console.get_page("/member", **fields)
        assert "Surrogate key 101 closed 2024-01-05 04:00:00" in page.text and "121 to 140 of 230 rows" in page.text
    assert "no row at that time" in console.get_page("/member", key=1, as_of="2020-01-01").text


def test_surrogate_key_lookup_finds_special_and_new_rows_and_no_removed_ones(create_project, serve_in_process, command):
    special = [{"surrogate_key": -1, "values": {"id": -5, "city": "Unknown"}}]
    project = create_project(special=special, history={"on_delete": "remove"})
    project.load(*(make_row(id, "A", 1) for id in range(100, 110)))
    console = serve_in_process(project)
    old_keys = {row["surrogate_key"] for row in project.export()}
    assert all(console.get_page("/member", surrogate_key=key).status == 200 for key in old_keys)
    project.load(make_row(100, "B", 2), make_row(101, None, 2, op="D"), make_row(110, "A", 2))
    owners = {row["surrogate_key"]: row["id"] for row in project.export()}
    for key, id in owners.items():
        assert key < 0 or f"of the member id = {id}" in console.get_page("/member", key=key).text
        assert f"Member id = {id} " in console.get_page("/member", surrogate_key=key).text
    [removed_key] = old_keys - owners.keys()
    for key in (removed_key, 999, 10**19 - 1):
        assert console.get_page("/member", surrogate_key=key).status == 404


def test_pages_with_malformed_parameters_explain_the_error(create_project, serve_in_process):
    project = create_project()
    project.load(make_row(1, "A", 1))
    console = serve_in_process(project)
    for path, fields, expected_status, expected_text in [
        ("/member", {"surrogate_key": "x"}, 400, "is not an integer"),
        ("/member", {"key": 1, "as_of": "May"}, 400, "is not a time"),
        ("/member", {"key": 1, "page": 10**18}, 200, "Member id = 1"),
        ("/member", {"key": "Oslo"}, 400, 'Search all columns for "Oslo"'),
        ("/member", {}, 400, "Give one value for each column"),
        ("/members", {"column": "town", "value": "A"}, 400, "There is no column town"),
        ("/members", {"column": "id", "value": "A"}, 400, "is not a valid int"),
        ("/members", {"after": "x"}, 400, "Start the search again"),
        ("/invalid", {"since": "May"}, 400, "is not a time"),
        ("/invalid", {"text": "'; DROP TABLE event; --\0", "page": -3}, 200, "0 of 0"),
        ("/job", {"id": "x"}, 404, "There is no job"),
    ]:
        page = console.get_page(path, **fields)
        assert (page.status, expected_text in page.text) == (expected_status, True), page.text


def test_job_pages_list_withheld_deleted_and_drifted_members(create_project, serve_in_process):
    project = create_project(history={"on_delete": "remove"})
    project.load(*(make_row(id, city, hour) for hour, city in enumerate("ABC") for id in range(15)))
    rows = [{"id": 0, "city": "C"}, {"id": 1, "city": "D"}, {"id": 99, "city": "A"}]
    with pytest.raises(GuardError):
        project.snapshot(10, rows)
    console = serve_in_process(project)
    held = console.follow_link(console.wait_for_text("Deletes that wait: 13", "/"), "A snapshot is held")
    assert f"all.jsonl --as-of {make_timestamp(10)} --force" in held.text
    absent_names = [f"id = {id}" for id in range(2, 15)]
    assert held.list_link_names("id =") == absent_names
    assert console.follow_link(held, "Drifted").list_link_names("id =") == ["id = 1", "id = 99"]

    project.snapshot(10, rows, "--force")
    jobs = console.wait_for_text("done all.jsonl 3 13 13 0", "/jobs")
    assert console.follow_link(jobs, "snapshot").list_link_names("id =") == absent_names
    assert "No deletes wait any more" in console.get_page(jobs.list_links("snapshot")[1][1]).text
    assert "Deletes that wait" not in console.get_page("/").text

    project.load(make_row(0, None, 20, op="D"), make_row(1, "E", 20), name="delete.jsonl")
    jobs = console.wait_for_text("done delete.jsonl 2 1 0", "/jobs")
    assert console.follow_link(jobs, "load").list_link_names("id =") == ["id = 0"]


def test_job_list_has_failed_stopped_and_unfinished_jobs(create_project, serve_in_process, command):
    project = create_project()
    with pytest.raises(GuardError):
        project.load(make_row("x", "A", 1))
    with pytest.raises(UsageError):
        command("snapshot", project.path, project.write_input("id,town\n1,A\n", "all.csv"), "--as-of", "2024-01-01")
    with open_dimension(load_config(project.path), write=True) as backend:
        Job.begin(backend, "replay").save()
        console = serve_in_process(project)
        console.wait_for_text("stopped", "/jobs")
        jobs = console.wait_for_text("unfinished", "/jobs")
        assert "is running, or was interrupted" in console.follow_link(jobs, "replay").text
    assert 'has no column "city"' in console.follow_link(jobs, "snapshot").text
    load = console.follow_link(jobs, "load")
    assert "is invalid, so the config may not fit it" in load.text
    assert console.wait_for_text("1 of 1", load.list_links("1 wrong_type")[0][1])


def test_invalid_events_are_all_listed_and_filtered(create_project, serve_in_process):
    project = create_project(shards=1)
    project.load(make_row(0, "A", 1), *(make_row(id, [id], 1) for id in range(120)), name="first.jsonl")
    project.load(make_row(0, "A", 1), {"id": 7, "city": "A"}, name="second.jsonl")
    console = serve_in_process(project)

    def list_locations(page):
        return re.findall(r"\w+\.jsonl:\d+", page.text)

    page, locations = console.wait_for_text("121 of 121", "/invalid"), []
    while locations.extend(list_locations(page)) or page.list_links("Older"):
        page = console.follow_link(page, "Older")
    assert locations == ["second.jsonl:2", *(f"first.jsonl:{line}" for line in range(121, 1, -1))]
    last_time = project.messages("invalid")[-1]["rejected_at"]
    for fields, expected_locations in [
        ({"reason": "bad_time"}, ["second.jsonl:2"]),
        ({"origin": "SECOND"}, ["second.jsonl:2"]),
        ({"since": last_time}, ["second.jsonl:2"]),
        ({"key_text": "7"}, ["second.jsonl:2", "first.jsonl:9"]),
        ({"key_text": "7", "before": last_time}, ["first.jsonl:9"]),
        ({"text": "[117]"}, ["first.jsonl:119"]),
    ]:
        assert list_locations(console.get_page("/invalid", **fields)) == expected_locations
    assert list_locations(console.get_page("/")) == ["first.jsonl:121", "second.jsonl:2"]
    assert len(list_locations(console.follow_link(console.get_page("/member", key=7), "Invalid events with"))) == 2


def test_erasure_is_shown_and_its_values_leave_every_page(create_project, serve_in_process, command):
    project = create_project()
    project.load(make_row(1, MARKER, 1), make_row(2, "A", 1), make_row(1, [MARKER], 2))
    console = serve_in_process(project)
    console.wait_for_text(MARKER, "/invalid")
    command("erase", project.path, 1, "--yes")
    console.wait_for_text("wrong_type erased", "/invalid")
    assert "In every row and observation: city." in console.get_page("/member", key=1).text
    assert [path for path in ("/", "/members", "/member?key=1") if MARKER in console.get_page(path).markup] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The column's `type` isn't set.", "The column&#39;s <code>type</code> isn&#39;t set."),
        ("""a: '`<b>` "True"' is bad.""", r"a: <code>&#34;`&lt;b&gt;` \&#34;True\&#34;&#34;</code> is bad."),
        ("[None, Decimal('1.5')] is bad. None of it.", "[<code>null</code>, <code>1.5</code>] is bad. None of it."),
    ],
)
def test_format_message_converts_notation_but_not_values(message, expected):
    assert format_message(message) == expected


def test_joined_table_is_named_in_timeline_jobs_and_invalid_events(create_project, serve_in_process, command):
    columns = {"id": {"type": "int"}, "city": {"type": "string"}, "size": {"join": "place", "type": "int"}}
    joins = {"place": {"on": {"id": "place_id"}}}
    project = create_project(columns=columns, joins=joins, fields={"place_id": {"type": "int"}})

    def run_on_join(subcommand, name, rows, *options):
        command(subcommand, project.path, project.write_input(rows, name), "--join", "place", *options)

    places = [make_row(1, None, 1, size=1), make_row(1, None, 30, size=3), make_row(1, None, 2, size="x")]
    project.load(make_row(1, "A", 10, place_id=1))
    run_on_join("load", "places.jsonl", [*places, make_row(1, None, 20, size=2)])
    run_on_join("snapshot", "all-places.jsonl", [{"id": 1, "size": 4}], "--as-of", make_timestamp(40))
    project.snapshot(50, [{"id": 1, "city": "B", "place_id": 1}])
    console = serve_in_process(project)
    jobs = console.wait_for_text("done all.jsonl 1 1 0 0", "/jobs")
    assert "done all-places.jsonl 1 1 0 0" in jobs.text
    assert 'id = 1 versioned city "A" → "B" End' in console.follow_link(jobs, "snapshot").text
    assert console.wait_for_text("Original event of place", "/invalid").list_links("1$") == []
    member = console.get_page("/member", key=1)
    assert "event in place arrived late places.jsonl:4 size 1 → 2" in member.text
    assert "Invalid events with" not in member.text
    assert "Joined table place" in console.get_page(member.list_links("snapshot row")[1][1]).text
