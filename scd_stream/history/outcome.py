"""What the fold did with an observation. The values are public: `explain` prints them."""

from enum import StrEnum, auto


class Outcome(StrEnum):
    # The observation opened a row.
    NEW = auto()
    VERSIONED = auto()
    RETURNED = auto()
    """The new row follows a gap."""
    INFERRED = auto()
    IMPORTED = auto()
    REPLACED = auto()
    """The new row replaces one that started in the same unit of `history.granularity`."""

    # The observation changed a row in place.
    OVERWRITTEN = auto()
    FILLED = auto()
    """An inferred row got its first source values."""
    REOPENED = auto()
    """A deleted member with no type 2 column returned."""
    UNDONE = auto()
    """It reverted a change or a delete of the same unit of `history.granularity`."""
    DELETED = auto()
    ENDED = auto()
    """An imported row reached its end."""
    REMOVED = auto()
    """A delete under `on_delete = "remove"`."""

    MERGED = auto()
    """A change of a joined table, applied in one step with another change of the same instant."""

    # The observation changed no row.
    UNCHANGED = auto()
    IGNORED = auto()
    """A delete under `on_delete = "ignore"`."""
    DISPLACED = auto()
    """The delete of a source row whose business key another row has taken."""
    SUPERSEDED = auto()
    """A later observation has the same time."""
    SILENCED = auto()
    """A snapshot with a change event within `snapshot.margin` before it."""
    SPARED = auto()
    """A snapshot whose row for the member was invalid, or whose deletes were withheld."""

    PENDING = auto()
    """Not final: the observation is applied when the fold passes its time, unless a later one supersedes it."""
