"""This thread's CPU time by stage. A stage's time excludes nested stages and the timer's overhead."""

from collections import Counter
from collections.abc import Callable
from time import thread_time
from typing import Any

_CALIBRATION_CALLS = 20_000


class StageTimer:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._stage = ""
        self._callee_overhead = self._caller_overhead = 0.0
        no_op = self.wrap("callee", lambda: None)
        self.wrap("caller", lambda: [no_op() for _ in range(_CALIBRATION_CALLS)])()
        self._callee_overhead, self._caller_overhead = (
            self.seconds["callee"] / _CALIBRATION_CALLS,
            self.seconds["caller"] / _CALIBRATION_CALLS,
        )
        self.seconds.clear()

    def wrap(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        seconds = self.seconds

        def call(*arguments: Any) -> Any:
            caller, self._stage = self._stage, stage
            start = thread_time()
            result = function(*arguments)
            elapsed = thread_time() - start
            self._stage = caller
            seconds[stage] += elapsed - self._callee_overhead
            seconds[caller] -= elapsed + self._caller_overhead
            return result

        return call
