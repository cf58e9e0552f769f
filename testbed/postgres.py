"""PostgreSQL with logical replication on."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from testbed.process import HOST, Process, Server, ServerUnavailableError, allocate_port, find_program, run_command

_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_replication_slots": 32,
    "max_wal_senders": 32,
    "timezone": "UTC",
    # The page cache outlives a killed server, so crash tests lose nothing by this.
    "fsync": "off",
}


class Postgres(Server):
    """The superuser `postgres` needs no password."""

    user = "postgres"

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory).resolve()
        self.port = allocate_port()
        self._data = self.directory / "postgres"
        self._account: dict[str, Any] = {}
        self._process: Process | None = None

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{self.user}@{HOST}:{self.port}/{database}"

    def restart(self, kill: bool = False) -> None:
        """With `kill` there is no checkpoint, and the server restarts with crash recovery."""
        self._stop(kill)
        self._start()

    def _open(self) -> None:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
        self._bin = find_program("initdb", *debian).resolve().parent
        self.directory.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0:
            self._switch_to_postgres_user()
        if not (self._data / "PG_VERSION").exists():
            options = ["--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C", f"--username={self.user}"]
            run_command([self._bin / "initdb", *options, self._data], **self._account)
        self._start()

    def _switch_to_postgres_user(self) -> None:
        try:
            owner = pwd.getpwnam("postgres")
        except KeyError:
            raise ServerUnavailableError("Postgres will not run as root, and there is no user named postgres") from None
        # That user may not be able to reach root's directories, and the testbed must not change their modes.
        self._data = Path(tempfile.mkdtemp(prefix="testbed-postgres-", dir="/tmp"))
        self._account = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": [], "cwd": "/"}
        os.chown(self._data, owner.pw_uid, owner.pw_gid)

    def _close(self) -> None:
        self._stop(kill=True)
        if self._account:
            shutil.rmtree(self._data)

    def _start(self) -> None:
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        command: list[str | Path] = [self._bin / "postgres", "-D", self._data, "-p", str(self.port), *settings]
        # SIGQUIT, since SIGKILL would leave the backends and their shared memory behind.
        self._process = Process(command, self.directory / "postgres.log", kill_signal=signal.SIGQUIT, **self._account)
        probe: list[str | Path] = [self._bin / "pg_isready", "--quiet", "--dbname", self.url()]
        self._process.wait_until(lambda: subprocess.call(probe) == 0)

    def _stop(self, kill: bool) -> None:
        if self._process:
            self._process.stop(kill, stop_signal=signal.SIGINT)  # SIGTERM would wait for every client to disconnect
            self._process = None
