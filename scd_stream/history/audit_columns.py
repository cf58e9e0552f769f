"""Updates audit values. They hold observation times, not wall-clock times, so arrival order cannot change them."""

from msgspec.structs import replace

from scd_stream.model.member_state import FIRST_ROW_FLAG, AuditValues, Row


def record_open(previous_row: Row | None, time: int, reason: str) -> AuditValues:
    if previous_row is None:
        return AuditValues(1, time, time, reason=reason)
    return AuditValues(
        ((previous_row.audit and previous_row.audit.version) or 0) + 1, time, time, versioned_at=time, reason=reason
    )


def record_close(audit: AuditValues, time: int) -> AuditValues:
    return replace(audit, versioned_at=time, changed_at=time)


def record_overwrite(audit: AuditValues, time: int) -> AuditValues:
    if audit.overwritten_at is not None and audit.overwritten_at >= time:
        return audit
    return replace(audit, overwritten_at=time, changed_at=max(time, audit.changed_at or time))


def undo_close(audit: AuditValues, flags: int) -> AuditValues:
    """Revert `record_close`, for a row whose successor was undone within one unit of `history.granularity`."""
    changed_at = audit.added_at if audit.overwritten_at is None else audit.overwritten_at
    return replace(audit, versioned_at=None if flags & FIRST_ROW_FLAG else audit.added_at, changed_at=changed_at)
