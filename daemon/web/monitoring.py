"""The /health and /metrics endpoints. Neither contains a patient's name or ID."""

import shutil
from collections.abc import Callable, Iterator
from http import HTTPStatus

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from daemon.domain.enums import CaseState
from daemon.services.context import NodeContext


class _NodeCollector(Collector):
    """Reads the gauges from the database at each scrape, and appends the node's counters."""

    def __init__(self, context: NodeContext, get_problems: Callable[[], list[str]]) -> None:
        self._context = context
        self._get_problems = get_problems

    def _collect_cases(self) -> Metric:
        gauge = GaugeMetricFamily("regfuse_cases", "Cases by state", labels=["state"])
        case_counts = self._context.database.cases.count_by_state()
        for state in CaseState:
            gauge.add_metric([state.value], case_counts.get(state, 0))
        return gauge

    def _collect_backlog(self) -> Metric:
        gauge = GaugeMetricFamily("regfuse_outbox_objects", "Instances awaiting delivery", labels=["destination"])
        for destination, instance_count in self._context.database.outbox.count_backlog().items():
            gauge.add_metric([destination], instance_count)
        return gauge

    def collect(self) -> Iterator[Metric]:
        yield self._collect_cases()
        yield self._collect_backlog()
        yield GaugeMetricFamily("regfuse_problems", "Problems that /health lists", len(self._get_problems()))
        free_bytes = shutil.disk_usage(self._context.database.image_directory).free
        yield GaugeMetricFamily("regfuse_disk_free_bytes", "Free space on the disk of the images", free_bytes)
        yield from self._context.counters.registry.collect()


def create_monitoring_app(context: NodeContext, get_problems: Callable[[], list[str]]) -> FastAPI:
    """Create the application for /health and /metrics, which require no login."""
    app = FastAPI(openapi_url=None)
    collector = _NodeCollector(context, get_problems)

    @app.get("/health")
    async def get_health() -> JSONResponse:
        # Runs in the event loop, so it responds even when every request thread waits for the database.
        problems = get_problems()
        status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
        return JSONResponse({"healthy": not problems, "problems": problems}, status)

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    return app
