"""SeaweedFS from conda-forge: an S3 server with conditional writes, and an Iceberg REST catalog."""

import json
from pathlib import Path

from testbed.conda import install_package
from testbed.process import HOST, Process, Server, allocate_port, is_listening, run_command

SEAWEEDFS_VERSION = "4.18"
_ACCESS_KEY, _SECRET_KEY, _REGION = "testbed-access", "testbed-secret", "us-east-1"
_SERVICES = ("master", "volume", "filer", "s3")


def install_seaweedfs() -> Path:
    """Return the path of `weed`."""
    return install_package("seaweedfs", "seaweedfs", SEAWEEDFS_VERSION) / "weed"


class SeaweedFS(Server):
    """Clients get static keys and a region, so that they contact neither a metadata service nor AWS."""

    bucket = "lake"
    table_bucket = "warehouse"

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory).resolve()
        self._ports = {f"{service}.port{kind}": allocate_port() for service in _SERVICES for kind in ("", ".grpc")}
        self._ports["s3.port.iceberg"] = allocate_port()
        endpoint = f"http://{HOST}:{self._ports['s3.port']}"
        self.delta_storage = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": _REGION,
            "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.iceberg_catalog = {
            "name": "lake",
            "type": "rest",
            "uri": f"http://{HOST}:{self._ports['s3.port.iceberg']}",
            "warehouse": f"s3://{self.table_bucket}/",
            "s3.endpoint": endpoint,
            "s3.region": _REGION,
            "s3.access-key-id": _ACCESS_KEY,
            "s3.secret-access-key": _SECRET_KEY,
        }
        self._process: Process | None = None

    def _open(self) -> None:
        data_directory, identities = self.directory / "seaweedfs", self.directory / "s3.json"
        data_directory.mkdir(parents=True)
        credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
        identity = {"name": "admin", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        identities.write_text(json.dumps({"identities": [identity]}))
        options = [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", f"-dir={data_directory}"]
        options += ["-s3", f"-s3.config={identities}", "-volume.max=100", "-master.volumeSizeLimitMB=64"]
        options += (f"-{name}={port}" for name, port in self._ports.items())
        weed = install_seaweedfs()
        self._process = Process([weed, "server", *options], self.directory / "seaweedfs.log", cwd=data_directory)
        self._process.wait_until(lambda: all(map(is_listening, self._ports.values())))
        commands = (
            f"s3.bucket.create -name {self.bucket}\n"
            f"s3tables.bucket -create -name {self.table_bucket} -account 000000000000\n"
        )
        master = f"{HOST}:{self._ports['master.port']}.{self._ports['master.port.grpc']}"
        run_command([weed, "shell", f"-master={master}"], input=commands, timeout=120)

    def _close(self) -> None:
        if self._process:
            self._process.stop(kill=True)
