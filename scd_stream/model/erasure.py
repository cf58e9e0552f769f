"""The stored record of a member's erasure. Only append fields, with defaults."""

from msgspec import Struct

from scd_stream.model.observation import ErasedChanges, Values


class Erasure(Struct, array_like=True, frozen=True, gc=False):
    """Stored under a business key, whether or not a member has that key."""

    column_indexes: tuple[int, ...] | None
    """The requested columns. None means all but the business key, including those that a migration adds later."""
    replacements: Values
    """Each column's `inferred` value at the time, so that an edit of that setting starts no version."""
    time: int
    job_id: str
    joined_changes: tuple[ErasedChanges, ...] = ()
    """What the changes of joined tables did to the erased columns, sorted by time. The log has no entry for them."""
    end_times: dict[int, int] = {}
    """By joined column whose erasure was undone: the time up to which its lookups stay erased."""
