"""Epochs distinguish two histories of a dimension that continue from the same backup.

Each time a shard is opened, its first commit that publishes rows records an epoch: a random id under the first
`_seq`. A restored state starts other epochs, so it disagrees with a reader about the epoch of the reader's last `_seq`.
"""

import uuid

EPOCH_PREFIX = "epoch/"


def start_epoch(shard_id: int, first_sequence: int) -> dict[str, bytes | None]:
    """Return the control record of a new epoch."""
    return {build_epoch_key(shard_id, first_sequence): b'"%s"' % uuid.uuid4().hex[:12].encode()}


def build_epoch_key(shard_id: int, first_sequence: int) -> str:
    return f"{EPOCH_PREFIX}{shard_id}/{first_sequence:020}"
