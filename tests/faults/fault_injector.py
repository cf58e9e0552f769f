"""`scd-stream`, with its commit steps wrapped so that it sends itself a real signal just after one of them.

The file named by FAILPOINT_FILE holds `role.step count signal`, and may appear while the process batches. A role is the
worker's thread, or `job` in any other command. With UNFENCED set, transactions bypass the group's check.
"""

import os
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from scd_stream import cli
from scd_stream.backends.embedded import outbox
from scd_stream.backends.kafka import changelog_reader, clients
from scd_stream.backends.kafka.admin_requests import AdminRequests
from scd_stream.backends.kafka.consumer import PartitionConsumer
from scd_stream.backends.kafka.group_membership import GroupMembership
from scd_stream.backends.kafka.producer import TransactionalProducer
from scd_stream.engine.handlers import member_scan
from scd_stream.engine.member_updater import MemberUpdater
from scd_stream.jobs.job import Job
from scd_stream.state.rocksdb_store import RocksDBStore
from scd_stream.state.shard_store import MEMBER_PREFIX

FAILPOINT_FILE = Path(os.environ["FAILPOINT_FILE"])
hit_counts = Counter()


def get_role():
    name = threading.current_thread().name.rpartition(".")[2]
    return name if name in ("intake", "joins", "facts", "shards", "scheduler") else "job"


def add_failpoint(owner, name, step, predicate=lambda *_: True, before_signal=lambda _: None):
    """Add the failpoint `step` after `owner.name`. `predicate` receives the result and the arguments."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        result = original(*arguments, **options)
        try:
            failpoint, count, number = FAILPOINT_FILE.read_text().split()
        except FileNotFoundError:
            return result
        if failpoint in (f"{get_role()}.{step}", f"{get_role()}.any") and predicate(result, *arguments):
            hit_counts[failpoint] += 1
            if hit_counts[failpoint] >= int(count):
                hit_counts.clear()
                before_signal(arguments[0])
                with suppress(FileNotFoundError):  # The test has just disabled it.
                    FAILPOINT_FILE.unlink()
                    signal.raise_signal(int(number))
        return result

    setattr(owner, name, wrapped)


def flush(producer):
    producer._producer.flush(5)


def is_input(batches, *_):
    return any(messages and not topic.endswith((".control", ".state")) for (topic, _), messages, _ in batches)


def has_member_record(_result, _producer, topic, _partition, messages):
    return topic.endswith(".state") and any(key[2:3] == MEMBER_PREFIX for key, _ in messages)


def wrap_commit_steps():
    add_failpoint(PartitionConsumer, "poll_batches", "read", is_input)
    add_failpoint(TransactionalProducer, "produce", "produced", before_signal=flush)
    add_failpoint(TransactionalProducer, "produce", "logged", has_member_record, before_signal=flush)
    add_failpoint(GroupMembership, "get_group_metadata", "proved")
    add_failpoint(TransactionalProducer, "send_offsets", "offsets")
    add_failpoint(TransactionalProducer, "commit", "committed")
    add_failpoint(RocksDBStore, "write", "stored")
    add_failpoint(member_scan, "_advance_scan", "swept")
    add_failpoint(MemberUpdater, "resume_change", "resumed")
    add_failpoint(changelog_reader, "_restore_batch", "restored")
    add_failpoint(outbox, "_write_at", "appended")
    add_failpoint(outbox.FileOutbox, "flush", "delivered")


def commit_jobs_every(rows):
    """So that a test knows where a job's commits fall."""
    saved = Counter()

    def save_if_due(job):
        if (sent := sum(job.record.input_counts.values())) >= saved[job.id] + rows:
            saved[job.id] = sent
            job.save()

    Job.save_if_due = save_if_due


def wrap_apply_steps():
    from scd_stream.sinks.sql.batch_writer import BatchWriter
    from scd_stream.sinks.sql.checkpoint_table import CheckpointTable
    from scd_stream.sinks.sql.fact_sink import SqlFactSink
    from scd_stream.sinks.sql.fact_writer import FactWriter
    from scd_stream.sinks.sql.rekeying_sink import RekeyingSink
    from scd_stream.sinks.sql.sink import SqlSink

    add_failpoint(CheckpointTable, "lock", "locked")
    add_failpoint(BatchWriter, "write", "rows")
    add_failpoint(CheckpointTable, "write", "position")
    add_failpoint(SqlSink, "write_batch", "applied")
    add_failpoint(FactWriter, "write_facts", "facts")
    add_failpoint(SqlFactSink, "write_changes", "facts_applied")
    add_failpoint(RekeyingSink, "_execute_rekey", "rekeyed")


def remove_fencing():
    """Send the metadata of a consumer that never joined, which the broker does not check."""
    join = GroupMembership.__init__

    def join_with_non_member(membership, config, group, *arguments):
        join(membership, config, group, *arguments)
        membership.non_member = clients.create_consumer(config, group)

    GroupMembership.__init__ = join_with_non_member
    GroupMembership.get_group_metadata = lambda membership: membership.non_member.consumer_group_metadata()


def make_first_end_offsets_stale():
    """Answer the shards' first request for their input's end as a replaced leader would, with an earlier offset."""
    get_high_watermarks = AdminRequests.get_high_watermarks

    def get_stale_high_watermarks(requests, partitions):
        offsets = yield from get_high_watermarks(requests, partitions)
        if get_role() == "shards" and any(topic.endswith(".shards") for topic, _ in offsets):
            AdminRequests.get_high_watermarks = get_high_watermarks
            return dict.fromkeys(offsets, 0)
        return offsets

    AdminRequests.get_high_watermarks = get_stale_high_watermarks


if __name__ == "__main__":
    if os.environ.get("STALE_LEADER"):
        make_first_end_offsets_stale()
    if os.environ.get("UNFENCED"):
        remove_fencing()
    wrap_commit_steps()
    commit_jobs_every(20_000)
    if sys.argv[1] == "apply":
        wrap_apply_steps()
    cli.main()
