"""The map step for a joined table, in which several source rows can have the same join key.

A customer's work address has the key of the home address. So a delete, or a row that fails the filter, carries the
row's values, from which `history/handover.py` decides whether it is the row that now has the key.
"""

from collections.abc import Callable

from msgspec.structs import replace

from scd_stream.common.serde import digest_values
from scd_stream.config import DimensionSchema
from scd_stream.config.expressions import list_column_fields, list_input_fields
from scd_stream.model.observation import (
    DELETE_KINDS,
    FULL_BEFORE,
    LEAVES_KEY,
    MAY_BE_OTHER_ROW,
    SNAPSHOT_READ,
    TAKES_KEY,
    TRUNCATE,
    UPSERT,
    Observation,
)
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.base import ChangeEvent
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.sources.transforms import RowConditions
from scd_stream.sources.type_defaults import is_type_default

Mapped = Observation | tuple[Observation, ...]
EventMapper = Callable[[ChangeEvent, str, int], Mapped]
_DEFAULT_IDENTITIES = (None, "", "0")


def wrap_event_mapper(
    schema: DimensionSchema, rows: RowMapper, conditions: RowConditions, map_event: EventMapper
) -> EventMapper:
    """For a joined table, the result maps an event that cannot affect the join to an empty tuple."""
    return _JoinedRowMapper(schema, rows, conditions, map_event).map_event if schema.joined_table else map_event


class _JoinedRowMapper:
    def __init__(
        self, schema: DimensionSchema, rows: RowMapper, conditions: RowConditions, map_event: EventMapper
    ) -> None:
        assert schema.joined_table
        self._table, self._rows, self._conditions, self._map_event = schema.joined_table, rows, conditions, map_event
        self._column_count = len(schema.columns)
        self._identity_fields = set(list_column_fields(schema.columns[0].column))
        self._filter_fields = list(list_input_fields(schema.source.filter)) if schema.source.filter else []

    def map_event(self, event: ChangeEvent, origin: str, offset: int) -> Mapped:
        try:
            mapped = self._map_event(event, origin, offset)
        except DecodeError as error:
            if error.reason != "null_key":
                raise
            # A null key matches nothing, so an update to it only removes the row from its previous key.
            if not (event.has_before_key and self._rows.try_extract_business_key(event.before)):
                return ()
            event = replace(event, operation="delete", after=(), flags=event.flags | LEAVES_KEY)
            mapped = self._map_event(event, origin, offset)
        observations = list(mapped) if isinstance(mapped, tuple) else [mapped]
        if event.operation == "read" and observations[-1].kind == UPSERT:
            observations[-1].flags |= SNAPSHOT_READ
        if self._table.has_unique_key or observations[-1].kind == TRUNCATE:
            return mapped
        was_joined = self._is_joined(event.before) if event.has_before_values else None
        if event.operation == "soft_delete" and (len(observations) > 1 or event.flags & TAKES_KEY):
            observations.pop()  # The row never had its new key.
        for observation in observations:
            if observation.kind in DELETE_KINDS:
                self._describe_departure(observation, event, was_joined)
            elif was_joined is False:
                observation.flags |= TAKES_KEY
        return observations[0] if len(observations) == 1 else tuple(observations)

    def _describe_departure(self, delete: Observation, event: ChangeEvent, was_joined: bool | None) -> None:
        cells = event.before if event.has_before_values or not event.after else event.after
        delete.values, delete.unchanged_mask, is_valid = self._map_readable_values(cells, delete.time)
        delete.flags |= LEAVES_KEY
        if was_joined:
            if not delete.unchanged_mask:
                delete.before, delete.flags = digest_values(delete.values), delete.flags | FULL_BEFORE
        elif was_joined is False:
            # It is stored although it removes nothing, so that its tombstone is recognized.
            delete.values, delete.unchanged_mask = (None,) * self._column_count, (1 << self._column_count) - 1
            delete.flags |= MAY_BE_OTHER_ROW
        elif not event.after:
            # The source fills a field that it did not log with a default. It logs every field of the message key.
            is_identity_logged = event.key and event.key.fields.keys() >= self._identity_fields
            if delete.values[0] in _DEFAULT_IDENTITIES and not is_identity_logged:
                delete.values = (None, *delete.values[1:])
            if self._table.is_child and self._logged_fields_fail_filter(event):
                self._mark_other_row(delete)
        elif self._table.is_child and self._conditions.fails_filter(cells):
            delete.flags |= MAY_BE_OTHER_ROW
            if not is_valid:  # The joined row's values are valid, so these differ.
                self._mark_other_row(delete)

    def _mark_other_row(self, delete: Observation) -> None:
        """Leave no value to compare, so that `delete` removes the joined row only if their identities are equal."""
        delete.unchanged_mask |= (1 << self._column_count) - 2
        delete.flags |= MAY_BE_OTHER_ROW

    def _logged_fields_fail_filter(self, event: ChangeEvent) -> bool:
        """Whether a partial `before` image has real values in all fields of the filter, and fails it.

        A field outside the message key may hold its column's default.
        """
        if not (event.before and self._filter_fields):
            return False
        if event.key and not event.key.fields.keys() >= set(self._filter_fields):
            return False
        cells = self._rows.layout.build_getter(self._filter_fields)(event.before)
        if any(cell is MISSING or cell is UNCHANGED or is_type_default(cell) for cell in cells):
            return False
        return self._conditions.fails_filter(event.before)

    def _is_joined(self, cells: Cells) -> bool | None:
        """Return None if the row image lacks a field that decides it."""
        try:
            return not self._conditions.is_absent(cells)
        except DecodeError:
            return None

    def _map_readable_values(self, cells: Cells, time: int) -> tuple[tuple[object, ...], int, bool]:
        """Return the values, a mask of the unreadable ones, and whether all are valid, which they need not be."""
        values, unreadable_mask, is_valid = [None] * self._column_count, 0, True
        for column_index, map_cell in self._rows.cell_mappers.items():
            try:
                value = map_cell(cells, time) if cells else UNCHANGED
            except DecodeError:
                value, is_valid = UNCHANGED, False
            if value is UNCHANGED:
                unreadable_mask |= 1 << column_index
            else:
                values[column_index] = value
        return tuple(values), unreadable_mask, is_valid
