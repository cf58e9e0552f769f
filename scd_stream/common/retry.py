"""The retry policy that all loops share: exponential backoff, limited by time or attempts, and interruptible."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from scd_stream.errors import OutageError, ScdError

if TYPE_CHECKING:
    from tenacity import RetryCallState


class StoppingError(ScdError):
    """The process was asked to stop while it was waiting."""

    def __init__(self) -> None:
        super().__init__("Stopped.")


def is_outage(error: BaseException) -> bool:
    return isinstance(error, OutageError)


@dataclass(frozen=True)
class RetryPolicy:
    initial_delay_seconds: float
    max_delay_seconds: float
    multiplier: float = 2
    has_jitter: bool = False
    """Draw each delay uniformly from zero to its nominal value, so that competing processes diverge."""
    timeout_seconds: float | None = None
    """No retry follows a failure that occurs later than this after the start of the first attempt."""
    max_attempts: int | None = None

    def call[T](
        self,
        operation: Callable[[], T],
        *,
        is_retriable: Callable[[BaseException], bool] = is_outage,
        stop_event: threading.Event | None = None,
        on_retry: Callable[[BaseException, float], None] | None = None,
    ) -> T:
        """Call `operation` until it returns, and return its result. Blocks between attempts.

        `on_retry` receives the error and the delay in seconds before each wait. It may raise to end the retries.

        Raises:
            StoppingError: `stop_event` was set before or during a wait.
            Exception: The error of the last attempt, if it is not retriable or a limit of the policy is reached.
        """
        import tenacity  # Deferred, so that `--help` does not load it.

        def sleep(seconds: float) -> None:
            if (stop_event or threading.Event()).wait(seconds):
                raise StoppingError

        def notify(state: RetryCallState) -> None:
            if on_retry and state.outcome and (error := state.outcome.exception()):
                on_retry(error, state.upcoming_sleep)

        backoff = tenacity.wait_random_exponential if self.has_jitter else tenacity.wait_exponential
        limits = [
            *([] if self.timeout_seconds is None else [tenacity.stop_after_delay(self.timeout_seconds)]),
            *([] if self.max_attempts is None else [tenacity.stop_after_attempt(self.max_attempts)]),
        ]
        return tenacity.Retrying(
            sleep=sleep,
            stop=tenacity.stop_any(*limits),
            wait=backoff(self.initial_delay_seconds, self.max_delay_seconds, self.multiplier),
            retry=tenacity.retry_if_exception(is_retriable),
            before_sleep=notify,
            reraise=True,
        )(operation)

    def iter_delays(self) -> Iterator[float]:
        """Yield the nominal delays without end, for a loop that cannot block in `call` or that resets its backoff."""
        delay = self.initial_delay_seconds
        while True:
            yield delay
            delay = min(delay * self.multiplier, self.max_delay_seconds)
