"""The names and sentences with which `explain` describes observations and their outcomes."""

from scd_stream.model import observation as kinds

OUTCOME_DESCRIPTIONS = {
    "new": "The member's first values open a row.",
    "versioned": "A type 2 column changed, which closes the previous row and opens this one.",
    "returned": "The member was inserted again after a delete, which opens a new row.",
    "inferred": "A fact referred to an unknown business key, which creates an inferred row.",
    "imported": "The row was imported unchanged.",
    "replaced": "It is in the same history.granularity unit as the row's start, so it replaces the row's values.",
    "undone": "It reverts a change in the same history.granularity unit, so the previous row continues.",
    "filled": "The member's first source values fill the inferred row in place.",
    "reopened": "The member was inserted again. The dimension has no type 2 column, so its only row reopens.",
    "overwritten": "No type 2 column changed, so the row is overwritten in place.",
    "deleted": "The member was deleted from the source, which closes the row.",
    "ended": "The imported row's validity interval ends at this time.",
    "removed": 'history.on_delete is "remove", so the member\'s rows are deleted.',
    "merged": "It has the same time as another change, so both are applied as one.",
    "unchanged": "No stored value changed.",
    "ignored": 'history.on_delete is "ignore", so the row stays current.',
    "displaced": "Another source row has taken this business key, so this delete does not close the member's row.",
    "superseded": "A later observation with the same timestamp overrides it.",
    "silenced": "The member has a change event within snapshot.margin, so the snapshot is ignored for it.",
    "spared": "The snapshot's row was invalid or its deletes were withheld, so the snapshot is ignored for the member.",
}
"""The sentence that explains each outcome."""
ROW_OPENING_OUTCOMES = frozenset({"new", "versioned", "returned", "inferred", "imported", "replaced"})
NO_OP_OUTCOMES = frozenset({"unchanged", "ignored", "displaced", "superseded", "silenced", "spared"})
KIND_NAMES = {
    kinds.UPSERT: "event",
    kinds.LOG_UPSERT: "event",
    kinds.DELETE: "delete",
    kinds.LOG_DELETE: "delete",
    kinds.LOG_READ: "read",
    kinds.TOMBSTONE: "tombstone",
    kinds.TRUNCATE: "truncate",
    kinds.SNAPSHOT_ROW: "snapshot row",
    kinds.ABSENT: "absent from snapshot",
    kinds.SNAPSHOT_SKIPPED: "snapshot",
    kinds.IMPORTED: "import",
    kinds.IMPORTED_END: "import",
    kinds.FACT: "fact",
}
