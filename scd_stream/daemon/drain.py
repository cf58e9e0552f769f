"""`run --drain`: waits until the workers have processed all input that existed when it started."""

import logging
from collections.abc import Callable

from scd_stream.backends.kafka.consumer_loop import WorkerContext
from scd_stream.backends.kafka.lost_offsets import fetch_input_states, require_no_loss
from scd_stream.backends.kafka.offset_ranges import list_source_partitions
from scd_stream.backends.kafka.shard_task import ShardTask
from scd_stream.backends.kafka.watchdog import WorkerWatchdog
from scd_stream.backends.timeouts import NoProgressError
from scd_stream.errors import GuardError, OutageError
from scd_stream.jobs.job import RUNNING

log = logging.getLogger(__name__)


def wait_until_drained(context: WorkerContext, task: ShardTask) -> None:
    config, admin, control = context.config, context.admin, context.control

    def wait_until(is_done: Callable[[], bool]) -> None:
        watchdog = WorkerWatchdog(admin, control)
        while not context.stopping.wait(0.05):
            try:
                control.poll()
                if is_done():
                    return
            except NoProgressError:
                raise
            except OutageError as error:
                log.warning("%s: %s Trying again.", config.name, error)
            watchdog.check()

    def get_halt_reasons() -> dict[int, str]:
        # Ignore the stored halt of a local shard that is retrying, because a config change may have resolved it.
        retrying = {shard_id for shard_id, shard in list(task.shards.items()) if not shard.halt_reason}
        return {shard_id: reason for shard_id, reason in control.get_halt_reasons().items() if shard_id not in retrying}

    input_end_offsets = admin.get_high_watermarks(
        list_source_partitions(admin, config.input_topics) if config.input_topics else []
    )
    # The stored offset of a recreated topic may be greater than its entry in `input_end_offsets`.
    require_no_loss(admin.wait(fetch_input_states(admin, control, config.input_topics)))
    event_end_offsets = {key: end for key, end in input_end_offsets.items() if key[0] not in config.fact_topics}
    wait_until(lambda: control.has_reached_offsets(event_end_offsets))
    # Facts wait for their shards, and a halted one does not answer.
    wait_until(lambda: control.has_reached_offsets(input_end_offsets) or (task.is_ready and bool(get_halt_reasons())))
    shard_end_offsets = admin.get_topic_high_watermarks([config.get_internal_topic("shards")])

    def are_shards_drained() -> bool:
        if not task.is_ready:
            return False
        committed = admin.get_committed_shard_offsets(context.dimension.identity, shard_end_offsets)
        return all(
            committed.get(key, 0) >= end or key[1] in get_halt_reasons() for key, end in shard_end_offsets.items()
        )

    wait_until(are_shards_drained)
    if not context.stopping.is_set():
        if halt_reasons := get_halt_reasons():
            raise GuardError("\n".join(halt_reasons.values()))
        # Wait for the scheduler to finish and report an import or migration that ran without a worker.
        wait_until(lambda: all(record.state == RUNNING for record in control.list_jobs()))
