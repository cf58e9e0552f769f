"""The commands that start each implementation in the stream benchmark."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import debezium, table
from benchmarks.programs import PEERS, ensure_environment, find_scd_stream
from testbed import java
from testbed.process import find_program, run_command

Commands = list[list[str | Path]]
#: Variants of scd-stream by benchmark name. The ratio is the variant's speed over that of the default.
VARIANTS = {
    "plain-json": "scd-stream-schemas",
    "avro": "scd-stream-avro",
    "avro-output": "scd-stream-avro-output",
    "restart": "scd-stream-restarted",
}
_FLINK_ARTIFACTS = (
    *(
        f"org.apache.flink:flink-{module}:2.3.0"
        for module in ("clients", "streaming-java", "statebackend-rocksdb", "connector-base")
    ),
    "org.apache.flink:flink-connector-kafka:5.0.0-2.2",
)


@dataclass(frozen=True)
class Job:
    """One run. The peers read it as JSON."""

    name: str
    bootstrap: str
    source: str
    partitions: int
    workers: int
    schemas: bool
    columns: tuple[table.Column, ...]
    directory: Path
    settings: str = ""  # additional tables for scd-stream's config
    implementation: str = "scd-stream"
    executable: Path = field(default_factory=find_scd_stream)

    @property
    def is_peer(self) -> bool:
        return self.implementation in PEER_COMMANDS

    def write(self) -> Path:
        path = self.directory / "job.json"
        path.write_text(json.dumps(asdict(self), default=str))
        return path


def write_config(job: Job) -> Path:
    config = job.directory / "dimension.toml"
    config.write_text(
        f"shards = {job.partitions}\n"
        + table.format_config(job.name, job.columns)
        + f'{debezium.SOURCE}topics = ["{job.source}"]\n'
        + f'[kafka]\n"bootstrap.servers" = "{job.bootstrap}"\n'
        + job.settings
    )
    return config


def build_scd_stream_command(job: Job) -> list[str | Path]:
    # No --drain: the input is committed only once the workers are idle, and by then it would have exited.
    return [job.executable, "run", write_config(job), "--workers", str(job.workers)]


def build_quix_commands(job: Job) -> Commands:
    python = ensure_environment("quix", "quixstreams==3.28.*", "msgspec") / "python"
    return [[python, PEERS / "quix_app.py", job.write(), str(worker)] for worker in range(job.workers)]


def build_kafka_streams_commands(job: Job) -> Commands:
    return _build_java_commands(job, "kafka_streams", f"org.apache.kafka:kafka-streams:{java.KAFKA_VERSION}")


def build_flink_commands(job: Job) -> Commands:
    return _build_java_commands(job, "flink", *_FLINK_ARTIFACTS)


def _build_java_commands(job: Job, peer: str, *artifacts: str) -> Commands:
    jars, classes = java.classpath(*artifacts), job.directory / "classes"
    sources = [source for name in ("java_rules", peer) for source in (PEERS / name).glob("*.java")]
    run_command([find_program("javac"), "--release", str(java.RELEASE), "-cp", jars, "-d", classes, *sources])
    # The heap is sized for speed, so peak memory does not show what it needs.
    options = ("-XX:+UseParallelGC", "-Xms4g", "-Xmx4g", "-Xmn3g", "-XX:+AlwaysPreTouch")
    return [java.command(f"{classes}{os.pathsep}{jars}", "Main", job.write(), options=options)]


def build_passthrough_commands(job: Job) -> Commands:
    return [[sys.executable, PEERS / "passthrough.py", job.write(), str(worker)] for worker in range(job.workers)]


PEER_COMMANDS: dict[str, Callable[[Job], Commands]] = {
    "quix": build_quix_commands,
    "kafka-streams": build_kafka_streams_commands,
    "flink": build_flink_commands,
    "floor": build_passthrough_commands,
}
