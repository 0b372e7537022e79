"""The worker pools of a node. Each workflow has its own, so that an urgent case never waits for another workflow."""

from contextlib import ExitStack
from functools import partial

from daemon.services.context import NodeContext
from daemon.services.supervisor import PollingService, Supervisor, send_heartbeat
from daemon.system.logs import logger
from daemon.workers.pool import WorkerPool

_HEALTH_CHECK_INTERVAL_SECONDS = 1.0
_HEALTH_CHECK_BLOCKING_SECONDS = 15.0


class WorkerPools:
    """Starts a pool for each workflow that a route uses, with a service that checks its health."""

    def __init__(self, context: NodeContext, supervisor: Supervisor) -> None:
        self._context = context
        self._supervisor = supervisor
        self._pools: dict[str, WorkerPool] = {}
        self._ready_workflows: set[str] = set()
        self._exit_stack = ExitStack()

    @property
    def is_ready(self) -> bool:
        """Whether every pool has passed its first health check."""
        return self._ready_workflows == self._pools.keys()

    def get_pool(self, workflow_name: str) -> WorkerPool:
        """Return the pool of a workflow that has been started."""
        return self._pools[workflow_name]

    def start_missing_pools(self) -> None:
        """Start the pools that the current config needs and that are not running yet."""
        config = self._context.config
        workflow_names = {route.workflow for route in config.routes} - self._pools.keys()
        for name in workflow_names:
            pool = WorkerPool(
                config.workers,
                self._context.database.cache_directory,
                [route for route in config.routes if route.workflow == name],
                warm_up=True,
                stall_seconds=config.supervision.stall_timeout.total_seconds(),
            )
            self._pools[name] = pool
            self._exit_stack.callback(pool.close)
        # All pools exist before the first check, so that `is_ready` cannot be true too early.
        for name in workflow_names:
            service = PollingService(
                f"{name} workers",
                partial(self._check_health, name),
                _HEALTH_CHECK_INTERVAL_SECONDS,
                lambda: _HEALTH_CHECK_BLOCKING_SECONDS,
            )
            self._supervisor.start_service(service)

    def _check_health(self, workflow_name: str) -> None:
        stopping = self._context.stopping
        self._pools[workflow_name].check_health(send_heartbeat, stopping)
        if workflow_name not in self._ready_workflows and not stopping.is_set():
            self._ready_workflows.add(workflow_name)
            if self.is_ready:
                logger.info("workers ready", extra={"event": "ready"})

    def close(self) -> None:
        """Stop all workers."""
        self._exit_stack.close()
