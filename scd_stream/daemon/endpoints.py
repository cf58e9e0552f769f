"""The /health, /ready and /metrics endpoints. They expose names and counts, and no row values."""

import logging
import re
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from http import HTTPStatus
from typing import Protocol

from prometheus_client import Metric as MetricFamily
from prometheus_client import generate_latest

from scd_stream.common.http_server import HttpRequest, HttpResponse, serve_http
from scd_stream.daemon.logs import describe_internal_error
from scd_stream.errors import UsageError

log = logging.getLogger(__name__)


class Monitor(Protocol):
    """The data behind the endpoints. Request threads call it concurrently. A call may block for a few seconds."""

    def get_liveness_failures(self) -> list[str]:
        """Return one line for each reason to restart the process."""

    def get_readiness_failures(self) -> list[str]:
        """Return one line for each part that is not processing input."""

    def collect(self) -> Iterable[MetricFamily]:
        """Compute the current metrics. The name is that of prometheus_client's collector interface."""


def open_listener(address: str) -> socket.socket:
    """Bind to `address`, which is HOST:PORT, or PORT for the loopback interface."""
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]+):)?([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise UsageError(f"--listen: expected [HOST:]PORT, got {address!r}. Write 9464 for loopback, or 0.0.0.0:9464.")
    host, family = (match[1], socket.AF_INET6) if match[1] else (match[2] or "127.0.0.1", socket.AF_INET)
    try:
        listener = socket.create_server((host, int(match[3])), family=family)
    except OSError as error:
        raise UsageError(f"--listen: cannot listen on {address}: {error.strerror}. Choose another address.") from None
    log.info("Serving /health, /ready and /metrics on %s, port %d.", host, listener.getsockname()[1])
    return listener


def serve_endpoints(listener: socket.socket | None, monitor: Monitor) -> AbstractContextManager[None]:
    if listener is None:
        return nullcontext()
    return serve_http(listener, partial(_handle_request, monitor), on_error=_log_request_error, timeout_seconds=10)


def _handle_request(monitor: Monitor, request: HttpRequest) -> HttpResponse:
    match request.path:
        case "/health":
            return _build_probe_response(monitor.get_liveness_failures())
        case "/ready":
            return _build_probe_response(monitor.get_readiness_failures())
        case "/metrics":
            return HttpResponse(HTTPStatus.OK, generate_latest(monitor), "text/plain; version=0.0.4")
    return HttpResponse(HTTPStatus.NOT_FOUND, b"The endpoints are /health, /ready and /metrics.\n")


def _build_probe_response(failures: list[str]) -> HttpResponse:
    status = HTTPStatus.SERVICE_UNAVAILABLE if failures else HTTPStatus.OK
    return HttpResponse(status, "".join(f"{line}\n" for line in failures or ["ok"]).encode())


def _log_request_error(error: BaseException) -> None:
    if not isinstance(error, OSError):  # A probe that times out closes its socket.
        log.error("An endpoint failed on %s", describe_internal_error(error))
