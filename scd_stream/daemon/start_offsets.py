"""Sets the source offsets of a new dimension, and after unread offsets were lost."""

import logging

from scd_stream.backends.base import JobTransaction
from scd_stream.backends.kafka.admin import Partition, format_partition
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.kafka.lost_offsets import fetch_input_states
from scd_stream.backends.kafka.offset_ranges import list_source_partitions, resolve_start_offsets
from scd_stream.backends.topic_client import OffsetBound
from scd_stream.jobs.fencing import run_fenced_transaction
from scd_stream.model.control_records import SourceOffset

log = logging.getLogger(__name__)


def set_start_offsets(backend: KafkaBackend, start: OffsetBound) -> None:
    """Do nothing if source offsets are already stored, so that a container can restart with the same arguments."""
    admin, config = backend.admin, backend.config

    def transaction_body(transaction: JobTransaction) -> None:
        if backend.control.get_source_offsets():
            log.info("%s resumes from its stored offsets, ignoring --from-offset and --from-time.", config.name)
        else:
            _put_source_offsets(
                backend,
                transaction,
                resolve_start_offsets(admin, list_source_partitions(admin, config.source.topics), start),
            )

    run_fenced_transaction(backend, transaction_body)


def skip_lost_offsets(backend: KafkaBackend) -> None:
    """Advance each lost offset to the first unread one that still exists, and accept missing shard records."""

    def transaction_body(transaction: JobTransaction) -> None:
        for state in backend.admin.wait(
            fetch_input_states(backend.admin, backend.control.cache, backend.config.input_topics)
        ):
            if loss := state.describe_loss():
                log.warning(
                    "%s. Continuing %s at offset %d.", loss, format_partition(state.partition), state.next_offset
                )
                source_offset = SourceOffset(state.next_offset, state.topic_id) if state.topic_id else None
                transaction.put_source_offset(state.partition, source_offset)
        backend.control.cache.skip_commits(transaction)

    run_fenced_transaction(backend, transaction_body)


def _put_source_offsets(backend: KafkaBackend, transaction: JobTransaction, offsets: dict[Partition, int]) -> None:
    topic_infos = backend.admin.describe_topics({topic for topic, _ in offsets})
    for partition, offset in offsets.items():
        transaction.put_source_offset(partition, SourceOffset(offset, topic_infos[partition[0]].id))
