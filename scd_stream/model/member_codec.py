"""Converts between a `MemberState` and its stored record, in which no value of the last row is repeated.

A stored state is *collapsed*: only its last row is a `Row`. The earlier ones are in `packed_rows`, each as a delta from
the next. Most in-order events need only the last row, so they neither decode nor encode the others. All other code
needs the *expanded* state. A format 1 record has no packed rows, so it needs no conversion.

While `packed_rows` is not empty:
- `older_rows` is empty, and the last packed row is a delta from `fold_state.rows[0]`, whose values must not change.
- The last `packed_fold_count` packed rows come from `fold_state.rows`, and the others from `older_rows`.
"""

from bisect import insort
from itertools import pairwise
from operator import attrgetter

from msgspec import Struct

from scd_stream.common.serde import build_unpacker, pack
from scd_stream.model.member_state import AuditValues, MemberState, Row
from scd_stream.model.observation import Values
from scd_stream.model.value_deltas import ValueDelta, apply_delta, compute_delta


class _PackedRow(Struct, array_like=True, omit_defaults=True, gc=False):
    surrogate_key: int
    start: int
    end: int | None
    delta: ValueDelta
    closing_schema_version: int = 0
    flags: int = 0
    audit: AuditValues | None = None


_unpack_state = build_unpacker(MemberState)
_unpack_row = build_unpacker(_PackedRow)


def pack_member_state(member_state: MemberState) -> bytes:
    """Return the stored record. It leaves `member_state` collapsed."""
    fold_state, log_values = member_state.fold_state, member_state.log_values
    if rows := fold_state.rows:
        if len(rows) > 1 or member_state.older_rows:
            _collapse_rows(member_state)
        if log_values == (fold_state.source_values or rows[-1].values):
            member_state.log_values = ()
    record = pack(member_state)
    member_state.log_values = log_values
    return record


def unpack_collapsed_state(record: bytes) -> MemberState:
    member_state = _unpack_state(record)
    fold_state = member_state.fold_state
    # If `log_values` was really empty, no entry has values yet, and any base for the next delta will do.
    if not member_state.log_values and fold_state.rows:
        member_state.log_values = fold_state.source_values or fold_state.rows[-1].values
    return member_state


def unpack_member_state(record: bytes) -> MemberState:
    member_state = unpack_collapsed_state(record)
    expand_rows(member_state)
    return member_state


def expand_rows(member_state: MemberState, base_values: Values = ()) -> None:
    """Decode the packed rows, if any. If `fold_state.rows[0]` has changed, pass its former values as `base_values`."""
    if not member_state.packed_rows:
        return
    fold_rows, older_rows = member_state.fold_state.rows, member_state.older_rows
    values = base_values or fold_rows[0].values
    for index, row in enumerate(map(_unpack_row, reversed(member_state.packed_rows))):
        values = apply_delta(row.delta, values)
        (fold_rows if index < member_state.packed_fold_count else older_rows).insert(
            0, Row(row.surrogate_key, row.start, row.end, values, row.flags, row.closing_schema_version, row.audit)
        )
    member_state.packed_rows, member_state.packed_fold_count = [], 0
    while len(fold_rows) > 2:
        insort(older_rows, fold_rows.pop(0), key=attrgetter("start"))


def _collapse_rows(member_state: MemberState) -> None:
    fold_rows, header = member_state.fold_state.rows, member_state.row_header
    if header and fold_rows[0].start < header.tail_start_time:
        return  # The row will be archived in a page, which `expand_rows` cannot write.
    for row, next_row in pairwise(member_state.older_rows + fold_rows):
        delta = compute_delta(row.values, next_row.values)
        packed = _PackedRow(
            row.surrogate_key, row.start, row.end, delta, row.closing_schema_version, row.flags, row.audit
        )
        member_state.packed_rows.append(pack(packed))
    member_state.older_rows = []
    member_state.packed_fold_count += len(fold_rows) - 1
    del fold_rows[:-1]
