"""Confirms a conclusion that depends on an end offset.

A broker that resumes after a pause answers as the leader until it learns that it has been replaced. Its end offsets
are then stale, so committed records look missing or aborted.
"""

import time

CONFIRMATION_DELAY_SECONDS = 3
"""A resumed broker fetches the cluster's metadata well within this time."""
_EXPIRY_SECONDS = 900
"""Long enough for the restore that precedes the second check."""


class UnconfirmedError(Exception):
    """The task must drop its transaction, wait `CONFIRMATION_DELAY_SECONDS`, and initialize its partitions again."""


class Confirmations:
    """It must outlive a reset of its task."""

    def __init__(self) -> None:
        self._first_seen_at: dict[str, float] = {}

    def require_repeat(self, conclusion: str) -> None:
        """Raise `UnconfirmedError` unless an earlier call had the same `conclusion`."""
        now = time.monotonic()
        self._first_seen_at = {key: at for key, at in self._first_seen_at.items() if now - at < _EXPIRY_SECONDS}
        if conclusion not in self._first_seen_at:
            self._first_seen_at[conclusion] = now
            raise UnconfirmedError(conclusion)
