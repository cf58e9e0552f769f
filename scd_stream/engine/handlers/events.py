"""Applies change events. `HistoryProcessor.apply_event` appends an event that is in order, and repairs a late one."""

from functools import partial

from scd_stream.engine.output_collector import MAX_COMMIT_BYTES
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.processor import HistoryProcessor
from scd_stream.model.observation import MIN_TIME
from scd_stream.model.shard_records import EventBatch


def apply_events(context: ShardContext, batch: EventBatch) -> int:
    """Return the number of events processed."""
    outcomes: list[str] = []
    processed_count = _apply_events(context, batch, outcomes)
    context.output.counters.outcomes.update(outcomes)
    return processed_count


def _apply_events(context: ShardContext, batch: EventBatch, outcomes: list[str]) -> int:
    updater, output = context.updater, context.output
    processor, plans, members = updater.processor, updater.plans, updater.members
    apply_event, emit_changes, rewriter = processor.apply_event, updater.emit_changes, processor.rewriter
    has_checks, latest_version = updater.validator.has_checks, plans.latest_version
    replay_id = batch.job_id if batch.replaying else ""
    cutover = MIN_TIME if replay_id else context.metadata.cutover
    apply_to_copy = partial(HistoryProcessor.apply_event, replay_id=replay_id)
    if output.size_bytes > MAX_COMMIT_BYTES:
        return 0
    member_states = members.iter_for_update([event.business_key for event in batch.items])
    processor.begin_batch(batch.items)
    for index, (event, member_state) in enumerate(zip(batch.items, member_states, strict=True)):
        if event.schema_version != latest_version:
            plans.upgrade_observation(event)
        is_counted = not event.is_uncounted
        outcome: str | None
        if event.time <= cutover:
            outcome = "already_applied"
        elif has_checks and (violation := updater.validate(member_state, event, replaying=batch.replaying)):
            if violation.action == "halt":
                context.halt(event, violation.column)
                return index
            outcome = "invalid"
        # The decoder sets `raw` on every event that has a long value.
        elif (event.raw is not None or event.time <= member_state.last_time) and not updater.validate_size(
            member_state, event, apply_to_copy
        ):
            outcome = "invalid"
        else:
            if event.raw is not None or event.detail is not None or not is_counted:
                event.raw = event.detail = None  # Format 1 batches have a marker in `detail`.
                event.is_uncounted = False
            is_new = apply_event(member_state, event, replay_id)
            if rewriter.pending:
                updater.suspend_change(input_count=int(is_counted), is_drift=False)
                return index + 1
            if (outcome := emit_changes()) is None:
                outcome = "unchanged" if is_new else "duplicate"
                if output.emits_unchanged:
                    output.emit_unchanged(member_state)
        if is_counted:
            outcomes.append(outcome)
        if output.size_bytes > MAX_COMMIT_BYTES or context.is_past_deadline():
            return index + 1
    return len(batch.items)
