"""Polling for conditions that other threads and processes make true."""

import socket
import time

from daemon.tools.mock_peers import LOOPBACK_HOST

_POLL_INTERVAL_SECONDS = 0.05


def wait_until(condition, timeout_seconds=180):
    """Poll `condition` and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result


def is_listening(port):
    """Return whether a loopback TCP port accepts connections."""
    try:
        with socket.create_connection((LOOPBACK_HOST, port), timeout=1):
            return True
    except OSError:
        return False
