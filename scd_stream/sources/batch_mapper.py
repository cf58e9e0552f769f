"""The parse and map steps for a run of ordinary upserts, one column at a time.

Most of the cost of decoding one message is in the calls between the steps. A run pays for them once. If any message
needs more than a conversion of its cells, the whole run is declined, and its messages are decoded one by one.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from msgspec import Struct

from scd_stream.model.observation import LOG_READ, LOG_UPSERT, LogPosition, Observation
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.cells import Cells
from scd_stream.sources.row_mapper import RowMapper
from scd_stream.sources.timestamp_extractor import TimestampExtractor


class UpsertBatch(NamedTuple):
    """The fields of `ChangeEvent`s that are typed, and whose other fields have their defaults."""

    operation: Literal["upsert", "read"]
    rows: list[Cells]
    event_times: list[int]
    positions: list[LogPosition]
    flags: list[int]


class BatchParser(Protocol):
    """Its results must equal those of its `EventParser`, whose state it shares."""

    def parse_documents(self, payloads: Iterable[bytes]) -> list[Any]:
        """Deserialize each payload. The result is None unless it is an upsert of the expected shape and types."""

    def parse_batch(self, documents: Sequence[Any], origin: str) -> UpsertBatch | None:
        """Return None to decline the consecutive `documents`. It changes no state."""

    def commit_batch(self, batch: UpsertBatch, origin: str) -> None:
        """Record that `batch` was accepted."""


@runtime_checkable
class BatchingParser(Protocol):
    """An `EventParser` of the shape `log_entry` that can also parse runs."""

    def build_batch_parser(self, row_struct: type[Struct]) -> BatchParser: ...


class BatchMapper:
    """Gives the results of `LogEventMapper` for a source without `source.time` or transforms."""

    def __init__(self, parser: BatchParser, rows: RowMapper, timestamps: TimestampExtractor, schema_version: int):
        self.parser, self._rows, self._timestamps, self._schema_version = parser, rows, timestamps, schema_version

    def map_documents(self, documents: Sequence[Any], origin: str, offsets: Iterable[int]) -> list[Observation] | None:
        """Return an observation for each of `documents`, or None to decline them."""
        rows, batch = self._rows, self.parser.parse_batch(documents, origin)
        if batch is None or (values := rows.map_typed_rows(batch.rows)) is None:
            return None
        try:
            self._timestamps.validate_time(min(batch.event_times))
            self._timestamps.validate_time(max(batch.event_times))
            business_keys = list(map(rows.encode_business_key, values))
        except DecodeError:
            return None
        self.parser.commit_batch(batch, origin)
        observations = map(
            Observation,
            business_keys,
            repeat(LOG_READ if batch.operation == "read" else LOG_UPSERT),
            batch.event_times,
            values,
            batch.positions,
            repeat(origin),
            offsets,
            repeat(self._schema_version),
            *map(repeat, (0, None, None, None)),  # From `unchanged_mask` to `detail`.
            repeat(rows.ambiguous),
            batch.flags,
            strict=False,
        )
        return list(observations)
