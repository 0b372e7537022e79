"""The queries and actions that the pages and the API share."""

import shutil
from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, assert_never

from fastapi import HTTPException

from daemon.cases.action_rules import RELEASE_SCOPES, CaseAction
from daemon.cases.actions import CaseActions
from daemon.cases.queries import format_local_time, get_case_summary, list_unused_series
from daemon.domain.case import Case
from daemon.domain.errors import CaseNotFoundError, InvalidActionError, NodeStateError
from daemon.services.context import NodeContext
from daemon.services.peers import verify_peer
from daemon.system.filesystem import is_present
from daemon.web.parameters import CaseActionRequest, CaseFilter
from dicom_io.net.errors import PeerConnectionError

PAGE_SIZE = 50
_BYTES_PER_GB = 1e9


def _apply_action(actions: CaseActions, case: Case, request: CaseActionRequest) -> int:
    match request.action:
        case CaseAction.RELEASE | CaseAction.RELEASE_RIGID | CaseAction.RELEASE_DEFORMABLE:
            scope = RELEASE_SCOPES[request.action]
            return actions.release_case(case.id, scope, confirm_identity=request.confirm_identity)
        case CaseAction.PAIR:
            actions.pair_series(
                request.fixed_series_uid,
                request.moving_series_uid,
                case.route_name,
                confirm_identity=request.confirm_identity,
                case_id=case.id,
            )
        case CaseAction.RETRY:
            return actions.retry_case(case.id)
        case CaseAction.RESEND:
            actions.resend_case(case.id)
        case CaseAction.DISCARD:
            actions.discard_case(case.id)
        case CaseAction.WITHDRAW:
            actions.withdraw_case(case.id)
        case _:
            assert_never(request.action)
    return case.id


class ConsoleService:
    """The console's view of a running node. A request that cannot be fulfilled raises `HTTPException`."""

    def __init__(self, context: NodeContext, get_problems: Callable[[], list[str]]) -> None:
        self.context = context
        self.database = context.database
        self._get_problems = get_problems

    def get_case(self, case_id: int) -> Case:
        """Return the case, or raise a 404 error."""
        try:
            return self.database.cases.get_case(case_id)
        except CaseNotFoundError as error:
            raise HTTPException(HTTPStatus.NOT_FOUND, str(error)) from None

    def list_cases(self, case_filter: CaseFilter) -> list[dict[str, Any]]:
        """Return the summaries of the newest `PAGE_SIZE` cases that match the filter."""
        cases = self.database.cases.search_cases(
            PAGE_SIZE,
            state=case_filter.state,
            route_name=case_filter.route_name,
            search_text=case_filter.search_text,
            before_id=case_filter.before_id,
        )
        return [get_case_summary(self.database, case) for case in cases]

    def find_report_file(self, case: Case, file_name: str) -> Path | None:
        """Return the path of a file that is written with the case's report, if it is complete."""
        if not case.is_report_written:
            return None
        path = self.database.results_directory / str(case.directory_name) / file_name
        return path if is_present(path) else None

    def get_report_file(self, case_id: int, file_name: str) -> Path:
        """Return the path from `find_report_file`, or raise a 404 error."""
        path = self.find_report_file(self.get_case(case_id), file_name)
        if path is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"{file_name} of case {case_id} is not available")
        return path

    def execute_action(self, case_id: int, request: CaseActionRequest, user_name: str) -> int:
        """Execute the action in one transaction. Return the ID of the case that continues, which a retry can change."""
        actions = CaseActions(self.database, self.context.config, user_name, request.comment)
        try:
            with self.database.transaction():
                case = self.get_case(case_id)
                if request.revision not in (None, case.revision):
                    raise InvalidActionError(f"case {case_id} has changed since it was loaded; review the case again")
                next_case_id = _apply_action(actions, case, request)
        except NodeStateError as error:
            raise HTTPException(HTTPStatus.CONFLICT, str(error)) from None
        self.context.scheduler_wakeup.set()
        return next_case_id

    def verify_destination(self, peer_name: str) -> str | None:
        """Test the connection to a destination. Return the reason of a failure, or None on success."""
        config = self.context.config
        peer = config.peers.get(peer_name)
        if peer is None or not peer.is_destination:
            raise HTTPException(HTTPStatus.NOT_FOUND, f'there is no destination "{peer_name}"')
        try:
            verify_peer(config, peer)
        except PeerConnectionError as error:
            return str(error)
        return None

    def _get_disk_usage_gb(self) -> dict[str, float]:
        usage = shutil.disk_usage(self.database.image_directory)
        return {
            "free": usage.free / _BYTES_PER_GB,
            "total": usage.total / _BYTES_PER_GB,
            "reserve": self.context.config.node.disk_reserve_gb,
        }

    def _list_peers(self) -> list[dict[str, Any]]:
        backlog = self.database.outbox.count_backlog()
        return [
            {
                "name": name,
                "ae_title": peer.ae_title,
                "host": peer.host,
                "port": peer.port,
                "to_send": backlog.get(name, 0),
                "destination": peer.is_destination,
            }
            for name, peer in self.context.config.peers.items()
        ]

    def _get_commissioning_date(self, route_name: str) -> str | None:
        record = self.database.commissionings.get_record(route_name)
        return record.get("date") if record else None

    def _list_rejections(self) -> list[dict[str, Any]]:
        """Group the recently rejected connections by reason, latest first."""
        rejections = list(self.context.rejections)
        counts = Counter(rejection.reason for rejection in rejections)
        last_times = {rejection.reason: rejection.time for rejection in rejections}
        return [
            {"last": format_local_time(last_times[reason]), "count": counts[reason], "reason": reason}
            for reason in sorted(last_times, key=last_times.__getitem__, reverse=True)
        ]

    def get_status(self) -> dict[str, Any]:
        """Return the content of /api/status and of the node page."""
        routes = self.context.config.routes
        return {
            "problems": self._get_problems(),
            "disk_gb": self._get_disk_usage_gb(),
            "cases": self.database.cases.count_by_state(),
            "peers": self._list_peers(),
            "commissioned": {route.name: self._get_commissioning_date(route.name) for route in routes},
            "refused_connections": self._list_rejections(),
            "unused_series": list_unused_series(self.database),
        }
