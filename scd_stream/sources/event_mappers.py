"""The map step: from a `ChangeEvent` to observations, with their business key, values, time and position."""

from functools import lru_cache

from msgspec.structs import replace

from scd_stream.common.serde import digest_values
from scd_stream.config import DimensionSchema
from scd_stream.history.equivalence import encode_mask
from scd_stream.model.observation import (
    DELETE,
    FULL_BEFORE,
    LEAVES_KEY,
    LOG_DELETE,
    LOG_READ,
    LOG_UPSERT,
    MAX_TIME,
    MAY_REPEAT,
    MIN_TIME,
    POSITIONED,
    TAKES_KEY,
    TRUNCATE,
    UPSERT,
    Observation,
)
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.base import APPROXIMATE_TYPES, ROW_OPERATIONS, ChangeEvent
from scd_stream.sources.cells import Cells
from scd_stream.sources.message_keys import KeyReader
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.sources.timestamp_extractor import TimestampExtractor


class FlatEventMapper:
    """Maps the shapes `flat_row` and, with `is_change`, `flat_change`. `keys` is needed only for a `delete`."""

    def __init__(
        self,
        schema: DimensionSchema,
        row_mapper: RowMapper,
        timestamps: TimestampExtractor,
        keys: KeyReader | None = None,
        *,
        is_change: bool = False,
    ) -> None:
        self._rows, self._timestamps, self._keys = row_mapper, timestamps, keys
        self._version, self._is_change = schema.version, is_change

    def map_event(self, event: ChangeEvent, origin: str, offset: int) -> Observation:
        rows, timestamps, operation = self._rows, self._timestamps, event.operation
        cells, business_key, has_values = event.after, None, operation in ROW_OPERATIONS
        if operation == "delete" and self._keys:
            cells, business_key = event.before, self._keys.extract_deleted_key(event, rows)
        # Without `source.time`, the order of the log outranks the time.
        is_log_ordered = event.event_time is not None and not timestamps.field
        try:
            time = self._resolve_time(event, cells)
            position = event.position if is_log_ordered else None
            if operation == "truncate":
                position = timestamps.extract_position(cells, None, required=False)
                return Observation(b"", TRUNCATE, time, (), position, origin, offset, self._version)
            if timestamps.sequence_field:
                position = timestamps.extract_position(cells, position, required=has_values)
            if has_values:
                values, unchanged_mask = rows.map_row(cells, time, event.is_typed)
                kind = (LOG_READ if operation == "read" else LOG_UPSERT) if is_log_ordered else UPSERT
                business_key = rows.encode_business_key(values)
                observation = Observation(
                    business_key, kind, time, values, position, origin, offset, self._version, unchanged_mask
                )
                observation.ambiguous = rows.ambiguous
            else:
                business_key = business_key or rows.extract_business_key(cells)
                kind = LOG_DELETE if is_log_ordered else DELETE
                observation = Observation(business_key, kind, time, (), position, origin, offset, self._version)
                observation.before = _digest_before(rows, event, time)
            observation.flags = event.flags if has_values else event.flags & ~TAKES_KEY
            if event.commit_time:
                observation.commit_time, observation.log_position = min(event.commit_time, MAX_TIME), event.position
            if timestamps.has_zone and position is not None and timestamps.field:
                observation.clock_shift = timestamps.get_clock_shift(cells, time)
            return observation
        except DecodeError as error:
            error.business_key = rows.try_extract_business_key(cells)
            raise

    def _resolve_time(self, event: ChangeEvent, cells: Cells) -> int:
        timestamps, event_time = self._timestamps, event.event_time
        if timestamps.field:
            is_delete = event.operation in ("delete", "soft_delete")
            if self._is_change and event.operation == "delete" and event_time is not None:
                # The field holds the time of the row's last change, or a default.
                return max(timestamps.validate_time(event_time), timestamps.try_extract_event_time(cells) or event_time)
            if (row_time := timestamps.extract_event_time(cells)) is not None:
                return row_time
            if not (is_delete or self._is_change):
                return timestamps.get_default_time()
        return timestamps.get_default_time() if event_time is None else timestamps.validate_time(event_time)


class LogEventMapper:
    """Maps the shape `log_entry`."""

    def __init__(
        self, schema: DimensionSchema, row_mapper: RowMapper, timestamps: TimestampExtractor, keys: KeyReader
    ) -> None:
        self._rows, self._timestamps, self._keys, self._version = row_mapper, timestamps, keys, schema.version
        self._delete_kind = DELETE if timestamps.field else LOG_DELETE
        self._get_ambiguous = lru_cache(maxsize=1024)(self._compute_ambiguous)

    def map_event(self, event: ChangeEvent, origin: str, offset: int) -> Observation | tuple[Observation, ...]:
        """Return a delete and an upsert for an update of the business key, and otherwise one observation."""
        rows, timestamps, operation, cells = self._rows, self._timestamps, event.operation, event.after
        if not cells:
            return (self._map_delete if operation == "delete" else self._map_truncate)(event, origin, offset)
        try:
            if timestamps.field:
                kind, position = UPSERT, timestamps.extract_position(cells, event.position)
                row_time = timestamps.extract_event_time(cells)
            else:
                kind, position, row_time = LOG_READ if operation == "read" else LOG_UPSERT, event.position, None
            time = timestamps.resolve_time(event.event_time) if row_time is None else row_time
            if operation == "soft_delete":
                business_key, flags = rows.extract_business_key(cells), event.flags & ~TAKES_KEY
                observation = Observation(
                    business_key, self._delete_kind, time, (), position, origin, offset, self._version
                )
            else:
                values, unchanged_mask = rows.map_row(cells, time, event.is_typed)
                business_key, flags = rows.encode_business_key(values), event.flags
                observation = Observation(
                    business_key, kind, time, values, position, origin, offset, self._version, unchanged_mask
                )
        except DecodeError as error:
            error.business_key = rows.try_extract_business_key(cells)
            raise
        observation.flags = flags
        cell_mask = event.approximate_cell_mask
        observation.ambiguous = self._get_ambiguous(cell_mask) if cell_mask else rows.ambiguous
        if row_time is not None and timestamps.has_zone and position is not None:
            observation.clock_shift = timestamps.get_clock_shift(cells, time)
        if event.commit_time is not None or event.refined_position is not None:
            self._apply_commit_details(observation, event, is_dated_by_log=row_time is None)
        old_key = rows.try_extract_business_key(event.before) if event.has_before_key else None
        if old_key is not None and old_key != business_key:
            return self._split_key_change(observation, event, old_key)
        if flags & MAY_REPEAT or event.fingerprint is not None:
            observation.fingerprint, observation.before = (
                event.fingerprint,
                _digest_before(self._rows, event, observation.time),
            )
        return observation

    def _split_key_change(self, upsert: Observation, event: ChangeEvent, old_key: bytes) -> tuple[Observation, ...]:
        upsert.fingerprint = event.fingerprint
        delete = replace(
            upsert, business_key=old_key, kind=self._delete_kind, values=(), unchanged_mask=0, ambiguous=b""
        )
        delete.before = _digest_before(self._rows, event, upsert.time)
        delete.flags |= LEAVES_KEY if delete.before is None else LEAVES_KEY | FULL_BEFORE
        if upsert.values:  # A soft delete does not take the new key.
            upsert.flags |= TAKES_KEY
        return delete, upsert

    def _map_delete(self, event: ChangeEvent, origin: str, offset: int) -> Observation:
        timestamps, business_key = self._timestamps, self._keys.extract_deleted_key(event, self._rows)
        time, position = timestamps.resolve_time(event.event_time), event.position
        if timestamps.field:
            # The field dates the row's last change. The delete must only not sort before that change.
            cells = event.before or self._rows.layout.extract_cells({})
            time = max(time, timestamps.try_extract_event_time(cells) or time)
            position = timestamps.extract_position(cells, position, required=False)
        delete = Observation(business_key, self._delete_kind, time, (), position, origin, offset, self._version)
        delete.before, delete.fingerprint = _digest_before(self._rows, event, time), event.fingerprint
        delete.flags = event.flags & ~FULL_BEFORE if delete.before is None else event.flags
        self._apply_commit_details(delete, event, is_dated_by_log=True)
        return delete

    def _map_truncate(self, event: ChangeEvent, origin: str, offset: int) -> Observation:
        timestamps = self._timestamps
        position = timestamps.extract_position(None, event.position) if timestamps.field else event.position
        time = timestamps.resolve_time(event.event_time)
        return Observation(b"", TRUNCATE, time, (), position, origin, offset, self._version)

    def _apply_commit_details(self, observation: Observation, event: ChangeEvent, *, is_dated_by_log: bool) -> None:
        """Apply `commit_time` and `refined_position`, and keep the format 1 time and position in `legacy`."""
        timestamps, legacy = self._timestamps, (observation.time, observation.position)
        position = event.position if event.refined_position is None else event.refined_position
        if timestamps.field:
            observation.commit_time = min(max(event.commit_time or observation.time, MIN_TIME), MAX_TIME)
        if timestamps.field and timestamps.sequence_field:
            observation.log_position = position
        else:
            observation.position = position
        if is_dated_by_log and event.commit_time and event.commit_time > observation.time:
            observation.time = timestamps.validate_time(event.commit_time)
        if legacy != (observation.time, observation.position) and observation.flags & POSITIONED:
            observation.legacy = legacy

    def _compute_ambiguous(self, cell_mask: int) -> bytes:
        cells = self._rows.layout.list_column_cells(*APPROXIMATE_TYPES)
        column_bits = {1 << column_index for column_index, cell_index in cells if cell_mask >> cell_index & 1}
        return encode_mask(self._rows.ambiguous_mask | sum(column_bits))


def _digest_before(rows: RowMapper, event: ChangeEvent, time: int) -> int | None:
    if not event.has_before_values:
        return None
    try:
        values, unchanged_mask = rows.map_row(event.before, time)
    except DecodeError:
        return None
    return None if unchanged_mask else digest_values(values)
