"""Readers of an embedded dimension neither refuse a writer, nor are refused by one."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from scd_stream.config import load_config
from scd_stream.errors import OutageError
from scd_stream.jobs.session import open_dimension
from scd_stream.state.rocksdb_store import ReadOnlyStore, RocksDBStore, StoreError, StoreLockedError
from scd_stream.state.store_view import StoreView
from tests.support import make_row

KEYS = [b"%d" % index for index in range(50)]
WRITER_SCRIPT = f"""
import itertools, pathlib, sys
from scd_stream.state.rocksdb_store import RocksDBStore
for number in itertools.count():
    if number % 40 == 0:
        store = RocksDBStore(pathlib.Path(sys.argv[1]), durable=True)
    store.write([(key, b"%d" % number) for key in {KEYS}])
    print(number, flush=True)
    if number % 3 == 0:
        store._db.flush()
    if number % 40 == 39:
        store.close()
"""


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_read_only_store_during_flushes_and_reopens_sees_one_recent_commit(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path], stdout=subprocess.PIPE) as writer:
        try:
            latest_number = 0
            for _ in range(50):
                latest_number = max(latest_number, int(writer.stdout.readline()))
                with closing(ReadOnlyStore(tmp_path)) as reader:
                    [value] = set(reader.get_many(KEYS))
                assert int(value) >= latest_number
                latest_number = int(value)
            assert writer.poll() is None
        finally:
            writer.kill()


def test_read_only_store_modifies_no_file_and_outlives_compaction(tmp_path):
    with closing(RocksDBStore(tmp_path, durable=True)) as writer:
        writer.write([(b"flushed", b"1")])
        writer._db.flush()
        writer.write([(b"logged", b"1")])
        files = {path: content for path, content in read_files(tmp_path).items() if path.name != "LOG"}
        ReadOnlyStore(tmp_path).close()
        assert files.items() <= read_files(tmp_path).items()
        with closing(ReadOnlyStore(tmp_path)) as reader:
            writer.write([(b"flushed", b"2"), (b"logged", b"2")])
            writer._db.compact_range(None, None)
            assert reader.scan(b"") == [(b"flushed", b"1"), (b"logged", b"1")]


def test_read_only_store_with_corrupt_manifest_raises(tmp_path):
    with closing(RocksDBStore(tmp_path)) as writer:
        writer.write([(b"key", b"value")])
    next((tmp_path / "db").glob("MANIFEST-*")).write_bytes(b"garbage" * 100)
    with pytest.raises(StoreError, match="backup"):
        ReadOnlyStore(tmp_path)


def test_store_view_ignores_later_writes_until_it_is_closed(tmp_path):
    with closing(RocksDBStore(tmp_path)) as store:
        store.write([(b"a", b"1"), (b"bb", b"1")])
        with closing(StoreView(store)) as view:
            store.write([(b"a", None), (b"b", b"2"), (b"bb", b"2")])
            store.compact()
            assert (view.get(b"a"), view.get_many([b"b", b"bb", b"c"])) == (b"1", [None, b"1", None])
            assert view.scan(b"") == [(b"a", b"1"), (b"bb", b"1")]
        with pytest.raises(OutageError):
            view.get(b"a")


def test_store_with_writers_wait_delays_second_writer_instead_of_refusing_it(tmp_path):
    with ThreadPoolExecutor(1) as executor, closing(RocksDBStore(tmp_path, writers_wait=True)):
        second_writer = executor.submit(RocksDBStore, tmp_path)
        with pytest.raises(TimeoutError):
            second_writer.result(0.1)
    with closing(second_writer.result()), pytest.raises(StoreLockedError):
        RocksDBStore(tmp_path, writers_wait=True)


def test_commands_read_during_a_write_and_write_during_a_read(make_project, command):
    project = make_project()
    command("load", project.path, project.write_input([make_row(1, "Oslo", 1)]))
    with open_dimension(load_config(project.path), write=True):
        assert json.loads(command("export", project.path).stdout)["city"] == "Oslo"
        assert "Oslo" in command("explain", project.path, 1).stdout
        command("status", project.path)
        command("check", project.path)
    with open_dimension(load_config(project.path)) as backend, backend.open_state_reader() as state_reader:
        command("load", project.path, project.write_input([make_row(1, "Rome", 2)]))
        assert len(list(state_reader.iter_rows())) == 1
    assert len(command("export", project.path).stdout.splitlines()) == 2
