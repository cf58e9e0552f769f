"""Injects faults into a dimension's processes, directories and topics, and inspects the result."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

from tests.support import wait_until

FAULT_INJECTOR = [sys.executable, str(Path(__file__).with_name("fault_injector.py"))]
KILL, STOP = signal.SIGKILL, signal.SIGSTOP


def start(project, subcommand, *arguments, failpoint=None, state=None, env=None):
    """Start a process that accepts failpoints, with `failpoint` enabled from its start. See fault_injector.py."""
    path = project.directory / f"{uuid.uuid4().hex[:8]}.failpoint"
    if failpoint:
        _write_failpoint(path, *failpoint)
    process = project.start(
        subcommand, *arguments, state=state, env={"FAILPOINT_FILE": str(path)} | (env or {}), command=FAULT_INJECTOR
    )
    process.failpoint_path = path
    return process


def enable_failpoint(process, name, count=1, number=KILL):
    _write_failpoint(process.failpoint_path, name, count, number)


def disable_failpoint(process):
    """Return False if the failpoint has already been triggered."""
    try:
        process.failpoint_path.unlink()
    except FileNotFoundError:
        return False
    return True


def _write_failpoint(path, name, count=1, number=KILL):
    path.with_suffix(".new").write_text(f"{name} {count} {number.value}")
    path.with_suffix(".new").rename(path)


def wait_for_failpoint(process):
    wait_until(lambda: not process.failpoint_path.exists() or process.poll() is not None, description="the failpoint")
    assert not process.failpoint_path.exists(), f"it ended before its failpoint:\n{process.log.read_text()}"


def run_until_killed(project, subcommand, *arguments, at):
    """Run a command until the failpoint `at` kills it. Return False if it succeeds first."""
    process = start(project, subcommand, *arguments, failpoint=at)
    assert process.wait(120) in (0, -KILL), process.log.read_text()
    return process.returncode == -KILL


def stop_gracefully(*processes):
    for process in processes:
        process.terminate()
    for process in processes:
        assert process.wait(120) == 0, process.log.read_text()
        assert "panicked" not in process.log.read_text()


def wait_for_exit_log(process, code=1, timeout=120):
    """Wait for the exit code `code`, assert that there was no crash, and return the log."""
    assert process.wait(timeout) == code, process.log.read_text()
    log_text = process.log.read_text()
    assert not any(marker in log_text for marker in ("Traceback", "Please report", "panicked")), log_text
    return log_text


def corrupt_store(directory, random):
    """Partly overwrite, truncate or delete one of RocksDB's files."""
    files = [path for path in directory.glob("*/db/*") if path.stat().st_size and not path.name.startswith("LOG")]
    if files:
        path = random.choice(sorted(files))
        data, mode = path.read_bytes(), random.randrange(3)
        offset = random.randrange(len(data))
        path.write_bytes(data[:offset] + (random.randbytes(64) + data[offset + 64 :] if mode else b""))
        if mode == 2:
            path.unlink()


@contextmanager
def mount_small_disk(directory):
    """Yield a function that fills `directory`. Without permission to mount, it limits the file size instead."""
    directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield lambda process: resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        return

    def fill(_):
        with suppress(OSError), (directory / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def read_cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Admin:
    """Administrative operations on the test cluster."""

    def __init__(self, kafka):
        self._settings = kafka.client_settings | {"log_level": 0}
        self.client = AdminClient(self._settings)

    def get_partitions(self, topic):
        return self.client.list_topics(topic, timeout=30).topics[topic].partitions

    def get_offset_range(self, topic):
        """The offsets of partition 0."""
        requests = [{TopicPartition(topic, 0): spec} for spec in (OffsetSpec.earliest(), OffsetSpec.latest())]
        return [result.result().offset for each in requests for result in self.client.list_offsets(each).values()]

    def delete_records(self, topic, offset=-1, numbers=()):
        """Deletes the records before an offset, or all, as retention does."""
        partitions = [TopicPartition(topic, number, offset) for number in numbers or self.get_partitions(topic)]
        for future in self.client.delete_records(partitions).values():
            future.result()

    def delete_topic(self, topic):
        self.client.delete_topics([topic])[topic].result()
        wait_until(lambda: topic not in self.client.list_topics(timeout=30).topics)

    def configure_topic(self, topic, settings):
        entries = [ConfigEntry(k, v, incremental_operation=AlterConfigOpType.SET) for k, v in settings.items()]
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        self.client.incremental_alter_configs([resource])[resource].result()

        def is_applied():
            [result] = self.client.describe_configs([ConfigResource("topic", topic)]).values()
            return all(result.result()[key].value == value for key, value in settings.items())

        wait_until(is_applied)

    def get_assignment_sizes(self, group):
        """How many partitions each member has, once the group is stable."""
        client = AdminClient(self._settings)  # An older one may wait on a coordinator that was restarted.
        try:
            result = client.describe_consumer_groups([group], request_timeout=60)[group].result()
        except KafkaException:
            return []
        return [len(m.assignment.topic_partitions) for m in result.members] if result.state.name == "STABLE" else []

    def wait_for_workers(self, project, count):
        def is_balanced():
            owners = self.get_assignment_sizes(f"{project.name}.shards")
            return len(owners) == count and all(owners) and sum(owners) == project.settings["shards"]

        wait_until(is_balanced, description=f"{count} workers")

    def expire_offsets(self, group):
        """Delete the group, as the broker does with an idle one."""

        def is_deleted():
            client = AdminClient(self._settings)
            return client.delete_consumer_groups([group])[group].exception() is None

        wait_until(is_deleted, description=f"the group {group} to be empty")
