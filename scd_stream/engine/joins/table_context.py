"""Runs a joined table through the ordinary record handlers, as a dimension that publishes nothing.

Every shard processes a broadcast table's whole input, so only shard 0 counts it and reports its invalid part.
"""

from collections.abc import Iterable, Sequence

from scd_stream.config import DimensionSchema
from scd_stream.engine.erasures import Erasures, InputEraser, build_table_eraser
from scd_stream.engine.job_tracker import JobTracker
from scd_stream.engine.joins.tables import get_table_root
from scd_stream.engine.key_search import KeySearch
from scd_stream.engine.output_collector import OutputCollector
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.comparison import build_key_encoder
from scd_stream.history.eraser import Eraser
from scd_stream.model.counters import ProcessingCounters
from scd_stream.model.member_state import RowChange
from scd_stream.model.observation import MAX_TIME, InvalidInput
from scd_stream.model.shard_metadata import DeferralState
from scd_stream.model.shard_records import JobPhase


class TableOutput(OutputCollector):
    """Collects the earliest time from which each key has changed, instead of messages."""

    def __init__(self, table: TableContext) -> None:
        super().__init__(table.config, table.shard_id, table.metadata)
        self._table, self.emits_unchanged = table, False
        self.changed_keys: dict[bytes, int] = {}

    def set_table_schema(self, schema: DimensionSchema) -> None:
        self._encode_key = build_key_encoder(schema)

    def emit_changes(self, changes: Sequence[RowChange]) -> str:
        self.add_changed_key(self._encode_key(changes[0].row.values), min(map(_get_change_time, changes)))
        return "joined"

    def add_changed_key(self, key: bytes, time: int) -> None:
        self.changed_keys[key] = min(time, self.changed_keys.get(key, MAX_TIME))

    def emit_invalid(self, invalid: InvalidInput, input_kind: str) -> None:
        if self._table.is_reporting:
            invalid.business_key = invalid.business_key if self._table.is_child else None  # It must name a member.
            self._table.dimension.output.emit_invalid(invalid, f"{input_kind}:{self._table.name}")


class TableJobTracker(JobTracker):
    """Keeps the table's own input counts, which a snapshot checks. The dimension's tracker reports the job."""

    def __init__(self, table: TableContext) -> None:
        super().__init__(table.config, table.shard_id, table.metadata, table.output)
        self._table = table

    def add_counters(self, job_id: str, counters: ProcessingCounters) -> None:
        dimension = self._table.dimension
        if job_id:
            self._get_counters(job_id).add(counters)
        if self._table.is_reporting:
            dimension.output.counters.add(counters)
        dimension.finish_step(job_id)

    def send_response(
        self, job_id: str, phase: JobPhase, *, is_complete: bool = True, deferral: DeferralState | None = None
    ) -> None:
        deferral = self._metadata.deferrals.get(job_id) if self._table.is_reporting else None
        self._table.dimension.jobs.send_response(job_id, phase, is_complete=is_complete, deferral=deferral)
        if phase == "ended":
            self._counters.pop(job_id, None)


class TableContext(ShardContext):
    output: TableOutput

    def __init__(self, dimension: ShardContext, name: str) -> None:
        schema = dimension.schema
        assert schema
        self.dimension, self.name, self.number = dimension, name, list(schema.joins).index(name)
        self.is_child = schema.joins[name].is_child
        self.is_reporting = self.is_child or dimension.shard_id == 0
        store = dimension.store.open_nested_store(get_table_root(schema, name))
        super().__init__(dimension.shard_id, store, dimension.config, dimension.encoder_factory)

    def is_past_deadline(self) -> bool:
        return self.dimension.is_past_deadline()

    @property
    def has_erasures(self) -> bool:
        return self.is_child and self.dimension.has_erasures

    def find_erasers(self, business_keys: Iterable[bytes]) -> dict[bytes, Eraser]:
        """A child table has no erasures of its own. It follows those of the members."""
        if not self.has_erasures:
            return {}
        updater = self.dimension.updater
        join, factory = updater.plans.latest.schema.joins[self.name], self.updater.erasures.factory
        erasers = updater.erasures.find_erasers(business_keys)
        return {key: build_table_eraser(eraser, join, factory) for key, eraser in erasers.items()}

    def _create_input_eraser(self, erasures: Erasures) -> InputEraser:
        def is_any_erased(business_keys: list[bytes]) -> bool:
            return self.has_erasures and self.dimension.updater.erasures.is_any_erased(business_keys)

        return InputEraser(KeySearch(self.config, self.name), self.find_erasers, is_any_erased)

    def _create_output(self) -> TableOutput:
        return TableOutput(self)

    def _create_job_tracker(self) -> JobTracker:
        return TableJobTracker(self)

    def _set_output_schema(self, schema: DimensionSchema) -> None:
        self.output.set_table_schema(schema)


def open_table(dimension: ShardContext, name: str) -> TableContext:
    if not isinstance(table := dimension.table_contexts.get(name), TableContext):
        table = dimension.table_contexts[name] = TableContext(dimension, name)
    return table


def _get_change_time(change: RowChange) -> int:
    """Return a time before which the row's version is as it was."""
    row, previous = change.row, change.previous_row
    if change.output in ("expired_scd2", "deleted") and not change.changed_mask and row.end is not None:
        return row.end
    if previous and (previous.start, previous.values) == (row.start, row.values):
        return min((end for end in (previous.end, row.end) if end is not None), default=row.start)
    return min(row.start, (previous or row).start)
