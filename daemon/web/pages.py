"""The console's pages, which require a login."""

import json
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from daemon.cases.action_rules import get_available_actions
from daemon.cases.queries import get_case_details
from daemon.domain.case import Case
from daemon.domain.enums import CaseState
from daemon.domain.job import REPORT_FILE, VIEW_FILE
from daemon.domain.quality_record import QualityRecord
from daemon.reporting import report_tables
from daemon.web.console_service import PAGE_SIZE, ConsoleService
from daemon.web.login import FormSession, authenticate_request
from daemon.web.parameters import CaseActionRequest, CaseFilter, CaseId
from daemon.web.responses import create_redirect, render_message, render_page
from daemon.web.sessions import SessionStore
from daemon.web.slices import SliceRequest, describe_view, load_cached_view, render_slice_png
from daemon.workflows.registry import get_workflow, parse_quality_record


def _get_next_page_query(case_filter: CaseFilter, cases: list[dict[str, Any]]) -> dict[str, Any] | None:
    if len(cases) < PAGE_SIZE:
        return None
    next_filter = case_filter.model_copy(update={"before_id": cases[-1]["id"]})
    return next_filter.model_dump(mode="json", by_alias=True, exclude_none=True)


def _create_quality_tables(record: QualityRecord) -> dict[str, Any] | None:
    """Return the rows that the PDF report shows too, or None if the case has not been computed."""
    if not record.series:
        return None
    workflow = get_workflow(record.workflow_name)
    metric_rows = workflow.iter_metric_rows(record.metrics) if record.metrics else ()
    return {
        "checks": report_tables.get_check_rows(record, workflow.checks),
        "notes": record.notes,
        "summary": report_tables.get_summary_rows(record),
        "commissioning": report_tables.get_commissioning_status(record),
        "metrics": report_tables.format_metric_rows(metric_rows),
    }


def _describe_viewer(service: ConsoleService, case: Case, record: QualityRecord) -> dict[str, Any] | None:
    """Return the viewer's configuration, which starts at the stage that was or would be sent."""
    index_path = service.find_report_file(case, VIEW_FILE)
    if index_path is None or not record.has_registration:
        return None
    view = load_cached_view(index_path)
    return describe_view(view) | {"initial_stage": record.selected_stage}


def create_page_router(service: ConsoleService, sessions: SessionStore) -> APIRouter:
    """Create the routes of the pages, and of the images and forms in them."""
    database = service.database

    def require_login(request: Request) -> None:
        authenticate_request(request, sessions)

    router = APIRouter(dependencies=[Depends(require_login)])

    @router.get("/")
    def show_cases(request: Request, case_filter: Annotated[CaseFilter, Query()]) -> Response:
        cases = service.list_cases(case_filter)
        return render_page(
            request,
            "cases.html",
            cases=cases,
            case_filter=case_filter,
            next_page_query=_get_next_page_query(case_filter, cases),
            states=list(CaseState),
            route_names=[route.name for route in service.context.config.routes],
            case_counts=database.cases.count_by_state(),
        )

    @router.get("/cases/{case_id}")
    def show_case(request: Request, case_id: CaseId) -> Response:
        case = service.get_case(case_id)
        details = get_case_details(database, case_id)
        # From the same read as the details, so that the revision in the form belongs to the tables.
        record = parse_quality_record(json.dumps(details["quality"]))
        return render_page(
            request,
            "case.html",
            case=details,
            quality=_create_quality_tables(record),
            view=_describe_viewer(service, case, record),
            actions=get_available_actions(database, case),
            selected_series_uids=case.inputs.series_uids,
        )

    @router.get("/cases/{case_id}/slice.png")
    def get_slice(case_id: CaseId, slice_request: Annotated[SliceRequest, Query()]) -> Response:
        view = load_cached_view(service.get_report_file(case_id, VIEW_FILE))
        if slice_request.stage not in view.transforms:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"case {case_id} has no {slice_request.stage} stage")
        return Response(render_slice_png(view, slice_request), media_type="image/png")

    @router.get("/cases/{case_id}/report.pdf")
    def get_report(case_id: CaseId) -> Response:
        return FileResponse(service.get_report_file(case_id, REPORT_FILE))

    @router.post("/cases/{case_id}")
    def execute_action(
        case_id: CaseId, action_request: Annotated[CaseActionRequest, Form()], session: FormSession
    ) -> Response:
        next_case_id = service.execute_action(case_id, action_request, session.user_name)
        return create_redirect(f"/cases/{next_case_id}")

    @router.get("/node")
    def show_node(request: Request) -> Response:
        return render_page(request, "node.html", node=service.get_status())

    @router.post("/peers/{peer_name}/echo")
    def verify_destination(request: Request, peer_name: str, _session: FormSession) -> Response:
        failure_reason = service.verify_destination(peer_name)
        message = f"{peer_name}: {failure_reason or 'verification succeeded'}"
        return render_message(request, message, is_error=failure_reason is not None, back_url="/node")

    @router.post("/logout")
    def log_out(session: FormSession) -> Response:
        sessions.log_out(session)
        return create_redirect("/login")

    return router
