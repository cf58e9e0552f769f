"""Writes the golden files of this checkout's stored format: `python -m tests.compatibility.write_golden_files`.

Run it once for each new format, at the commit that is released. Never edit the files of an earlier format.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import testbed
from scd_stream.model.format_version import FORMAT_VERSION
from tests.compatibility import public_names, scenarios
from tests.compatibility.kafka_dump import dump_topics
from tests.compatibility.stored_records import encode_samples
from tests.support import Project, make_row, wait_until

OUTPUT_DIRECTORY = scenarios.GOLDEN_DIRECTORY / f"format-{FORMAT_VERSION}"


def write_json(file_name, document):
    (OUTPUT_DIRECTORY / file_name).write_text(json.dumps(document, indent=1) + "\n")


def write_embedded_archive(project):
    scenarios.build_embedded_dimension(project)
    project.write_input(project.export(), "rows.jsonl")
    with tarfile.open(OUTPUT_DIRECTORY / "embedded.tar.xz", "w:xz") as archive:
        for name in ("state", "out", "warehouse.db", "rows.jsonl"):
            # RocksDB's log holds absolute paths.
            archive.add(project.directory / name, name, filter=lambda member: None if "/LOG" in member.name else member)


def write_kafka_dump(project):
    """Leaves a `load` unfinished, with its records waiting in `.shards`."""
    worker = project.start("run")
    project.produce([make_row(1, "A", 10), make_row(1, "C", 30), make_row(2, "A", 10)])
    wait_until(lambda: "took over" in worker.log.read_text() and len(project.messages("changes")) == 4)
    worker.terminate()
    worker.wait()
    job = project.start("load", project.write_input([make_row(2, "B", 20)], "waiting.jsonl"))
    wait_until(lambda: "Waiting for a worker" in job.log.read_text())
    project.kill_all()
    write_json("kafka.json", dump_topics(project) | {"rows": project.export()})


def write_golden_files(directory):
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    write_json("records.json", encode_samples())
    embedded = Project(directory, **scenarios.EMBEDDED_SETTINGS)
    write_embedded_archive(embedded)
    with testbed.Kafka(directory / "kafka") as kafka:
        write_kafka_dump(Project(directory, kafka, name=f"golden_{FORMAT_VERSION}", shards=1))
        project = Project(directory, kafka)
        scenarios.configure_kafka_dimension(project)
        scenarios.run_every_kafka_client(project)
        kafka_names = public_names.list_kafka_names(kafka, project.name)
    names = {
        "config": public_names.list_config_keys(embedded),
        "commands": public_names.list_command_options(),
        "json": public_names.list_json_keys(embedded),
        "metrics": public_names.list_metrics(),
        "python": public_names.list_python_api(),
        "kafka": kafka_names,
    }
    write_json("public_names.json", {kind: sorted(listed) for kind, listed in names.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_golden_files(Path(temporary_directory))
