"""Selects and converts the control records of a backup for the restored dimension."""

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.backends.control_store import ControlRecords
from scd_stream.backends.topic_client import format_partition
from scd_stream.config import DimensionSchema
from scd_stream.jobs.job import RUNNING
from scd_stream.model import control_records as keys
from scd_stream.model.observation import MIN_TIME

COPIED_PREFIXES = (
    keys.LAST_REPORT_PREFIX,
    keys.UNACKNOWLEDGED_REPORT_PREFIX,
    keys.LAST_GOOD_SNAPSHOT_KEY,
    keys.SCHEDULE_KEY,
)
"""The records that mean the same under any name, mode and shard count."""


def write_control_records(
    backend: Backend, transaction: JobTransaction, source: ControlRecords, schemas: list[DimensionSchema], cutover: int
) -> None:
    for prefix in COPIED_PREFIXES:
        for key, value in source.read_records(prefix).items():
            transaction.write_control_record(key, value)
    for schema in schemas:
        transaction.put_schema(schema)
    if cutover != MIN_TIME:
        transaction.put_cutover(cutover)
    transaction.mark_input_started()
    if backend.topics:
        transaction.put_source_topics(set(backend.source_topics))
    # Running the same `load` again continues after the rows that the backup includes. Other jobs start again.
    for record in source.list_jobs("load"):
        if record.result == "done":
            record.state = RUNNING
            transaction.put_job(record)


def write_source_offsets(backend: Backend, transaction: JobTransaction, source: ControlRecords) -> list[str]:
    """Keep the offsets in the topics that still have their id. Return a notice for each other input topic."""
    offsets = source.get_source_offsets()
    topic_ids = backend.topics.fetch_topic_ids({topic for topic, _ in offsets}) if backend.topics else None
    discarded: dict[str, list[str]] = {}
    for partition, position in sorted(offsets.items()):
        # An embedded dimension keeps them all, for a later restore on Kafka.
        if topic_ids is None or topic_ids.get(partition[0]) == position.topic_id:
            transaction.put_source_offset(partition, position)
        else:
            discarded.setdefault(partition[0], []).append(f"{format_partition(partition)}={position.offset}")
    resumed_topics = {topic for topic, _ in offsets} - discarded.keys()
    return [
        f"The backup has no offsets in this cluster's topic {topic}, so `run` reads it from its start."
        + (f" Its offsets in the earlier topic were {','.join(discarded[topic])}." if topic in discarded else "")
        for topic in (backend.config.input_topics if backend.topics else [])
        if topic not in resumed_topics
    ]
