"""What can be observed about a member. Times are microseconds since 1970, in UTC.

Values are canonical, so that `==` compares them by type and they can be published as they are:

    string, int, bool   themselves; an int fits 64 signed bits
    float               a finite float, or "NaN", "Infinity", "-Infinity"
    decimal             text without an exponent or trailing zeros: "1.5"
    date, timestamp     "2024-03-01"; "2024-03-01T09:00:00Z", or with six digits of fraction
    uuid, bytes, json   lower-case text; base64 text; compact JSON text with sorted keys

These structs and numbers are part of the stored format: only append to them.
"""

from typing import Any, Final, NamedTuple

from msgspec import Struct

Values = tuple[Any, ...]
LogPosition = int | float | str | None
ARRIVAL_POSITION: Final = ""
"""The position of every event of a log that has no positions. Events of one time then keep their order of arrival."""

# Change events that are ordered by their own time.
UPSERT: Final = 0
DELETE: Final = 1
# Change events whose log order takes precedence over their time.
LOG_UPSERT: Final = 2
LOG_DELETE: Final = 3
LOG_READ: Final = 4
TOMBSTONE: Final = 5
# What a table event implies for one member.
TRUNCATE: Final = 6
SNAPSHOT_ROW: Final = 7
ABSENT: Final = 8
SNAPSHOT_SKIPPED: Final = 9  # The member's row was invalid, or the snapshot's deletes were withheld.
# The start and the end of an imported row.
IMPORTED: Final = 10
IMPORTED_END: Final = 11
FACT: Final = 12
JOINED: Final = 13  # A row that the member refers to has changed. It has no values, since the fold looks them up.

LOG_KINDS: Final = frozenset({LOG_UPSERT, LOG_DELETE, LOG_READ, TOMBSTONE})
CHANGE_KINDS: Final = frozenset({UPSERT, DELETE, LOG_UPSERT, LOG_DELETE, TOMBSTONE})
SNAPSHOT_KINDS: Final = frozenset({SNAPSHOT_ROW, ABSENT, SNAPSHOT_SKIPPED})
TABLE_EVENT_KINDS: Final = SNAPSHOT_KINDS | {TRUNCATE}
DELETE_KINDS: Final = frozenset({DELETE, LOG_DELETE, TOMBSTONE, TRUNCATE, ABSENT, IMPORTED_END})

# Bits of `Observation.flags`, for the row events of a database's log. Format 1 stored none.
POSITIONED: Final = 1  # It has a log position, by which a redelivery is recognized.
MAY_REPEAT: Final = 2  # An earlier event of the member may have the same log position.
TAKES_KEY: Final = 4  # An insert, or an update to this business key.
LEAVES_KEY: Final = 8  # A delete, or an update to another business key.
FULL_BEFORE: Final = 16  # `before` is of a full row image, so a mismatch proves that it is another row.
MAY_BE_RESENT: Final = 32  # A redelivery is not recognized, so a repeated insert can look like another row.
# Bits that only the observations of a joined table have.
SNAPSHOT_READ: Final = 64  # A connector's snapshot read, where the kind does not show it.
MAY_BE_OTHER_ROW: Final = 128  # A delete of a row that may never have passed the filter.
MOVES_KEY: Final = TAKES_KEY | LEAVES_KEY

LATE_MARKER: Final = "late"
"""`Observation.detail` of a stored change event that arrived after an observation with a later time."""

MIN_TIME: Final = -(2**62)
MAX_TIME: Final = 2**62


def get_position_sort_key(position: LogPosition) -> tuple[int, int | float | str]:
    """Return a key that orders positions even if a source mixes numbers, text and None."""
    return (0, 0) if position is None else (2 if isinstance(position, str) else 1, position)


class ErasedChanges(NamedTuple):
    """What a stored observation changed in the columns whose values were erased. Every fold repeats it."""

    versioned_mask: int
    overwritten_mask: int
    time: int
    """When the observation took effect."""
    initial_values: dict[int, Any]
    """By erased type 3 column: the `inferred` value that it has instead of null, from the member's first row on."""

    def fill_initial_values(self, values: Values) -> Values:
        return tuple(self.initial_values.get(index) if value is None else value for index, value in enumerate(values))

    def merge(self, other: ErasedChanges | None) -> ErasedChanges:
        """Add what another erasure recorded for the same step."""
        if other is None:
            return self
        masks = self.versioned_mask | other.versioned_mask, self.overwritten_mask | other.overwritten_mask
        return ErasedChanges(*masks, self.time, other.initial_values | self.initial_values)


class Observation(Struct, array_like=True, omit_defaults=True, gc=False):
    business_key: bytes
    """The canonical business key. Empty for a truncate."""
    kind: int
    time: int
    values: Values = ()
    """One value for each column, or empty for a delete. A fact has only its business key columns.

    In a joined table whose key is not unique, a delete has the values of its row.
    """
    position: LogPosition = None
    """The sequence or log position. Positions of one source compare with `<`."""
    origin: str = ""
    """`topic/partition`, or a file's name."""
    offset: int = 0
    """The Kafka offset or the line number."""
    schema_version: int = 1
    unchanged_mask: int = 0
    """A bit for each column that keeps its previous value. Such a column is None in `values`."""
    source_time: int | None = None
    """The input's own time, if `time` is another. See `original_time`, `fact_time` and `get_effective_time`."""
    raw: bytes | None = None
    """The original message, if the shard may reject the observation. Never stored."""
    detail: Any = None
    """Depends on `kind`. Read it through `is_late`, `erased_changes`, `message_key` or `imported_row_metadata`."""
    ambiguous: bytes = b""
    """A bit for each column where an equivalent of the previous value is no change. See `history.equivalence`."""
    flags: int = 0
    before: int | None = None
    """The digest of the row's values before the change. Only for a delete, or with MAY_REPEAT."""
    commit_time: int | None = None
    """The commit time. Set only if `source.time` dates the event."""
    log_position: LogPosition = None
    """The log position. Set only if `position` is a `source.sequence` and `source.time` dates the event."""
    clock_shift: int = 0
    """If `time` is from a local time that occurs twice: the microseconds until the second occurrence."""
    legacy: tuple[int, LogPosition] | None = None
    """The time and position under which format 1 stored this event, if they differ. Never stored."""
    fingerprint: int | None = None
    """A digest of the event's full row images. It distinguishes changes that share a position."""
    is_uncounted: bool = False
    """Set on all but the last observation of one input, so that the input has one outcome. Never stored."""

    @property
    def original_time(self) -> int:
        """The time that the source gave a change event, before any ordering rule moved it."""
        return self.time if self.source_time is None else self.source_time

    @property
    def is_moved(self) -> bool:
        """Whether an ordering rule has set the `time` of a change event."""
        return self.source_time is not None

    @property
    def is_late(self) -> bool:
        """Whether a stored change event arrived after an observation with a later time. No rule depends on it."""
        return bool(self.detail == LATE_MARKER)

    @property
    def erased_changes(self) -> ErasedChanges | None:
        if type(self.detail) is not dict:
            return None
        versioned_mask, overwritten_mask, time, initial_values = self.detail.values()
        # A mask of over 64 columns is stored as text.
        return ErasedChanges(int(versioned_mask), int(overwritten_mask), time, initial_values)

    @property
    def fact_time(self) -> int:
        """The time of a stored fact. Its `time` only sorts it in the observation log."""
        assert self.source_time is not None
        return self.source_time

    @property
    def message_key(self) -> bytes | None:
        """The Kafka key of a fact."""
        key: bytes | None = self.detail
        return key

    @property
    def imported_row_metadata(self) -> tuple[int, list[Any] | None]:
        """The row flags and the audit values of an imported row."""
        row_flags, audit_values = self.detail
        return row_flags, audit_values


class InvalidInput(Struct, array_like=True, omit_defaults=True, gc=False):
    """Input that cannot be applied."""

    reason: str
    """A fixed identifier, such as `wrong_type`."""
    message: str
    """Names the location, the value and the remedy. It contains row values, so it is never logged."""
    column: str | None = None
    origin: str = ""
    offset: int = 0
    raw: bytes | None = None
    raw_key: bytes | None = None
    timestamp: int | None = None
    """Kafka's timestamp, in milliseconds."""
    business_key: bytes | None = None
    """The business key, if it could be read."""
    original_size: int | None = None
    """The length of the original message, if `raw` is truncated."""
