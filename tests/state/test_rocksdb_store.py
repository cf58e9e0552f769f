import errno
import os
import resource
import subprocess
import sys
from contextlib import closing

import pytest

from scd_stream.state.rocksdb_store import RocksDBStore, StoreError, open_temporary_store
from scd_stream.state.shard_store import ShardStore


def test_block_cache_after_reopening_keeps_its_size(tmp_path):
    for cache_mb in (100, 100, 37):
        with closing(RocksDBStore(tmp_path, cache_mb)) as database:
            database.write([(b"key", b"value")])
            assert database._db.property_int_value("rocksdb.block-cache-capacity") == cache_mb << 20


@pytest.mark.parametrize(
    ("code", "expected_remedy"),
    [
        (errno.ENOSPC, "Free disk space"),
        (errno.EDQUOT, "disk quota"),
        (errno.EFBIG, "ulimit -f"),
        (errno.EACCES, "Give this user access"),
        (errno.EROFS, "read-write"),
        (errno.EMFILE, "ulimit -Hn"),
        (errno.ENFILE, "fs.file-max"),
        (errno.ENOMEM, "memory limit"),
    ],
)
def test_store_error_for_os_error_has_remedy_and_is_not_corruption(tmp_path, code, expected_remedy):
    error = StoreError(tmp_path, Exception(f"IO error: While appending to file: 000004.log: {os.strerror(code)}"))
    assert expected_remedy in str(error) and "backup" not in str(error)
    assert ("disk space" in str(error)) == (code == errno.ENOSPC)
    assert not error.is_corruption


def test_store_error_for_corrupt_manifest_is_corruption(tmp_path):
    with closing(RocksDBStore(tmp_path)) as database:
        database.write([(b"key", b"value")])
    next((tmp_path / "db").glob("MANIFEST-*")).write_bytes(b"garbage" * 100)
    with closing(RocksDBStore(tmp_path)) as database, pytest.raises(StoreError, match="backup") as raised:
        database.get(b"key")
    assert raised.value.is_corruption


def test_descriptor_exhaustion_in_rocksdb_names_the_limit(tmp_path):
    script = f"""
import os, pathlib, resource
from scd_stream.state.rocksdb_store import RocksDBStore
database = RocksDBStore(pathlib.Path({str(tmp_path)!r}))
resource.setrlimit({resource.RLIMIT_NOFILE}, (len(os.listdir("/dev/fd")),) * 2)
database.get(b"key")
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "RocksDB failed" in stderr and "ulimit -Hn" in stderr and "disk space" not in stderr


def test_limited_scan_of_split_values_is_bounded_and_resumes():
    with open_temporary_store() as database:
        store, entries = ShardStore(database, 0), [(bytes([index]), bytes(6 << 20)) for index in range(1, 6)]
        for key, value in entries:
            store.members.put(key, value)
        database.write(store.write_buffer.take_writes())
        assert len(store.members.scan(limit=2000)) == 3
        assert list(store.members.iter_entries()) == entries
