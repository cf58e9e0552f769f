"""One plain broker in Docker, for machines that have an engine."""

from collections.abc import Mapping
from typing import Any


def is_docker_available() -> bool:
    try:
        import docker  # type: ignore[import-untyped]
        import testcontainers.community.kafka  # noqa: F401

        docker.from_env(timeout=5).ping()
    except Exception:  # not installed, no socket, no permission: all mean "use the jars"
        return False
    return True


def create_kafka_container(port: int, settings: Mapping[str, object]) -> Any:
    from testcontainers.community.kafka import KafkaContainer

    container = KafkaContainer().with_kraft()
    single_broker_settings = {"transaction.state.log.replication.factor": 1, "transaction.state.log.min.isr": 1}
    for name, value in {**single_broker_settings, **settings}.items():
        container.with_env(
            "KAFKA_" + name.upper().replace(".", "_"), str(value).lower() if isinstance(value, bool) else str(value)
        )
    # A fixed port, so that the advertised address still holds after a restart.
    container.ports[str(container.port)] = ("127.0.0.1", port)  # type: ignore[assignment]
    return container
