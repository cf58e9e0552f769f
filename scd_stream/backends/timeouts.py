"""Timeouts on no progress. A command ends with the error, and a daemon logs it and retries."""

import time

from scd_stream.config import Config
from scd_stream.errors import OutageError

TIMEOUT_MARGIN_SECONDS = 30
_DEFAULT_TRANSACTION_TIMEOUT_MS = 30_000


class NoProgressError(OutageError):
    """A wait exceeded its timeout."""


class ProgressTimer:
    def __init__(self, timeout: float, problem: str, remedy: str) -> None:
        self._timeout, self._problem, self._remedy = timeout, problem, remedy
        self._progress: object = None
        self._changed_at = time.monotonic()

    def check(self, progress: object = None) -> None:
        """Raises NoProgressError once `progress` has had the same value for the whole timeout."""
        if progress != self._progress:
            self._progress, self._changed_at = progress, time.monotonic()
        elif time.monotonic() - self._changed_at > self._timeout:
            raise NoProgressError(f"{self._problem} for {self._timeout:g} s. {self._remedy}")


def get_transaction_timeout(config: Config) -> float:
    """Return `transaction.timeout.ms` in seconds."""
    return float((config.kafka or {}).get("transaction.timeout.ms", _DEFAULT_TRANSACTION_TIMEOUT_MS)) / 1000


def get_broker_timeout(config: Config) -> float:
    """It exceeds the transaction timeout, since a killed producer's transaction blocks readers that long."""
    return get_transaction_timeout(config) + TIMEOUT_MARGIN_SECONDS


def start_broker_timer(config: Config, operation: str) -> ProgressTimer:
    return ProgressTimer(
        get_broker_timeout(config),
        f"Kafka did not answer: {operation} made no progress",
        "Check the brokers and [kafka].",
    )
