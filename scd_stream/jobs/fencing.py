"""Read-modify-write transactions on the control records that all processes of a dimension share."""

from collections.abc import Callable

from scd_stream.backends.base import Backend, JobTransaction
from scd_stream.common.retry import RetryPolicy

_RETRY = RetryPolicy(0.1, 2, multiplier=1.5, has_jitter=True, timeout_seconds=30, max_attempts=9)
"""`max_attempts` limits lost races, which fail at once. `timeout_seconds` limits outages, which fail slowly."""


def run_fenced_transaction[T](backend: Backend, body: Callable[[JobTransaction], T]) -> T:
    """Run `body` and commit its writes, unless another such transaction began meanwhile. In that case, run it again.

    All of these transactions use one writer name, so each fences the previous one. Raises OutageError if every
    attempt fails.
    """

    def run_attempt() -> T:
        transaction = backend.open_transaction("control")
        result = body(transaction)
        transaction.commit()
        return result

    return _RETRY.call(run_attempt)
