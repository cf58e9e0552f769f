"""Decides whether a restored dimension may take over the table that its predecessor wrote."""

from operator import le

from scd_stream.errors import GuardError
from scd_stream.model.identity import is_predecessor
from scd_stream.sinks.base import SinkCheckpoint
from scd_stream.sinks.change_stream import ChangeStream
from scd_stream.sinks.comparison import RowComparison


def needs_takeover(checkpoint: SinkCheckpoint | None, identity: str) -> bool:
    """A takeover goes only to a later restore, so the `apply` of a predecessor cannot take the table back."""
    return checkpoint is not None and is_predecessor(checkpoint.position.identity, identity)


def check_takeover(
    table_name: str, checkpoint: SinkCheckpoint | None, change_stream: ChangeStream, comparison: RowComparison
) -> None:
    """Raise GuardError if a resync would undo changes from after the backup. `comparison` must be filled."""
    if checkpoint is None or not needs_takeover(checkpoint, change_stream.identity):
        return
    position = checkpoint.position
    backup_sequences = change_stream.ancestors.get(position.identity)
    if backup_sequences and all(map(le, position.sequences, backup_sequences, strict=True)):
        conflict_count = comparison.count_reassigned_keys()  # Only if the predecessor's state had diverged.
    else:
        conflict_count = sum(difference.kind in ("extra", "different") for difference in comparison.iter_differences())
    if conflict_count:
        raise GuardError(
            f"target: {table_name} has changes from after the backup: {conflict_count:,} of its "
            f"{comparison.actual_row_count:,} rows are missing from the restored dimension or differ from it. The "
            "rows were not changed. To keep their surrogate keys, restore a newer backup. Otherwise process the input "
            "that followed the backup, list the rows with `scd-stream verify`, and replace them with "
            "`scd-stream verify --mend`."
        )
