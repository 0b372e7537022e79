"""The node: builds its services, supervises them, and drains them when it stops."""

import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from daemon.config.schema import Config
from daemon.database.connection import LOCK_TIMEOUT_SECONDS
from daemon.database.directories import delete_temporary_files
from daemon.database.node_database import NodeDatabase
from daemon.domain.errors import NodeStateError
from daemon.services.config_reloader import ConfigReloader
from daemon.services.context import NodeContext
from daemon.services.retention import apply_retention_policy
from daemon.services.retriever import Retriever
from daemon.services.scheduler import Scheduler
from daemon.services.sender import DestinationSender
from daemon.services.storage_probe import LOCK_PROBE_SECONDS, check_storage
from daemon.services.storage_scp import StorageSCP
from daemon.services.supervisor import PollingService, Supervisor, raise_if_replaced
from daemon.services.webhook import WEBHOOK_TIMEOUT_SECONDS, post_alerts, report_service_failure
from daemon.services.worker_pools import WorkerPools
from daemon.system.errors import DependencyError
from daemon.system.logs import logger
from daemon.web.console import create_console_app
from daemon.web.monitoring import create_monitoring_app
from daemon.web.server import WebService
from dicom_io.net.pynetdicom_patches import UnsupportedPynetdicomError, check_pynetdicom
from pipeline.core.errors import InvalidInputError

DRAIN_SECONDS = 60.0
_FAILURE_DRAIN_SECONDS = 3.0
_WEB_DRAIN_SECONDS = 5.0
_DRAIN_POLL_INTERVAL_SECONDS = 0.05
# Between two heartbeats, a network service can wait to connect, to negotiate, for a response and to release.
_NETWORK_WAITS_PER_HEARTBEAT = 4


class StartError(Exception):
    """The node cannot start, for the reason in the message."""


class Node:
    """A context manager within which the node runs. Its owner must call `supervisor.check_services` regularly.

    The constructor and `__enter__` raise `StartError`. With `config_path`, changes of that file are applied.
    """

    def __init__(self, config: Config, config_path: Path | None = None) -> None:
        try:
            check_pynetdicom()
            database = NodeDatabase(
                config.node.data_directory, config.node.image_directory, create=True, exclusive=True
            )
        except (UnsupportedPynetdicomError, NodeStateError, DependencyError) as error:
            raise StartError(str(error)) from error
        database.connection.before_statement = raise_if_replaced
        self._exit_stack = ExitStack()
        self._exit_stack.callback(database.close)
        self.context = NodeContext(config, database)
        self.supervisor = Supervisor(
            lambda: self.context.config.supervision, partial(report_service_failure, self.context)
        )
        self._storage_scp = StorageSCP(self.context)
        self._retriever = Retriever(self.context)
        self._worker_pools = WorkerPools(self.context, self.supervisor)
        on_reload = self._worker_pools.start_missing_pools
        self._reloader = ConfigReloader(self.context, config_path, on_reload) if config_path else None
        self._listeners: list[PollingService] = []
        self._web_services: list[WebService] = []
        self._drain_seconds = DRAIN_SECONDS

    def __enter__(self) -> Self:
        try:
            self._open_ports()
            self._start_scheduling()
            self._start_services()
        except BaseException:
            self._exit_stack.close()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._drain_seconds = _FAILURE_DRAIN_SECONDS
        self._exit_stack.close()

    @property
    def is_ready(self) -> bool:
        """Whether the workers of every workflow have started."""
        return self._worker_pools.is_ready

    def get_problems(self) -> list[str]:
        """Return the problems for /health. Reads only memory, so it responds when the disk or database does not."""
        problems = self.supervisor.get_problems()
        if listener_problem := self._storage_scp.get_problem():
            problems.append(listener_problem)
        if self._reloader and self._reloader.problem:
            problems.append(self._reloader.problem)
        return problems

    def request_reload(self) -> None:
        """Reload the config file even if it has not changed. Safe in a signal handler."""
        if self._reloader:
            self._reloader.request_reload()

    def _add_web_service(self, service: WebService) -> None:
        self._web_services.append(service)
        self._exit_stack.enter_context(service.listener)

    def _open_ports(self) -> None:
        self._exit_stack.callback(self._storage_scp.close_listeners)
        try:
            if http := self.context.config.http:
                app = create_monitoring_app(self.context, self.get_problems)
                self._add_web_service(WebService("monitoring", app, http.host, http.port))
            if console := self.context.config.console:
                app = create_console_app(self.context, self.get_problems)
                self._add_web_service(
                    WebService("console", app, console.host, console.port, console.certificate, console.key)
                )
            self._listeners = self._storage_scp.open_listeners()
        except OSError as error:
            message = f"cannot listen; check the hosts, ports and certificates in the config: {error}"
            raise StartError(message) from error

    def _start_scheduling(self) -> None:
        """Recover the state of the previous run, and start the workers."""
        database = self.context.database
        self._exit_stack.callback(self._worker_pools.close)
        try:
            delete_temporary_files(database.spool_directory)
            delete_temporary_files(database.cache_directory)
            database.outbox.reset_retry_times()
            self._scheduler = Scheduler(
                self.context, self._worker_pools.get_pool, self._retriever.set_requests, self._notify_senders
            )
            self._exit_stack.callback(self._drain_services)
            self._worker_pools.start_missing_pools()
        except (InvalidInputError, DependencyError, OSError) as error:
            raise StartError(str(error)) from error

    def _start_services(self) -> None:
        context = self.context
        scheduler_service = PollingService(
            "scheduler",
            self._poll_scheduler,
            poll_interval_seconds=0.2,
            get_blocking_seconds=lambda: LOCK_TIMEOUT_SECONDS,
        )
        context.scheduler_wakeup = scheduler_service.wakeup
        services = [
            scheduler_service,
            PollingService(
                "fetcher",
                self._retriever.poll_once,
                poll_interval_seconds=0.5,
                get_blocking_seconds=self._get_network_blocking_seconds,
            ),
            PollingService(
                "webhook",
                partial(post_alerts, context),
                poll_interval_seconds=0.5,
                get_blocking_seconds=lambda: 3 * WEBHOOK_TIMEOUT_SECONDS,
            ),
            PollingService(
                "retention",
                lambda: apply_retention_policy(context.database, context.config),
                poll_interval_seconds=600,
                get_blocking_seconds=lambda: LOCK_TIMEOUT_SECONDS,
            ),
            PollingService(
                "storage",
                partial(check_storage, context),
                poll_interval_seconds=1.0,
                get_blocking_seconds=lambda: LOCK_PROBE_SECONDS,
            ),
        ]
        for service in [*services, *self._web_services, *self._listeners]:
            self.supervisor.start_service(service)
        node = context.config.node
        logger.info(f"{node.ae_title} listens on {node.host}:{node.port}", extra={"event": "started"})

    def _get_network_blocking_seconds(self) -> float:
        return _NETWORK_WAITS_PER_HEARTBEAT * self.context.config.node.network_timeout.total_seconds()

    def _poll_scheduler(self) -> None:
        if self._reloader:
            self._reloader.reload_if_changed()
        self._scheduler.poll_once()
        self._notify_senders()

    def _notify_senders(self) -> None:
        """Wake the sender of each destination that has send jobs, and start it if it does not exist yet."""
        for destination in self.context.database.outbox.list_destinations():
            name = f"sender to {destination}"
            if service := self.supervisor.services.get(name):
                service.wakeup.set()
            elif not self.context.stopping.is_set():
                service = PollingService(
                    name,
                    DestinationSender(self.context, destination).poll_once,
                    poll_interval_seconds=1.0,
                    get_blocking_seconds=self._get_network_blocking_seconds,
                )
                self.supervisor.start_service(service)

    def _stop_services(self, services: Collection[PollingService], deadline: float) -> None:
        started_services = [service for service in services if service.name in self.supervisor.services]
        for service in started_services:
            service.request_stop()
        for service in started_services:
            service.join_thread(deadline)

    def _drain_services(self) -> None:
        """Give transfers and running cases time to finish. Whatever remains is resumed at the next start."""
        deadline = time.monotonic() + self._drain_seconds
        self._stop_services(self._listeners, deadline)
        self._storage_scp.close_listeners()
        self.context.stopping.set()
        services = list(self.supervisor.services.values())
        self._stop_services([service for service in services if service not in self._web_services], deadline)
        with suppress(DependencyError):
            while (self._scheduler.is_busy or self._storage_scp.active_associations) and time.monotonic() < deadline:
                self._scheduler.collect_finished_jobs()
                time.sleep(_DRAIN_POLL_INTERVAL_SECONDS)
        for association in self._storage_scp.active_associations:
            association.abort()
        self._stop_services(self._web_services, time.monotonic() + _WEB_DRAIN_SECONDS)
        logger.info("stopped", extra={"event": "stopped"})
