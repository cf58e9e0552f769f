"""Logs the invalid input that a worker commits: reason, column and count, and never a row value."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping

log = logging.getLogger(__name__)
_INTERVAL_SECONDS = 60
_MAX_CAUSES = 5


class InvalidLog:
    """Writes at most one line a minute. Counts accumulate between lines."""

    def __init__(self, name: str, get_time: Callable[[], float] = time.monotonic) -> None:
        self._name, self._get_time = name, get_time
        self._pending = Counter[str]()
        self._next_log_time = get_time()

    def add_counts(self, causes: Mapping[str, int]) -> None:
        self._pending.update(causes)
        if self._get_time() >= self._next_log_time:
            self.flush_counts()

    def flush_counts(self) -> None:
        if self._pending:
            top_causes = ", ".join(f"{count:,} {cause}" for cause, count in self._pending.most_common(_MAX_CAUSES))
            log.warning(
                "%s: inputs sent to `invalid`: %s (%s). `scd-stream check` shows why. "
                "If the config is wrong, correct it, `migrate`, and then `replay --invalid`.",
                self._name,
                f"{self._pending.total():,}",
                top_causes,
            )
            self._pending.clear()
            self._next_log_time = self._get_time() + _INTERVAL_SECONDS
