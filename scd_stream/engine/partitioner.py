"""Routes decoded input to shards, in batches. It holds no member state."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from zlib import crc32

from msgspec import Raw
from msgspec.structs import replace

from scd_stream.common.serde import pack
from scd_stream.config import Config
from scd_stream.engine.key_search import KeySearch
from scd_stream.errors import GuardError
from scd_stream.history.comparison import get_shard
from scd_stream.model.observation import TRUNCATE, InvalidInput, Observation
from scd_stream.model.shard_records import (
    AnyShardRecord,
    EventBatch,
    FactBatch,
    SnapshotRowBatch,
    Truncate,
    UnchangedRows,
)
from scd_stream.model.table_event import TableEvent
from scd_stream.serializers.message import WRONG_ENCODING
from scd_stream.sources.decoder import Decoded
from scd_stream.sources.masking import build_redactor
from scd_stream.sources.snapshot_filter import CacheHits, DeletedRow

RecordSender = Callable[[int, AnyShardRecord], None]
_INVALID_RATIO_WINDOW = 1000
_NO_MEMBER_REASONS = ("null_key", "key_too_long")
"""The key was read, and no member can have it."""


class InvalidRatioExceededError(GuardError):
    """The share of invalid input exceeds `source.max_invalid`, which suggests a wrong config."""


def build_fact_batch_template(config: Config, name: str, job_id: str = "") -> FactBatch:
    fact = config.facts[name]
    return FactBatch(job_id, infer=fact.infer, unknown=fact.unknown, column=config.get_fact_column(name))


def _build_encoding_error(invalid: InvalidInput, configured: str) -> GuardError:
    """Not an `InvalidRatioExceededError`, which sends the batch: a value such as "1234" in it may be misread."""
    actual = "text" if configured == "base64" else "base64"
    return GuardError(
        f'source.decimals is "{configured}", but column {invalid.column} at {invalid.origin}:{invalid.offset} holds '
        f"{actual}. A value such as 1234 is valid in both encodings, so this batch was not applied. "
        f'Set source.decimals = "{actual}"{" and the `scale` of each decimal column" * (actual == "base64")}, '
        "run `migrate`, and start again. Then take a `snapshot` to correct values that were misread earlier. "
        "If the input mixes both encodings, set source.max_invalid = 1 to send such events to `invalid`."
    )


class Partitioner:
    def __init__(
        self,
        config: Config,
        batch_template: EventBatch | SnapshotRowBatch | FactBatch,
        send: RecordSender,
        *,
        enforce_max_invalid: bool = True,
    ) -> None:
        """Each record is a copy of `batch_template`, filled with one shard's items."""
        self._batch_template, self._send, self._shard_count = batch_template, send, config.shards
        self._max_invalid_count = (
            int(config.source.max_invalid * _INVALID_RATIO_WINDOW) if enforce_max_invalid else _INVALID_RATIO_WINDOW
        )
        self._source, self._redact = config.source, build_redactor(config)
        self._key_search = KeySearch(config)
        self._recent_invalid: deque[int] = deque()
        self.packs_items = False
        """If set, a batch holds packed observations, so that it is fit only for `encode_record`. Each is packed
        while it is still in the CPU's cache."""
        self.input_count = 0
        self.invalid_count = 0
        self.unreadable_key_count = 0
        self.first_invalid: InvalidInput | None = None
        self.sent_counts = [0] * config.shards
        self._reset_buffers()

    def route(self, decoded: Iterable[Decoded | CacheHits | DeletedRow]) -> None:
        """Send every item read from `decoded`, even if `InvalidRatioExceededError` is raised."""
        items, shard_count, input_count = self._items, self._shard_count, self.input_count
        try:
            for item in map(self._redact, decoded) if self._redact else decoded:
                input_count += 1
                if type(item) is Observation and item.kind != TRUNCATE:
                    shard = crc32(item.business_key) % shard_count  # `get_shard`, inlined.
                    items[shard].append(Raw(pack(item)) if self.packs_items else item)
                else:
                    input_count += sum(item.row_counts) - 1 if isinstance(item, CacheHits) else 0
                    self._route_special(item, input_count)
                    items = self._items
        except InvalidRatioExceededError:
            self._flush()
            raise
        finally:
            self.input_count = input_count
        self._flush()

    def _route_special(self, item: Decoded | CacheHits | DeletedRow, input_number: int) -> None:
        if item is None or isinstance(item, DeletedRow):
            self._ignored_count += 1
        elif isinstance(item, InvalidInput):
            if item.reason == WRONG_ENCODING and self._source.max_invalid < 1:
                raise _build_encoding_error(item, self._source.decimals)
            self._buffer_invalid(item, input_number)
            self._enforce_max_invalid(item, input_number)
        elif isinstance(item, CacheHits):
            for buffered, ordinals in zip(self._unchanged_ordinals, item.ordinals, strict=False):
                buffered += ordinals
            for shard, row_count in enumerate(item.row_counts):
                self.sent_counts[shard] += row_count
            if not item.row_counts:
                self._flush()
        elif isinstance(item, tuple):
            for index, part in enumerate(item, 1):
                if isinstance(part, InvalidInput):
                    self._buffer_invalid(part, input_number)  # Its valid rows show that the config fits.
                else:
                    part.is_uncounted = index < len(item)
                    shard = get_shard(part.business_key, self._shard_count)
                    self._items[shard].append(Raw(pack(part)) if self.packs_items else part)
        else:
            self._flush()
            table_event = TableEvent(TRUNCATE, item.time, item.schema_version, item.origin, item.position)
            replaying = isinstance(self._batch_template, EventBatch) and self._batch_template.replaying
            for shard in range(self._shard_count):
                self._send(shard, Truncate(self._batch_template.job_id, table_event, replaying))

    def _buffer_invalid(self, invalid: InvalidInput, input_number: int) -> None:
        # Only the shard of an erased member can keep its values out of `invalid`.
        key = invalid.business_key
        keys = [key] if key else self._key_search.list_keys(None, invalid.raw, invalid.raw_key)
        shard = get_shard(keys[0], self._shard_count) if keys else input_number % self._shard_count
        self._invalid[shard].append(invalid)
        self.unreadable_key_count += invalid.business_key is None and invalid.reason not in _NO_MEMBER_REASONS

    def _enforce_max_invalid(self, invalid: InvalidInput, input_number: int) -> None:
        self.invalid_count += 1
        self.first_invalid = self.first_invalid or invalid
        recent = self._recent_invalid
        recent.append(input_number)
        while recent[0] <= input_number - _INVALID_RATIO_WINDOW:
            recent.popleft()
        if len(recent) > self._max_invalid_count:
            column = f" in column {invalid.column}" if invalid.column else ""
            raise InvalidRatioExceededError(
                f"{len(recent)} of the last {min(input_number, _INVALID_RATIO_WINDOW)} inputs are invalid, the latest "
                f"({invalid.reason}{column}) at {invalid.origin}:{invalid.offset}. `scd-stream check` shows why. "
                "Fix the config, or raise source.max_invalid to send them all to `invalid`."
            )

    def _send_unchanged(self) -> None:
        for shard, ordinals in enumerate(self._unchanged_ordinals):
            if ordinals:
                assert isinstance(self._batch_template, SnapshotRowBatch) and self._batch_template.table_event
                self._send(
                    shard, UnchangedRows(self._batch_template.job_id, self._batch_template.table_event, ordinals)
                )

    def _flush(self) -> None:
        for shard, (items, invalid) in enumerate(zip(self._items, self._invalid, strict=True)):
            ignored_count = self._ignored_count if shard == 0 else 0
            if items or invalid or ignored_count:
                self.sent_counts[shard] += len(items) + len(invalid) + ignored_count
                self._send(
                    shard, replace(self._batch_template, items=items, invalid=invalid, ignored_count=ignored_count)
                )
        self._send_unchanged()
        self._reset_buffers()

    def _reset_buffers(self) -> None:
        self._items: list[list[Any]] = [[] for _ in range(self._shard_count)]
        self._invalid: list[list[InvalidInput]] = [[] for _ in range(self._shard_count)]
        self._unchanged_ordinals: list[list[int]] = [[] for _ in range(self._shard_count)]
        self._ignored_count = 0
