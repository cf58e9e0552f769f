"""The archive format, and the classification of everything that a dimension stores."""

import hashlib

import pytest

from scd_stream.backup.archive import ARCHIVE_VERSION, open_archive
from scd_stream.backup.restored_control import COPIED_PREFIXES
from scd_stream.errors import UsageError
from scd_stream.model import control_records
from scd_stream.model.shard_metadata import ShardMetadata
from scd_stream.state.rocksdb_store import open_temporary_store
from scd_stream.state.shard_store import ShardStore
from tests.support import make_row

VERSION_OFFSET = 18


def test_damaged_archive_is_refused_with_nothing_changed(make_project, tmp_path):
    original, copy, path = make_project(), make_project(), tmp_path / "dim.backup"
    original.load(make_row(1, "A", 1))
    original.run("backup", path)
    data = path.read_bytes()
    damaged = [data + b"\0"]
    for offset in range(len(data)):
        damaged += [data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=r"truncated or corrupt|not an scd-stream backup"), open_archive(path):
            pass
    assert "truncated or corrupt" in copy.run("restore", path, code=2).stderr

    newer = data[:VERSION_OFFSET] + (ARCHIVE_VERSION + 1).to_bytes(4) + data[VERSION_OFFSET + 4 : -32]
    path.write_bytes(newer + hashlib.sha256(newer).digest())
    assert "upgrade this one" in copy.run("restore", path, code=2).stderr
    assert "does not exist" in copy.run("restore", tmp_path / "missing", code=2).stderr
    assert list(copy.directory.iterdir()) == [copy.path]
    assert "Cannot write" in original.run("backup", tmp_path / "missing" / "dim.backup", code=2).stderr


def test_open_prefix_without_declared_scope_fails():
    with open_temporary_store() as database, pytest.raises(AssertionError, match="PREFIX_SCOPES"):
        ShardStore(database, 0).open_prefix(b"?")


def test_every_control_key_is_restored_or_declared_transient():
    """A new key must be copied or converted in `restored_control.py`, or be listed here as transient."""
    converted = {"dimension", "definition/", "position/", "job/", "used", "cutover", "source-topics"}
    transient = {"reply/", "halt/", "invalid/", "restore", "intake-pause", "failures", "erasure", "purged/"}
    keys = {value for name, value in vars(control_records).items() if name.isupper() and isinstance(value, str)}
    assert keys == {*COPIED_PREFIXES, *converted, *transient}


def test_every_shard_metadata_field_is_restored_or_declared_transient():
    """A new field must be set in `Resharder.finish_shards`, or be listed here as transient."""
    restored = {"totals", "format", "sequence", "cutover"}
    statistics = {"counts", "counting_since", "invalid_causes"}
    progress = {"position", "snapshots", "scan", "queue", "halt_reason", "deferrals", "pending_change"}
    assert set(ShardMetadata.__struct_fields__) == restored | statistics | progress
