"""The service thread that serves a web application."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import override

import uvicorn
from fastapi import FastAPI

from daemon.services.supervisor import PollingService, send_heartbeat
from daemon.system.errors import ServiceError

_MAX_CONCURRENT_CONNECTIONS = 200


class _SupervisedServer(uvicorn.Server):
    """Sends a heartbeat, and checks for a stop request, on each tick of the event loop."""

    def __init__(self, config: uvicorn.Config, should_stop: Callable[[], bool]) -> None:
        super().__init__(config)
        self._should_stop = should_stop

    @override
    async def on_tick(self, counter: int) -> bool:
        send_heartbeat()
        return self._should_stop() or await super().on_tick(counter)


class WebService(PollingService):
    """Serves `app` on a socket that is bound at construction. The owner closes `listener`.

    Raises OSError if the port is in use or the certificate cannot be loaded.
    """

    def __init__(
        self, name: str, app: FastAPI, host: str, port: int, certificate: Path | None = None, key: Path | None = None
    ) -> None:
        super().__init__(name, self._serve_requests, 0)
        self._config = uvicorn.Config(
            app,
            log_config=None,
            log_level="critical",
            access_log=False,  # a query string can contain a patient's name
            server_header=False,
            proxy_headers=False,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            limit_concurrency=_MAX_CONCURRENT_CONNECTIONS,
        )
        self._config.load()
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = socket.create_server((host, port), family=address_family)
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _should_stop(self) -> bool:
        self.failure = None  # each tick of the event loop counts as a successful poll
        return self.stopping.is_set()

    def _serve_requests(self) -> None:
        with self.listener.dup() as listener:  # uvicorn closes its socket, and a restart needs the port
            _SupervisedServer(self._config, self._should_stop).run([listener])
        if not self.stopping.is_set():
            raise ServiceError("the HTTP server stopped")
