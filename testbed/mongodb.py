"""MongoDB from conda-forge, as a replica set of one, which change streams need."""

from pathlib import Path
from typing import Any

from pymongo import MongoClient

from testbed.conda import install_package
from testbed.process import HOST, Process, Server, allocate_port, is_listening

MONGODB_VERSION = "8.3.7"
_REPLICA_SET = "testbed"


def install_mongodb() -> Path:
    """Return the path of `mongod`."""
    return install_package("mongodb", "mongodb", MONGODB_VERSION) / "mongod"


class MongoDB(Server):
    """It needs no login, and accepts writes once entered."""

    database = "shop"

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory).resolve()
        self.port = allocate_port()
        self.url = f"mongodb://{HOST}:{self.port}/?replicaSet={_REPLICA_SET}"
        self._process: Process | None = None

    def connect(self) -> MongoClient[dict[str, Any]]:
        return MongoClient(HOST, self.port, directConnection=True, uuidRepresentation="standard")

    def _open(self) -> None:
        data_directory = self.directory / "mongodb"
        data_directory.mkdir(parents=True)
        options = [f"--bind_ip={HOST}", f"--port={self.port}", "--nounixsocket", "--wiredTigerCacheSizeGB=0.25"]
        self._process = Process(
            [install_mongodb(), f"--dbpath={data_directory}", f"--replSet={_REPLICA_SET}", *options],
            self.directory / "mongodb.log",
        )
        self._process.wait_until(lambda: is_listening(self.port))
        with self.connect() as client:
            members = [{"_id": 0, "host": f"{HOST}:{self.port}"}]
            client.admin.command("replSetInitiate", {"_id": _REPLICA_SET, "members": members})
            self._process.wait_until(lambda: client.admin.command("hello")["isWritablePrimary"])

    def _close(self) -> None:
        if self._process:
            self._process.stop(kill=True)
