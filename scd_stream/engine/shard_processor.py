"""A shard: one ordered input, the members that hash to it, and the commits that result.

Invariants:
- No result depends on where a commit falls.
- All state of a shard is in its commit. To abort, drop the object and open the shard again.
- While the shard is BUSY or HALTED, records wait in the persistent `PendingQueue`, so its position always advances.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto

from scd_stream.config import Config
from scd_stream.engine.epochs import start_epoch
from scd_stream.engine.handlers import dispatch_record
from scd_stream.engine.handlers.cached_rows import open_cache_view
from scd_stream.engine.handlers.member_scan import resume_started_work
from scd_stream.engine.output_collector import EncoderFactory, OutputBuffer
from scd_stream.engine.shard_context import ShardContext
from scd_stream.engine.snapshot_cache import CacheView
from scd_stream.model.counters import ProcessingCounters, ShardCounters
from scd_stream.model.shard_records import AnyShardRecord
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import ShardStore

_ENTRY_OVERHEAD_BYTES = 200


class ShardState(Enum):
    RUNNING = auto()
    """`process` applies a record at once."""
    BUSY = auto()
    """A member scan, a large change or a queued record waits for `process_pending`."""
    HALTED = auto()
    """A type 0 column changed. Only a new `ShardProcessor` retries the event, since the config may have changed."""
    COMMITTING = auto()
    """Between `prepare_commit` and `post_commit`. If the commit fails, the object must be dropped."""


_TRANSITIONS: Mapping[ShardState, tuple[ShardState, ...]] = {
    ShardState.RUNNING: (ShardState.BUSY, ShardState.HALTED, ShardState.COMMITTING),
    ShardState.BUSY: (ShardState.RUNNING, ShardState.HALTED, ShardState.COMMITTING),
    ShardState.HALTED: (ShardState.COMMITTING,),
    ShardState.COMMITTING: (ShardState.RUNNING, ShardState.BUSY, ShardState.HALTED),
}


class ShardStateError(RuntimeError):
    """A method of `ShardProcessor` was called in a state that does not allow it."""


@dataclass
class ShardCommit:
    """The effects that must become durable atomically."""

    writes: list[tuple[bytes, bytes | None]]
    """The write of `ShardMetadata` is the last."""
    output_buffer: OutputBuffer
    control_records: dict[str, bytes | None]
    counters: ProcessingCounters


class ShardProcessor:
    """Applies records to one shard. It reads `database` and never writes it: the backend stores each `ShardCommit`.

    No method blocks, except on reads of `database`. A call in the wrong state raises `ShardStateError`.
    Other threads may only read `halt_reason` and call `get_totals`.
    """

    def __init__(
        self,
        shard_id: int,
        database: RocksDBStore,
        config: Config,
        encoder_factory: EncoderFactory,
    ) -> None:
        self.shard_id = shard_id
        self._context = ShardContext(shard_id, ShardStore(database, shard_id), config, encoder_factory)
        self._epoch_start: int | None = self._context.metadata.sequence + 1
        """The first `_seq` since the shard was opened, until a commit has recorded it."""
        self._commit_needed = False
        self._state = self._compute_state()

    @property
    def state(self) -> ShardState:
        return self._state

    @property
    def is_busy(self) -> bool:
        return self._state is ShardState.BUSY

    @property
    def holds_input(self) -> bool:
        """Whether the state has queued or deferred input, which may be from before an erasure."""
        return self._state is not ShardState.RUNNING or self._context.holds_deferred_rows()

    @property
    def halt_reason(self) -> str | None:
        return self._context.halt_reason

    @property
    def commit_needed(self) -> bool:
        return self._commit_needed

    @property
    def position(self) -> int:
        """The offset of the next record to read from the repartition topic."""
        return self._context.metadata.position

    @property
    def uncommitted_bytes(self) -> int:
        """An estimate of the memory that the next commit releases."""
        writes = self._context.store.write_buffer
        return writes.size_bytes + len(writes) * _ENTRY_OVERHEAD_BYTES + self._context.output.size_bytes

    def get_totals(self) -> ShardCounters:
        """Return a copy of the row and member counts."""
        return copy(self._context.metadata.totals)

    def open_cache_view(self, time: int) -> CacheView | None:
        """Return what the snapshot at `time` may match. None if its rows must be processed, or would be queued."""
        return open_cache_view(self._context, time) if self._state is ShardState.RUNNING else None

    def set_deadline(self, deadline: float) -> None:
        """End each step early once `time.monotonic()` exceeds `deadline`. The rest of its work becomes pending."""
        self._context.deadline = deadline

    def process(self, record: AnyShardRecord) -> None:
        """Apply `record` if the shard is RUNNING, and otherwise append it to the pending queue."""
        self.request_commit()
        if self._state is ShardState.RUNNING:
            dispatch_record(self._context, record)
            self._transition_to(self._compute_state())
        else:
            self._context.erase_input(record)
            self._context.pending_queue.append(record)

    def process_pending(self) -> None:
        """Run one bounded step of a large change or of a member scan, or apply one queued record. Requires BUSY."""
        self._require_state(ShardState.BUSY)
        self.request_commit()
        context = self._context
        if not resume_started_work(context):
            dispatch_record(context, context.pending_queue.pop_front())
            context.clear_resolved_halt()
        self._transition_to(self._compute_state())

    def advance_position(self, offset: int) -> None:
        """Record that all records before `offset` have been passed to `process`."""
        self.request_commit()
        self._context.metadata.position = offset

    def emit_statistics_if_due(self, now: int, *, closing: bool = False) -> None:
        """Emit the live stream's statistics if `outputs.interval` has elapsed at `now`, or if `closing`."""
        if self._context.jobs.emit_stream_statistics(now, closing=closing):
            self.request_commit()

    def take_output(self) -> OutputBuffer:
        """Remove and return the messages so far. The caller must include them in the next commit."""
        return self._context.output.take_buffer()

    def request_commit(self) -> None:
        """Set `commit_needed`, even if no state has changed."""
        self._require_state(ShardState.RUNNING, ShardState.BUSY, ShardState.HALTED)
        self._commit_needed = True

    def prepare_commit(self) -> ShardCommit:
        """Remove and return all effects since the last commit, and enter COMMITTING."""
        self._require_state(ShardState.RUNNING, ShardState.BUSY, ShardState.HALTED)
        self._transition_to(ShardState.COMMITTING)
        context, metadata = self._context, self._context.metadata
        control_records, counters = context.jobs.take_uncommitted()
        if self._epoch_start and metadata.sequence >= self._epoch_start:
            control_records |= start_epoch(self.shard_id, self._epoch_start)
            self._epoch_start = None
        context.save_metadata()
        self._commit_needed = False
        return ShardCommit(context.store.write_buffer.take_writes(), self.take_output(), control_records, counters)

    def post_commit(self) -> None:
        """Leave COMMITTING. Call it once the `ShardCommit` is durable and its writes are in `database`."""
        self._require_state(ShardState.COMMITTING)
        self._transition_to(self._compute_state())

    def _compute_state(self) -> ShardState:
        context = self._context
        if context.halt_reason:
            return ShardState.HALTED
        has_work = context.metadata.pending_change or context.metadata.scan or context.pending_queue
        return ShardState.BUSY if has_work else ShardState.RUNNING

    def _transition_to(self, state: ShardState) -> None:
        if state is not self._state and state not in _TRANSITIONS[self._state]:
            raise ShardStateError(f"Shard {self.shard_id} cannot change from {self._state.name} to {state.name}")
        self._state = state

    def _require_state(self, *allowed: ShardState) -> None:
        if self._state not in allowed:
            expected = " or ".join(state.name for state in allowed)
            raise ShardStateError(f"Shard {self.shard_id} is {self._state.name}, expected {expected}")
