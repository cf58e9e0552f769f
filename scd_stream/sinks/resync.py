"""Makes a target table equal to a snapshot of the state, and guards the surrogate keys that the table already has."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import batched, chain
from threading import Event

from scd_stream.backends.change_reader import ChangeOffset, StateDivergedError
from scd_stream.config import DimensionSchema
from scd_stream.errors import GuardError, OutageError, ScdError
from scd_stream.history.row_size import batch_rows
from scd_stream.model.published_columns import get_column_types
from scd_stream.sinks.base import RowReplacement, Sink, SinkBatch, SinkCheckpoint, TableScan
from scd_stream.sinks.change_stream import ChangeStream
from scd_stream.sinks.comparison import RowComparison
from scd_stream.sinks.takeover import check_takeover, needs_takeover
from scd_stream.sinks.target_layout import CONVERSION_BATCH_ROWS

log = logging.getLogger(__name__)
_WRITE_BATCH_ROWS = 10_000
UNFINISHED_IMPORT_MESSAGE = (
    "target: an import is unfinished, so the dimension may lack rows of the table. "
    "Run `import` again if it was interrupted. With Kafka, `run` must then process its rows."
)


def resync_sink(sink: Sink, change_stream: ChangeStream, stop_event: Event, accept_divergence: bool = False) -> int:
    """Write the rows that differ from the state, atomically. Return the number of rows written or deleted."""
    row_count = 0

    def iter_batches(comparison: RowComparison) -> Iterator[SinkBatch]:
        nonlocal row_count
        row_count = 0
        for keys in batched(comparison.iter_keys_to_delete(), _WRITE_BATCH_ROWS, strict=False):
            row_count += len(keys)
            yield SinkBatch(deleted_keys=keys)
        for rows in batch_rows(comparison.iter_rows_to_write(), _WRITE_BATCH_ROWS, iter):
            row_count += len(rows)
            yield SinkBatch(rows=rows)

    def plan_replacement(scan: TableScan) -> RowReplacement:
        stack.close()  # Discard the comparison of an attempt that had a commit conflict.
        comparison = stack.enter_context(closing(RowComparison(sink.layout)))
        position = compare_with_state(scan, change_stream, comparison, stop_event)
        check_divergence(sink.name, scan.checkpoint, position, change_stream, comparison, accept_divergence)
        if not accept_divergence:
            check_takeover(sink.name, scan.checkpoint, change_stream, comparison)
        checkpoint = SinkCheckpoint(position, sink.layout.schema.version)
        return RowReplacement(_abort_on_stop(iter_batches(comparison), stop_event), checkpoint)

    with ExitStack() as stack:
        sink.replace_rows(plan_replacement)
    log.info("Synchronized %s with the state: %d rows written or deleted", sink.name, row_count)
    return row_count


def compare_with_state(
    scan: TableScan, change_stream: ChangeStream, comparison: RowComparison, stop_event: Event
) -> ChangeOffset:
    """Fill `comparison`, and return the state's position. The state is read second, so it is never the older one."""
    layout = comparison.layout
    table_batches = batch_rows(scan.rows, CONVERSION_BATCH_ROWS, iter)
    comparison.add_actual_rows(chain.from_iterable(_abort_on_stop(table_batches, stop_event)))
    with change_stream.open_state_snapshot() as snapshot:
        if snapshot.schema.version != layout.schema.version:
            raise OutageError(
                f"The dimension was migrated from schema version {layout.schema.version} to "
                f"{snapshot.schema.version} while it was being read. Try again."
            )
        for rows in _abort_on_stop(batch_rows(snapshot.rows, CONVERSION_BATCH_ROWS, dict.values), stop_event):
            comparison.add_expected_rows(layout.to_comparable_rows(rows))
        return snapshot.position


def needs_resync(schemas: list[DimensionSchema], applied_version: int) -> bool:
    """Return whether a column name has changed its type or meaning since schema version `applied_version`."""

    def describe_columns(schema: DimensionSchema) -> set[tuple[str, str, int | None]]:
        return {(name, type_, schema.column_indexes.get(name)) for name, type_ in get_column_types(schema).items()}

    applied_schemas = [schema for schema in schemas if schema.version <= applied_version]
    if not applied_schemas:
        return True
    used_names = {name for schema in applied_schemas for name in get_column_types(schema)}
    new_columns = describe_columns(schemas[-1]) - describe_columns(applied_schemas[-1])
    return any(name in used_names for name, _, _ in new_columns)


def check_divergence(
    table_name: str,
    checkpoint: SinkCheckpoint | None,
    state_position: ChangeOffset,
    change_stream: ChangeStream,
    comparison: RowComparison,
    accept_divergence: bool = False,
) -> bool:
    """Return whether the state has diverged from the table. Call it after `compare_with_state`.

    A divergence raises GuardError, unless `accept_divergence` is set and every surrogate key keeps its row.
    """
    if not checkpoint or checkpoint.position.identity != state_position.identity or not comparison.actual_row_count:
        return False
    divergence_check = change_stream.divergence_check
    try:
        divergence_check.require_position(checkpoint.position, state_position.sequences)
    except StateDivergedError as error:
        evidence = str(error)
    else:
        if divergence_check.can_check(checkpoint.position) or not comparison.count_reassigned_keys():
            return False
        evidence = "surrogate keys of the table identify other members in the state"
    if unmatched_count := comparison.count_unmatched_keys():
        first_step = "give the dimension a new name" if change_stream.is_live else "move state.dir and outputs.dir away"
        remedy = (
            f"{unmatched_count:,} of the table's {comparison.actual_row_count:,} surrogate keys are missing from the "
            f"state or identify another row there. To keep them, restore the newer state. If it is lost, {first_step}, "
            "`scd-stream import` the table, run `scd-stream verify --mend`, and replay the input that the table lacks."
        )
    elif accept_divergence:
        return True
    else:
        remedy = (
            "Every surrogate key still identifies the same row. Restore the newer state, or load the input that the "
            "state lacks and accept the state's values with `scd-stream verify --mend`."
        )
    raise GuardError(
        f"target: the dimension's state has diverged from what was applied to {table_name}, as after a restored "
        f"backup: {evidence}. The rows were not changed. {remedy}"
    )


def require_same_history(
    sink: Sink, checkpoint: SinkCheckpoint, change_stream: ChangeStream, stop_event: Event
) -> None:
    """Raise GuardError on divergence. Rows are compared only if the epochs of `checkpoint` are wrong or unknown."""
    with suppress(StateDivergedError):
        change_stream.divergence_check.require_stored_position(checkpoint.position)
        if change_stream.divergence_check.can_check(checkpoint.position):
            return
    sink.describe_table(change_stream.schemas)
    with sink.scan_rows() as scan, closing(RowComparison(sink.layout)) as comparison:
        position = compare_with_state(scan, change_stream, comparison, stop_event)
        check_divergence(sink.name, scan.checkpoint, position, change_stream, comparison)


def require_same_dimension(sink: Sink, checkpoint: SinkCheckpoint | None, identity: str) -> None:
    is_foreign = checkpoint and checkpoint.position.identity != identity and not needs_takeover(checkpoint, identity)
    if is_foreign and not sink.is_empty():
        raise GuardError(
            f"target: {sink.name} was written by another dimension, or by an earlier one of this name, so its "
            "surrogate keys may identify other rows. Use another table, or hand it over to this dimension with "
            "`scd-stream verify --mend`. That replaces its rows, unless you `import` them first."
        )


def require_adoptable(sink: Sink, change_stream: ChangeStream, stop_event: Event) -> None:
    """Refuse a table without a checkpoint if a resync would delete or reassign keys, which facts may reference."""
    description = sink.describe_table(change_stream.schemas)
    if sink.layout.names[0] in description.missing_columns:
        return  # `ensure_schema` reports the missing surrogate key column.
    with sink.scan_rows() as scan, closing(RowComparison(sink.layout)) as comparison:
        if scan.checkpoint:
            return  # Another `apply` process has just adopted the table.
        is_importing = change_stream.is_importing()
        compare_with_state(scan, change_stream, comparison, stop_event)
        if conflict_count := comparison.count_conflicting_keys():
            if is_importing:
                raise (OutageError if change_stream.is_live else GuardError)(UNFINISHED_IMPORT_MESSAGE)
            raise GuardError(
                f"target: {conflict_count:,} of the {comparison.actual_row_count:,} rows in {sink.name} have a "
                "surrogate key that the dimension lacks, or assigns to another member. To keep them, "
                "`scd-stream import` the table into a new dimension. To replace them, run `scd-stream verify --mend`."
            )


def _abort_on_stop[T](batches: Iterable[T], stop_event: Event) -> Iterator[T]:
    for batch in batches:
        if stop_event.is_set():
            raise ScdError("Stopped before the table was changed.")
        yield batch
