"""Parses a run of Debezium's inserts and updates, or of its snapshot reads, one field at a time."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from msgspec.structs import astuple

from scd_stream.model.observation import POSITIONED, TAKES_KEY
from scd_stream.sources.batch_mapper import UpsertBatch
from scd_stream.sources.cells import RowLayout
from scd_stream.sources.debezium.log_positions import RepeatDetector, SourceInfo
from scd_stream.sources.debezium.placeholders import BASE64_MARKER, TEXT_MARKER, is_unavailable
from scd_stream.values.json import JSON_ERRORS

_FLAGS_BY_OP = {"c": POSITIONED | TAKES_KEY, "u": POSITIONED}


class EnvelopeBatchParser:
    """`parse_upsert` returns an `EnvelopeHeader` with `after`, and a `before` that starts with the business key."""

    def __init__(
        self, layout: RowLayout, parse_upsert: Callable[[bytes], Any], repeats: RepeatDetector, has_inexact_cells: bool
    ) -> None:
        self._parse_upsert, self._repeats, self._has_inexact_cells = parse_upsert, repeats, has_inexact_cells
        self._get_key_cells, self._key_count = layout.build_getter(layout.key_fields), len(layout.key_fields)
        self._json_cell_getters = list(map(itemgetter, layout.list_value_cells("json")))
        """An array can be a placeholder without a marker. Only a `json` column accepts one."""

    def parse_documents(self, payloads: Iterable[bytes]) -> list[Any]:
        parse_upsert, envelopes = self._parse_upsert, []
        for payload in payloads:
            try:
                has_placeholder = payload.find(TEXT_MARKER) >= 0 or payload.find(BASE64_MARKER) >= 0
                envelopes.append(None if has_placeholder else parse_upsert(payload))
            except JSON_ERRORS:
                envelopes.append(None)
        return envelopes

    def parse_batch(self, documents: Sequence[Any], origin: str) -> UpsertBatch | None:
        sources = list(map(attrgetter("source"), documents))
        if not (all(sources) and all(map(attrgetter("ts_ms"), sources))) or self._needs_details(sources):
            return None
        rows = list(map(astuple, map(attrgetter("after"), documents)))
        has_placeholder = any(any(map(is_unavailable, map(get_cell, rows))) for get_cell in self._json_cell_getters)
        if has_placeholder or self._changes_key(documents, rows):
            return None
        ops, positions = list(map(attrgetter("op"), documents)), list(map(SourceInfo.get_position, sources))
        times = [source.ts_us or source.ts_ms * 1000 for source in sources]
        if (read_count := ops.count("r")) == len(ops):
            return UpsertBatch("read", rows, times, positions, [0] * read_count)
        if read_count or self._repeats.may_any_repeat(positions, origin):
            return None
        return UpsertBatch("upsert", rows, times, positions, list(map(_FLAGS_BY_OP.__getitem__, ops)))

    def commit_batch(self, batch: UpsertBatch, origin: str) -> None:
        if batch.operation == "upsert":
            self._repeats.previous_positions[origin] = batch.positions[-1]

    def _needs_details(self, sources: list[SourceInfo]) -> bool:
        """Oracle's and SQL Server's events have commit details, and MySQL's may have approximate cells."""
        if any(map(attrgetter("scn"), sources)) or any(map(attrgetter("commit_lsn"), sources)):
            return True
        return self._has_inexact_cells and set(map(attrgetter("file"), sources)) != {None}

    def _changes_key(self, documents: Sequence[Any], rows: list[tuple[Any, ...]]) -> bool:
        befores = list(map(attrgetter("before"), documents))
        return any(befores) and any(
            before and astuple(before)[: self._key_count] != self._get_key_cells(row)
            for before, row in zip(befores, rows, strict=True)
        )
