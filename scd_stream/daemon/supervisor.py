"""`run --workers N`: one process for each worker, since one Python process uses one core."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time

from scd_stream.daemon.aggregator import WorkerAggregator
from scd_stream.daemon.endpoints import serve_endpoints
from scd_stream.daemon.signals import stop_on_signals
from scd_stream.daemon.worker import SHUTDOWN_TIMEOUT_SECONDS

log = logging.getLogger(__name__)


def supervise_workers(arguments: list[str], worker_count: int, listener: socket.socket | None) -> int:
    """Return the highest exit code. One worker's failure stops all, so that the process manager detects it."""
    stop_event = stop_on_signals()
    worker_listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(worker_count if listener else 0)]
    aggregator = WorkerAggregator([worker_listener.getsockname() for worker_listener in worker_listeners])
    children = [
        _start_worker(arguments, index, worker_listeners[index] if worker_listeners else None)
        for index in range(worker_count)
    ]
    with serve_endpoints(listener, aggregator):
        while not stop_event.is_set():
            exit_codes = [child.poll() for child in children]
            if any(exit_codes) or None not in exit_codes:
                break
            time.sleep(0.1)
        terminated = [child for child in children if child.poll() is None]
        for child in terminated:
            child.terminate()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS + 2
        return max(
            _wait_for_exit_code(index, child, deadline, was_terminated=child in terminated)
            for index, child in enumerate(children)
        )


def _start_worker(arguments: list[str], index: int, listener: socket.socket | None) -> subprocess.Popen[bytes]:
    subcommand, *options = arguments
    command = [sys.executable, "-m", "scd_stream", subcommand, f"--parent={os.getpid()}", f"--index={index}"]
    if listener is None:
        return subprocess.Popen([*command, *options])
    with listener:
        return subprocess.Popen([*command, f"--listen-fd={listener.fileno()}", *options], pass_fds=[listener.fileno()])


def _wait_for_exit_code(index: int, child: subprocess.Popen[bytes], deadline: float, *, was_terminated: bool) -> int:
    try:
        child.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        child.kill()
    code = child.wait()
    if code >= 0:
        return code
    if was_terminated and -code in (signal.SIGTERM, signal.SIGINT):
        return 0  # The worker received the signal before it had installed its handlers.
    log.error("Worker %d was killed by signal %d. If that was unexpected, check the memory limit.", index, -code)
    return 1
