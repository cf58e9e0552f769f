"""Serves the console on the loopback interface."""

import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib.resources import files

from scd_stream.common.http_server import HttpRequest, HttpResponse, serve_http
from scd_stream.config import Config
from scd_stream.console.monitor import DimensionMonitor, monitor_dimensions
from scd_stream.console.pages import invalid, jobs, member, members, overview
from scd_stream.console.pages.rendering import Page, render_page
from scd_stream.console.pages.request import PageRequest
from scd_stream.errors import UsageError

log = logging.getLogger(__name__)
_PAGES = {
    "/": Page("overview.html", overview.build_context),
    "/members": Page("members.html", members.build_context),
    "/member": Page("member.html", member.build_context),
    "/jobs": Page("jobs.html", jobs.build_list_context),
    "/job": Page("job.html", jobs.build_job_context),
    "/invalid": Page("invalid.html", invalid.build_context),
}
_ALLOWED_HOSTS = ("127.0.0.1", "localhost")
_STATIC_CONTENT_TYPES = {"/console.css": "text/css", "/refresh.js": "text/javascript", "/icon.svg": "image/svg+xml"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def serve_console(
    configs: list[Config], port: int, stop_event: threading.Event, on_ready: Callable[[str], None]
) -> None:
    """Block until `stop_event` is set. `on_ready` receives the console's URL once it accepts requests."""
    for name, count in Counter(config.name for config in configs).items():
        if count > 1:
            raise UsageError(f"CONFIG: {count} files have the name {name}. Give each dimension once.")
    with _open_listener(port) as listener, monitor_dimensions(configs, stop_event) as monitors:
        handler = partial(_handle_request, {monitor.config.name: monitor for monitor in monitors})
        with serve_http(listener, handler, on_error=_log_request_error, timeout_seconds=30, headers=_SECURITY_HEADERS):
            on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/")
            stop_event.wait()


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"--port: cannot listen on {port}: {cause}. Choose another port, or 0.") from None


def _handle_request(monitors: dict[str, DimensionMonitor], request: HttpRequest) -> HttpResponse:
    # Prevents DNS rebinding, by which a site that resolves its own name to loopback could read the page.
    if request.host.rsplit(":", 1)[0].lower() not in _ALLOWED_HOSTS:
        return HttpResponse(HTTPStatus.FORBIDDEN, b"Open the console as 127.0.0.1 or localhost.")
    if page := _PAGES.get(request.path):
        return render_page(page, PageRequest(monitors, request.path, request.query))
    if content_type := _STATIC_CONTENT_TYPES.get(request.path):
        static_file = files("scd_stream.console") / "static" / request.path[1:]
        return HttpResponse(HTTPStatus.OK, static_file.read_bytes(), content_type)
    return HttpResponse(HTTPStatus.NOT_FOUND, b"No such page. The console is at /.")


def _log_request_error(error: BaseException) -> None:
    """Log only the type of `error`, because its message may contain a row value."""
    log.error("A request failed with %s. `scd-stream explain` may show the cause.", type(error).__name__)
