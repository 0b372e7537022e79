"""Comparison of a caller's IP address with addresses, networks and host names."""

import socket
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

LOOKUP_TIMEOUT_SECONDS = 10.0
_CACHE_SECONDS = 60.0


@dataclass(frozen=True)
class _LookupResult:
    addresses: set[str]
    monotonic_time: float


class HostResolver:
    """Resolves each host name in its own thread, so that a slow lookup delays only the callers that depend on it."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._results: dict[str, _LookupResult] = {}
        self._pending_names: set[str] = set()

    def _resolve_name(self, name: str) -> None:
        addresses: set[str] = set()
        with suppress(OSError, UnicodeError):
            addresses = {str(socket_address[0]) for *_, socket_address in socket.getaddrinfo(name, None)}
        with self._condition:
            self._results[name] = _LookupResult(addresses, time.monotonic())
            self._pending_names.remove(name)
            self._condition.notify_all()

    def matches_address(self, hosts: Collection[str], address: str) -> bool:
        """Return whether `address` belongs to one of `hosts`, which are addresses, networks or names."""
        names = set()
        for host in hosts:
            try:
                if ip_address(address) in ip_network(host):
                    return True
            except ValueError:
                names.add(host)
        oldest_valid_time = time.monotonic() - _CACHE_SECONDS

        def has_match() -> bool:
            results = (self._results[name] for name in names & self._results.keys())
            return any(address in result.addresses and result.monotonic_time > oldest_valid_time for result in results)

        with self._condition:
            if has_match():
                return True
            for name in names - self._pending_names:
                threading.Thread(target=self._resolve_name, args=[name], name="DNS lookup", daemon=True).start()
                self._pending_names.add(name)
            self._condition.wait_for(lambda: has_match() or not names & self._pending_names, LOOKUP_TIMEOUT_SECONDS)
            return has_match()
