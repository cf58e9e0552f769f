"""A threaded HTTP server for a few GET routes. It logs no requests, because URLs can contain business keys."""

import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

_SHUTDOWN_POLL_SECONDS = 0.1


class HttpRequest(NamedTuple):
    path: str
    query: str
    host: str
    """The Host header, or an empty string."""


class HttpResponse(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain"


@contextmanager
def serve_http(
    listener: socket.socket,
    handle_request: Callable[[HttpRequest], HttpResponse],
    *,
    on_error: Callable[[BaseException], None],
    timeout_seconds: float,
    headers: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Serve GET requests on `listener` in background threads until the block exits, then close `listener`.

    `handle_request` runs concurrently, in one thread per connection. `on_error` receives every exception of such a
    thread except a client's disconnect. `timeout_seconds` limits each socket operation. `headers` are added to every
    response.
    """

    class Handler(BaseHTTPRequestHandler):
        timeout = timeout_seconds

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            response = handle_request(HttpRequest(path, query, self.headers.get("Host", "")))
            self.send_response(response.status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.send_header("Content-Type", f"{response.content_type}; charset=utf-8")
            self.send_header("Content-Length", str(len(response.body)))
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, request: Any, client_address: Any) -> None:
            if (error := sys.exception()) and not isinstance(error, ConnectionError):
                on_error(error)

    with Server(listener.getsockname()[:2], Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], name="http", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
