"""A RocksDB database of raw bytes. One process at a time locks a directory to write it. Readers take no lock."""

import fcntl
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from rocksdict import (
    AccessType,
    BlockBasedIndexType,
    BlockBasedOptions,
    BottommostLevelCompaction,
    Cache,
    Checkpoint,
    CompactOptions,
    DBCompressionType,
    Options,
    Rdict,
    RdictIter,
    ReadOptions,
    WriteBatch,
    WriteOptions,
)

from scd_stream.common.os_resources import describe_os_error, find_remedy
from scd_stream.errors import ScdError, UsageError

Writes = Iterable[tuple[bytes, bytes | None]]
_DATA_FILE_PATTERN = re.compile(r"CURRENT|MANIFEST-\d+|\d+\.(log|sst)")
_MAX_COMPACTION_COUNT = 3
_CORRUPTION_REMEDY = "Check the disk. A damaged embedded dimension must be restored from a backup."


class StoreError(ScdError):
    """RocksDB could not read or write."""

    def __init__(self, directory: Path, cause: Exception) -> None:
        remedy = find_remedy(cause)
        super().__init__(f"RocksDB failed in {directory}: {cause}. {remedy or _CORRUPTION_REMEDY}")
        self.is_corruption = remedy is None
        """Whether the cause is the directory's content rather than a resource of the machine."""


class StoreLockedError(UsageError):
    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"Another scd-stream process is using {directory}. Wait for it, or give this one its own state.dir."
        )


class RocksDBStore:
    def __init__(
        self, directory: Path, cache_mb: int = 64, *, durable: bool = False, writers_wait: bool = False
    ) -> None:
        """Lock `directory`, or raise UsageError. All other methods raise StoreError if RocksDB fails.

        Without `durable` there is no write-ahead log: a crash loses the latest batches, but never part of one.
        With `writers_wait`, other writers wait until this store is closed, instead of raising StoreLockedError.
        """
        self.directory = directory
        self._options = _build_options(cache_mb)
        self._write_options = WriteOptions()
        self._write_options.sync = durable
        self._write_options.disable_wal = not durable  # type: ignore[method-assign, assignment]
        self._locks = _lock_directory(directory, writers_wait)
        self._open_db: Rdict | None = None

    @property
    def _db(self) -> Rdict:
        if self._open_db is None:
            # Without `column_families`, rocksdict loads the stored options, with an 8 MiB block cache.
            self._open_db = Rdict(str(self.directory / "db"), self._options, column_families={"default": self._options})
        return self._open_db

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rocksdict raises nothing more precise.
            raise StoreError(self.directory, error) from None

    def get(self, key: bytes) -> bytes | None:
        try:  # A context manager would cost more than the read.
            value: bytes | None = self._db.get(key)
        except Exception as error:
            raise StoreError(self.directory, error) from None
        return value

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        with self._translate_errors():
            values: list[bytes | None] = self._db.get(keys)  # type: ignore[assignment, arg-type]
            return values

    def scan(self, prefix: bytes, after: bytes = b"", limit: int = 2**62) -> list[tuple[bytes, bytes]]:
        """Return the entries after `prefix + after`, without `prefix`. With a `limit`, also stop at about 32 MiB."""
        entries: list[tuple[bytes, bytes]] = []
        size = 0
        with self._translate_errors():
            cursor = self._open_cursor()
            cursor.seek(prefix + after + b"\0" if after else prefix)
            while len(entries) < limit and cursor.valid() and (key := cursor.key()).startswith(prefix):
                entries.append((key[len(prefix) :], value := cursor.value()))
                size += len(value)
                if limit < 2**62 and size > 32 << 20:
                    break
                cursor.next()
            cursor.status()  # Without this check, an I/O error looks like the end of the data.
        return entries

    def _open_cursor(self) -> RdictIter:
        options = ReadOptions()
        options.fill_cache(False)  # type: ignore[call-arg]
        return self._db.iter(options)

    def write(self, writes: Writes) -> None:
        """Write atomically. A value of None deletes its key."""
        batch = WriteBatch(raw_mode=True)
        put, delete = batch.put, batch.delete
        for key, value in writes:
            if value is None:
                delete(key)
            else:
                put(key, value)
        with self._translate_errors():
            self._db.write(batch, self._write_options)

    def delete_range(self, start: bytes, stop: bytes) -> None:
        with self._translate_errors():
            self._db.delete_range(start, stop, self._write_options)

    def compact(self) -> None:
        """Rewrite every file, so that no deleted or superseded value is left. Other threads may read and write."""
        options = CompactOptions()
        options.set_bottommost_level_compaction(BottommostLevelCompaction.force_optimized())
        with self._translate_errors():
            self._db.flush()  # It also deletes the write-ahead log.
            old_names = {file["name"] for file in self._db.live_files()}
            # rocksdict ignores a failure, and a file that a compaction only moves needs a second one.
            for _ in range(_MAX_COMPACTION_COUNT):
                self._db.compact_range(None, None, options)
                if old_names.isdisjoint(file["name"] for file in self._db.live_files()):
                    return
        raise ScdError(
            f"RocksDB could not compact {self.directory}. Its file db/LOG has the cause. Check the free space."
        )

    def copy_to(self, directory: Path) -> None:
        with self._translate_errors():
            Checkpoint(self._db).create_checkpoint(str(directory / "db"))

    def delete_all(self) -> None:
        self._close_db()
        shutil.rmtree(self.directory / "db", ignore_errors=True)

    def close(self) -> None:
        self._close_db()
        self._locks.close()

    def _close_db(self) -> None:
        db, self._open_db = self._open_db, None
        if db is not None:
            # Closing flushes. If that fails, nothing is lost that a crash would have kept.
            with suppress(Exception):
                db.close()


class ReadOnlyStore(RocksDBStore):
    """The last commit of a durable store at the time of opening. Another process may be writing that store."""

    def __init__(self, directory: Path, cache_mb: int = 64) -> None:
        self.directory, self._options, self._locks = directory, _build_options(cache_mb), ExitStack()
        self._options.set_max_open_files(-1)  # An open file stays readable after the writer's compaction deletes it.
        self._options.set_max_file_opening_threads(1)
        with self._translate_errors():
            self._open_db = self._open_last_commit()

    def _open_last_commit(self) -> Rdict:
        """Retry if the writer has flushed or compacted meanwhile, which can make the open fail."""
        while True:
            paths = _list_data_files(self.directory)
            try:
                # Even a read-only open rewrites rocksdict's config file, so RocksDB gets a directory of links.
                with tempfile.TemporaryDirectory(prefix="scd-stream-") as link_directory:
                    for path in paths:
                        Path(link_directory, path.name).symlink_to(path)
                    access_type = AccessType.read_only(error_if_log_file_exist=False)
                    return Rdict(link_directory, self._options, {"default": self._options}, access_type)
            except Exception:
                if paths == _list_data_files(self.directory):
                    raise


@contextmanager
def open_temporary_store() -> Iterator[RocksDBStore]:
    with (
        tempfile.TemporaryDirectory(prefix="scd-stream-") as directory,
        closing(RocksDBStore(Path(directory))) as store,
    ):
        yield store


def has_database(directory: Path) -> bool:
    """Return whether a writer has created the database. An inaccessible one counts, so that opening it fails."""
    try:
        (directory / "db" / "CURRENT").stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def _list_data_files(directory: Path) -> set[Path]:
    return {path for path in (directory / "db").absolute().iterdir() if _DATA_FILE_PATTERN.fullmatch(path.name)}


def _lock_directory(directory: Path, writers_wait: bool) -> ExitStack:
    """Return the held locks. A writer waits for the file `wait-lock` before it tries the file `lock`."""
    with ExitStack() as locks:
        try:
            # A program that calls the library keeps its own umask, so the mode is explicit.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            wait_file = locks.enter_context((directory / "wait-lock").open("a"))
            lock_file = locks.enter_context((directory / "lock").open("a"))
        except OSError as error:
            cause = describe_os_error(error, "Choose a writable directory.")
            raise UsageError(f"Cannot use {directory} in state.dir: {cause}") from None
        fcntl.flock(wait_file, fcntl.LOCK_EX)
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreLockedError(directory) from None
        if not writers_wait:
            wait_file.close()
        return locks.pop_all()


def _build_options(cache_mb: int) -> Options:
    table_options = BlockBasedOptions()
    table_options.set_block_cache(Cache(cache_mb << 20))
    table_options.set_bloom_filter(10, False)
    # Partitioned indexes and filters in the block cache keep memory independent of the member count.
    table_options.set_cache_index_and_filter_blocks(True)
    table_options.set_pin_l0_filter_and_index_blocks_in_cache(True)
    table_options.set_index_type(BlockBasedIndexType.two_level_index_search())
    table_options.set_partition_filters(True)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table_options)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_write_buffer_size(48 << 20)
    options.set_memtable_whole_key_filtering(True)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_max_open_files(512)
    options.set_keep_log_file_num(2)
    options.set_stats_dump_period_sec(0)
    return options
