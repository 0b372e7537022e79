"""The time base of stored timestamps."""

import threading
import time

# While it is ahead of the system clock it runs at this rate, so a step of one hour is absorbed in ten.
_SLEW_RATE = 0.9


class Clock:
    """Unix time that keeps advancing when the system clock is stepped back.

    `start_time` is the newest stored timestamp, so the guarantee also holds across a restart.
    """

    def __init__(self, start_time: float = 0.0) -> None:
        self._lock = threading.Lock()
        self._time = start_time
        self._monotonic_time = time.monotonic()

    def get_time(self) -> float:
        with self._lock:
            monotonic_time = time.monotonic()
            elapsed_seconds = monotonic_time - self._monotonic_time
            self._time = max(time.time(), self._time + _SLEW_RATE * elapsed_seconds)
            self._monotonic_time = monotonic_time
            return self._time
