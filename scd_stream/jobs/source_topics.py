"""Detects a config that has an existing dimension's name but other source topics."""

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.schema.diff import SchemaChange


def compare_source_topics(backend: Backend) -> list[SchemaChange]:
    """Return a change for each added topic. A config may omit topics, as one for `apply` or `load` does."""
    accepted = _get_accepted_topics(backend)
    effect = (
        f"Its events merge into this dimension, which has read {', '.join(sorted(accepted)) or 'no topic'} so far. "
        "For a separate dimension, change `name` instead."
    )
    added = [topic for topic in backend.source_topics if topic not in accepted]
    joins = {topic: f"joins.{name}" for name, join in backend.config.joins.items() for topic in join.topics}
    return [
        SchemaChange("migration", f"{joins.get(topic, 'source')}.topics", f"{topic} added", effect) for topic in added
    ]


def has_unrecorded_topics(backend: Backend) -> bool:
    """Return True for a dimension of release 0.1.0, until a config with source topics writes to it."""
    return bool(backend.source_topics) and backend.control.get_source_topics() is None


def record_source_topics(backend: Backend, transaction: JobTransaction) -> None:
    """Add the configured topics to the accepted ones. None is removed, since its events are in the dimension."""
    if backend.topics:
        transaction.put_source_topics(_get_accepted_topics(backend) | set(backend.source_topics))


def _get_accepted_topics(backend: Backend) -> set[str]:
    if backend.topics is None:
        return set()
    if (recorded := backend.control.get_source_topics()) is not None:
        return set(recorded)
    # Release 0.1.0 recorded no topics, but it has a source offset in each one that it read.
    consumed = {topic for topic, _ in backend.control.get_source_offsets()} - set(backend.config.fact_topics)
    configured = set(backend.source_topics)
    if consumed & configured and (unread := configured - consumed):
        # Its workers may have been waiting for a topic to be created.
        return consumed | (unread - backend.topics.find_existing_topics(unread))
    return consumed or configured
