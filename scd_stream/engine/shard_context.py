"""The parts of one shard that its record handlers share. Only `ShardProcessor` and the handlers hold a context."""

import math
import time
from typing import TYPE_CHECKING

import msgspec

from scd_stream.common.serde import pack
from scd_stream.config import Config, DimensionSchema
from scd_stream.engine.erasures import Erasures, InputEraser
from scd_stream.engine.job_tracker import JobTracker
from scd_stream.engine.key_search import KeySearch
from scd_stream.engine.member_cache import MemberCache
from scd_stream.engine.member_updater import MemberUpdater
from scd_stream.engine.output_collector import EncoderFactory, OutputCollector
from scd_stream.engine.pending_queue import PendingQueue
from scd_stream.engine.running_snapshots import RunningSnapshots
from scd_stream.engine.shard_metadata import read_metadata, read_schemas, read_table_events
from scd_stream.engine.snapshot_cache import SnapshotCache
from scd_stream.history.plan import ColumnPlans
from scd_stream.history.processor import HistoryProcessor
from scd_stream.history.table_events import TableEventIndex
from scd_stream.model.control_records import build_halt_key
from scd_stream.model.observation import Observation
from scd_stream.model.shard_records import AnyShardRecord, JoinRecord
from scd_stream.state.shard_store import ShardStore

if TYPE_CHECKING:
    from scd_stream.engine.joins.tables import ShardTables


class ShardContext:
    def __init__(
        self,
        shard_id: int,
        store: ShardStore,
        config: Config,
        encoder_factory: EncoderFactory,
    ) -> None:
        self.shard_id, self.store, self.config = shard_id, store, config
        self.metadata = read_metadata(store)
        self.output = self._create_output()
        self.jobs = self._create_job_tracker()
        self.pending_queue = PendingQueue(store.queue, self.metadata.queue)
        self.table_event_index = TableEventIndex(read_table_events(store))
        self.snapshots = RunningSnapshots(store, self.metadata, self.table_event_index)
        self.snapshot_cache = SnapshotCache(store, config)
        self.halt_reason: str | None = None
        self.deadline = math.inf
        """The `time.monotonic()` after which a handler ends its step, having processed at least one item."""
        self.encoder_factory = encoder_factory
        self.joined_tables: ShardTables
        """Set if the schema has joins."""
        self.table_contexts: dict[str, ShardContext] = {}
        """By name, the joined tables that have had a record."""
        self._schemas = tuple(read_schemas(store))
        self._updater = self._apply_latest_schema() if self._schemas else None

    @property
    def schema(self) -> DimensionSchema | None:
        """The latest schema version. None until the shard's first record, a `RegisterSchema`."""
        return self._schemas[-1] if self._schemas else None

    @property
    def updater(self) -> MemberUpdater:
        """The updater for the latest schema version."""
        assert self._updater is not None, f"shard {self.shard_id} received a record before its first schema"
        return self._updater

    def add_schema(self, schema: DimensionSchema) -> None:
        self._schemas += (schema,)
        self._updater = self._apply_latest_schema()

    def erase_input(self, record: AnyShardRecord) -> None:
        """Remove the values of erased members from `record`. Call it before any of its items is stored."""
        if not self.has_erasures:
            return
        if isinstance(record, JoinRecord):
            from scd_stream.engine.joins.erasure import erase_join_record

            erase_join_record(self, record)
        else:
            self.updater.input_eraser.erase_record(record)

    @property
    def has_erasures(self) -> bool:
        return bool(self._updater and self._updater.erasures)

    def holds_deferred_rows(self) -> bool:
        readers = self.joined_tables.readers if self.schema and self.schema.joins else ()
        return bool(self.metadata.deferrals) or any(read_metadata(reader.store).deferrals for reader in readers)

    def is_past_deadline(self) -> bool:
        return time.monotonic() > self.deadline

    def finish_step(self, job_id: str) -> None:
        """End a record or a step: buffer the modified members, and attribute the counts to `job_id`."""
        self.updater.members.save()
        if self.metadata.pending_change:
            self.metadata.pending_change.job_id = job_id
        self.jobs.add_counters(job_id, self.output.take_counters())

    def save_metadata(self) -> None:
        self.snapshots.save()
        self.metadata.counts, self.metadata.queue = self.jobs.to_counts(), self.pending_queue.bounds
        self.store.metadata.put(b"", pack(self.metadata))

    def halt(self, observation: Observation, column: str | None) -> None:
        """Halt the shard, because `observation` changes the type 0 column `column`."""
        self.halt_reason = self.metadata.halt_reason = (
            f"Shard {self.shard_id} of {self.config.name} is halted: the type 0 column {column} changes at "
            f"{observation.origin}:{observation.offset}. "
            f"Set columns.{column}.on_change to 'reject', 'report' or 'ignore', and start again."
        )
        self.jobs.write_control_record(build_halt_key(self.shard_id), msgspec.json.encode(self.halt_reason))

    def clear_resolved_halt(self) -> None:
        """Delete the stored halt if the retried record did not halt the shard again."""
        if self.metadata.halt_reason and not self.halt_reason:
            self.metadata.halt_reason = None
            self.jobs.write_control_record(build_halt_key(self.shard_id), None)

    def _create_output(self) -> OutputCollector:
        return OutputCollector(self.config, self.shard_id, self.metadata)

    def _create_job_tracker(self) -> JobTracker:
        return JobTracker(self.config, self.shard_id, self.metadata, self.output)

    def _create_input_eraser(self, erasures: Erasures) -> InputEraser:
        return InputEraser(KeySearch(self.config), erasures.find_erasers, erasures.is_any_erased)

    def _set_output_schema(self, schema: DimensionSchema) -> None:
        self.output.set_schema(schema, self.encoder_factory(schema))

    def _apply_latest_schema(self) -> MemberUpdater:
        self._set_output_schema(self._schemas[-1])
        plans, processor_type = ColumnPlans(list(self._schemas)), HistoryProcessor
        if self._schemas[-1].joins:
            from scd_stream.engine.joins.tables import attach_tables
            from scd_stream.history.joins.processor import JoinedHistoryProcessor

            self.joined_tables = attach_tables(plans, self._schemas, self.store, self.metadata)
            processor_type = JoinedHistoryProcessor
        processor = processor_type(plans, self.table_event_index, self.store.pages, self.metadata.totals)
        members = MemberCache(self.store, plans, processor.create_member_state, self.snapshot_cache)
        erasures = Erasures(self.store, plans)
        input_eraser = self._create_input_eraser(erasures)
        return MemberUpdater(
            self.config, self.store, self.metadata, processor, members, self.output, erasures, input_eraser
        )
