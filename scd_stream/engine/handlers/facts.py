"""Resolves the surrogate key of each fact, and infers the members that do not exist yet."""

from scd_stream.common.serde import pack
from scd_stream.engine.shard_context import ShardContext
from scd_stream.history.direct_inserts import infer_member
from scd_stream.model.observation import Observation
from scd_stream.model.shard_records import FactBatch
from scd_stream.sources.facts import add_surrogate_key


def resolve_facts(context: ShardContext, batch: FactBatch) -> int:
    """Return the number of facts processed, which is all of them."""
    updater, output = context.updater, context.output
    processor, members = updater.processor, updater.members
    facts = batch.items if batch.topic else _skip_facts_with_rows(context, batch.items)
    member_states = members.load(fact.business_key for fact in facts)
    surrogate_keys = {}
    for fact in facts:
        key = fact.business_key
        member_state = member_states.get(key)
        row = processor.open_history(key, member_state).find_row_at(fact.time) if member_state else None
        outcome = "keyed" if row or not fact.values else "unknown"
        if row is None and key and batch.infer:
            member_states[key] = member_state = member_state or members.get_or_create(key)
            members.mark_dirty(key, member_state)
            infer_member(processor, member_state, updater.plans.upgrade_observation(fact))
            updater.emit_changes()
            row, outcome = processor.open_history(key, member_state).find_row_at(fact.time), "inferred"
        surrogate_key = row.surrogate_key if row else batch.unknown
        if batch.request_id:
            surrogate_keys[fact.position] = surrogate_key
            if fact.is_uncounted:  # The request is repeated.
                continue
        elif batch.topic and fact.raw:
            keyed_fact = add_surrogate_key(fact.raw, batch.column, surrogate_key)
            output.buffer_message(batch.topic, fact.message_key, keyed_fact)
        output.counters.outcomes[outcome] += 1
        if batch.topic:
            output.counters.outputs["keyed"] += 1
    if batch.topic and surrogate_keys:
        output.buffer_message(batch.topic, batch.request_id.encode(), pack(surrogate_keys))
    return len(batch.items)


def _skip_facts_with_rows(context: ShardContext, facts: list[Observation]) -> list[Observation]:
    """Count the facts whose member has rows, and return the others. Only valid if no keyed fact is published."""
    keys_without_rows = context.updater.members.find_keys_without_rows({fact.business_key for fact in facts})
    remaining = [fact for fact in facts if fact.business_key in keys_without_rows]
    context.output.counters.outcomes["keyed"] += len(facts) - len(remaining)
    return remaining
