"""A member is converted when it is next written, so a kill leaves members of both formats in one store."""

import signal
import subprocess
import sys
import tarfile
from contextlib import closing

import msgspec

from scd_stream.model.member_codec import unpack_member_state
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import ShardStore
from tests.compatibility import scenarios
from tests.support import make_row, summarize_history

# Commits after every 50 events, and dies once the second commit with members is written.
KILLED_COMMAND = """
import os, signal
from scd_stream.backends.embedded.transaction import EmbeddedTransaction
from scd_stream.cli import main
from scd_stream.jobs import batching
from scd_stream.state.rocksdb_store import RocksDBStore

write, member_commits = RocksDBStore.write, []

def write_then_kill(database, writes):
    writes = list(writes)
    write(database, writes)
    if any(key[2:3] == b"h" for key, _ in writes):
        member_commits.append(writes)
    if len(member_commits) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

RocksDBStore.write, EmbeddedTransaction.is_full, batching.MAX_BATCH_ITEMS = write_then_kill, lambda _: True, 1
main()
"""
MEMBERS = scenarios.SNAPSHOT_MEMBERS[:200]


def count_converted_members(project):
    with closing(RocksDBStore(project.directory / "state" / "golden")) as database:
        stored = [record for shard in range(64) for _, record in ShardStore(database, shard).members.scan()]
    last_entries = [msgspec.msgpack.decode(unpack_member_state(record).log[-1]) for record in stored]
    return sum(not isinstance(entry[0], bytes) for entry in last_entries)


def test_upgrade_killed_between_commits_keeps_keys_and_repairs_late_events(make_project):
    project = make_project(**scenarios.EMBEDDED_SETTINGS)
    with tarfile.open(scenarios.GOLDEN_DIRECTORY / "format-1" / "embedded.tar.xz") as archive:
        archive.extractall(project.directory)
    old_rows = [msgspec.json.decode(line) for line in (project.directory / "rows.jsonl").read_text().splitlines()]
    events = project.write_input([make_row(member, "D", 50) for member in MEMBERS])

    command = [sys.executable, "-c", KILLED_COMMAND, "load", project.path, events]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert 0 < count_converted_members(project) < len(MEMBERS)

    project.run("load", events)
    unconverted_member = scenarios.SNAPSHOT_MEMBERS[-1]
    project.load(*(make_row(member, "A", 10) for member in (*MEMBERS, unconverted_member)))
    rows = project.export_checked_rows()
    expected = {(member, *row) for member in MEMBERS for row in (("A", 10, 40), ("C", 40, 50), ("D", 50, None))}
    assert set(summarize_history(rows)) - set(summarize_history(old_rows)) == expected | {
        (unconverted_member, "A", 10, 40)
    }
    old_keys, keys = ({(r["id"], r["valid_from"], r["surrogate_key"]) for r in each} for each in (old_rows, rows))
    assert old_keys < keys
