"""Intake's side of the pause that a backup requests when it cannot find a consistent point."""

import time

from scd_stream.backends.control_store import ControlStore

_MAX_PAUSE_SECONDS = 5
"""A backup that is killed never withdraws its request."""


class IntakePause:
    def __init__(self, control: ControlStore) -> None:
        self._control = control
        self._request_id = control.get_intake_pause()
        self._deadline = 0.0

    def is_active(self) -> bool:
        request_id = self._control.get_intake_pause()
        if request_id != self._request_id:
            self._request_id, self._deadline = request_id, time.monotonic() + _MAX_PAUSE_SECONDS
        return request_id is not None and time.monotonic() < self._deadline
