"""Removes erased values from the files of a worker's store.

A store can hold them in the shards that the worker no longer owns, and as superseded records of those that it does.
A restore from the changelog can write them again, so each shard's checkpoint names the erasure that it is purged of.
"""

import logging
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

from scd_stream.backends.kafka.changelog_reader import delete_shard, read_checkpoint
from scd_stream.backends.kafka.consumer_loop import WorkerContext
from scd_stream.backends.kafka.retention import get_append_interval_seconds
from scd_stream.config import Config
from scd_stream.model.control_records import build_purge_key
from scd_stream.state.rocksdb_store import RocksDBStore, StoreLockedError
from scd_stream.state.shard_store import LOCAL_PREFIX, get_shard_prefix

log = logging.getLogger(__name__)
_CHECK_INTERVAL_SECONDS = 0.5
_PURGED_ERASURE_KEY = LOCAL_PREFIX + b"p"
"""The erasure of which the shards that this worker does not own are purged."""


class Purge(NamedTuple):
    erasure_id: str
    shard_ids: set[int]
    compaction: Future[None]


class StorePurger:
    """Compacts in another thread, so that the shards keep running."""

    def __init__(self, context: WorkerContext, database: RocksDBStore) -> None:
        self._config, self._control, self._database = context.config, context.control, database
        self._executor = ThreadPoolExecutor(1)
        self._purge: Purge | None = None
        self._next_check_at = self._next_append_at = 0.0

    def is_check_due(self) -> bool:
        if is_due := time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + _CHECK_INTERVAL_SECONDS
        return is_due

    def start_purge(self, owned_ids: Collection[int], purged_erasure_ids: dict[int, str]) -> None:
        """Start a purge if one is needed. `purged_erasure_ids` covers the owned shards that hold no input."""
        self._control.poll()
        if self._purge or not (erasure_id := self._control.get_applied_erasure(self._config.shards)):
            return
        database = self._database
        for shard_id in set(range(self._config.shards)).difference(owned_ids):
            checkpoint = read_checkpoint(database, shard_id)
            if not (checkpoint and checkpoint.erasure_id == erasure_id) and database.scan(
                get_shard_prefix(shard_id), limit=1
            ):
                database.write([(_PURGED_ERASURE_KEY, None)])
                delete_shard(database, shard_id)
        shard_ids = {shard_id for shard_id, purged_id in purged_erasure_ids.items() if purged_id != erasure_id}
        if shard_ids or database.get(_PURGED_ERASURE_KEY) != erasure_id.encode():
            self._purge = Purge(erasure_id, shard_ids, self._executor.submit(database.compact))

    def forget_shard(self, shard_id: int) -> None:
        """Call it when a shard is released, since its next restore may write erased values."""
        if self._purge:
            self._purge.shard_ids.discard(shard_id)

    def finish_purge(self, *, blocking: bool) -> Purge | None:
        """Return the purge if it has ended. Raises StoreError if it failed."""
        if not (self._purge and (blocking or self._purge.compaction.done())):
            return None
        purge, self._purge = self._purge, None
        purge.compaction.result()
        self._database.write([(_PURGED_ERASURE_KEY, purge.erasure_id.encode())])
        log.info("%s: purged the store after the erasure %s.", self._config.name, purge.erasure_id)
        return purge

    def take_acknowledgements(self, erasure_ids: dict[int, str]) -> dict[int, dict[str, bytes | None]]:
        """Return the control record that each purged shard must commit. They are repeated, as periodic appends."""
        if is_append_due := time.monotonic() >= self._next_append_at:
            self._next_append_at = time.monotonic() + get_append_interval_seconds(self._config)
        return {
            shard_id: {build_purge_key(shard_id): f'"{erasure_id}"'.encode()}
            for shard_id, erasure_id in erasure_ids.items()
            if erasure_id and (is_append_due or self._control.get_purged_erasure(shard_id) != erasure_id)
        }

    def cancel_purge(self) -> None:
        """Wait for the compaction, which cannot be interrupted, so that the store can be closed."""
        purge, self._purge = self._purge, None
        if purge:
            purge.compaction.exception()


def delete_unused_caches(config: Config) -> None:
    """Delete the stores of this `state.dir` whose workers are not running. They restore from the changelog."""
    for marker in config.state.dir.glob(f"{config.name}.cache-*/worker"):
        with suppress(StoreLockedError), closing(RocksDBStore(marker.parent, writers_wait=True)) as database:
            database.delete_all()
