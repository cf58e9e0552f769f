"""Starts the processes of one implementation, and waits until they are ready for input."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.broker import Broker
from benchmarks.stream_implementations import PEER_COMMANDS, Job, build_scd_stream_command
from benchmarks.usage import Result, Usage
from testbed.process import HOST, Process, allocate_port


class Workers:
    def __init__(self, broker: Broker, job: Job, processes: list[Process], start_time: float) -> None:
        self._broker, self._job = broker, job
        self.processes = processes
        self._start_time = start_time
        self.usage = Usage(process.pid for process in processes)

    def require_alive(self) -> None:
        for process in self.processes:
            if (code := process.exit_code()) is not None:
                raise process.build_error(f"exited with code {code}")

    def measure_since_start(self) -> Result:
        seconds = time.monotonic() - self._start_time
        self.usage.sample()
        return Result(seconds, self.usage.cpu_seconds, self.usage.peak_megabytes)

    def wait_for_stable_groups(self) -> None:
        def is_stable() -> bool:
            self.require_alive()
            sizes = self._broker.get_group_sizes(self._job.name)
            return bool(sizes) and min(sizes) > 0 and max(sizes) >= self._job.workers

        if self._job.implementation != "flink":  # it assigns partitions itself, without a consumer group
            self.processes[0].wait_until(is_stable)


@contextmanager
def start_workers(broker: Broker, job: Job) -> Iterator[Workers]:
    """For scd-stream, yield once every shard is running."""
    while broker.get_group_sizes(job.name):
        time.sleep(0.2)  # the new workers would wait for the previous workers' sessions to expire
    port = allocate_port()
    if job.is_peer:
        commands = PEER_COMMANDS[job.implementation](job)
    else:
        commands = [[*build_scd_stream_command(job), "--listen", str(port)]]
    with ExitStack() as stack:
        start_time, processes = time.monotonic(), []
        for index, command in enumerate(commands):
            processes.append(Process(command, job.directory / f"{job.implementation}-{index}.log", cwd=job.directory))
            stack.callback(processes[-1].stop, kill=job.is_peer)  # scd-stream flushes its store
        if not job.is_peer:
            # Between two rebalances every worker may be ready, while some shards have no owner.
            processes[0].wait_until(
                lambda: _fetch(port, "/ready") and _count_running_shards(port) == job.partitions, timeout=3600
            )
        yield Workers(broker, job, processes, start_time)


def _fetch(port: int, path: str) -> str:
    try:
        with closing(HTTPConnection(HOST, port, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else ""
    except OSError:
        return ""


def _count_running_shards(port: int) -> float:
    families = text_string_to_metric_families(_fetch(port, "/metrics"))
    samples = [sample for family in families if family.name == "scd_stream_shards" for sample in family.samples]
    return sum(sample.value for sample in samples if "running" in sample.labels.values())
