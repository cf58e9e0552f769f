"""Apicurio's schema registry, with its schemas in memory."""

from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from testbed import java
from testbed.process import HOST, Process, Server, allocate_port

VERSION = "3.3.3"


def fetch_apicurio() -> Path:
    """Downloads the server under .cache, once. Returns the path of its jar."""
    return java.unpack_archive(f"io.apicurio:apicurio-registry-app:{VERSION}:tar.gz:all") / "quarkus-run.jar"


class Apicurio(Server):
    """`url` is that of its Confluent-compatible API. It needs no login."""

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory).resolve()
        self.port = allocate_port()
        self.url = f"http://{HOST}:{self.port}/apis/ccompat/v8"
        self._process: Process | None = None

    def _open(self) -> None:
        properties = {
            "quarkus.http.host": HOST,
            "quarkus.http.port": self.port,
            "quarkus.management.host": HOST,
            "quarkus.management.port": allocate_port(),
            "quarkus.otel.sdk.disabled": "true",
        }
        options = [f"-D{name}={value}" for name, value in properties.items()]
        command = [java.java(), *java.QUICK_START, "-XX:-UsePerfData", *options, "-jar", fetch_apicurio()]
        self.directory.mkdir(parents=True, exist_ok=True)
        self._process = Process(command, self.directory / "apicurio.log", cwd=self.directory)
        self._process.wait_until(self._is_ready)

    def _is_ready(self) -> bool:
        try:
            build_opener(ProxyHandler({})).open(f"{self.url}/subjects", timeout=10).close()
        except OSError:
            return False
        return True

    def _close(self) -> None:
        if self._process:
            self._process.stop(kill=True)
            self._process = None
