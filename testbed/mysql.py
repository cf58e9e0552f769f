"""MySQL itself, from conda-forge, with a row binlog."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from testbed.conda import install_package
from testbed.process import HOST, Process, Server, allocate_port, is_listening, run_command

MYSQL_VERSION = "9.6.0"


def install_mysql() -> Path:
    """Installs the server under .cache, once. Returns the path of `mysqld`."""
    return install_package("mysql", "mysql-server", MYSQL_VERSION) / "mysqld"


class MySQL(Server):
    """The user `root` needs no password. An empty database `shop` is there from the start."""

    user = "root"
    database = "shop"

    def __init__(self, directory: Path, options: Sequence[str] = ()) -> None:
        """`options` are further arguments of `mysqld`."""
        self.directory = Path(directory).resolve()
        self.port = allocate_port()
        self._extra_options = options
        self._process: Process | None = None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def url(self, database: str = database) -> str:
        return f"mysql://{self.user}@{HOST}:{self.port}/{database}"

    def _open(self) -> None:
        server, data_directory = install_mysql(), self.directory / "mysql"
        self.directory.mkdir(parents=True, exist_ok=True)
        self._temporary = tempfile.TemporaryDirectory(prefix="testbed-mysql-")  # A socket's path must be short.
        command: list[str | Path] = [
            server,
            "--no-defaults",
            f"--datadir={data_directory}",
            f"--tmpdir={self._temporary.name}",
            f"--socket={self._temporary.name}/socket",
            "--innodb-redo-log-capacity=16M",
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-doublewrite=OFF",
            "--sync-binlog=0",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]
        if not data_directory.exists():
            init_file = self.directory / "mysql-init.sql"
            init_file.write_text(f"CREATE DATABASE {self.database};\n")
            run_command([*command, "--initialize-insecure", f"--init-file={init_file}"])
        network = [f"--bind-address={HOST}", f"--port={self.port}", "--mysqlx=OFF"]
        log = self.directory / "mysql.log"
        self._process = Process([*command, *network, "--default-time-zone=+00:00", *self._extra_options], log)
        self._process.wait_until(lambda: is_listening(self.port))  # Connections queue until it is ready.

    def _close(self) -> None:
        if self._process:
            self._process.stop(kill=True)
        if self._temporary:
            self._temporary.cleanup()
