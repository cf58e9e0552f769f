"""The public exceptions, classified by exit code. A message names the cause and the remedy, and never a secret."""


class ScdError(Exception):
    """The operation failed. This is the base class of all scd-stream errors."""

    exit_code = 1


class UsageError(ScdError):
    """An argument, the config or an input file is invalid. Nothing was changed."""

    exit_code = 2


class GuardError(ScdError):
    """A safety check, such as `snapshot.max_deleted` or `source.max_invalid`, stopped the operation."""

    exit_code = 3


class OutageError(ScdError):
    """An external system is temporarily unavailable. The operation can be retried."""
