"""The interfaces that jobs, sinks and inspection commands use, whether a dimension is on Kafka or embedded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from scd_stream.backends.control_store import ControlStore, ControlWriter
from scd_stream.backends.status import InputStatus, ShardStatus
from scd_stream.backends.topic_client import TopicClient
from scd_stream.config import Config, DimensionSchema
from scd_stream.engine.state_reader import StateReader
from scd_stream.model.control_records import DimensionMetadata
from scd_stream.model.format_version import require_readable
from scd_stream.model.shard_records import AnyShardRecord, JobPhase, ShardResponse
from scd_stream.schema.versions import relax_until_cutover
from scd_stream.sources.snapshot_filter import SnapshotFilter
from scd_stream.state.rocksdb_store import RocksDBStore


class JobTransaction(ControlWriter):
    """Shard records, control records and output messages, which take effect atomically at each `commit`."""

    config: Config

    @abstractmethod
    def send(self, shard: int, record: AnyShardRecord) -> None:
        """Send `record` to a shard. A shard processes its records in order."""

    @abstractmethod
    def publish(self, topic: str, value: bytes) -> None:
        """Buffer a message for an output that has one partition."""

    @abstractmethod
    def write_state(self, shard: int, writes: list[tuple[bytes, bytes | None]]) -> None:
        """Buffer raw records of a shard's state. Only a restore calls this, before any shard has been opened."""

    @abstractmethod
    def is_full(self) -> bool:
        """Return whether the uncommitted data is large enough that the caller should commit."""

    @abstractmethod
    def commit(self) -> None:
        """Commit, and begin the next transaction. Blocks until the commit is durable.

        Raises:
            OutageError: The writer was fenced, or the storage is unavailable. The commit may have taken effect.
            GuardError: A shard in this process is halted. The commit took effect.
            StoppingError: The backend's stop event is set. Nothing was committed.
        """

    def broadcast(self, record: AnyShardRecord) -> None:
        for shard in range(self.config.shards):
            self.send(shard, record)


class ConsistentState(NamedTuple):
    """Shards that have processed exactly the input that the control records count as sent."""

    database: RocksDBStore
    control_records: dict[str, bytes]


class LocalShards(Protocol):
    """Operations that require this process to run every shard, under an exclusive lock on the state."""

    def resume(self) -> bool:
        """Finish the scans and queued records that an earlier command left. Return False if a shard is halted."""

    def discard_if_empty(self) -> None:
        """Delete a dimension that has no member and no table event, so that any config can create it again."""

    def require_matching_outputs(self) -> None:
        """Raise GuardError if the output files hold messages that this state did not publish."""

    def open_snapshot_filter(self, time: int) -> SnapshotFilter:
        """Return the filter that asks the shards' caches about the rows of a snapshot at `time`, before parsing."""


class Backend(ABC):
    """One process's connection to a dimension. It is not thread-safe.

    Methods may block, and raise OutageError if the storage is unavailable, or StoppingError on the stop event.
    """

    config: Config
    control: ControlStore
    topics: TopicClient | None = None
    """None if the dimension has no topics."""

    @property
    def local_shards(self) -> LocalShards | None:
        """None if workers run the shards."""
        return None

    @abstractmethod
    def open_transaction(self, writer_name: str) -> JobTransaction:
        """Fence every earlier writer of this name. This backend's previous transaction must not be used again."""

    @abstractmethod
    def ensure_outputs(self, identity: str) -> dict[str, str]:
        """Create or validate the topics or output directory, and return the ids of the internal topics by name.

        Raises ScdError if they belong to another dimension than `identity`, or could lose data.
        """

    @abstractmethod
    def wait_for_responses(
        self, job_id: str, phase: JobPhase, on_poll: Callable[[], None] = lambda: None
    ) -> list[ShardResponse]:
        """Return every shard's response, in shard order. `on_poll` is called repeatedly during the wait.

        Raises GuardError if a shard is halted, and ScdError if a response cannot come.
        """

    @abstractmethod
    def wait_for_source_end(self) -> None:
        """Wait until the events that workers had yet to read at the time of this call have been sent to the shards."""

    @abstractmethod
    def purge_erased_values(self) -> None:
        """Block until no file in `state.dir` or `outputs.dir` holds the values of an applied erasure."""

    @abstractmethod
    def has_workers(self) -> bool:
        """Return whether any process, possibly this one, is running the shards."""

    @abstractmethod
    def open_state_reader(
        self, shards: Iterable[int] | None = None, cache: RocksDBStore | None = None
    ) -> AbstractContextManager[StateReader]:
        """Open the committed state of `shards` (default: all).

        Remote state is restored into `cache`, which makes later calls incremental, or else into a temporary store.
        """

    @abstractmethod
    def open_consistent_state(self, on_progress: Callable[[float], None]) -> AbstractContextManager[ConsistentState]:
        """Open all shards at one point of the input, without changing them. Raises GuardError if one is halted.

        `on_progress` receives the fraction of the remote state that has been read.
        """

    @abstractmethod
    def get_progress(self) -> tuple[list[ShardStatus], list[InputStatus]]:
        """Return the status of each shard and input partition. Only for a short-lived command."""

    @abstractmethod
    def close(self) -> None:
        """Discard uncommitted data and release all resources."""

    def get_dimension(self) -> DimensionMetadata | None:
        """Return None if the dimension does not exist. Raises ScdError if its format version is too new."""
        dimension = self.control.get_dimension()
        if dimension:
            require_readable(dimension.format, f"The dimension {self.config.name}")
        return dimension

    @property
    def identity(self) -> str:
        """The dimension's random id, which changes if it is deleted and recreated. Empty if it does not exist."""
        dimension = self.get_dimension()
        return dimension.identity if dimension else ""

    @property
    def source_topics(self) -> list[str]:
        """The configured topics from which this dimension receives change events."""
        return self.config.event_topics if self.topics else []

    def get_schemas(self) -> list[DimensionSchema]:
        return self.control.get_schemas()

    def read_event_schema(self) -> DimensionSchema:
        """Return the schema under which change events are decoded."""
        return relax_until_cutover(self.get_schemas()[-1], self.control.get_cutover())
