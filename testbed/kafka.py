"""Apache Kafka in KRaft mode."""

import logging
import os
import signal
import uuid
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from testbed import java
from testbed.container import create_kafka_container, is_docker_available
from testbed.process import HOST, Process, Server, ServerUnavailableError, allocate_port, is_listening, run_command
from testbed.relay import Relay
from testbed.security import SaslTls

_TEST_SETTINGS: dict[str, object] = {
    "auto.create.topics.enable": False,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
    "log.initial.task.delay.ms": 1000,
    "log.retention.check.interval.ms": 1000,
    "broker.heartbeat.interval.ms": 500,
    # A killed broker cannot register again until its old session has expired.
    "broker.session.timeout.ms": 4000,
}
_SILENT_LOGGER = logging.Logger("silent", logging.CRITICAL + 1)


def broker_jars() -> str:
    return java.classpath(f"org.apache.kafka:kafka_2.13:{java.KAFKA_VERSION}")


class Kafka(Server):
    """Brokers numbered from 0. The first three are also the controllers. `settings` are broker properties.

    `java_options` replaces the JVM flags that favor a fast start, and rules out Docker. So does `relayed`,
    which makes clients reach each broker through one of `relays`.
    """

    def __init__(
        self,
        directory: Path,
        brokers: int = 1,
        sasl_tls: bool = False,
        settings: Mapping[str, object] | None = None,
        java_options: Sequence[str] | None = None,
        relayed: bool = False,
    ) -> None:
        self.directory = Path(directory).resolve()
        self._ports = [{name: allocate_port() for name in ("CLIENT", "INTERNAL", "CONTROLLER")} for _ in range(brokers)]
        self._voters = range(3 if brokers >= 3 else 1)
        self._settings = _TEST_SETTINGS | dict(settings or {})
        self._sasl_tls = sasl_tls
        self._java_options = java_options
        self._security: SaslTls | None = None
        self._container: Any = None
        self._running: dict[int, Process] = {}
        self.relays = [Relay(ports["CLIENT"]) for ports in self._ports if relayed]
        self._open_relays = ExitStack()
        self.bootstrap = ",".join(f"{HOST}:{relay.port}" for relay in self.relays) or self._format_addresses("CLIENT")
        self._advertised_addresses = self.bootstrap.split(",")
        #: Reaches the same brokers without SASL or TLS.
        self.plain_bootstrap = self._format_addresses("INTERNAL" if sasl_tls else "CLIENT")

    @property
    def client_settings(self) -> dict[str, Any]:
        """Return the librdkafka connection settings, as a new dict."""
        return {"bootstrap.servers": self.bootstrap} | (self._security.get_client_settings() if self._security else {})

    def start(self, node: int = 0) -> None:
        """Start a stopped broker with the data it had, and wait until it serves."""
        if self._container:
            self._container.get_wrapped_container().start()
            AdminClient(self.client_settings, logger=_SILENT_LOGGER).list_topics(timeout=120)
        elif node not in self._running:
            self._launch(node)
            # Without a quorum no broker becomes ready, so wait only once a majority of the voters is running.
            if 2 * sum(voter in self._running for voter in self._voters) > len(self._voters):
                for running_node in self._running:
                    self._wait_until_ready(running_node)

    def stop(self, node: int = 0, kill: bool = False) -> None:
        if self._container:
            self._container.get_wrapped_container().stop(timeout=0 if kill else 60)
        elif node in self._running:
            self._running.pop(node).stop(kill)

    @contextmanager
    def freeze_broker(self, node: int = 0) -> Iterator[None]:
        """Suspend a broker with SIGSTOP. The broker must not be a container."""
        os.kill(self._running[node].pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._running[node].pid, signal.SIGCONT)

    def _open(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        for relay in self.relays:
            self._open_relays.enter_context(relay)
        needs_jars = len(self._ports) > 1 or self._sasl_tls or self._java_options is not None or self.relays
        if not needs_jars and is_docker_available():
            self._container = create_kafka_container(self._ports[0]["CLIENT"], self._settings).start()
            return
        try:
            self._jars = broker_jars()
        except ServerUnavailableError as error:
            raise ServerUnavailableError(
                f"Kafka needs Java and Maven, or for one plain broker Docker: {error}"
            ) from error
        if self._sasl_tls:
            self._security = SaslTls(self.directory)
        cluster_id = b64encode(uuid.uuid4().bytes, b"AB").decode().rstrip("=")
        for node in range(len(self._ports)):
            properties = java.write_properties(self._get_node_path(node, ".properties"), self._build_properties(node))
            if not self._get_node_path(node, "/meta.properties").exists():
                run_command(
                    java.command(self._jars, "kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", properties)
                )
            self._launch(node)
        for node in self._running:
            self._wait_until_ready(node)

    def _close(self) -> None:
        self._open_relays.close()
        if self._container:
            self._container.stop()
        for node in list(self._running):
            self._running.pop(node).stop(kill=True)

    def _get_node_path(self, node: int, suffix: str = "") -> Path:
        return self.directory / f"kafka-{node}{suffix}"

    def _format_addresses(self, listener: str) -> str:
        return ",".join(f"{HOST}:{ports[listener]}" for ports in self._ports)

    def _build_properties(self, node: int) -> dict[str, object]:
        ports = self._ports[node]
        broker_listeners = f"CLIENT://{HOST}:{ports['CLIENT']},INTERNAL://{HOST}:{ports['INTERNAL']}"
        voter = node in self._voters
        replication_factor = min(len(self._ports), 3)
        protocol = "SASL_SSL" if self._security else "PLAINTEXT"
        return {
            "node.id": node,
            "process.roles": "broker,controller" if voter else "broker",
            "log.dirs": self._get_node_path(node),
            "listeners": broker_listeners + (f",CONTROLLER://{HOST}:{ports['CONTROLLER']}" if voter else ""),
            "advertised.listeners": f"CLIENT://{self._advertised_addresses[node]},INTERNAL://{HOST}:{ports['INTERNAL']}",
            "listener.security.protocol.map": f"CLIENT:{protocol},INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "INTERNAL",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{HOST}:{self._ports[n]['CONTROLLER']}" for n in self._voters),
            "default.replication.factor": replication_factor,
            "offsets.topic.replication.factor": replication_factor,
            "transaction.state.log.replication.factor": replication_factor,
            "min.insync.replicas": max(replication_factor - 1, 1),
            "transaction.state.log.min.isr": max(replication_factor - 1, 1),
            **(self._security.get_broker_settings() if self._security else {}),
            **self._settings,
        }

    def _launch(self, node: int) -> None:
        options = java.QUICK_START if self._java_options is None else self._java_options
        command = java.command(self._jars, "kafka.Kafka", self._get_node_path(node, ".properties"), options=options)
        self._running[node] = Process(command, self._get_node_path(node, ".log"))

    def _wait_until_ready(self, node: int) -> None:
        port = self._ports[node]["CLIENT"]
        self._running[node].wait_until(lambda: is_listening(port))
        admin = AdminClient(self.client_settings | {"bootstrap.servers": f"{HOST}:{port}"}, logger=_SILENT_LOGGER)

        def is_serving() -> bool:
            try:
                return node in admin.list_topics(timeout=1).brokers
            except KafkaException:
                return False

        self._running[node].wait_until(is_serving)
