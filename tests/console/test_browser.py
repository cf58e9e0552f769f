"""The console of embedded dimensions, in Chromium."""

import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.console.browser_actions import click_link, search_member, submit_form
from tests.console.http_client import ConsoleClient
from tests.support import make_row, make_timestamp

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script>'
LONG_TEXT = "0123456789" * 300


def assert_page_is_readable(page):
    """The page fits a phone, and has no markup from a value, backtick or Python literal."""
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert page.locator("body img, body script").count() == 0
    text = page.inner_text("body")
    assert [notation for notation in ("`", "None", "True", " '", "['", "{'") if notation in text] == []


def test_console_embedded_leads_from_overview_to_jobs_members_and_invalid_events(
    make_project, start_console, command, page
):
    columns = {"id": {"type": "int"}, "city": {"type": "string"}, "note": {"scd": 1, "on_missing": "keep"}}
    project, other = make_project(columns=columns, shards=1), make_project()

    def load(*records):
        command("load", project.path, project.write_input(records))

    load(make_row(2, "A", 10), make_row(1, "A", 10, note=LONG_TEXT), make_row(1, MARKUP, 30), make_row(3, "A", 10))
    load(make_row(1, "B", 20), make_row(MARKUP, "A", 10), make_row(1, [None, True], 40))
    command("load", other.path, other.write_input([make_row(1, "Elsewhere", 1)]))
    console = start_console(project, other)
    requests, browser_messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: browser_messages.append(message.text))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(console.address)
    expect(page.locator("#throughput")).to_contain_text("5 changed")
    expect(page.locator("#invalid .count")).to_have_text(["2"])
    assert_page_is_readable(page)

    click_link(page, "wrong_type")
    submit_form(page, "Filter", {"Business key": "1"})
    expect(page.locator("#invalid td.wide")).to_contain_text(["city: [null, true] is not text"])
    assert_page_is_readable(page)

    click_link(page, "1")
    assert page.locator("#member h3 a").all_inner_texts() == [f"Surrogate key {key}" for key in (3, 5, 2)]
    assert page.locator("#member li.late .column code").all_inner_texts() == ['"A"', '"B"']
    assert page.locator("#row3 .column code").all_inner_texts() == ['"B"', json.dumps(MARKUP)]
    assert page.content().count(LONG_TEXT) == 1
    assert_page_is_readable(page)
    submit_form(page, "Show", {"As of (UTC)": "2024-01-01 21:00"})
    expect(page.locator("#selected h3")).to_contain_text("Surrogate key 5")

    # An open page follows the dimension, and keeps what the user has opened and typed.
    page.locator("#selected summary").click()
    page.get_by_label("As of (UTC)").fill("2025")
    rows = [{"id": 1, "city": "C"}, {"id": 3, "city": "A"}]
    command("snapshot", project.path, project.write_input(rows), "--as-of", make_timestamp(50))
    expect(page.locator("#member h3 .badge")).to_have_text(["current", "closed", "closed", "closed"])
    expect(page.locator("#selected details")).to_have_attribute("open", "")
    expect(page.get_by_label("As of (UTC)")).to_have_value("2025")
    expect(page.get_by_label("As of (UTC)")).to_be_focused()

    click_link(page, "snapshot row")
    expect(page.locator("#matches a")).to_have_text(["id = 2"])
    assert_page_is_readable(page)
    click_link(page, "id = 2")
    expect(page.locator("#member")).to_contain_text("absent from snapshot")
    click_link(page, "Show that row, of the member id = 1")
    expect(page.locator("#selected h3")).to_contain_text("Surrogate key 2")

    click_link(page, "Members")
    submit_form(page, "Search", {"Value": MARKUP})
    expect(page.locator("#matches a")).to_have_text(["id = 1"])
    assert_page_is_readable(page)
    click_link(page, other.name)
    search_member(page, id=1)
    expect(page.locator("#selected")).to_contain_text("Elsewhere")
    assert browser_messages == []
    assert all(url.startswith(console.address) for url in requests)

    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background

    search_member(page, id=MARKUP)
    expect(page.locator("#error")).to_contain_text(f"{json.dumps(MARKUP)} is not a valid int")
    assert page.get_by_label("id", exact=True).input_value() == MARKUP
    assert_page_is_readable(page)

    console.send_signal(signal.SIGINT)
    assert console.wait(30) == 0
    assert len(console.log.read_text().splitlines()) == 1, "no request may be logged"
    expect(page.locator("#disconnected")).to_be_visible()


def test_search_in_many_steps_fills_each_page_in_key_order(make_project, command, serve_in_process, page, monkeypatch):
    monkeypatch.setattr("scd_stream.console.pages.member_scan.STEP_SECONDS", -1)
    monkeypatch.setattr("scd_stream.console.pages.member_scan.PAGE_SIZE", 3)
    project = make_project()
    command("load", project.path, project.write_input([make_row(id, "AB"[id % 2], 1) for id in range(10)]))
    page.goto(f"{serve_in_process(project).address}members?column=city&value=A")
    expect(page.locator("#matches a")).to_have_text(["id = 0", "id = 2", "id = 4"])
    click_link(page, "Next page")
    expect(page.locator("#scan-footer")).to_have_text("End of the list.")
    expect(page.locator("#matches a")).to_have_text(["id = 6", "id = 8"])


def test_console_rejects_foreign_hosts_and_non_get_requests(make_project, start_console):
    project = make_project()
    assert "does not exist yet" in project.run("console", "--port", 0, code=2).stderr
    project.load(make_row(1, "A", 10))
    port = urlsplit(start_console(project).address).port

    def send_request(method, path, host):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        connection.request(method, path, headers={"Host": host})
        return connection.getresponse()

    assert (
        "default-src 'none'"
        in send_request("GET", "/member?key=1", "localhost:9000").headers["Content-Security-Policy"]
    )
    for method, path, host, status in [
        ("GET", "/member?key=1", "localhost:9000", 200),
        ("GET", "/member?key=1", f"localhost.example:{port}", 403),
        ("GET", "/member?key=1&key=2", "localhost", 400),
        ("GET", "/?dimension=other", "localhost", 404),
        ("GET", "/../server.py", "localhost", 404),
        ("POST", "/", "localhost", 501),
    ]:
        assert send_request(method, path, host).status == status
    assert "Give each dimension once" in project.run("console", project.path, code=2).stderr
    assert f"cannot listen on {port}" in project.run("console", "--port", port, code=2).stderr


@pytest.mark.slow
def test_loads_succeed_while_console_explain_and_export_read_continuously(make_project, start_console):
    project = make_project()
    project.load(make_row(1, "A", 0))
    console = ConsoleClient(start_console(project).address)
    with ThreadPoolExecutor(4) as executor:
        loads = executor.submit(lambda: [project.load(make_row(1, str(hour), hour)) for hour in range(1, 21)])

        def read_until_loaded(read):
            while not loads.done():
                assert read()

        readers = [
            lambda: console.get_page("/member", key=1).status == 200,
            lambda: project.run("explain", 1, env={}).stdout,
            lambda: project.run("export", env={}).stdout,
        ]
        list(executor.map(read_until_loaded, readers))
        loads.result()
    assert "rows 21 " in console.get_page("/member", key=1).text
