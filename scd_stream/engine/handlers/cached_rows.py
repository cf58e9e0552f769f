"""Removes the rows that the snapshot cache holds from a batch, and marks their members as seen.

The lookup runs in the shard's input order, so it cannot race a change event. The other rows keep their hash in
`Observation.detail` until `snapshot_rows.py` caches it.
"""

from itertools import repeat
from operator import attrgetter

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from scd_stream.common.serde import pack
from scd_stream.engine.handlers.batch import process_batch
from scd_stream.engine.handlers.snapshot_rows import apply_snapshot_rows
from scd_stream.engine.shard_context import ShardContext
from scd_stream.engine.snapshot_cache import ENTRY_BYTES, CacheView, build_index
from scd_stream.model.observation import InvalidInput, Observation
from scd_stream.model.shard_records import CacheLookup, SnapshotRowBatch, UnchangedRows
from scd_stream.model.table_event import TableEvent

MIN_MEMBER_COUNT = 100
"""Setting up the cache takes longer than processing this many rows in each shard."""
_ENTRIES_PER_ROW = 256
"""Indexing this many entries takes about as long as processing one row."""
_get_row_hash = attrgetter("detail")
_get_hashed_fields = attrgetter("values", "unchanged_mask", "source_time", "ambiguous")


def process_snapshot_batch(context: ShardContext, batch: SnapshotRowBatch) -> None:
    table_event, rows = batch.table_event, batch.items
    is_looked_up = any(map(_get_row_hash, rows))  # By the job, or before the batch was queued again.
    if table_event and rows and (is_looked_up or context.metadata.totals.member_count + len(rows) >= MIN_MEMBER_COUNT):
        if (view := _open_job_view(context, batch.job_id, table_event)) is None:
            for row in rows:
                row.detail = None
        elif not is_looked_up:
            batch = replace(batch, items=_remove_cached_rows(context, view, batch, table_event))
    process_batch(apply_snapshot_rows, context, batch)


def look_up_hashes(context: ShardContext, record: CacheLookup) -> None:
    """Count the rows that are hits, and tell the job which they are. It sends the others."""
    cache, cache_hits = context.snapshot_cache, None
    if (view := _open_job_view(context, record.job_id, record.table_event)) and view.has_saved_entries:
        cache.index = cache.index or build_index([view])
        ordinals, cache_hits = cache.index.match_hashes(view, record.row_hashes)
        if ordinals:
            count_unchanged_rows(context, UnchangedRows(record.job_id, record.table_event, ordinals))
    context.jobs.send_cache_hits(record.job_id, record.phase, cache_hits)


def count_unchanged_rows(context: ShardContext, record: UnchangedRows) -> None:
    context.snapshots.open_snapshot(record.job_id, record.table_event).add_all(record.ordinals)
    context.output.counters.outcomes["unchanged"] += len(record.ordinals)
    context.output.counters.members["present"] += len(record.ordinals)


def open_cache_view(context: ShardContext, time: int) -> CacheView | None:
    """Return None unless the snapshot at `time` is later than every other table event, and may skip rows."""
    metadata, table_events, cache = context.metadata, context.table_event_index, context.snapshot_cache
    job_ids = [job_id for job_id, table_event in metadata.snapshots.items() if table_event.time == time]
    if (
        context.config.outputs.unchanged.enabled
        or context.updater.plans.latest.schema.joined_table  # Every shard would hold a cache of the whole table.
        or len(job_ids) > 1
        or table_events.max_time > time
        or max([metadata.cutover, *(table_event.time for table_event in table_events.finished[-1:])]) >= time
    ):
        return None
    header = cache.load(context.updater.plans.latest_version)
    if header.time >= time and [header.job_id] != job_ids:
        return None
    seen = context.snapshots.get_seen_members(job_ids[0]).bits if job_ids else bytearray()
    return CacheView(cache.entries, cache.validity, seen, cache.has_saved_entries)


def _open_job_view(context: ShardContext, job_id: str, table_event: TableEvent) -> CacheView | None:
    if (
        table_event.time <= context.metadata.cutover
        or table_event.schema_version != context.updater.plans.latest_version
    ):
        return None
    context.snapshots.open_snapshot(job_id, table_event)
    return open_cache_view(context, table_event.time)


def _remove_cached_rows(
    context: ShardContext, view: CacheView, batch: SnapshotRowBatch, table_event: TableEvent
) -> list[Observation]:
    cache, rows = context.snapshot_cache, batch.items
    seed = xxh3_64_intdigest(pack(table_event.unchanged_mask))
    row_hashes = list(map(xxh3_128_digest, map(pack, map(_get_hashed_fields, rows)), repeat(seed)))

    def select_rows(positions: list[int]) -> list[Observation | InvalidInput]:
        for position in positions:
            rows[position].detail = row_hashes[position]
        return [*map(rows.__getitem__, positions), *batch.invalid]

    cache.lookup_count += len(rows)
    if not view.has_saved_entries or cache.lookup_count * _ENTRIES_PER_ROW * ENTRY_BYTES < len(view.entries):
        select_rows(list(range(len(rows))))
        return rows
    cache.index = cache.index or build_index([view])
    matches = cache.index.match_rows([view], row_hashes, select_rows)
    assert matches
    if ordinals := matches.list_ordinals()[0]:
        count_unchanged_rows(context, UnchangedRows(batch.job_id, table_event, ordinals))
    return [row for row in matches.missed_rows if type(row) is Observation]
