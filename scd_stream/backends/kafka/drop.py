"""Finds the topics, consumer groups and local caches of a dimension on Kafka."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from confluent_kafka import KafkaError

from scd_stream.backends.kafka.admin import COORDINATOR_TIMEOUT_SECONDS, KafkaAdmin
from scd_stream.backends.kafka.backend import KafkaBackend
from scd_stream.backends.resources import DropPlan
from scd_stream.common.retry import RetryPolicy
from scd_stream.config import Config
from scd_stream.config.outputs import OUTPUTS
from scd_stream.errors import GuardError, OutageError
from scd_stream.state.rocksdb_store import RocksDBStore

_GROUP_SUFFIXES = r"intake|shards|joins|facts|reader|subscriber\..+"
_INTERNAL_TOPICS = ("shards", "state", "control", "lookups")
_DELETION_RETRY = RetryPolicy(0.05, 0.05, timeout_seconds=30)


@contextmanager
def open_drop_plan(config: Config) -> Iterator[DropPlan]:
    """Hold the locks on the local caches while the plan is open. Raises GuardError if workers are running."""
    plan = DropPlan()
    with ExitStack() as stack:
        backend = stack.enter_context(closing(KafkaBackend(config)))
        admin = backend.admin
        groups = _list_idle_groups(admin)
        # Workers may have started while the user was being asked.
        plan.add_step([f"group {group}" for group in groups], lambda: _delete_groups(admin, _list_idle_groups(admin)))
        for lock_path in sorted(config.state.dir.glob(f"{config.name}.cache-*/lock")):
            stack.enter_context(closing(RocksDBStore(lock_path.parent)))
            plan.add_store(lock_path.parent)
        own_topics, shared_topics = _classify_topics(backend)
        plan.kept += [f"topic {topic}, which other dimensions may write" for topic in shared_topics]
        # The control topic goes last, so that an interrupted drop leaves a dimension that refuses to start.
        control_topics = own_topics & {config.get_internal_topic("control")}
        for topics in filter(None, [sorted(own_topics - control_topics), sorted(control_topics)]):
            plan.add_step([f"topic {topic}" for topic in topics], partial(_delete_topics, admin, topics))
        yield plan


def _classify_topics(backend: KafkaBackend) -> tuple[set[str], list[str]]:
    """Return the existing topics that only this dimension uses, and its outputs that have a name of their own."""
    config = backend.config
    outputs = {*map(config.get_output_topic, OUTPUTS), *map(config.get_keyed_topic, config.facts)}
    internal = {config.get_output_topic("changes"), *map(config.get_internal_topic, _INTERNAL_TOPICS)}
    # The default topic of an output that was renamed later.
    defaults = {f"{config.name}.{output}" for output in OUTPUTS}
    inputs = {*config.input_topics, *(backend.control.get_source_topics() or [])}
    inputs |= {topic for topic, _ in backend.control.get_source_offsets()}
    existing = backend.topics.find_existing_topics((outputs | internal | defaults) - inputs)
    own_topics = {topic for topic in existing if topic in internal or topic.startswith(f"{config.name}.")}
    return own_topics, sorted(existing - own_topics)


def _list_idle_groups(admin: KafkaAdmin) -> list[str]:
    name = admin.config.name
    pattern = re.compile(rf"{re.escape(name)}\.({_GROUP_SUFFIXES})")
    groups = {group: is_active for group, is_active in admin.list_groups().items() if pattern.fullmatch(group)}
    if active_groups := sorted(group for group, is_active in groups.items() if is_active):
        raise GuardError(
            f"Workers of {name} are running: the group {active_groups[0]} has members. Stop them first. "
            "A killed worker stays a member until its session.timeout.ms has passed."
        )
    return sorted(groups)


def _delete_groups(admin: KafkaAdmin, groups: list[str]) -> None:
    admin = admin.with_timeout(COORDINATOR_TIMEOUT_SECONDS)
    for future in admin.requests.client.delete_consumer_groups(groups).values() if groups else ():
        admin.wait(admin.requests.await_future(future, KafkaError.GROUP_ID_NOT_FOUND))


def _delete_topics(admin: KafkaAdmin, topics: list[str]) -> None:
    for future in admin.requests.client.delete_topics(topics, request_timeout=30).values():
        admin.wait(admin.requests.await_future(future, KafkaError.UNKNOWN_TOPIC_OR_PART))

    def require_deleted() -> None:
        if remaining := admin.describe_topics(topics):
            raise OutageError(f"Kafka has not yet deleted the topic {min(remaining)}. Run `drop` again.")

    _DELETION_RETRY.call(require_deleted)
