import re
import shutil
import threading
from concurrent.futures import Future

import pytest
from playwright.sync_api import sync_playwright

import testbed
from scd_stream.config import load_config
from scd_stream.console.server import serve_console
from tests.console.http_client import ConsoleClient
from tests.support import wait_until


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        raise testbed.ServerUnavailableError("Chromium is not on PATH. Install it to test the console.")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable)
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    with browser.new_page() as new_page:
        new_page.set_default_timeout(30_000)
        yield new_page


@pytest.fixture
def start_console():
    """Return a function that starts the console and returns its process, with the URL in `address`."""

    def start(project, *other_projects, env=None):
        process = project.start("console", *(other.path for other in other_projects), "--port", 0, env=env)
        process.address = wait_until(lambda: re.search(r"http://\S+/", process.log.read_text()), 30, "the console")[0]
        return process

    return start


@pytest.fixture
def serve_in_process(monkeypatch):
    """Return a function that serves a project's console from a thread, and returns a client of it."""
    monkeypatch.setattr("scd_stream.console.monitor._INTERVAL_SECONDS", 0.1)
    stop_event, threads = threading.Event(), []

    def serve(project):
        address = Future()
        arguments = [load_config(project.path)], 0, stop_event, address.set_result
        threads.append(threading.Thread(target=serve_console, args=arguments))
        threads[-1].start()
        return ConsoleClient(address.result(60))

    yield serve
    stop_event.set()
    for thread in threads:
        thread.join()
