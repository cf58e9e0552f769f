import threading
from itertools import islice

import pytest

from scd_stream.common.retry import RetryPolicy, StoppingError
from scd_stream.errors import OutageError, UsageError


def make_operation(*errors):
    pending = list(errors)

    def operation():
        if pending:
            raise pending.pop(0)
        return "result"

    return operation


def test_call_after_outages_returns_result_with_capped_backoff():
    policy, delays = RetryPolicy(0.001, 0.003), []
    result = policy.call(make_operation(*[OutageError()] * 3), on_retry=lambda _, delay: delays.append(delay))
    assert result == "result"
    assert delays == list(islice(policy.iter_delays(), 3)) == [0.001, 0.002, 0.003]


def test_call_with_other_error_raises_without_retry():
    with pytest.raises(UsageError):
        RetryPolicy(0, 0).call(make_operation(UsageError()))


@pytest.mark.parametrize(("limit", "expected"), [({"max_attempts": 2}, "2"), ({"timeout_seconds": 0}, "1")])
def test_call_at_limit_raises_last_error(limit, expected):
    with pytest.raises(OutageError, match=expected):
        RetryPolicy(0, 0, **limit).call(make_operation(*map(OutageError, "123")))


def test_call_with_stop_event_set_interrupts_wait():
    stop_event = threading.Event()
    with pytest.raises(StoppingError):
        RetryPolicy(3600, 3600).call(
            make_operation(OutageError()), stop_event=stop_event, on_retry=lambda *_: stop_event.set()
        )
