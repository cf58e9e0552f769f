"""A member's timeline: its stored rows, each with the observations that produced it."""

import json
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from msgspec import Struct

from scd_stream.common.timestamps import format_timestamp
from scd_stream.engine.state_reader import StateReader
from scd_stream.errors import ScdError
from scd_stream.history.member_history import MemberHistory, get_start_time
from scd_stream.history.plan import (
    ROLE_DROPPED,
    ROLE_FIXED,
    ROLE_PREVIOUS_VALUE,
    ROLE_VERSIONED,
    ColumnPlan,
    ColumnPlans,
)
from scd_stream.inspection.descriptions import KIND_NAMES, NO_OP_OUTCOMES, OUTCOME_DESCRIPTIONS, ROW_OPENING_OUTCOMES
from scd_stream.inspection.history_trace import ObservationEffect
from scd_stream.inspection.join_causes import trace_member
from scd_stream.inspection.key_parser import BusinessKey
from scd_stream.inspection.row_state import ROW_STATE_NOTES, get_row_state
from scd_stream.model import observation as kinds
from scd_stream.model.member_state import Row
from scd_stream.outputs.row_encoder import RowEncoder


class ColumnChange(Struct):
    column: str
    before: Any
    after: Any
    rule: str
    applied: bool
    """False if the row kept `before` although the observation contained `after`."""


class ObservationEntry(Struct):
    """One observation and its effect."""

    time: str
    kind: str
    origin: str
    offset: int | None
    position: kinds.LogPosition
    config: int
    outcome: str
    rule: str
    is_cause: bool
    columns: list[ColumnChange]
    moved_from: str | None
    """The observation's original time, if it took effect at a different time."""
    moved_because: str | None
    late: str | None = None
    """What the repair changed, if the event arrived after an observation with a later time."""
    join: str | None = None
    """The joined table that the observation is of. None for one of the source."""

    @property
    def location(self) -> str:
        return self.origin if self.offset is None else f"{self.origin}:{self.offset}"


class RowVersion(Struct):
    surrogate_key: int
    start: str
    end: str | None
    """The bounds before the table's conventions, such as `history.open_end`, are applied."""
    state: str
    note: str | None
    values: dict[str, Any]
    exported: dict[str, Any]
    observations: list[ObservationEntry]
    observations_left_out: int


class ErasureEntry(Struct):
    time: str
    columns: list[str]
    job: str


class Explanation(Struct):
    dimension: str
    business_key: dict[str, Any]
    shard: int
    row_count: int
    observation_count: int
    forgotten_until: str | None
    """`history.repair_window` has discarded the no-op events up to this time."""
    without_row: list[ObservationEntry]
    without_row_left_out: int
    rows: list[RowVersion]
    newer_rows_left_out: int
    erasure: ErasureEntry | None


class MemberNotFoundError(ScdError):
    def __init__(self, dimension: str, key: BusinessKey) -> None:
        super().__init__(
            f"{dimension} has no member with {format_values(key.values)}. "
            "Check that this is a business key. Its events may be unprocessed, or in the `invalid` output."
        )


class _EffectSelection:
    """The effects to show for one row: its cause, the latest `limit` changes and the latest `limit` no-ops."""

    def __init__(self, row: Row | None, limit: int | None) -> None:
        self.count = 0
        self._row, self._start = row, row.start if row else None
        self._cause: dict[int, ObservationEffect] = {}
        # Separate queues, so that a series of unchanged snapshots cannot evict the changes.
        self._no_ops: deque[tuple[int, ObservationEffect]] = deque(maxlen=limit)
        self._changes: deque[tuple[int, ObservationEffect]] = deque(maxlen=limit)

    def add_effect(self, effect: ObservationEffect) -> None:
        (self._no_ops if effect.outcome in NO_OP_OUTCOMES else self._changes).append((self.count, effect))
        if effect.outcome in ROW_OPENING_OUTCOMES and effect.row and effect.row.start == self._start:
            self._cause = {self.count: effect}
        self.count += 1

    def build_entries(self, plans: ColumnPlans) -> list[ObservationEntry]:
        selected = dict(self._no_ops) | dict(self._changes) | self._cause
        return [_build_entry(selected[index], index in self._cause, self._row, plans) for index in sorted(selected)]


def format_literal(value: Any) -> str:
    """Format `value` as JSON, which distinguishes null from "null" and makes whitespace visible."""
    return json.dumps(value, ensure_ascii=False)


def format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {format_literal(value)}" for name, value in values.items())


def iter_rows_in_order(member: MemberHistory) -> Iterator[Row]:
    """Yield the rows by start, and an empty row before the row that starts at its time."""
    for _, rows_at_start in groupby(member.iter_rows(), get_start_time):
        yield from sorted(rows_at_start, key=lambda row: row.start != row.end)


def explain_member(
    dimension: str,
    state_reader: StateReader,
    key: BusinessKey,
    limit: int | None,
    *,
    skip_count: int = 0,
    row_limit: int | None = None,
) -> Explanation:
    """Explain the latest rows before the newest `skip_count`. Raises MemberNotFoundError.

    `limit` applies to each row's observations and, without `row_limit`, to the rows. None means all.
    """
    member = state_reader.get_member(key.encoded)
    if member is None:
        raise MemberNotFoundError(dimension, key)
    row_count = sum(1 for _ in member.iter_rows())
    first_start = next((row.start for row in member.iter_rows()), kinds.MAX_TIME)
    stop = max(row_count - skip_count, 0)
    first = max(stop - (row_limit or limit or stop), 0)
    # The start of the next row separates its observations from those of the last selected row.
    rows = list(islice(iter_rows_in_order(member), first, stop + 1))
    starts, rows = [row.start for row in rows], rows[: stop - first]
    selections = [_EffectSelection(row, limit) for row in rows]
    rowless_selection, observation_count = _EffectSelection(None, limit), 0
    for effect in trace_member(state_reader, member):
        observation_count += 1
        if effect.row is None or effect.row.start < first_start:
            rowless_selection.add_effect(effect)
        elif 0 < (index := bisect_right(starts, effect.row.start)) <= len(rows):
            selections[index - 1].add_effect(effect)
    encoder = RowEncoder(state_reader.schema, json_as_text=True)
    without_row = rowless_selection.build_entries(state_reader.plans)
    compacted_until = member.state.compacted_until
    return Explanation(
        dimension=dimension,
        business_key=key.values,
        shard=key.shard,
        row_count=row_count,
        observation_count=observation_count,
        forgotten_until=None if compacted_until == kinds.MIN_TIME else format_timestamp(compacted_until),
        without_row=without_row,
        without_row_left_out=rowless_selection.count - len(without_row),
        rows=[
            _build_row_version(row, selection, encoder, state_reader.plans)
            for row, selection in zip(rows, selections, strict=True)
        ],
        newer_rows_left_out=row_count - stop,
        erasure=_describe_erasure(state_reader, key),
    )


def _describe_erasure(state_reader: StateReader, key: BusinessKey) -> ErasureEntry | None:
    if (eraser := state_reader.find_erasers([key.encoded]).get(key.encoded)) is None:
        return None
    columns = [schema_column.name for schema_column, _ in eraser.list_replacements() if not schema_column.dropped]
    return ErasureEntry(format_timestamp(eraser.erasure.time), columns, eraser.erasure.job_id)


def _build_row_version(row: Row, selection: _EffectSelection, encoder: RowEncoder, plans: ColumnPlans) -> RowVersion:
    entries = selection.build_entries(plans)
    state = get_row_state(row)
    return RowVersion(
        surrogate_key=row.surrogate_key,
        start=format_timestamp(row.start),
        end=None if row.end is None else format_timestamp(row.end),
        state=state,
        note=ROW_STATE_NOTES.get(state),
        values={name: row.values[column_index] for name, column_index in plans.latest.schema.column_indexes.items()},
        exported=encoder.to_dict(row),
        observations=entries,
        observations_left_out=selection.count - len(entries),
    )


def _build_entry(effect: ObservationEffect, is_cause: bool, row: Row | None, plans: ColumnPlans) -> ObservationEntry:
    observation = effect.observation
    original_time = move_reason = None
    if observation.kind in kinds.LOG_KINDS and observation.original_time != observation.time:
        original_time, move_reason = observation.original_time, "log order takes precedence over the source's timestamp"
    elif observation.clock_shift and observation.is_moved:
        original_time, move_reason = (
            observation.original_time,
            "its sequence puts it in the second occurrence of a repeated local time",
        )
    elif observation.kind == kinds.SNAPSHOT_ROW and effect.time != observation.time:
        original_time, move_reason = observation.time, "the snapshot row's source.time is the time of its change"
    return ObservationEntry(
        time=format_timestamp(effect.time),
        kind=KIND_NAMES[observation.kind],
        origin=observation.origin,
        offset=None if observation.kind in kinds.TABLE_EVENT_KINDS and not observation.offset else observation.offset,
        position=observation.position,
        config=observation.schema_version,
        outcome=effect.outcome,
        rule=OUTCOME_DESCRIPTIONS[effect.outcome],
        is_cause=is_cause,
        columns=_list_column_changes(effect, plans.latest if effect.join else plans[observation.schema_version]),
        moved_from=None if original_time is None else format_timestamp(original_time),
        moved_because=move_reason,
        late=_describe_repair(effect, row if is_cause else None) if observation.is_late else None,
        join=effect.join,
    )


def _describe_repair(effect: ObservationEffect, opened_row: Row | None) -> str:
    if effect.outcome in NO_OP_OUTCOMES:
        return "It changes no row."
    if opened_row is None:
        return f"It corrected the history from {format_timestamp(effect.time)} on."
    end = "now" if opened_row.end is None else format_timestamp(opened_row.end)
    start = format_timestamp(opened_row.start)
    return f"It corrected the history from {start} to {end}, now the surrogate key {opened_row.surrogate_key}."


def _list_column_changes(effect: ObservationEffect, plan: ColumnPlan) -> list[ColumnChange]:
    observation, changes = effect.observation, []
    for name, index in plan.schema.column_indexes.items() if effect.before and effect.after else ():
        before, after = effect.before[index], effect.after[index]
        is_present = (
            observation.values
            and observation.kind != kinds.FACT
            and not observation.unchanged_mask >> index & 1
            and not (effect.join or plan.schema.columns[index].column.join)
        )
        is_source_column = plan.roles[index] not in (ROLE_PREVIOUS_VALUE, ROLE_DROPPED)
        if before != after:
            changes.append(ColumnChange(name, before, after, _describe_applied_change(effect, plan, index), True))
        elif is_present and is_source_column and observation.values[index] != after:
            rule = _describe_ignored_change(effect, plan, index)
            changes.append(ColumnChange(name, after, observation.values[index], rule, False))
    return changes


def _describe_applied_change(effect: ObservationEffect, plan: ColumnPlan, column_index: int) -> str:
    role = plan.roles[column_index]
    if effect.outcome in ("filled", "imported"):
        return effect.outcome
    if role == ROLE_VERSIONED:
        return "first value of an added column" if effect.outcome == "overwritten" else "type 2"
    if role == ROLE_FIXED:
        return "type 0, first value"
    return f"type {role}, {'all versions' if plan.all_versions_mask >> column_index & 1 else 'current row'}"


def _describe_ignored_change(effect: ObservationEffect, plan: ColumnPlan, column_index: int) -> str:
    if effect.outcome in ("superseded", "silenced"):
        return effect.outcome
    is_same = plan.roles[column_index] != ROLE_FIXED or plan.are_equal(
        column_index, effect.after[column_index], effect.observation.values[column_index]
    )
    return "counts as the same" if is_same else "type 0"
