"""Child processes that never outlive their parent."""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
_allocated_ports: set[int] = set()


class ServerUnavailableError(Exception):
    """This machine lacks a program that the server needs."""


class Server:
    """A context manager that also cleans up after a start that failed half way."""

    def _open(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close()


class Process:
    """A running command whose output is appended to `log`. `kill_signal` terminates it immediately."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, kill_signal: signal.Signals = signal.SIGKILL, **options: Any
    ) -> None:
        self.log = log
        self._kill_signal = kill_signal
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )
        self.pid = self._child.pid
        # The pipe closes however the parent exits. PR_SET_PDEATHSIG is Linux only, and follows one thread.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read _ || kill -{kill_signal.value} -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def exit_code(self) -> int | None:
        return self._child.poll()

    def wait_until(self, is_ready: Callable[[], object], timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while not is_ready():
            if (code := self.exit_code()) is not None:
                raise self.build_error(f"exited with code {code}")
            if time.monotonic() > deadline:
                raise self.build_error(f"was not ready after {timeout:g} s")
            time.sleep(0.05)

    def build_error(self, description: str) -> RuntimeError:
        tail = self.log.read_text(errors="replace")[-4000:]
        return RuntimeError(f"{self.log.stem} {description}. The end of {self.log}:\n{tail}")

    def stop(self, kill: bool = False, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        if not kill:
            self._child.send_signal(stop_signal)
        try:
            self._child.wait(0 if kill else 60)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, self._kill_signal)
            self._child.wait()
        if self._watchdog.poll() is None:
            self._watchdog.communicate(b"\n")


def run_command(command: Sequence[str | Path], input: str = "", **options: Any) -> str:
    """Run a command to completion and return its output."""
    result = subprocess.run(command, input=input, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise RuntimeError(
            f"{command[0]} exited with code {result.returncode}:\n{(result.stdout + result.stderr)[-4000:]}"
        )
    return f"{result.stdout}{result.stderr}"


def find_program(name: str, *directories: Path) -> Path:
    """Find a program in `directories`, or else on PATH."""
    program_path = shutil.which(name, path=os.pathsep.join([*map(str, directories), *os.get_exec_path()]))
    if program_path is None:
        raise ServerUnavailableError(
            f"{name} is not installed; on Debian or Ubuntu, run testbed/install-system-packages as root"
        )
    return Path(program_path)


def allocate_port() -> int:
    # Below the ephemeral range, or an outgoing connection could take the port while its server restarts.
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        if port in _allocated_ports:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        _allocated_ports.add(port)
        return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
