"""The scope of each stored key prefix, which determines how a backup moves its records to other shards."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Final


class Scope(Enum):
    MEMBER = auto()
    """The prefix letter is followed by a business key. The record moves, unchanged, to that key's shard."""
    NESTED = auto()
    """The prefix letter and a join's number are the root of that table's store, which has the other prefixes."""
    REFERENCES = auto()
    """The key has a join's number, a key of that table, and last the business key of a member that referred to it."""
    REPLICATED = auto()
    """Equal in every shard that has processed the same broadcast records. A restore copies it to every shard."""
    REBUILT = auto()
    """A restore computes it from the other records."""
    TRANSIENT = auto()
    """A cache, or the progress of a job or of a topic. A restored shard starts without it."""


PREFIX_SCOPES: Final[Mapping[bytes, Scope]] = {
    b"h": Scope.MEMBER,  # Member states.
    b"p": Scope.MEMBER,  # Pages.
    b"e": Scope.MEMBER,  # Erasures, with or without a member.
    b"a": Scope.NESTED,  # Child tables.
    b"j": Scope.NESTED,  # Broadcast tables.
    b"i": Scope.REFERENCES,
    b"k": Scope.REPLICATED,  # Table events.
    b"g": Scope.REPLICATED,  # The erased keys of all shards.
    b"d": Scope.REBUILT,  # Schema versions, which include the shard count.
    b"n": Scope.REBUILT,  # The member index.
    b"s": Scope.REBUILT,  # Shard metadata.
    b"x": Scope.REBUILT,  # Parts of large values.
    b"b": Scope.TRANSIENT,  # A running snapshot's seen members.
    b"c": Scope.TRANSIENT,  # The snapshot cache.
    b"q": Scope.TRANSIENT,  # The pending queue, which a backup processes first.
    b"t": Scope.TRANSIENT,  # The last changelog frame's header.
    b"v": Scope.TRANSIENT,  # A running snapshot's deferred rows.
    b"w": Scope.TRANSIENT,  # Consumed records by session.
}
