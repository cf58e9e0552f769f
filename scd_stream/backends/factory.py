"""The one place that selects the Kafka or the embedded backend for a config.

Kafka modules are imported on demand, so that embedded commands do not load librdkafka.
"""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from scd_stream.backends.base import Backend
from scd_stream.backends.change_reader import ChangeReader
from scd_stream.backends.embedded import drop as embedded_drop
from scd_stream.backends.embedded.backend import EmbeddedBackend
from scd_stream.backends.embedded.change_reader import FileChangeReader
from scd_stream.backends.embedded.outbox import MemoryOutbox
from scd_stream.backends.fact_reader import FactReader
from scd_stream.backends.mode_guard import require_no_embedded_dimension, require_no_worker_cache
from scd_stream.backends.resources import DropPlan
from scd_stream.backends.topic_client import TopicClient
from scd_stream.config import Config
from scd_stream.model.shard_records import RegisterSchema
from scd_stream.state.rocksdb_store import ReadOnlyStore, RocksDBStore, has_database


def is_embedded(config: Config) -> bool:
    return config.kafka is None


def may_exist(config: Config) -> bool:
    """Return False if the dimension certainly does not exist, without opening or creating anything."""
    return not is_embedded(config) or (config.state.dir / config.name).exists()


def require_no_other_mode(config: Config) -> None:
    """Raise UsageError if `state.dir` shows that this dimension, new in its mode, exists in the other mode."""
    if is_embedded(config):
        require_no_worker_cache(config)
    else:
        require_no_embedded_dimension(config)


def open_backend(config: Config, stop_event: threading.Event | None = None, *, writers_wait: bool = False) -> Backend:
    """With `writers_wait`, an embedded backend delays other writers until it is closed, instead of refusing them."""
    if is_embedded(config):
        return EmbeddedBackend.open(config, writers_wait=writers_wait)
    from scd_stream.backends.kafka.backend import KafkaBackend

    return KafkaBackend(config, stop_event)


def open_change_reader(config: Config, reader_name: str) -> ChangeReader:
    if is_embedded(config):
        return FileChangeReader(config, reader_name)
    from scd_stream.backends.kafka.change_reader import KafkaChangeReader

    return KafkaChangeReader(config, reader_name)


def open_fact_reader(config: Config, topic: str) -> FactReader:
    from scd_stream.backends.kafka.fact_reader import KafkaFactReader

    return KafkaFactReader(config, topic)


def open_drop_plan(config: Config) -> AbstractContextManager[DropPlan]:
    if is_embedded(config):
        return embedded_drop.open_drop_plan(config)
    from scd_stream.backends.kafka import drop as kafka_drop

    return kafka_drop.open_drop_plan(config)


@contextmanager
def open_topic_client(config: Config) -> Iterator[TopicClient]:
    """Open a client of the brokers in `config.kafka`, whether or not the dimension exists."""
    from scd_stream.backends.kafka.backend import KafkaBackend

    with closing(KafkaBackend(config)) as backend:
        yield backend.topics


@contextmanager
def open_read_only(config: Config, stop_event: threading.Event | None = None) -> Iterator[Backend | None]:
    """Open a backend that locks, creates and publishes nothing. Yields None if there is no embedded database.

    An embedded backend shows the last commit before this call, even while a job is writing.
    """
    directory = config.state.dir / config.name
    if not is_embedded(config):
        with closing(open_backend(config, stop_event)) as backend:
            yield backend
    elif has_database(directory):
        with closing(ReadOnlyStore(directory, config.state.cache_mb)) as database:
            yield EmbeddedBackend(config, database, MemoryOutbox(keep=False))
    else:
        yield None


@contextmanager
def open_dry_run_copy(config: Config) -> Iterator[Backend]:
    """Open a temporary embedded copy of the dimension, which discards its output messages."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scd-stream-")))
        with ExitStack() as original_stack:
            original = original_stack.enter_context(closing(open_backend(config))) if may_exist(config) else None
            exists = original is not None and original.get_dimension() is not None
            if original and exists:
                with original.open_state_reader() as state_reader:
                    state_reader.database.copy_to(directory)
            elif original and original.topics:
                require_no_embedded_dimension(config)
            copy = EmbeddedBackend(config.with_json_outputs(), RocksDBStore(directory), MemoryOutbox(keep=False))
            transaction = stack.enter_context(closing(copy)).open_transaction("control")
            if original and exists:
                original.control.copy_for_dry_run(transaction)
                for schema in original.get_schemas():  # A shard without a worker may lack the latest ones.
                    transaction.broadcast(RegisterSchema("", schema.to_json()))
            if original and original.topics:
                copy.topics = original.topics
                stack.enter_context(original_stack.pop_all())
        transaction.commit()
        yield copy
