"""Parses Debezium's change events in their envelope."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, defstruct
from msgspec.structs import astuple

from scd_stream.model.observation import FULL_BEFORE, LEAVES_KEY, MAY_REPEAT, POSITIONED, TAKES_KEY
from scd_stream.serializers.message import DecodeError, SourceMessage, get_kafka_timestamp
from scd_stream.sources.base import APPROXIMATE_TYPES, ChangeEvent, EventShape, FastParser, ParserContext
from scd_stream.sources.batch_mapper import BatchParser
from scd_stream.sources.cells import MISSING, Cells, Record, build_field_struct
from scd_stream.sources.debezium.envelope_batches import EnvelopeBatchParser
from scd_stream.sources.debezium.log_positions import RepeatDetector, SourceInfo
from scd_stream.sources.debezium.placeholders import PlaceholderReplacer, has_real_key, has_real_values
from scd_stream.values.json import JSON_ERRORS, build_typed_parser
from scd_stream.values.scalars import truncate_repr

_EMPTY_SOURCE_INFO = SourceInfo()
_UPSERT_OPS = ("c", "u", "r")
_ZERO_DATES = (0, "1970-01-01T00:00:00Z")  # As a NOT NULL column of MySQL has them.


class EnvelopeHeader(Struct, kw_only=True, gc=False):
    op: str
    source: SourceInfo | None = None
    ts_ms: int | None = None

    def is_postgres(self) -> bool:
        return self.source is None or self.source.lsn is not None

    def is_mysql(self) -> bool:
        return self.source is not None and self.source.file is not None


def is_envelope(record: Record) -> bool:
    return "op" in record and ("after" in record or "before" in record or type(record.get("source")) is dict)


def is_heartbeat(record: Record) -> bool:
    return "ts_ms" in record and record.keys() <= {"ts_ms", "ts_us", "ts_ns"}


class EnvelopeParser:
    shape: ClassVar[EventShape] = "log_entry"
    metadata_fields: ClassVar[Sequence[str]] = ()

    def __init__(self, context: ParserContext) -> None:
        self._layout = layout = context.layout
        self._read_key, self._has_time_field = context.read_key, bool(context.source.time)
        self._get_key_cells = layout.build_getter(layout.key_fields)
        self._replace_placeholders = PlaceholderReplacer(layout).replace_placeholders
        self._needs_before = context.needs_before
        self._repeats = RepeatDetector()
        self._float_indexes = {index for _, index in layout.list_column_cells("float")}
        self._inexact_cells = {layout.fields[index]: index for _, index in layout.list_column_cells(*APPROXIMATE_TYPES)}
        self._before_fields = list(dict.fromkeys([*layout.key_fields, *self._inexact_cells]))

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        try:
            header = msgspec.convert(record, EnvelopeHeader)
        except msgspec.ValidationError as error:
            problem = f"the message is not a Debezium envelope: {error}"
            raise DecodeError("unreadable", f"{problem}. Check source.format.") from None
        before, after = _get_row_image(record, "before"), _get_row_image(record, "after")
        if header.op in _UPSERT_OPS and after is not None:
            return (self._parse_upsert(header, before, after, message, origin),)
        if header.op == "d":
            return (self._parse_delete(header, before, after, message, origin),)
        if header.op == "t":
            return (self._build_event(header, (), False, message, origin),)
        if header.op == "m":
            return ()
        problem = "has no `after`" if header.op in _UPSERT_OPS else "is none of c, u, d, r, t and m"
        raise DecodeError(
            "unreadable", f"the op {truncate_repr(header.op)} {problem}. Check the connector's transforms."
        )

    def build_batch_parser(self, row_struct: type[Struct]) -> BatchParser:
        parse_upsert = self._build_upsert_parser(row_struct)
        return EnvelopeBatchParser(self._layout, parse_upsert, self._repeats, bool(self._inexact_cells))

    def _build_upsert_parser(self, row_struct: type[Struct]) -> Callable[[bytes], Any]:
        before_struct: Any = build_field_struct([(field, Any, MISSING) for field in self._before_fields])
        fields: list[Any] = [
            ("op", Literal["c", "u", "r"]),
            ("after", row_struct),
            ("before", before_struct | None, None),
        ]
        return build_typed_parser(defstruct("Upsert", fields, bases=(EnvelopeHeader,), kw_only=True))

    def build_fast_parser(self, row_struct: type[Struct]) -> FastParser:
        """Build a parser of upserts that need no more of `before` than the business key, floats and dates."""
        parse_upsert, before_fields = self._build_upsert_parser(row_struct), self._before_fields
        get_key_cells, key_count = self._get_key_cells, len(self._layout.key_fields)
        replace_placeholders, build_event = self._replace_placeholders, self._build_event
        has_inexact_cells = bool(self._inexact_cells)

        def parse_fast(raw: bytes, message: SourceMessage, origin: str) -> ChangeEvent | None:
            try:
                envelope = parse_upsert(raw)
            except JSON_ERRORS:
                return None
            raw_cells = astuple(envelope.after)
            old_cells = () if envelope.before is None else astuple(envelope.before)
            if old_cells and old_cells[:key_count] != get_key_cells(raw_cells):
                return None
            cells = replace_placeholders(raw_cells)
            event = build_event(envelope, cells, cells is raw_cells, message, origin)
            if event.flags & MAY_REPEAT and (old_cells or envelope.source.can_share_position()):
                return None
            if has_inexact_cells and envelope.op != "c" and envelope.is_mysql():
                before = dict(zip(before_fields, old_cells, strict=False))
                event.approximate_cell_mask = self._find_unchanged_cells(before, raw_cells)
            return event

        return parse_fast

    def _parse_upsert(
        self, header: EnvelopeHeader, before: Record | None, after: Record, message: SourceMessage, origin: str
    ) -> ChangeEvent:
        cells = self._layout.extract_cells(after)
        event = self._build_event(header, self._replace_placeholders(cells), False, message, origin)
        if self._inexact_cells and header.op != "c" and header.is_mysql():
            event.approximate_cell_mask = self._find_unchanged_cells(before or {}, cells)
        if header.op == "u" and before is not None:
            key_fields = self._layout.key_fields
            if tuple([before.get(field, MISSING) for field in key_fields]) != self._get_key_cells(cells):
                event.has_before_key = has_real_key(before, self._read_key(message), key_fields)
            if event.has_before_key or event.flags & MAY_REPEAT or self._needs_before:
                self._add_before(event, header, before)
        if event.has_before_key or event.flags & MAY_REPEAT:
            event.fingerprint = (header.source or _EMPTY_SOURCE_INFO).compute_fingerprint(before, after)
        return event

    def _parse_delete(
        self, header: EnvelopeHeader, before: Record | None, after: Record | None, message: SourceMessage, origin: str
    ) -> ChangeEvent:
        key = self._read_key(message)
        event = self._build_event(header, (), False, message, origin)
        event.key = key
        # Postgres fills the columns that it did not log with their defaults, which look real.
        event.flags |= LEAVES_KEY if header.is_postgres() else LEAVES_KEY | FULL_BEFORE
        event.fingerprint = (header.source or _EMPTY_SOURCE_INFO).compute_fingerprint(before, after)
        if before is not None:
            event.has_before_key = has_real_key(before, key, self._layout.key_fields)
            self._add_before(event, header, before)
        return event

    def _build_event(
        self, header: EnvelopeHeader, cells: Cells, is_typed: bool, message: SourceMessage, origin: str
    ) -> ChangeEvent:
        op, source = header.op, header.source or _EMPTY_SOURCE_INFO
        position = source.get_position()
        time = source.ts_us or (source.ts_ms or header.ts_ms or get_kafka_timestamp(message) or 0) * 1000 or None
        if op == "t":
            return ChangeEvent("truncate", (), time, position)
        # Old MySQL connectors send their reads as `c`, with a source time of 0.
        if op == "r" or (source.ts_ms == 0 and op != "d"):
            return ChangeEvent("read", cells, time, position, 0, is_typed)
        flags = TAKES_KEY if op == "c" else 0
        if position is not None:
            flags |= POSITIONED | MAY_REPEAT if self._repeats.may_repeat(source, position, origin) else POSITIONED
        event = ChangeEvent("delete" if op == "d" else "upsert", cells, time, position, flags, is_typed)
        if source.scn or source.commit_lsn or self._has_time_field:
            event.commit_time, event.refined_position = source.get_commit_time(), source.refine_position(position)
        return event

    def _add_before(self, event: ChangeEvent, header: EnvelopeHeader, before: Record) -> None:
        event.before = self._replace_placeholders(self._layout.extract_cells(before))
        event.has_before_values = has_real_values(before, self._layout.key_fields, may_be_partial=header.is_postgres())

    def _find_unchanged_cells(self, before: Record, cells: Cells) -> int:
        """Return the cell mask of the floats and zero dates that the statement did not set. A dump has other forms."""
        mask = 0
        for field, index in self._inexact_cells.items():
            value = cells[index]
            if index not in self._float_indexes and (type(value) is Decimal or value not in _ZERO_DATES):
                continue
            old_value = before.get(field) if before else value
            # The fast parser gives `after` a float and `before` a Decimal.
            if value is not MISSING and (
                old_value == value or (type(old_value) is Decimal and float(old_value) == value)
            ):
                mask |= 1 << index
        return mask


def _get_row_image(record: Record, name: str) -> Record | None:
    image = record.get(name)
    return image if type(image) is dict else None
