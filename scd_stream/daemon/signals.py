"""Graceful shutdown on SIGTERM and SIGINT."""

import signal
import threading


def stop_on_signals() -> threading.Event:
    """Install the signal handlers, and return the event that they set."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
