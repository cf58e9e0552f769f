"""Blocking admin requests, with an optional overall timeout and stop event."""

import copy
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Concatenate, Self

from scd_stream.backends.kafka.admin_requests import AdminRequests, PendingRequest, TopicInfo
from scd_stream.backends.topic_client import Partition, format_partition
from scd_stream.common import heartbeat
from scd_stream.common.retry import StoppingError
from scd_stream.config import Config
from scd_stream.errors import OutageError

__all__ = ["COORDINATOR_TIMEOUT_SECONDS", "KafkaAdmin", "Partition", "PendingRequest", "TopicInfo", "format_partition"]

COORDINATOR_TIMEOUT_SECONDS = 30
"""Maximum time that a command waits for a group coordinator."""


def _make_blocking[**P, T](
    request: Callable[Concatenate[AdminRequests, P], PendingRequest[T]],
) -> Callable[Concatenate[KafkaAdmin, P], T]:
    def run_request(admin: KafkaAdmin, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return admin.wait(request(admin.requests, *args, **kwargs))

    return run_request


class KafkaAdmin:
    """Every method blocks, and raises OutageError on a timeout. `AdminRequests` documents the requests."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.requests = AdminRequests(config)
        self._timeout_seconds = self._deadline = math.inf
        self._stop_event = threading.Event()

    def with_timeout(self, seconds: float) -> Self:
        """Return a view of the same clients whose calls must all finish within `seconds` from now."""
        view = copy.copy(self)
        view._timeout_seconds, view._deadline = seconds, time.monotonic() + seconds
        return view

    def with_stop_event(self, stop_event: threading.Event) -> Self:
        """Return a view of the same clients whose calls raise StoppingError once `stop_event` is set."""
        view = copy.copy(self)
        view._stop_event = stop_event
        return view

    def check_limits(self) -> None:
        """Raise if the timeout has expired or the stop event is set. Call it in each iteration of a poll loop."""
        heartbeat.record_heartbeat()
        if self._stop_event.is_set():
            raise StoppingError
        if time.monotonic() >= self._deadline:
            raise OutageError(
                f"Kafka did not answer within {self._timeout_seconds:g} s. Check the brokers and [kafka]."
            )

    def wait[T](self, request: PendingRequest[T]) -> T:
        """Run `request` to completion and return its result."""
        with closing(request):
            try:
                while True:
                    self.check_limits()
                    next(request)
            except StopIteration as completion:
                result: T = completion.value
                return result

    describe_topics = _make_blocking(AdminRequests.describe_topics)
    get_topic_settings = _make_blocking(AdminRequests.get_topic_settings)
    list_partitions = _make_blocking(AdminRequests.list_partitions)
    get_start_offsets = _make_blocking(AdminRequests.get_start_offsets)
    get_high_watermarks = _make_blocking(AdminRequests.get_high_watermarks)
    get_last_stable_offsets = _make_blocking(AdminRequests.get_last_stable_offsets)
    get_topic_high_watermarks = _make_blocking(AdminRequests.get_topic_high_watermarks)
    get_offsets_for_time = _make_blocking(AdminRequests.get_offsets_for_time)
    get_committed_offsets = _make_blocking(AdminRequests.get_committed_offsets)
    get_committed_shard_offsets = _make_blocking(AdminRequests.get_committed_shard_offsets)
    commit_offsets = _make_blocking(AdminRequests.commit_offsets)
    has_members = _make_blocking(AdminRequests.has_members)
    list_groups = _make_blocking(AdminRequests.list_groups)
    get_assignments = _make_blocking(AdminRequests.get_assignments)
