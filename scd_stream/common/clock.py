"""The wall clock, for jobs and statistics. No row depends on it."""

import time


def get_current_micros() -> int:
    return time.time_ns() // 1000
