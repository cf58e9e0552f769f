"""The errors for an internal topic that has lost data, one for each cause: missing, recreated or truncated."""

from scd_stream.backends.kafka.admin import TopicInfo
from scd_stream.errors import ScdError

_REMEDY = (
    "Processing stopped to avoid reassigning surrogate keys. "
    "Restore a backup, or import the target table. See 'A lost internal topic' in docs/runbooks.md."
)


def require_same_topic(name: str, expected_id: str, actual: TopicInfo | None) -> None:
    if actual is None:
        raise ScdError(f"Internal topic {name} is missing: expected topic ID {expected_id}. {_REMEDY}")
    if actual.id != expected_id:
        raise ScdError(
            f"Internal topic {name} was recreated: expected topic ID {expected_id}, found {actual.id}. {_REMEDY}"
        )


def build_missing_topic_error(name: str, evidence: str) -> ScdError:
    """`evidence` says why the topic should exist, when its ID is unknown."""
    return ScdError(f"Internal topic {name} is missing or empty: {evidence}. {_REMEDY}")


def build_truncated_topic_error(name: str, evidence: str) -> ScdError:
    """`evidence` names the partition, and the expected and the actual offset."""
    return ScdError(f"Internal topic {name} was truncated: {evidence}. {_REMEDY}")
