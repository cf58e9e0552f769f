"""The worker process: runs its dimensions independently, so that one failure does not stop the others."""

import logging
import os
import socket
import time

from scd_stream.config import Config
from scd_stream.daemon.dimension import DimensionWorker, WorkerOptions
from scd_stream.daemon.endpoints import serve_endpoints
from scd_stream.daemon.logs import describe_internal_error
from scd_stream.daemon.signals import stop_on_signals
from scd_stream.daemon.worker_monitor import WorkerMonitor
from scd_stream.errors import ScdError, UsageError

log = logging.getLogger(__name__)
SHUTDOWN_TIMEOUT_SECONDS = 25


def run_worker(
    configs: list[Config], options: WorkerOptions, parent_pid: int | None, listener: socket.socket | None
) -> int:
    """Return the exit code after all dimensions have stopped, a signal has arrived, or `parent_pid` has exited."""
    names = [config.name for config in configs]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two configs have the name {duplicates[0]!r}. Give each dimension a unique `name`.")
    dimensions = [DimensionWorker(config, options) for config in configs]
    with serve_endpoints(listener, WorkerMonitor(dimensions)):
        return _run_dimensions(list(dimensions), parent_pid)


def _run_dimensions(running: list[DimensionWorker], parent_pid: int | None) -> int:
    stop_event, exit_code = stop_on_signals(), 0
    for dimension in running:
        dimension.thread.start()
    deadline = None
    while running:
        time.sleep(0.05)
        all_stopped = all(dimension.stopping.is_set() for dimension in running)
        if deadline is None and (all_stopped or stop_event.is_set() or parent_pid not in (None, os.getppid())):
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            for dimension in running:
                dimension.stopping.set()
        if deadline and time.monotonic() > deadline:
            log.warning("Shutdown timed out, so the worker exits without leaving its consumer groups. Nothing is lost.")
            os._exit(max(exit_code, *map(_log_exit, running)))
        for dimension in [dimension for dimension in running if not dimension.thread.is_alive()]:
            running.remove(dimension)
            exit_code = max(exit_code, _log_exit(dimension))
    return exit_code


def _log_exit(dimension: DimensionWorker) -> int:
    name, failure = dimension.config.name, dimension.failure
    if failure is None:
        log.info("%s: stopped.", name)
        return 0
    if isinstance(failure, ScdError):
        log.error("%s has stopped. %s", name, failure)
        return failure.exit_code
    log.error("%s has stopped on %s", name, describe_internal_error(failure))
    return 1
