"""Posting of alerts to the webhook. No alert contains a patient's name or ID."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import httpx

from daemon.config.schema import Config
from daemon.database.audit import mask_comments
from daemon.services.context import NodeContext
from daemon.services.supervisor import send_heartbeat
from daemon.system.errors import DependencyError
from daemon.system.logs import logger
from dicom_io.net.errors import format_connection_error
from dicom_io.net.tls import create_client_context

WEBHOOK_TIMEOUT_SECONDS = 10.0
_FAILURE_REPORT_TIMEOUT_SECONDS = WEBHOOK_TIMEOUT_SECONDS + 2
_FAILURE_EVENT = "service failed"


@dataclass(frozen=True)
class _Alert:
    event: str
    detail: str
    timestamp: float
    entry_id: int | None = None
    case_id: int | None = None


async def _post_json(url: str, payload: dict[str, Any]) -> httpx.Response:
    """Post with a timeout on the whole exchange: httpx limits only each read, which allows an endless response."""
    async with (
        asyncio.timeout(WEBHOOK_TIMEOUT_SECONDS),
        httpx.AsyncClient(timeout=None, verify=create_client_context(None), trust_env=False) as client,
        client.stream("POST", url, json=payload) as response,
    ):
        async for _ in response.aiter_raw():
            pass
    return response


def _post_alert(config: Config, alert: _Alert) -> None:
    """Post one alert. Raises `DependencyError`, whose message omits the URL because it can contain a token."""
    payload = {
        "id": alert.entry_id,
        "time": datetime.fromtimestamp(alert.timestamp, UTC).isoformat(),
        "node": config.node.ae_title,
        "event": alert.event,
        "case": alert.case_id,
        "text": mask_comments(alert.detail),
    }
    try:
        response = asyncio.run(_post_json(str(config.webhook), payload))
    except TimeoutError:
        raise DependencyError(f"the response did not end within {WEBHOOK_TIMEOUT_SECONDS:g} s") from None
    except (httpx.HTTPError, OSError) as error:
        raise DependencyError(f"the request failed: {format_connection_error(error)}") from None
    if not response.is_success:
        raise DependencyError(f"the response has HTTP status {response.status_code}")


def post_alerts(context: NodeContext) -> None:
    """Post the pending alerts in order and at least once: each remains pending until the webhook has accepted it."""
    audit = context.database.audit
    for entry in audit.list_pending_alerts():
        send_heartbeat()
        config = context.config
        if config.webhook:
            alert = _Alert(entry.event, entry.detail, entry.timestamp, entry_id=entry.id, case_id=entry.case_id)
            _post_alert(config, alert)
        audit.mark_alert_posted(entry.id)


def report_service_failure(context: NodeContext, message: str) -> None:
    """Log and post an alert without the queue, because the database or the webhook service may have failed."""

    def post_and_record() -> None:
        config = context.config
        is_posted = False
        if config.webhook:
            with suppress(DependencyError):
                _post_alert(config, _Alert(_FAILURE_EVENT, message, time.time()))
                is_posted = True
        with suppress(DependencyError):
            context.database.audit.record_event(_FAILURE_EVENT, message, alert=not is_posted)

    logger.error(message, extra={"event": _FAILURE_EVENT})
    thread = threading.Thread(target=post_and_record, name="failure alert", daemon=True)
    thread.start()
    thread.join(_FAILURE_REPORT_TIMEOUT_SECONDS)
