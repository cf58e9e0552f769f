"""Runs one dimension in a worker, with one thread for each consumer loop. When any thread ends, all stop."""

import hashlib
import logging
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from scd_stream.backends.factory import is_embedded
from scd_stream.backends.kafka import topics
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.kafka.consumer_loop import ConsumerLoop, WorkerContext
from scd_stream.backends.kafka.fact_task import FactTask
from scd_stream.backends.kafka.repartition_task import JoinRepartitionTask, RepartitionTask
from scd_stream.backends.kafka.shard_task import ShardTask
from scd_stream.backends.timeouts import NoProgressError, start_broker_timer
from scd_stream.backends.topic_client import OffsetBound
from scd_stream.common.os_resources import describe_os_error
from scd_stream.common.retry import RetryPolicy, StoppingError
from scd_stream.config import Config
from scd_stream.daemon import start_offsets
from scd_stream.daemon.drain import wait_until_drained
from scd_stream.daemon.invalid_log import InvalidLog
from scd_stream.daemon.scheduler import JobScheduler
from scd_stream.errors import OutageError, ScdError, UsageError
from scd_stream.jobs.job import mark_input_started
from scd_stream.jobs.session import ensure_schema
from scd_stream.model.counters import ProcessingCounters
from scd_stream.state.rocksdb_store import RocksDBStore

log = logging.getLogger(__name__)
_TOPIC_CHECK_INTERVAL_SECONDS = 5
_OUTAGE_RETRY_POLICY = RetryPolicy(initial_delay_seconds=1, max_delay_seconds=1)


@dataclass(frozen=True)
class WorkerOptions:
    drain: bool = False
    start: OffsetBound = field(default_factory=OffsetBound)
    skip_lost: bool = False
    index: int = 0
    """The index of this process among those of `--workers N`."""


class DimensionWorker:
    def __init__(self, config: Config, options: WorkerOptions) -> None:
        if is_embedded(config):
            raise UsageError(f"{config.name}: `run` needs a [kafka] table. Without one, use `load` on files.")
        self.config, self._options = config, options
        self.stopping = threading.Event()
        self.failure: BaseException | None = None
        self.context: WorkerContext | None = None
        self.tasks: list[ConsumerLoop] = []
        self.task_threads: dict[ConsumerLoop, threading.Thread] = {}
        self.shard_task: ShardTask | None = None
        self.committed_counters = ProcessingCounters()
        """The totals of all shard transactions since this worker started."""
        self._invalid_log = InvalidLog(config.name)
        self._input_start_lock = threading.Lock()
        self.thread = threading.Thread(
            target=self._run_and_capture_error, args=[self._run], name=config.name, daemon=True
        )

    def _run_and_capture_error(self, operation: Callable[[], None]) -> None:
        try:
            operation()
        except StoppingError:
            pass
        except BaseException as error:
            if not (self.stopping.is_set() and isinstance(error, OutageError)):
                self.failure = self.failure or error
        finally:
            self.stopping.set()

    def _run(self) -> None:
        config = self.config
        with ExitStack() as stack:
            directory = config.state.dir / f"{config.name}.cache-{self._options.index}"
            store = stack.enter_context(closing(RocksDBStore(directory, config.state.cache_mb)))
            backend = stack.enter_context(closing(KafkaBackend(config, self.stopping)))
            self._retry_on_outage(lambda: self._initialize_tasks(backend, store))
            self.task_threads = {task: self._start_thread(task.name, task.run) for task in self.tasks}
            threads = list(self.task_threads.values())
            scheduler = JobScheduler(config, backend.control.cache, self._owns_shard_zero, self.stopping)
            scheduler_thread = self._start_thread("scheduler", scheduler.run)
            log.info("%s: running.", config.name)
            if self._options.drain:
                threads.append(self._start_thread("drain", lambda: self._retry_on_outage(self._drain)))
            self._run_and_capture_error(self._watch_topics)
            for thread in threads:
                thread.join()
            self._invalid_log.flush_counts()
            scheduler_thread.join(5)  # It may be blocked in a query, and holds no resource that needs cleanup.

    def _retry_on_outage(self, operation: Callable[[], None]) -> None:
        """Retry indefinitely, or with `--drain` until the broker timeout has passed since the first failure."""
        timer = None

        def handle_outage(error: BaseException, delay_seconds: float) -> None:
            nonlocal timer
            if self._options.drain:
                if isinstance(error, NoProgressError):
                    raise error
                timer = timer or start_broker_timer(self.config, "`run --drain`")
                timer.check()
            log.warning("%s: %s Trying again.", self.config.name, error)

        _OUTAGE_RETRY_POLICY.call(operation, stop_event=self.stopping, on_retry=handle_outage)

    def _watch_topics(self) -> None:
        """A task that produces to a deleted topic blocks until its timeouts, so this thread detects the deletion."""
        assert self.shard_task and self.context
        while not self.stopping.wait(_TOPIC_CHECK_INTERVAL_SECONDS):
            try:
                self.context.admin.with_stop_event(self.stopping).wait(self.shard_task.require_topics())
            except OutageError as error:
                log.warning("%s: %s Trying again.", self.config.name, error)

    def _initialize_tasks(self, backend: KafkaBackend, store: RocksDBStore) -> None:
        config, options = self.config, self._options
        ensure_schema(backend, write=True)
        if options.start:
            start_offsets.set_start_offsets(backend, options.start)
        if options.skip_lost:
            start_offsets.skip_lost_offsets(backend)
        backend.close_producer()
        topic_infos = backend.admin.describe_topics(topics.build_topic_specs(config))
        dimension = backend.get_dimension()
        assert dimension
        worker_id = _load_worker_id(store.directory)
        self.context = context = WorkerContext(
            config, dimension, backend.admin, backend.control.cache, worker_id, self.stopping
        )

        def try_start_input() -> bool:
            with self._input_start_lock:
                has_started = mark_input_started(backend)
                backend.close_producer()
                if has_started:
                    return True
            self.stopping.wait(1)  # An import is in progress.
            return False

        partitions = {topic: info.partitions for topic, info in topic_infos.items()}
        self.shard_task = ShardTask(context, store, partitions, self._record_commit)
        self.tasks = [self.shard_task]
        try:
            if config.source.topics:
                self.tasks.append(RepartitionTask(context, try_start_input))
            if config.joined_topics:
                self.tasks.append(JoinRepartitionTask(context, try_start_input))
            if config.fact_topics:
                self.tasks.append(FactTask(context, try_start_input, partitions))
        except BaseException:
            for task in self.tasks:
                task.membership.close()  # A group member that is never closed blocks the process's exit.
            raise

    def _record_commit(self, counters: ProcessingCounters) -> None:
        self.committed_counters.add(counters)
        self._invalid_log.add_counts(counters.causes)

    def _drain(self) -> None:
        assert self.context and self.shard_task
        wait_until_drained(self.context, self.shard_task)

    def _start_thread(self, name: str, operation: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(
            target=self._run_and_capture_error, args=[operation], name=f"{self.config.name}.{name}", daemon=True
        )
        thread.start()
        return thread

    def _owns_shard_zero(self) -> bool:
        return self.shard_task is not None and 0 in self.shard_task.shards


def _load_worker_id(directory: Path) -> str:
    """Derive a stable ID. It includes the hostname and path, so that copies of `directory` do not fence each other."""
    path = directory / "worker"
    try:
        if not path.exists():
            path.write_text(uuid.uuid4().hex)
        seed = path.read_bytes()
    except OSError as error:
        raise ScdError(f"Cannot use {path}: {describe_os_error(error, 'Set state.dir.')}") from None
    host = socket.gethostname()
    return f"{host}-{hashlib.sha256(seed + bytes(directory.absolute())).hexdigest()[:8]}"
