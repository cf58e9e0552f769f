"""Per-thread heartbeats, which distinguish a thread that is retrying from one that is blocked."""

import threading
import time
from weakref import WeakKeyDictionary

_heartbeats: WeakKeyDictionary[threading.Thread, float] = WeakKeyDictionary()


def record_heartbeat() -> None:
    _heartbeats[threading.current_thread()] = time.monotonic()


def get_last_heartbeat(thread: threading.Thread) -> float:
    """Return the monotonic time of the latest heartbeat of `thread`, or 0."""
    return _heartbeats.get(thread, 0.0)
