"""The stream benchmark: Debezium events in, row messages out.

Every implementation is timed in the same way. Its workers start, join their groups and work through a warm-up on other
members. The input is then written in one open transaction, and the clock runs from that transaction's
commit until the broker appends the last message of `<name>.changes`.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import avro, debezium, table
from benchmarks.broker import Broker
from benchmarks.stream_implementations import VARIANTS, Job
from benchmarks.stream_input import StreamInput
from benchmarks.usage import Result, sum_file_sizes
from benchmarks.workers import Workers, start_workers
from testbed import Kafka

PARTITIONS = 12
_OUTPUTS = ("new", "new_scd2", "expired_scd2", "updated_scd1", "deleted", "changes")
_IDLE_SECONDS = 4
_TIMEOUT_SECONDS = 120
_BROKER = {
    "log.message.timestamp.type": "LogAppendTime",
    "num.partitions": PARTITIONS,
    # Kafka's own defaults, where the testbed's favour short tests.
    "log.cleaner.backoff.ms": 15_000,
    "log.retention.check.interval.ms": 300_000,
    "log.segment.delete.delay.ms": 0,
    "broker.session.timeout.ms": 30_000,
}


def start_kafka(directory: Path) -> Kafka:
    return Kafka(directory, settings=_BROKER, java_options=("-XX:+UseParallelGC", "-Xms1g", "-Xmx1g"))


@contextmanager
def start_benchmark(
    directory: Path, stream_input: StreamInput, workers: int, schemas: bool = False
) -> Iterator[StreamBenchmark]:
    columns = stream_input.workload.columns
    with start_kafka(directory) as kafka, avro.AvroEvents(columns) as registry:
        template = Job("", kafka.bootstrap, "", PARTITIONS, workers, schemas, columns, directory)
        yield StreamBenchmark(Broker(kafka.client_settings), registry, template, stream_input)


class StreamBenchmark:
    def __init__(self, broker: Broker, registry: avro.AvroEvents, template: Job, stream_input: StreamInput) -> None:
        self.broker, self.input = broker, stream_input
        self._registry, self._template = registry, template
        self._job_count = 0

    @contextmanager
    def create_job(self, implementation: str, settings: str = "", executable: Path | None = None) -> Iterator[Job]:
        """Create the topics and the directory for one run."""
        self._job_count += 1
        name, template = f"customer_{self._job_count}", self._template
        if implementation in (VARIANTS["avro"], VARIANTS["avro-output"]):
            settings += self._registry.config
        if implementation == VARIANTS["avro-output"]:
            settings += avro.OUTPUTS
        job = replace(
            template,
            name=name,
            source=f"shop_{self._job_count}.public.customers",
            directory=template.directory / name,
            schemas=template.schemas or implementation == VARIANTS["plain-json"],
            settings=settings,
            implementation=implementation,
            executable=executable or template.executable,
        )
        job.directory.mkdir()
        outputs = [f"{name}.{each}" for each in _OUTPUTS if job.is_peer]
        self.broker.create_topics([job.source, *outputs], PARTITIONS)
        yield job
        self.broker.delete_topics()
        shutil.rmtree(job.directory)

    def measure(self, job: Job, after_warm_up: Callable[[], object] = lambda: None) -> Result:
        """Run the warm-up and the timed events. The result is valid only after `check`."""
        with ExitStack() as stack:
            workers = stack.enter_context(start_workers(self.broker, job))
            self.process_records(job, workers, self._read_records(job, self.input.warm_up_file))
            after_warm_up()
            if job.implementation == VARIANTS["restart"]:
                stack.close()
                print(f"  restarting on {sum_file_sizes(job.directory / 'state') / 1e6:,.0f} MB of state")
                workers = stack.enter_context(start_workers(self.broker, job))
            start_time, cpu_seconds = self.process_records(job, workers, self._read_records(job, self.input.timed_file))
        seconds = self.broker.get_last_append_time(f"{job.name}.changes") - start_time
        return Result(seconds, cpu_seconds, workers.usage.peak_megabytes)

    def process_records(
        self, job: Job, workers: Workers, records: Iterable[tuple[bytes, bytes | None]]
    ) -> tuple[float, float]:
        """Commit `records` and wait for their output. Return the Unix time of the commit, and the CPU seconds since."""
        topic, usage = f"{job.name}.changes", workers.usage
        self.broker.produce_uncommitted(job.source, records)
        workers.wait_for_stable_groups()
        initial_size = self.broker.sum_end_offsets(topic)
        usage.sample()
        cpu_before, start_time = usage.cpu_seconds, time.time()
        self.broker.commit()
        self._wait_until_idle(topic, initial_size, workers)
        usage.sample()
        return start_time, usage.cpu_seconds - cpu_before

    def check(self, job: Job, expected: Counter[table.Row] | None = None) -> None:
        """Compare the job's output with `expected`, which defaults to the model's rows for the input."""
        name, topic = job.implementation, f"{job.name}.changes"
        if name == "floor":
            table.require_equal(topic, self.broker.count_messages(topic), self.broker.count_messages(job.source))
            return
        expected = expected or (self.input.unrepaired_rows if job.is_peer else self.input.repaired_rows)
        convert_to_json = self._registry.convert_to_json if name == VARIANTS["avro-output"] else bytes
        rows, outputs = self.broker.read_rows(topic, convert_to_json)
        table.check_rows(name, table.normalize_rows(job.columns, rows), expected)
        for output, count in outputs.items():
            actual = self.broker.count_messages(f"{job.name}.{output}")
            table.require_equal(f"the message count of {output} from {name}", actual, count)
        counts = ", ".join(f"{count:,} {output}" for output, count in sorted(outputs.items()))
        print(f"  {name} agrees with the model on {expected.total():,} rows; warm-up included, it sent {counts}")

    def _read_records(self, job: Job, path: Path) -> Iterable[tuple[bytes, bytes | None]]:
        if job.implementation == VARIANTS["avro"]:
            return self._registry.read_records(path)
        return debezium.read_records(path, job.columns, job.schemas)

    def _wait_until_idle(self, topic: str, initial_size: int, workers: Workers) -> None:
        """Wait until the topic has grown and then stopped. An implementation that only paused fails the check."""
        size, last_change = initial_size, time.monotonic()
        while True:
            time.sleep(0.5)
            workers.require_alive()
            if (new_size := self.broker.sum_end_offsets(topic, committed=False)) != size:
                size, last_change = new_size, time.monotonic()
            idle_seconds = time.monotonic() - last_change
            if idle_seconds > _IDLE_SECONDS and initial_size < size == self.broker.sum_end_offsets(topic):
                return
            if idle_seconds > _TIMEOUT_SECONDS:
                raise workers.processes[0].build_error(f"committed nothing for {_TIMEOUT_SECONDS} s")
