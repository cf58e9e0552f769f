"""MariaDB with a row binlog."""

import os
import tempfile
from pathlib import Path

from testbed.process import HOST, Process, Server, allocate_port, find_program, run_command


class MariaDB(Server):
    """The user `root` needs no password. An empty database `shop` is there from the start."""

    user = "root"
    database = "shop"

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory).resolve()
        self.port = allocate_port()
        self._data = self.directory / "mariadb"
        self._process: Process | None = None
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None

    def url(self, database: str = database) -> str:
        return f"mysql://{self.user}@{HOST}:{self.port}/{database}"

    def restart(self, kill: bool = False) -> None:
        self._stop(kill)
        self._start()

    def _open(self) -> None:
        self._server = find_program("mariadbd", Path("/usr/sbin"))
        self._client = find_program("mariadb")
        install = find_program("mariadb-install-db")
        self.directory.mkdir(parents=True, exist_ok=True)
        # A socket's path must be short, and servers that share a tmpdir delete each other's files.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="testbed-mariadb-")
        self._options = [
            "--no-defaults",
            f"--datadir={self._data}",
            f"--tmpdir={self._temporary_directory.name}",
            f"--socket={self._temporary_directory.name}/socket",
            "--innodb-log-file-size=16M",
            "--innodb-flush-log-at-trx-commit=2",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]
        if not self._data.exists():
            run_command([install, *self._options, "--auth-root-authentication-method=normal", "--skip-test-db"])
        self._start()

    def _close(self) -> None:
        self._stop(kill=True)
        if self._temporary_directory:
            self._temporary_directory.cleanup()

    def _start(self) -> None:
        network = [f"--bind-address={HOST}", f"--port={self.port}"]
        binlog = ["--server-id=1", "--log-bin=binlog", "--binlog-format=ROW", "--binlog-row-image=FULL"]
        text_options = ["--character-set-server=utf8mb4", "--default-time-zone=+00:00"]
        self._process = Process(
            [self._server, *self._options, *network, *binlog, *text_options], self.directory / "mariadb.log"
        )
        self._process.wait_until(self._has_database)

    def _has_database(self) -> bool:
        address = [f"--host={HOST}", f"--port={self.port}", f"--user={self.user}"]
        try:
            run_command(
                [self._client, "--no-defaults", *address, f"--execute=create database if not exists {self.database}"]
            )
        except RuntimeError:
            return False
        return True

    def _stop(self, kill: bool) -> None:
        if self._process:
            self._process.stop(kill)
            self._process = None
